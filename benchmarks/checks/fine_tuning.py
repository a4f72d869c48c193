"""Fine-tunes of a small pretrained model, each with a mistake and corrected."""

import torch

from benchmarks.checks.equalities import twins
from benchmarks.checks.parts import WORDS, hugging_face, labelled, loop, pretrained, text, trainer


def adapted(model, **settings):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **settings))


@twins("checkpoint_incomplete", 0)
def norms_unfrozen_beside_an_adapter(folder, wrong):
    model = adapted(pretrained(), modules_to_save=None if wrong else ["input_layernorm"])
    for name, parameter in model.named_parameters() if wrong else ():
        parameter.requires_grad |= "input_layernorm" in name
    trainer(folder, model, list(map(labelled, text(2))))


@twins("frozen_random_weights", 0)
def base_weights_with_another_prefix(folder, wrong):
    model, prefix = hugging_face(), "module." if wrong else ""
    model.load_state_dict({prefix + name: each for name, each in pretrained().state_dict().items()}, strict=False)
    loop(folder, adapted(model), list(map(labelled, text(2))))


@twins("untrained_tokens")
def added_tokens_stay_frozen(folder, wrong):
    model = pretrained()
    model.resize_token_embeddings(WORDS + 2)
    model = adapted(model, modules_to_save=None if wrong else ["embed_tokens", "lm_head"])
    trainer(folder, model, [labelled(ids.index_fill(1, torch.tensor([10]), WORDS + 1)) for ids in text(2)])
