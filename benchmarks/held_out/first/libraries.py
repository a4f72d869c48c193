"""Runs with Transformers, PEFT, TRL and Accelerate."""

import peft
import torch
import transformers as hf
import trl
from accelerate import Accelerator
from datasets import Dataset
from torch.utils.data import DataLoader

from benchmarks.held_out.common import Lit, adamw, fit, loop, record, sentences
from benchmarks.held_out.pretrained import (
    CHATML,
    SIZE,
    arguments,
    base,
    blocks,
    completions,
    config,
    fresh,
    halves,
    packed,
    preferences,
    tokenizer,
    train,
)


def run_hf_mamba(folder):
    model = hf.MambaForCausalLM(hf.MambaConfig(vocab_size=SIZE, hidden_size=32, state_size=4, num_hidden_layers=2))
    train(folder, model, blocks())


def run_hf_mixtral(folder):
    train(folder, fresh("mixtral", num_local_experts=4, output_router_logits=True, sliding_window=8), blocks())


def run_hf_gemma2_with_evaluation(folder):
    args = arguments(folder, eval_strategy="steps", eval_steps=15, warmup_steps=5, lr_scheduler_type="cosine")
    model = fresh("gemma2", head_dim=8, sliding_window=8, query_pre_attn_scalar=8)
    train(folder, model, blocks(), args, eval_dataset=blocks(8, 200), processing_class=tokenizer())


def run_hf_bert(folder):
    tok = tokenizer()
    data = [tok(f"<s>{s[:70]}</s>") for s in sentences()[:240]]
    model, collator = hf.AutoModelForMaskedLM.from_config(config("bert")), hf.DataCollatorForLanguageModeling(tok)
    args = arguments(folder, per_device_train_batch_size=8)
    train(folder, model, data, args, data_collator=collator, processing_class=tok)


def run_hf_t5_with_adafactor(folder):
    tok = tokenizer()
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=SIZE, decoder_start_token_id=0, eos_token_id=2, **sizes)
    )
    data = [{**tok(p + "</s>"), "labels": tok.encode(a + "</s>")} for p, a in halves()]
    args = arguments(folder, hf.Seq2SeqTrainingArguments, optim="adafactor", learning_rate=1e-2)
    collator = hf.DataCollatorForSeq2Seq(tok, model)
    train(folder, model, data, args, hf.Seq2SeqTrainer, data_collator=collator, processing_class=tok)


def run_lora_left_padded(folder):
    tok = tokenizer(pad_token="</s>", padding_side="left")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.05, target_modules="all-linear")
    model, args = peft.get_peft_model(base("llama"), lora), arguments(folder, gradient_checkpointing=True)
    train(folder, model, completions(tok), args, data_collator=hf.DataCollatorForSeq2Seq(tok), processing_class=tok)


def run_prompt_tuning(folder):
    tok = tokenizer()
    model = peft.get_peft_model(base("gpt2"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6))
    train(folder, model, completions(tok), data_collator=hf.DataCollatorForSeq2Seq(tok), processing_class=tok)


def run_sft_chat_with_added_tokens(folder):
    tok, model = tokenizer(), base("llama")
    tok.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tok.chat_template = CHATML
    model.resize_token_embeddings(len(tok), pad_to_multiple_of=16)
    chats = [[{"role": "user", "content": p}, {"role": "assistant", "content": a}] for p, a in halves()]
    args = arguments(folder, trl.SFTConfig, assistant_only_loss=True, neftune_noise_alpha=5)
    train(folder, model, Dataset.from_dict({"messages": chats}), args, trl.SFTTrainer, processing_class=tok)


def run_dpo(folder):
    args = arguments(folder, trl.DPOConfig, learning_rate=5e-4, per_device_train_batch_size=2)
    reference = base("llama")
    train(
        folder, base("llama"), preferences(60), args, trl.DPOTrainer, ref_model=reference, processing_class=tokenizer()
    )


def run_reward_model(folder):
    model = hf.AutoModelForSequenceClassification.from_config(config("llama", num_labels=1))
    model.model.load_state_dict(base("llama").model.state_dict())
    args = arguments(folder, trl.RewardConfig, learning_rate=5e-4, per_device_train_batch_size=2)
    train(folder, model, preferences(60), args, trl.RewardTrainer, processing_class=tokenizer())


def run_ia3_in_lightning(folder):
    tok = tokenizer()
    model = peft.get_peft_model(base("gpt2"), peft.IA3Config(task_type="CAUSAL_LM", fan_in_fan_out=True))
    batches = list(DataLoader(completions(tok, 128), 4, collate_fn=hf.DataCollatorForSeq2Seq(tok)))
    module = Lit(model.train(), lambda model, batch: model(**batch).loss)
    module.tokenizer = tok
    fit(folder, module, batches[:30], batches[30:])


def run_accelerate_neox(folder):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), fresh("gpt_neox")
    loader = DataLoader(blocks(240), 4, shuffle=True, collate_fn=hf.default_data_collator)
    model, optimizer, loader = accelerator.prepare(model, adamw(model), loader)
    with record(model, folder) as recorder:
        for index, batch in enumerate(loader):
            recorder.start_batch(batch, epoch=0, batch_idx=index)
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                recorder.before_update(optimizer)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            recorder.end_batch(loss)


def run_hf_llava(folder):
    vision = hf.CLIPVisionConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    model = hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(vision_config=vision, text_config=config("llama"), image_token_index=3, image_seq_length=4)
    )
    language = base("llama")
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    model.model.vision_tower.requires_grad_(False)
    pictures = torch.randn(SIZE, 3, 8, 8)  # one for each first token
    data = [
        {"input_ids": [1, 3, 3, 3, 3, *row], "labels": [-100] * 5 + row, "pixel_values": pictures[row[0]]}
        for row in packed()[:120].tolist()
    ]
    train(folder, model, data)


def run_grpo_by_hand(folder):
    policy, reference = base("llama"), base("llama").eval()

    def log_probs(model, ids):
        return model(input_ids=ids).logits[:, 7:-1].log_softmax(-1).gather(-1, ids[:, 8:, None])[..., 0]

    def rollouts():
        for prompts in packed()[:60, :8].split(2):
            ids = prompts.repeat_interleave(4, 0)
            with torch.no_grad():
                for _ in range(4):
                    ids = torch.cat([ids, policy(input_ids=ids).logits[:, -1].softmax(-1).multinomial(1)], 1)
            reward = (ids[:, 8:] >= 260).float().mean(1).view(2, 4)  # merged tokens are better than single bytes
            advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
            yield {"input_ids": ids, "advantages": advantage.view(-1, 1)}

    def loss(model, batch):
        new = log_probs(model, batch["input_ids"])
        with torch.no_grad():
            old = log_probs(reference, batch["input_ids"])
        divergence = (old - new).exp() - (old - new) - 1
        return (0.04 * divergence - (new - new.detach()).exp() * batch["advantages"]).mean()

    loop(folder, policy, rollouts(), loss, adamw(policy, 5e-4))
