"""A tiny model of any causal or masked family in `transformers`, made by shrinking its default configuration."""

import torch
import transformers
from transformers import AutoConfig, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tests.support.families import with_uneven_norms

VOCABULARY, BLOCKS, MOST_PARAMETERS = 100, 3, 20_000_000
CLASSES = {("causal", name): kind for name, kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
CLASSES |= {("masked", name): kind for name, kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES.items()}

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd dim emb_dim embedding_size embed_dim word_embed_proj_dim attention_hidden_size "
    "lru_width input_embedding_size output_embedding_size true_hidden_size intra_bottleneck_size",
    48: "intermediate_size ffn_dim d_inner n_inner dff hidden_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "shared_intermediate_size intermediate_size_mlp dim_ff dense_intermediate_size",
    BLOCKS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads num_experts_per_tok moe_topk moe_k",
    16: "head_dim d_head kv_channels v_head_dim moe_intermediate_size shared_expert_intermediate_size kv_lora_rank "
    "q_lora_rank global_head_dim mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim mamba_d_state state_size ssm_state_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_OF_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()} | {"n_shared_experts": 1}


def _shrunk(config, fill):
    """The arguments of a smaller configuration without dropout. With `fill`, sizes that are None are set too."""
    settings, depth = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            settings[name] = value.to_dict() | _shrunk(value, fill)
        elif name in _SIZE_OF and (type(value) is int or (value is None and fill)):
            settings[name] = _SIZE_OF[name]
        elif "drop" in name and type(value) is float:
            settings[name] = 0.0
        elif name.endswith(("token_id", "token_index")) and value is not None:
            settings[name] = 0 if name.startswith("pad") else 1
        elif isinstance(value, list | tuple) and len(value) == depth:
            settings[name] = [*value[: BLOCKS - 1], value[-1]]
        elif name == "use_cache":
            settings[name] = False
    if "qk_rope_head_dim" in settings and fill:
        settings["head_dim"] = 8
    return settings | {name: size for name, size in _OF_MAMBA.items() if name in vars(config) and fill}


def tiny(kind, name, fill):
    """Raises where the family cannot be made small in this way."""
    settings = _shrunk(AutoConfig.for_model(name), fill)
    config, model_class = AutoConfig.for_model(name, **settings), getattr(transformers, CLASSES[kind, name])
    if kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if model_class.config_class is not type(config):
        config = config.get_text_config()
    with torch.device("meta"):
        if (size := sum(p.numel() for p in model_class(config).parameters())) > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return with_uneven_norms(model_class(config)).train()


def batch(kind):
    ids = torch.randint(5, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
    if kind == "causal":
        return {"input_ids": ids, "labels": ids.clone()}
    hidden = torch.arange(12).expand(2, -1) % 3 == 1
    return {"input_ids": ids.masked_fill(hidden, 4), "labels": ids.masked_fill(~hidden, -100)}
