"""Other detectors, from their own packages and with their defaults, fed a run's recorded loss and gradient norm."""

import torch
from lightning.fabric.utilities.spike import SpikeDetection
from olmo_core.train.callbacks import StabilityMonitorCallback
from zclip import ZClip


def lightning(losses, _grad_norms):
    """Its hook ends the run at the first spike, so this calls the rule and the update that the hook does."""
    detector = SpikeDetection()
    for step, loss in enumerate(torch.tensor(losses)):
        spike = step >= detector.warmup and detector._is_spike(loss)
        if not spike:
            detector._update_stats(loss)
        yield spike


def olmo_core(losses, grad_norms):
    monitor = StabilityMonitorCallback()
    for step, (loss, norm) in enumerate(zip(losses, grad_norms, strict=True)):
        monitor.pre_log_metrics(step, {monitor.loss_metric_name: loss, monitor.grad_norm_metric_name: norm})
        yield monitor._spike_history[-1]


def zclip(_losses, grad_norms):
    """An alarm is a step that it would clip adaptively."""
    clipper, model = ZClip(), torch.nn.Linear(1, 1, bias=False)
    for norm in grad_norms:
        model.weight.grad = torch.tensor([[norm]])
        yield clipper.initialized and clipper._compute_clip_val(norm) is not None
        clipper.step(model)


PEERS = {"Lightning SpikeDetection": lightning, "OLMo-core StabilityMonitor": olmo_core, "ZClip": zclip}
