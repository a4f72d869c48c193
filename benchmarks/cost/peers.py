"""Other ways to watch a run, each as a Lightning callback. All write every 50 steps, as HStats does."""

from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import lightning as L
import torch

EVERY = 50
STATISTICS = {
    "norm": lambda states: states.norm(dim=-1),
    "distance": lambda states: (states[:, 1:] - states[:, :-1]).norm(dim=-1),
    "norm_change": lambda states: states.norm(dim=-1).diff().abs(),
}


class Hook(L.Callback):
    """What people write: keep every block's values, and hand them to `add_histogram`."""

    def on_train_start(self, trainer, module):
        self.values = defaultdict(list)
        for index, block in enumerate(module.model.blocks):
            block.register_forward_hook(lambda _block, _args, output, index=index: self.keep(index, output.detach()))

    def keep(self, index, states):
        for name, statistic in STATISTICS.items():
            self.values[f"{name}/{index}"].append(statistic(states).flatten().cpu())

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % EVERY == 0:
            for tag in list(self.values):
                trainer.logger.experiment.add_histogram(tag, torch.cat(self.values.pop(tag)), trainer.global_step)


class TorchModuleMonitor(L.Callback):
    """Set to the blocks' norms, distances and norm changes, and the gradient norms, on every step."""

    def on_train_start(self, trainer, module):
        from torch_module_monitor import ModuleMonitor

        self.monitor = ModuleMonitor(monitor_step_fn=lambda step: True)
        self.monitor.set_module(module.model)
        for name, statistic in STATISTICS.items():
            self.monitor.add_activation_metric(name, statistic, metric_regex=r"(.*\.)?(blocks|h)\.\d+$")
        self.monitor.add_gradient_metric("norm", torch.norm)

    def on_train_batch_start(self, trainer, *_):
        self.monitor.begin_step(trainer.global_step)

    def on_before_optimizer_step(self, *_):
        self.monitor.monitor_gradients()

    def on_train_batch_end(self, trainer, *_):
        self.monitor.end_step()
        if trainer.global_step % EVERY == 0:
            metrics = self.monitor.get_step_metrics()
            assert any("distance" in tag for tag in metrics)
            trainer.logger.log_metrics(metrics, trainer.global_step)


class TrainScope(L.Callback):
    """With its defaults, which record more."""

    def on_train_start(self, trainer, module):
        import trainscope
        from trainscope.core.config import TrainScopeConfig

        config = TrainScopeConfig(run_dir=trainer.default_root_dir)
        self.scope = trainscope.TrainScope(module.model, trainer.optimizers[0], config=config).attach()

    def on_before_backward(self, trainer, module, loss):
        self.loss = loss

    def on_before_optimizer_step(self, trainer, *_):
        self.scope.step(self.loss.item(), batch_index=trainer.global_step)

    def on_train_end(self, *_):
        self.scope.detach()


class GAPMonitor(L.Callback):
    """OLMo-core's own hooks and statistics, with its defaults. Its trainer is stood in for by a dict of metrics."""

    def __init__(self):
        from olmo_core.train.callbacks import GAPMonitorCallback
        from olmo_core.train.train_module import TransformerTrainModule

        self.monitor, self.metrics = GAPMonitorCallback(), {}
        self.monitor.trainer = SimpleNamespace(
            train_module=Mock(spec=TransformerTrainModule),
            global_step=0,
            record_metric=lambda name, value, **_: self.metrics.update({name: value}),
        )

    def on_train_start(self, trainer, module):
        self.monitor.trainer.train_module.model = module.model
        self.monitor.pre_train()

    def on_train_batch_start(self, trainer, module, batch, _index):
        self.monitor.pre_step({"input_ids": batch})

    def on_before_optimizer_step(self, *_):
        self.monitor.pre_optim_step()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % EVERY == 0:
            trainer.logger.log_metrics(self.metrics, trainer.global_step)


PEERS = {
    "torch-module-monitor": TorchModuleMonitor,
    "trainscope": TrainScope,
    "OLMo-core GAPMonitor": GAPMonitor,
}
