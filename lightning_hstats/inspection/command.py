"""``lightning-hstats inspect``: Hugging Face models on a text file."""

import json
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from tqdm import tqdm

from lightning_hstats.errors import SetupError
from lightning_hstats.inspection import texts
from lightning_hstats.inspection.model import inspect_model
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.parts import find_parts
from lightning_hstats.model.discovery.vocabulary import Vocabulary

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
    bases = {name: _base_of(name) for name in names}
    # A wrong name shows before any work.
    configs = {name: _loaded(transformers.AutoConfig, base) for name, base in bases.items()}
    tokenizers = {name: _tokenizer(name, base) for name, base in bases.items()}
    taken: Counter[str] = Counter()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"HStats: {message}", sys.stderr)
        for name, base in bases.items():
            taken[label := Path(name).resolve().name] += 1
            folder = f"{logdir}/{label}" + f"-{taken[label]}" * (taken[label] > 1)
            _inspect(_model(name, base, configs[name]), tokenizers[name], text, length, folder)


def _inspect(model: nn.Module, tokenizer: Any, text: str, length: int | None, folder: str) -> None:
    parts = find_parts(model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), Options())
    rows = texts.rows_of([text], Vocabulary(tokenizer, None), texts.row_length(parts, length))
    batches = (texts.batch_of(row, parts) for row in tqdm(rows, Path(folder).name, unit="row"))
    inspect_model(model, batches, tokenizer=tokenizer, log_dir=folder, probe=texts.probe_of(rows, parts))


def _base_of(name: str) -> str:
    """Return the model that a PEFT adapter was trained on, or ``name`` if it is a whole model."""
    from transformers.utils.peft_utils import find_adapter_config_file

    with _loading(name):
        if (file := find_adapter_config_file(name)) is None or (Path(name) / "config.json").is_file():
            return name
        if find_spec("peft") is None:
            raise ImportError("it is an adapter, which needs `pip install peft`.")
        if not (base := json.loads(Path(file).read_bytes()).get("base_model_name_or_path")):
            raise ValueError("its adapter_config.json has no `base_model_name_or_path`.")
        return str(base)


def _tokenizer(name: str, base: str) -> Any:
    """Return the model's tokenizer. An adapter may have one of its own, with added tokens."""
    from transformers import AutoTokenizer

    tokenizer = _loaded(AutoTokenizer, name if (Path(name) / "tokenizer_config.json").is_file() else base)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # without its files, transformers makes an empty one
        raise SetupError(f"The model {name!r} has no tokenizer. Add it with `tokenizer.save_pretrained({name!r})`.")
    return tokenizer


def _model(name: str, base: str, config: Any) -> nn.Module:
    import transformers

    kind: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif any(each.endswith("ForMaskedLM") for each in config.architectures or ()):
        kind = transformers.AutoModelForMaskedLM
    model, loading = _loaded(kind, base, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(loading["missing_keys"]):  # transformers fills them at random
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise SetupError(f"The model {base!r} is no whole language model: its files lack `{missing[0]}`{more}.")
    if name != base:
        from peft import PeftModel

        with _loading(name):
            model = PeftModel.from_pretrained(model, name)
    return cast(nn.Module, model)


def _loaded(kind: Any, name: str, **settings: Any) -> Any:
    with _loading(name):
        return kind.from_pretrained(name, **settings)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, the file system and transformers each have errors of their own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise SetupError(
            f"Cannot load the model {name!r}, as a folder or from the Hugging Face hub: {cause:.200}"
        ) from None
