"""``lightning-hstats inspect``: Hugging Face models on a text file."""

import logging
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lightning_hstats.discovery.options import Options
from lightning_hstats.discovery.parts import find_parts
from lightning_hstats.discovery.vocabulary import Vocabulary
from lightning_hstats.errors import SetupError
from lightning_hstats.inspection import texts
from lightning_hstats.inspection.model import inspect_model

MOST_BYTES = 16 << 20


def read_text(path: str) -> str:
    """Return a UTF-8 file's text, or raise `SetupError` with one line."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise SetupError(f"--text {path} is no file.")
    if (size := file.stat().st_size) > MOST_BYTES:
        raise SetupError(f"{path} has {size:,} bytes, and the limit is {MOST_BYTES >> 20} MiB. Pass a part of it.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 (at byte {error.start:,}). Save it with the UTF-8 encoding.") from None
    if "\0" in text:
        raise SetupError(
            f"{path} is not UTF-8 text: it holds zero bytes, as UTF-16 does. Save it with the UTF-8 encoding."
        )
    if not text.strip():
        raise SetupError(f"{path} is empty.")
    return text


def inspect_models(names: Sequence[str], text: str, length: int | None, logdir: str) -> None:
    """Inspect each model, by hub name or folder, into a folder of its own below ``logdir``."""
    if find_spec("transformers") is None:
        raise SetupError("`inspect` needs transformers: pip install transformers.")
    import transformers

    notices: Any = transformers.logging
    notices.set_verbosity_error()  # such as that the text is longer than one row
    notices.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    configs = {name: _loaded(transformers.AutoConfig, name) for name in names}  # a wrong name shows before any work
    taken: Counter[str] = Counter()
    for name, config in configs.items():
        kind: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        elif any(each.endswith("ForMaskedLM") for each in config.architectures or ()):
            kind = transformers.AutoModelForMaskedLM
        tokenizer, model = _loaded(transformers.AutoTokenizer, name), _loaded(kind, name, dtype=torch.float32)
        parts = find_parts(model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), Options())
        rows = texts.rows_of([text], Vocabulary(tokenizer, None), texts.row_length(parts, length))
        taken[label := Path(name).resolve().name] += 1
        folder = f"{logdir}/{label}" + f"-{taken[label]}" * (taken[label] > 1)
        batches = (texts.batch_of(row, parts) for row in tqdm(rows, label, unit="row"))
        inspect_model(model, batches, tokenizer=tokenizer, log_dir=folder, probe=texts.probe_of(rows, parts))


def _loaded(kind: Any, name: str, **settings: Any) -> Any:
    try:
        return kind.from_pretrained(name, **settings)
    except Exception as error:  # the hub's client, the file system and transformers each have errors of their own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise SetupError(
            f"Cannot load the model {name!r}, as a folder or from the Hugging Face hub: {cause:.200}"
        ) from None
