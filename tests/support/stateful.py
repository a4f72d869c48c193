"""Layers that change themselves in `forward`, each in its own way, and whose output depends on that state."""

import itertools
import random
from collections import deque

import numpy as np
import torch
from torch import nn

from tests.support.models import GPT

KINDS = {}


def kind(**attributes):
    """Registers a function of the layer and its input. Each attribute is made by calling its value."""

    def register(function):
        KINDS[function.__name__] = attributes, function
        return function

    return register


class Helper:
    def __init__(self):
        self.inner = {"calls": [0]}


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0


class Stateful(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.gain = name, nn.Parameter(torch.ones(16))
        self.register_buffer("load", torch.zeros(16))
        for attribute, make in KINDS[name][0].items():
            setattr(self, attribute, make())

    def forward(self, x):
        return KINDS[self.name][1](self, x) * self.gain


def by(x, count):
    return x * (1 + 0.01 * count)


@kind(calls=int)
def counter(self, x):
    self.calls += 1
    return by(x, self.calls)


@kind()
def router_counts(self, x):
    self.load += torch.bincount(x.argmax(-1).flatten(), minlength=16)
    return x - 1e-3 * self.load


@kind()
def rebound_buffer(self, x):
    self.load = self.load + 1
    return by(x, self.load)


@kind()
def buffer_through_numpy(self, x):
    self.load.numpy()[:] += 1
    return by(x, self.load.clone())


@kind()
def weight_in_eval(self, x):
    if not self.training:
        self.gain.div_(2)
    return x


@kind()
def weight_through_data(self, x):
    if not self.training:
        self.gain.data = self.gain.data * 2
    return x


@kind()
def frozen_in_eval(self, x):
    self.gain.requires_grad_(self.gain.requires_grad and self.training)
    return x


@kind(helper=Helper)
def helper_object(self, x):
    self.helper.inner["calls"][0] += 1
    return by(x, self.helper.inner["calls"][0])


@kind(helper=Slotted)
def slots(self, x):
    self.helper.calls += 1
    return by(x, self.helper.calls)


@kind(seen=list, recent=lambda: deque(maxlen=50), sizes=set)
def containers(self, x):
    self.seen.append(1), self.recent.append(1), self.sizes.add(x.shape)
    return by(x, len(self.seen) + len(self.recent) + len(self.sizes))


@kind(ticks=itertools.count)
def iterator(self, x):
    return by(x, next(self.ticks))


@kind(table=lambda: np.zeros(2))
def array(self, x):
    self.table += 1
    return by(x, float(self.table[0]))


@kind(own=lambda: torch.Generator().manual_seed(1), rng=lambda: np.random.default_rng(1), py=lambda: random.Random(1))
def generators(self, x):
    return by(x, float(torch.rand((), generator=self.own)) + self.rng.random() + self.py.random())


@kind()
def new_attribute(self, x):
    self.shortest = min(getattr(self, "shortest", 99), x.shape[1])
    return by(x, self.shortest)


@kind(memory=lambda: None)
def memory(self, x):
    joined = x if self.memory is None else torch.cat([self.memory, x], 1)
    self.memory = x.detach()[:, -8:]
    return x + 0.1 * joined[:, :1]


def _observer():
    from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

    return FakeQuantize(MovingAveragePerChannelMinMaxObserver, 0, 255, ch_axis=2, qscheme=torch.per_channel_affine)


@kind(quantize=_observer)
def observer(self, x):
    return self.quantize(x)


def stateful_gpt(names):
    """A GPT with those layers spread over its blocks."""
    model = GPT()
    for index, name in enumerate(names):
        block = model.blocks[index % 3]
        block.norm_2 = nn.Sequential(block.norm_2, Stateful(name))
    return model
