"""Tiny Hugging Face models with random weights."""

import torch

from tests.support.models import WORDS, token_batches

_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # sharp predictions, so that layers disagree
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = _GROUPED | {"num_experts_per_tok": 2}

#: The path of the blocks, and the settings.
FAMILIES = {
    "gpt2": ("transformer.h", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "gpt_neox": ("gpt_neox.layers", {}),
    "llama": ("model.layers", _GROUPED),
    "mistral": ("model.layers", _GROUPED),
    "qwen2": ("model.layers", _GROUPED | {"tie_word_embeddings": True}),
    "qwen3": ("model.layers", _GROUPED),
    "gemma2": ("model.layers", _GROUPED | {"final_logit_softcapping": 3.0}),
    "cohere": ("model.layers", _GROUPED | {"logit_scale": 0.25}),
    "granite": ("model.layers", _GROUPED | {"logits_scaling": 4.0}),
    "olmo2": ("model.layers", _GROUPED),
    "phi": ("model.layers", {}),
    "mixtral": ("model.layers", _EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": ("model.layers", _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}),
    "opt": ("model.decoder.layers", {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.3}),
    "bloom": ("transformer.h", {}),
    "falcon": ("transformer.h", {}),
    "mamba": ("backbone.layers", {"state_size": 4}),
}


def family(name="llama", seed=0, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = AutoConfig.for_model(name, **_SIZES | FAMILIES[name][1] | settings)
        return AutoModelForCausalLM.from_config(config).train()


def parts(model):
    """Its blocks, and a function from ids to logits."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner.get_submodule(FAMILIES[inner.config.model_type][0]), lambda ids: model(input_ids=ids).logits


def dict_batches(count, **kwargs):
    return [{"input_ids": ids, "labels": ids.clone()} for ids in token_batches(count, **kwargs)]


def with_lora(model, modules=("q_proj", "down_proj")):
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=2, target_modules=list(modules), init_lora_weights=False))


def with_uneven_norms(model):
    """Or all states after a norm would be equally long, and their norm changes would be rounding."""
    for layer in model.modules():
        if "Norm" in type(layer).__name__ and isinstance(getattr(layer, "weight", None), torch.nn.Parameter):
            layer.weight.data += 0.2 * torch.randn_like(layer.weight)
    return model
