"""Runs with Transformers, PEFT, TRL and Accelerate."""

import peft
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from accelerate import Accelerator
from datasets import Dataset
from torch.utils.data import DataLoader

from benchmarks.held_out.common import Lit, adamw, fit, record, sentences
from benchmarks.held_out.pretrained import (
    SIZE,
    arguments,
    base,
    blocks,
    completions,
    config,
    fresh,
    halves,
    preferences,
    tokenizer,
    train,
)


def run_hf_convolution_hybrid(folder):
    model = fresh("lfm2", num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"], block_multiple_of=16)
    train(folder, model, blocks())


def run_hf_deepseek_latent_attention(folder):
    attention = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    model = fresh(
        "deepseek_v3", num_key_value_heads=4, first_k_dense_replace=1, moe_intermediate_size=16, **attention, **experts
    )
    train(folder, model, blocks())


def run_hf_opt_with_label_smoothing(folder):
    args = arguments(folder, eval_strategy="steps", eval_steps=15, label_smoothing_factor=0.1, warmup_steps=5)
    model = fresh("opt", ffn_dim=64, word_embed_proj_dim=16, layerdrop=0.1, num_hidden_layers=3)
    train(folder, model, blocks(), args, eval_dataset=blocks(8, 200), processing_class=tokenizer())


def run_hf_albert(folder):
    tok = tokenizer()
    data = [tok(f"<s>{s[:70]}</s>") for s in sentences()[:240]]
    model = hf.AutoModelForMaskedLM.from_config(config("albert", embedding_size=16))
    args = arguments(folder, per_device_train_batch_size=8)
    train(folder, model, data, args, data_collator=hf.DataCollatorForLanguageModeling(tok), processing_class=tok)


def run_hf_bart_denoising(folder):
    tok = tokenizer()
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    model = hf.BartForConditionalGeneration(
        hf.BartConfig(vocab_size=SIZE, d_model=32, pad_token_id=0, bos_token_id=1, **sizes)
    )
    data = [{**tok(f"<s><mask>{a}</s>"), "labels": tok.encode(f"<s>{p}{a}</s>")} for p, a in halves()]
    args, collator = arguments(folder, hf.Seq2SeqTrainingArguments), hf.DataCollatorForSeq2Seq(tok, model)
    train(folder, model, data, args, hf.Seq2SeqTrainer, data_collator=collator, processing_class=tok)


def run_dora_with_trainable_tokens(folder):
    tok, model = tokenizer(), base("qwen2")
    tok.add_tokens(["<answer>"])
    model.resize_token_embeddings(len(tok))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, use_dora=True, trainable_token_indices=[SIZE])
    data = []
    for prompt, answer in halves():
        a, b = tok.encode(prompt + "<answer>"), tok.encode(answer + "</s>")
        data.append({"input_ids": a + b, "labels": [-100] * len(a) + b})
    collator = hf.DataCollatorForSeq2Seq(tok, pad_to_multiple_of=8)
    train(folder, peft.get_peft_model(model, lora), data, data_collator=collator, processing_class=tok)


def run_prefix_tuning(folder):
    tok = tokenizer(pad_token="</s>")
    model = peft.get_peft_model(base("gpt2"), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6))
    train(folder, model, completions(tok), data_collator=hf.DataCollatorForSeq2Seq(tok), processing_class=tok)


def run_sft_with_dynamic_token_weights(folder):
    data = Dataset.from_list([{"prompt": p, "completion": a} for p, a in halves()])
    args = arguments(folder, trl.SFTConfig, loss_type="dft", gradient_checkpointing=True, learning_rate=1e-3)
    train(folder, base("gpt2"), data, args, trl.SFTTrainer, processing_class=tokenizer())


def run_ipo_with_lora(folder):
    args = arguments(folder, trl.DPOConfig, loss_type=["ipo"], per_device_train_batch_size=2)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4)
    train(folder, base("qwen2"), preferences(60), args, trl.DPOTrainer, peft_config=lora, processing_class=tokenizer())


def run_simpo_in_lightning(folder):
    tok = tokenizer()
    collate = hf.DataCollatorForSeq2Seq(tok)

    def encode(prompt, answer):
        a, b = tok.encode(prompt), tok.encode(answer + "</s>")
        return {"input_ids": a + b, "labels": [-100] * len(a) + b}

    def loss(model, batch):
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        labels = batch["labels"][:, 1:]
        mean = -F.cross_entropy(logits[:, :-1].mT, labels, reduction="none").sum(1) / (labels != -100).sum(1)
        chosen, rejected = mean.chunk(2)
        return -F.logsigmoid(2 * (chosen - rejected) - 1).mean()

    data = halves(60)
    groups = [data[i : i + 2] for i in range(0, 60, 2)]
    batches = [collate([encode(p, a) for p, a in g] + [encode(p, a.upper()) for p, a in g]) for g in groups]
    fit(folder, Lit(base("qwen2"), loss), batches)


def run_flattened_rows(folder):
    tok, model = tokenizer(), base("qwen2")
    model.config.use_cache = False  # with a cache, the mask would not follow the positions
    data = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in completions(tok)]
    train(folder, model, data, data_collator=hf.DataCollatorWithFlattening(), processing_class=tok)


def run_accelerate_bitfit(folder):
    tok, model, accelerator = tokenizer(), base("gpt2"), Accelerator(cpu=True)
    for name, p in model.named_parameters():
        p.requires_grad = name.endswith("bias")
    optimizer = adamw(model)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 5, 30)
    loader = DataLoader(completions(tok, 60), 4, shuffle=True, collate_fn=hf.DataCollatorForSeq2Seq(tok))
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    with record(model, folder) as recorder:
        for epoch in range(2):
            for index, batch in enumerate(loader):
                recorder.start_batch(batch, epoch=epoch, batch_idx=index)
                loss = model(**batch).loss
                accelerator.backward(loss)
                recorder.before_update(optimizer)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                recorder.end_batch(loss)


def run_hf_distillation_by_reverse_kl(folder):
    teacher = base("qwen2").eval()

    class Distiller(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            student = model(input_ids=inputs["input_ids"]).logits.log_softmax(-1)
            with torch.no_grad():
                target = teacher(input_ids=inputs["input_ids"]).logits.log_softmax(-1)
            return (student.exp() * (student - target)).sum(-1).mean()

    train(folder, fresh("phi"), blocks(), kind=Distiller)


def run_trl_grpo(folder):
    def reward(completions, **others):
        return [float(text.count(" ")) for text in completions]

    args = arguments(folder, trl.GRPOConfig, num_generations=4, max_completion_length=4, learning_rate=5e-4)
    data, tok = Dataset.from_list([{"prompt": p} for p, _ in halves(30)]), tokenizer(padding_side="left")
    train(folder, base("qwen2"), data, args, trl.GRPOTrainer, reward_funcs=reward, processing_class=tok)
