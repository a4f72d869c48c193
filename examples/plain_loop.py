"""`watch` in a plain PyTorch loop, with validation.

python examples/plain_loop.py --logdir runs/plain
"""

import argparse
from itertools import islice

import torch
import torch.nn.functional as F
from hand_written_gpt import GPT, loaders

from lightning_hstats import watch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--logdir", default="runs/plain", help="a path, or an fsspec URL such as s3://bucket/run")
args = parser.parse_args()

torch.manual_seed(0)
model, (training, held_out) = GPT(), loaders()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

with watch(model, log_dir=args.logdir):  # without `with`, it closes when the process exits
    for ids, targets in islice(training, args.steps):
        loss = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        losses = [F.cross_entropy(model(ids).flatten(0, 1), targets.flatten()) for ids, targets in held_out]
    print(f"validation loss: {torch.stack(losses).mean():.3f}")
