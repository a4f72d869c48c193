"""Loads Hugging Face models, and refuses in one line what transformers cannot load or would make up."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from lightning_hstats.errors import SetupError
from lightning_hstats.inspection.sources import ModelSource


def config_of(source: ModelSource) -> Any:
    """Return a model's configuration, or that of an adapter's base model."""
    from transformers import AutoConfig

    return _loaded(AutoConfig, _base_of(source))


def load_tokenizer(models: Sequence[ModelSource], folder: ModelSource | None) -> Any:
    """Return the one tokenizer of a run. An adapter may have its own, and checkpoints may leave it to their folder."""
    from transformers import AutoTokenizer

    places = [*models, folder] if folder else list(models)
    own = [place for place in places if (Path(place.name) / "tokenizer_config.json").is_file()]
    tokenizer = _loaded(AutoTokenizer, own[0] if own else _base_of(models[0]))
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # without its files, transformers makes an empty one
        name = str(places[-1])
        raise SetupError(f"The model {name!r} has no tokenizer. Add it with `tokenizer.save_pretrained({name!r})`.")
    return tokenizer


def model_of(source: ModelSource) -> nn.Module:
    """Load a model in float32, with its adapter if it is one."""
    import transformers

    base, config = _base_of(source), config_of(source)
    kind: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif any(each.endswith("ForMaskedLM") for each in config.architectures or ()):
        kind = transformers.AutoModelForMaskedLM
    model, details = _loaded(kind, base, dtype=torch.float32, output_loading_info=True)
    missing = sorted(details["missing_keys"])
    if missing:  # transformers fills them at random
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise SetupError(
            f"The model {str(base)!r} is not a complete language model: its files lack `{missing[0]}`{more}."
        )
    if source != base:
        from peft import PeftModel

        with _loading(source):
            model = PeftModel.from_pretrained(model, source.name, revision=source.revision)
    return cast(nn.Module, model)


def _base_of(source: ModelSource) -> ModelSource:
    """Return the model that a PEFT adapter was trained on, or ``source`` if it is a whole model."""
    from transformers.utils.peft_utils import find_adapter_config_file

    with _loading(source):
        file = find_adapter_config_file(source.name, revision=source.revision)
        if file is None or (Path(source.name) / "config.json").is_file():
            return source
        if find_spec("peft") is None:
            raise ImportError("it is an adapter, which needs `pip install peft`.")
        config = json.loads(Path(file).read_bytes())
        if not config.get("base_model_name_or_path"):
            raise ValueError("its adapter_config.json has no `base_model_name_or_path`.")
        return ModelSource(str(config["base_model_name_or_path"]), config.get("revision"))


def _loaded(kind: Any, source: ModelSource, **settings: Any) -> Any:
    with _loading(source):
        return kind.from_pretrained(source.name, revision=source.revision, **settings)


@contextmanager
def _loading(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, the file system and transformers each have errors of their own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise SetupError(
            f"Cannot load the model {str(source)!r}, as a folder or from the Hugging Face hub: {cause:.200}"
        ) from None
