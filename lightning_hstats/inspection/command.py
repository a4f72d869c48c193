"""``lightning-hstats inspect``: Hugging Face models on a text file."""

import logging
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.inspection import loading
from lightning_hstats.inspection.series import CheckpointSeries
from lightning_hstats.inspection.sources import PlannedRun, plan_runs

MOST_BYTES = 16 << 20


def read_text(path: str) -> str:
    """Return a UTF-8 file's text, or raise `SetupError` with one line."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise SetupError(f"--text {path} is not a file.")
    if (size := file.stat().st_size) > MOST_BYTES:
        raise SetupError(f"{path} has {size:,} bytes, and the limit is {MOST_BYTES >> 20} MiB. Pass a part of it.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 (at byte {error.start:,}). Save it with the UTF-8 encoding.") from None
    if "\0" in text:
        raise SetupError(
            f"{path} is not UTF-8 text: it contains null bytes, as UTF-16 does. Save it with the UTF-8 encoding."
        )
    if not text.strip():
        raise SetupError(f"{path} is empty.")
    return text


def inspect_models(names: Sequence[str], text: str, length: int | None, logdir: str, *, separate: bool = False) -> None:
    """Inspect each model, or each series of checkpoints, into a folder of its own below ``logdir``."""
    if find_spec("transformers") is None:
        raise SetupError("`inspect` needs transformers: pip install transformers.")
    import transformers

    notices: Any = transformers.logging
    notices.set_verbosity_error()  # such as that the text is longer than one row
    notices.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    runs = plan_runs(names, separate=separate)
    # A wrong name shows before any work.
    for run in runs:
        for source in run.by_step.values():
            loading.config_of(source)
    tokenizers = [loading.load_tokenizer(list(run.by_step.values()), run.folder) for run in runs]
    taken: Counter[str] = Counter()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"HStats: {message}", sys.stderr)
        for run, tokenizer in zip(runs, tokenizers, strict=True):
            if run.left_out is not None:
                warn(
                    f"The model in {run.left_out} itself is skipped, because its step is not known. To include it, "
                    "use `--separate`."
                )
            taken[run.label] += 1
            label = run.label if taken[run.label] == 1 else f"{run.label}-{taken[run.label]}"
            _inspect(run, label, tokenizer, text, length, f"{logdir}/{label}")


def _inspect(run: PlannedRun, label: str, tokenizer: Any, text: str, length: int | None, folder: str) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    series = CheckpointSeries(tokenizer=tokenizer, log_dir=folder, length=length)
    for step, source in sorted(run.by_step.items()):
        name = f"{label}, step {step:,}" if len(run.by_step) > 1 else label
        series.inspect(step, loading.model_of(source).to(device), text, progress=partial(tqdm, desc=name, unit="row"))
        series.release()
