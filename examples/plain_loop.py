"""`Recorder` in a plain PyTorch loop, with validation.

python examples/plain_loop.py --logdir runs/plain
"""

import argparse
from itertools import islice

import torch
import torch.nn.functional as F
from hand_written_gpt import GPT, loaders

from lightning_hstats import Recorder

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--logdir", default="runs/plain", help="a path, or an fsspec URL such as s3://bucket/run")
args = parser.parse_args()

torch.manual_seed(0)
model, (training, held_out) = GPT(), loaders()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

with Recorder(model, log_dir=args.logdir) as recorder:
    for index, (ids, targets) in enumerate(islice(training, args.steps)):
        recorder.start_batch((ids, targets), batch_idx=index)
        loss = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        loss.backward()
        recorder.before_update(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        recorder.end_batch(loss)

    with recorder.evaluation(), torch.no_grad():
        for ids, targets in held_out:
            recorder.start_batch((ids, targets))
            model(ids)
            recorder.end_batch()
