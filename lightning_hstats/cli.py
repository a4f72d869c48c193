"""The ``lightning-hstats`` command. Each subcommand imports what it needs, so that ``report`` loads no torch."""

import argparse
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_hstats.errors import SetupError, print_text, without_credentials


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (SetupError, OSError) as error:
        print(f"lightning-hstats: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-hstats", description="Shows what happens inside a language model while it trains."
    )
    commands = parser.add_subparsers(required=True, metavar="{check,demo,diff,inspect,report}")

    about = "run the first steps of an unchanged training script, and report its mistakes"
    check = commands.add_parser(
        "check",
        help=about,
        description=about,
        usage="%(prog)s [-h] [--steps N] [--strict] [--json] [--logdir DIR] -- COMMAND ...",
        epilog="The script is stopped after N optimizer steps. Code after the training loop does not run, and the "
        "trainer does not save its final checkpoint. Files that the script writes during those steps are still "
        "written, and a plain loop with fewer steps runs to its end. No W&B run is started. The exit code is 0 if no "
        "error was found, 1 if one was found, and 2 if the script failed or never trained.",
    )
    check.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")
    check.add_argument("--steps", type=_positive, default=30, metavar="N", help="optimizer steps; default: %(default)s")
    check.add_argument("--strict", action="store_true", help="also exit with 1 on a warning")
    check.add_argument("--json", action="store_true", help="print the result as JSON, and send other output to stderr")
    check.add_argument("--logdir", metavar="DIR", help="run all default monitors, and keep their logs there")
    check.set_defaults(run=_check)

    about = "train a small GPT on Python's own documentation, with a planted fault and a planted mistake"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--steps", type=_positive, default=600, metavar="N", help="default: %(default)s")
    demo.add_argument("--logdir", default="hstats_demo", metavar="DIR", help="default: %(default)s")
    demo.add_argument("--serve", action="store_true", help="start TensorBoard afterwards")
    demo.set_defaults(run=_demo)

    about = "find the first step, signal and block at which two runs differ"
    diff = commands.add_parser(
        "diff",
        help=about,
        description=about,
        epilog="The exit code is 0 if the runs agree on the steps that both have, 1 if they do not, and 2 if they "
        "cannot be compared.",
    )
    diff.add_argument("first", metavar="A", help="a run's directory")
    diff.add_argument("second", metavar="B", help="another run's directory")
    diff.add_argument(
        "--tolerance", type=_share, default=0.0, metavar="X", help="the relative difference to allow, such as 1e-3"
    )
    diff.add_argument("--json", action="store_true", help="print the result as JSON")
    diff.set_defaults(run=_diff)

    about = "run Hugging Face models on a text, without training, and write a report that compares them"
    inspect = commands.add_parser("inspect", help=about, description=about)
    inspect.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a folder or a name on the hub, also of a PEFT adapter. A Trainer's folder of checkpoints, or several "
        "revisions such as NAME@step1000, are shown as one run",
    )
    inspect.add_argument("--text", required=True, metavar="FILE", help="UTF-8, of up to 16 MiB")
    inspect.add_argument(
        "--length", type=_positive, metavar="N", help="sequence length; default: 1024, or the model's limit"
    )
    inspect.add_argument("--logdir", metavar="DIR", help="keep the runs there, for TensorBoard")
    inspect.add_argument("-o", "--output", metavar="REPORT", help="where to write the report")
    inspect.add_argument(
        "--separate", action="store_true", help="treat each MODEL as a separate run, not as a checkpoint of one run"
    )
    inspect.set_defaults(run=_inspect)

    about = "print a verdict per run, and write one HTML file that needs no server"
    report = commands.add_parser("report", help=about, description=about)
    report.add_argument("logdir", metavar="LOGDIR", help="a run's directory, or one above it")
    report.add_argument("-o", "--output", metavar="FILE", help="where to write the HTML file")
    report.add_argument("--json", action="store_true", help="print a JSON summary instead")
    report.add_argument("--figures", metavar="DIR", help="save each figure as a file in DIR")
    report.add_argument(
        "--format", choices=["pdf", "svg", "png"], default="pdf", help="of the figures; default: %(default)s"
    )
    report.add_argument(
        "--width", choices=["column", "page"], default="column", help="3.4 or 6.4 inches; default: %(default)s"
    )
    report.add_argument(
        "--fail-on", choices=["bad", "unsure"], help="exit with 1 if a verdict is red (bad), or red or amber (unsure)"
    )
    report.set_defaults(run=_report)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but is {text!r}")
    return int(text)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number from 0 to below 1, such as 1e-3, but is {text!r}")


def _made(logdir: str) -> str:
    logdir = str(Path(logdir).expanduser())
    try:
        Path(logdir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot create the directory {logdir} ({error.strerror}): pass another --logdir.") from error
    return logdir


def _check(arguments: argparse.Namespace) -> int:
    from lightning_hstats.checking.command import check

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise SetupError("Pass the command that trains, as in: lightning-hstats check -- python train.py")
    logdir = arguments.logdir and _made(arguments.logdir)
    result = check(command, arguments.steps, logdir, keeps_stdout_clear=arguments.json)
    if arguments.json:
        print(result.as_json(strict=arguments.strict))
    elif text := result.as_text():
        print_text(f"\n{text}")
    if result.problem is not None:
        print(f"lightning-hstats: {without_credentials(result.problem)}", file=sys.stderr)
    return result.exit_code(strict=arguments.strict)


def _diff(arguments: argparse.Namespace) -> int:
    from lightning_hstats.records.reading import read_run
    from lightning_hstats.records.reading.diff import diff

    result = diff(read_run(arguments.first), read_run(arguments.second), arguments.tolerance)
    print_text(result.as_json() if arguments.json else str(result))
    return int(result.step is not None)


def _inspect(arguments: argparse.Namespace) -> int:
    from lightning_hstats.dashboard.report import write_report
    from lightning_hstats.inspection.command import inspect_models, read_text

    text = read_text(arguments.text)
    with tempfile.TemporaryDirectory() as scratch:
        logdir = _made(arguments.logdir or scratch)
        inspect_models(arguments.models, text, arguments.length, logdir, separate=arguments.separate)
        return write_report(logdir, arguments.output, False)


def _demo(arguments: argparse.Namespace) -> int:
    logdir = _made(arguments.logdir)

    from lightning_hstats.demo.training import train

    train(arguments.steps, logdir)
    if arguments.serve:
        _serve(logdir)
    return 0


def _serve(logdir: str) -> None:
    """Run TensorBoard until Ctrl-C. Its own message would give an address that does not open our tab."""
    from tensorboard.program import TensorBoard

    board = TensorBoard()
    board.configure(logdir=logdir)
    print(f"TensorBoard is running at {board.launch()}#hstats (press Ctrl-C to quit)", flush=True)
    threading.Event().wait()


def _report(arguments: argparse.Namespace) -> int:
    from lightning_hstats.dashboard.report import write_report

    return write_report(
        arguments.logdir,
        arguments.output,
        arguments.json,
        figures=arguments.figures,
        figure_format=arguments.format,
        figure_width=arguments.width,
        fail_on=arguments.fail_on,
    )


if __name__ == "__main__":
    sys.exit(main())
