"""`Recorder` in a Fabric loop, with gradient accumulation. Fabric's loggers get the scalars too.

python examples/fabric_loop.py --logdir runs/fabric --devices 2
"""

import argparse
from itertools import islice

import lightning as L
import torch
import torch.nn.functional as F
from hand_written_gpt import GPT, loaders
from lightning.fabric.loggers import CSVLogger

from lightning_hstats import Recorder

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--logdir", default="runs/fabric")
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()

fabric = L.Fabric(devices=args.devices, loggers=CSVLogger(args.logdir))
fabric.launch()
torch.manual_seed(0)
model = GPT()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=2e-3))
training = fabric.setup_dataloaders(loaders(batch_size=8)[0])

with Recorder(model, log_dir=args.logdir, loggers=fabric.loggers) as recorder:
    for index, (ids, targets) in enumerate(islice(training, 2 * args.steps)):
        accumulating = index % 2 == 0
        recorder.start_batch((ids, targets), batch_idx=index)
        loss = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        fabric.backward(loss / 2)
        if not accumulating:
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
        recorder.end_batch(loss, accumulating=accumulating)
        if recorder.should_stop:
            break
fabric.logger.finalize("success")
