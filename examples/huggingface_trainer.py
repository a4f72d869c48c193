"""A small Llama under the Hugging Face Trainer. Needs `pip install '.[huggingface]'`.

python examples/huggingface_trainer.py --logdir runs/huggingface
torchrun --nproc-per-node 2 examples/huggingface_trainer.py --logdir runs/huggingface
"""

import argparse

from hand_written_gpt import Bytes, loaders
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from lightning_hstats.huggingface import HStatsCallback

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--logdir", default="runs/huggingface")
args = parser.parse_args()

set_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
training, held_out = ([{"input_ids": ids, "labels": ids} for ids, _ in loader.dataset] for loader in loaders())
every = min(args.steps, 100)
trainer = Trainer(
    LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)),
    TrainingArguments(args.logdir, max_steps=args.steps, learning_rate=2e-3, eval_strategy="steps", eval_steps=every),
    train_dataset=training,
    eval_dataset=held_out,
    callbacks=[HStatsCallback(tokenizer=Bytes())],
)
trainer.train()
