"""Parts that cost less than the noise between two runs. Each is timed inside a run, as a share of that run."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from time import perf_counter
from unittest.mock import patch

from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.cost.scaling import fit
from benchmarks.cost.workloads import LARGE, SMALL
from lightning_hstats import Checks, DataLoss, HStats, JumpNorms, LayerJSD, PositionLoss, Rewind, SpikeAlerts
from lightning_hstats.health.checks.reviewer import Reviewer
from lightning_hstats.health.recovery.rewinder import Rewinder
from lightning_hstats.health.signals.store import SignalStore
from lightning_hstats.health.signals.weights import Weights
from lightning_hstats.kernels.choice import PassMeter
from lightning_hstats.model.capture import example
from lightning_hstats.model.capture.batch import BatchCapture
from lightning_hstats.model.capture.gradients import GradientNorms
from lightning_hstats.model.capture.losses.reader import Scorer
from lightning_hstats.model.capture.pass_tokens import TokenFinder
from lightning_hstats.model.probe import isolation
from lightning_hstats.model.probe.readout import Readout
from lightning_hstats.model.probe.runner import Runner
from lightning_hstats.recorder.alerting import Alerting

PERIOD = 50  # steps; the first holds the start-up, and is left out


def share(size, steps, callback, seconds):
    """Return what ``seconds()`` gains after the first period, over the rest of that time."""
    marks = []
    fit(
        size, steps, callback, LambdaCallback(on_train_batch_start=lambda *_: marks.append((seconds(), perf_counter())))
    )
    spent, passed = (late - early for early, late in zip(marks[PERIOD], marks[-1], strict=True))
    return spent / (passed - spent)


def steps_for(periods, scale):
    return (1 + max(1, periods // scale)) * PERIOD + 1


def of_stability(scale):
    def own(monitors):
        callback = HStats(monitors)

        def seconds():
            return callback._run.engine._run.capture.stopwatch.seconds

        return share(SMALL, steps_for(8, scale), callback, seconds)

    whole, without = own(None), own([JumpNorms(), PositionLoss(), DataLoss(), LayerJSD(), SpikeAlerts(), Checks()])
    print(f"0.9M parameters, on the training thread: HStats() {whole:.2%}, without Stability {without:.2%}")


def of_transaction(scale):
    """The passes inside a transaction are slower too, so they are timed with one and without."""

    def passes(transaction):
        spent = []

        @contextmanager
        def timed(*arguments, **keywords):
            start = perf_counter()
            with transaction(*arguments, **keywords):
                yield
            spent.append(perf_counter() - start)

        with patch.object(isolation, "transaction", timed):
            return share(SMALL, steps_for(4, scale), HStats(), lambda: sum(spent))

    undone, bare = passes(isolation.transaction), passes(lambda *_, **__: nullcontext())
    print(f"0.9M parameters, extra passes: {undone:.2%} as transactions, {bare:.2%} bare")


PARTS = {
    "each block's norms and distances": [(PassMeter, "add"), (PassMeter, "result")],
    "gradient norms": [(GradientNorms, "squares")],
    "weight norms and updates": [
        (Weights, name) for name in ("remember", "update_squares", "squares", "norms_before_update")
    ],
    "reading tokens and losses": [(TokenFinder, "read"), (BatchCapture, "before_backward")],
    "extra passes": [(Runner, "run"), (Readout, "read")],
    "histograms, curves and signals": [(kind, "flush") for kind in (JumpNorms, PositionLoss, DataLoss, SignalStore)],
    "judging": [(Alerting, "judge")],
}
OF_CHECKS = [
    *((Reviewer, name) for name in ("observe", "before_backward", "before_update", "end_step", "review")),
    *((BatchCapture, "_new_example"), (Scorer, "add"), (example, "_singled_out")),  # what its examples cost
]


def of_parts(title, size, steps):
    """Where the time goes after the first step, as shares of the time that is left for training."""
    callback, marks = HStats(), []
    timed = PARTS | {"Checks, within those": OF_CHECKS}
    spent = {name: [] for name in timed}

    def mark(*_):
        run = callback._run.engine._run
        ours = run.capture.stopwatch.seconds + run.outputs.busy_seconds
        seconds = {name: sum(each) for name, each in spent.items()} | {"writing": run.outputs.busy_seconds}
        seconds["the rest"] = ours - sum(seconds[name] for name in (*PARTS, "writing"))
        marks.append(seconds | {"in all": ours, "training": perf_counter() - ours})

    with ExitStack() as stack:
        for name, methods in timed.items():
            stack.enter_context(timing(methods, spent[name]))
        fit(size, steps + 2, callback, LambdaCallback(on_train_batch_start=mark))
    seconds = {name: marks[-1][name] - marks[1][name] for name in marks[0]}
    training = seconds.pop("training")
    print(f"\n{title}, {steps} steps of {training / steps * 1000:.0f} ms:")
    print("\n".join(f"| {name} | {each / training:.2%} |" for name, each in seconds.items()), flush=True)


def of_rewind(scale):
    spent = []
    with timing([(Rewinder, name) for name in ("start_step", "before_update", "end_step", "act")], spent):
        found = share(LARGE, steps_for(3, scale), HStats(recovery=Rewind()), lambda: sum(spent))
    print(f"10.9M parameters: Rewind() {found:.2%}")


@contextmanager
def timing(methods, spent):
    """Add to ``spent`` the seconds of each call of ``methods``, which are pairs of an owner and a name."""

    def timed(method):
        @wraps(method)
        def call(*arguments, **keywords):
            start = perf_counter()
            result = method(*arguments, **keywords)
            spent.append(perf_counter() - start)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield
