"""Following a training loop that makes no calls.

a forward pass with gradients ───► starts a batch
a backward pass ─────────────────► ends it; the gradients are measured, before any clipping
the last optimizer's step ───────► ends the step
a pass in eval mode, without gradients ─► is part of an evaluation
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_hstats import torch_private
from lightning_hstats.errors import warn
from lightning_hstats.model.capture.hooks import Event
from lightning_hstats.model.discovery.parameters import held_by
from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.recorder.loop_batches import LoopBatches
from lightning_hstats.wrapping import argument, wrapped_method

_AGREE_EVERY = 25  # steps. Some ranks may evaluate without the others, and only a collective can tell


class LoopHooks:
    """Makes the engine's calls from now until `close`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._parts, self._ranks = engine, engine.context.model, engine.context.ranks
        self._batches, self._first_step = LoopBatches(self._parts), engine.step
        self._device_type = self._parts.compute_device().type
        # The open batch.
        self._split: str | None = None
        self._depth = 0  # of the call that opened it, among the modules above the blocks
        self._has_own_labels = False
        self._was_training = self._trains_in_train_mode = False  # the model's mode in it, and in the last one trained
        # The step.
        self._losses: list[Tensor | None] = []  # of its backward passes
        self._are_shares = False  # those losses are divided, so that they add up to the step's
        self._usual_batches = 0  # as in the last step
        self._updated: dict[int, Any] = {}  # the optimizers that have stepped in it, by id
        self._usual_optimizers: dict[int, Any] = {}  # as in the last step, if they hold the model's own parameters
        self._stepping: Any = None  # the outermost optimizer or scaler whose `step` is running
        self._scaler: Any = None
        self._stand_in: Any = None  # for the optimizers, while they are not known
        # Evaluation.
        self._evaluated_at: int | None = None  # the step of one that is not logged yet
        self._named_split: str | None = None

        self._hooks = hooks = ExitStack()
        hooks.enter_context(engine.led_by(self._before_event))
        hooks.enter_context(wrapped_method(torch.autograd, "backward", _eager(self._backward), this_thread=True))
        hooks.enter_context(register_optimizer_step_pre_hook(_eager(self._before_optimizer)))
        hooks.enter_context(register_optimizer_step_post_hook(_eager(self._after_optimizer)))
        hooks.enter_context(wrapped_method(GradScaler, "step", _eager(self._step_scaled), this_thread=True))
        for kind in (GradScaler, *GradScaler.__subclasses__()):
            if "scale" in vars(kind):
                hooks.enter_context(wrapped_method(kind, "scale", _eager(self._scale), this_thread=True))

    def catch_up(self) -> None:
        """Between batches, end the step and the evaluation that wait for the next one. Every rank must call it."""
        if not self._engine.is_closed and self._split != "train":
            with self._own_work():
                self._end_step()
                self._log_evaluation()

    def close(self, error: BaseException | None) -> None:
        if self._engine.is_closed:
            return
        is_alone = self._ranks.size > 1 and not dist.is_initialized()
        if error is None and not is_alone:
            if self._split == "train":
                self._drop_batch()
            self.catch_up()
            if self._losses and self._engine.step == self._first_step:
                warn("`watch` saw no call of `torch.optim.Optimizer.step()`, so it logged no step. Use a `Recorder`.")
        self._hooks.close()
        self._engine.close(error, alone=is_alone)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """A hook runs in whatever contexts the loop has opened."""
        autocast: AbstractContextManager[Any] = nullcontext()
        if torch.is_autocast_enabled(self._device_type):
            autocast = torch.autocast(self._device_type, enabled=False)
        try:
            with torch_private.outside_dispatch_modes(), torch.inference_mode(False), autocast:
                yield
        except BaseException as error:
            self.close(error)
            raise

    # Forward passes.

    def _before_event(self, event: Event) -> None:
        if event.kind not in ("enter", "embed") or event.adapter_off:
            return
        depth = event.site if event.kind == "enter" else len(self._parts.callers)
        is_new_call = self._split is None or depth <= self._depth
        is_training = unwrapped(self._parts.root).training
        if event.grad_enabled and self._named_split is None:
            if is_new_call and self._split == "train" and self._trains_in_train_mode and not self._was_training:
                self._drop_batch()  # it was an evaluation that has left gradients on
            if self._split != "train":
                self._start_batch(event)
                self._depth, self._was_training = depth, is_training
        elif is_new_call and (self._named_split is not None or not (is_training or self._is_in_step)):
            self._start_evaluation_batch(event)
            self._depth = depth

    @property
    def _is_in_step(self) -> bool:
        return self._split == "train" or (bool(self._losses) and not self._updated)

    def _start_batch(self, event: Event) -> None:
        with self._own_work():
            self._end_evaluation_batch()
            self._end_step()
            is_agreed = self._engine.step == self._first_step or self._engine.step % _AGREE_EVERY == 0
            if not self._losses and (self._ranks.size == 1 or is_agreed):
                self._log_evaluation()
            self._engine.start_batch(self._batches.read(event).batch, None, None)
            self._split = "train"

    def _drop_batch(self) -> None:
        self._engine.drop_batch()
        self._split = None

    # Backward passes.

    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        if self._split == "train" and scaler.is_enabled():
            self._scaler = scaler
        return scale(scaler, *args, **kwargs)

    def _backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        if self._is_in_step and not torch_private.in_backward():  # reentrant checkpointing starts passes of its own
            with self._own_work():
                self._note_gradients()
                self._end_batch(argument(args, kwargs, 0, "tensors"))

    def _note_gradients(self) -> None:
        if not self._usual_optimizers and self._stand_in is None:
            self._stand_in = SimpleNamespace(param_groups=[{}])
        if self._stand_in is not None:
            self._stand_in.param_groups[0]["params"] = list(self._parts.root.parameters())
        for optimizer in self._usual_optimizers.values() if self._stand_in is None else [self._stand_in]:
            self._engine.note_gradients(optimizer, self._scaler)

    def _end_batch(self, root: Any) -> None:
        loss = None
        if isinstance(root, Tensor) and root.numel() == 1:
            loss = local_part(root.detach()).reshape(()).float().clone()
            if self._scaler is not None:
                loss /= torch_private.loss_scale(self._scaler)
            self._are_shares = _is_share(root, is_scaled=self._scaler is not None)
        self._losses.append(loss)
        if self._split == "train":
            if loss is not None and self._are_shares:
                loss = loss * self._usual_batches if self._usual_batches else None
            self._split, self._trains_in_train_mode = None, self._was_training
            self._engine.end_batch(loss, accumulating=True, weighted=self._are_shares and self._usual_batches > 1)

    # Updates.

    def _step_scaled(self, step: Callable[..., Any], scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        """After an overflow the optimizer is not called."""
        optimizer, self._stepping = argument(args, kwargs, 0, "optimizer"), scaler
        try:
            self._before_update(optimizer, is_late=False)
            result = step(scaler, *args, **kwargs)
        finally:
            self._stepping = None
        self._after_update(optimizer)
        return result

    def _before_optimizer(self, optimizer: Any, *_: Any) -> None:
        if self._stepping is None and not torch_private.in_backward():
            self._stepping = optimizer
            self._before_update(optimizer, is_late=False)

    def _after_optimizer(self, optimizer: Any, *_: Any) -> None:
        if self._stepping is optimizer:
            self._stepping = None
            self._before_update(optimizer, is_late=True)  # its closure may have run the batch
            self._after_update(optimizer)

    def _before_update(self, optimizer: Any, *, is_late: bool) -> None:
        if id(optimizer) in self._updated or not (self._losses or self._split == "train"):
            return
        # An optimizer without any of the model's parameters holds master weights, or else trains another model.
        if not self._is_own(optimizer) and (self._usual_optimizers or self._updated or not self._losses):
            return
        with self._own_work():
            if self._split == "train" and self._losses:  # a pass after the backward one, as for a metric
                self._drop_batch()
            elif self._split == "train":  # the gradients have come from `torch.autograd.grad`
                self._end_batch(None)
            self._updated[id(optimizer)] = optimizer
            self._engine.before_update(optimizer, self._scaler, is_late=is_late, noted_as=self._stand_in)

    def _after_update(self, optimizer: Any) -> None:
        """End the step if no other update is expected. Otherwise the next pass ends it."""
        if not self._updated:
            if self._usual_optimizers and self._is_own(optimizer):
                self._usual_optimizers[id(optimizer)] = optimizer
            return
        if self._usual_optimizers:
            is_complete = self._usual_optimizers.keys() <= self._updated.keys()
        else:
            held = held_by(self._updated.values())
            trained = [each for each in self._parts.root.parameters() if each.grad is not None]
            is_complete = bool(trained) and all(id(each) in held for each in trained)
        if is_complete:
            with self._own_work():
                self._end_step()

    def _is_own(self, optimizer: Any) -> bool:
        if id(optimizer) in self._usual_optimizers:
            return True
        return not held_by([optimizer]).keys().isdisjoint(map(id, self._parts.root.parameters()))

    def _end_step(self) -> None:
        if not self._updated:
            return
        losses, loss = [each for each in self._losses if each is not None], None
        if losses:
            loss = torch.stack(losses).sum() if self._are_shares else torch.stack(losses).mean()
        self._usual_optimizers = {key: each for key, each in self._updated.items() if self._is_own(each)}
        self._usual_batches, self._losses, self._updated = len(self._losses), [], {}
        self._scaler = self._stand_in = None
        self._engine.end_step(loss)

    # Evaluation.

    @contextmanager
    def evaluating(self, split: str) -> Iterator[None]:
        """Count all passes as ``split``. Every rank must enter it."""
        if self._split == "train":
            self._drop_batch()
        self.catch_up()
        with self._engine.evaluating(split):
            self._named_split = split
            try:
                yield
                self._end_evaluation_batch()
            finally:
                self._named_split = self._split = None

    def _start_evaluation_batch(self, event: Event) -> None:
        with self._own_work():
            if self._named_split is None and self._split is None:
                if self._ranks.size == 1:
                    self._end_step()
                self._evaluated_at = max(0, self._engine.step - 1 + bool(self._updated))
                self._engine.start_evaluation("val", 1, training_loaders=[0])
            read = self._batches.read(event)
            # Calls share a batch if they can, since only within one can generation be told from evaluation.
            needs_batch = read.has_labels or self._engine.reads_batches
            if self._split is None or needs_batch or self._has_own_labels:
                self._end_evaluation_batch()
                self._engine.start_evaluation_batch(read.batch if needs_batch else None, None, None)
            self._split, self._has_own_labels = self._named_split or "val", needs_batch

    def _end_evaluation_batch(self) -> None:
        if self._split not in (None, "train"):
            self._engine.end_evaluation_batch()
            self._split = None

    def _log_evaluation(self) -> None:
        """Log the latest evaluation of any rank."""
        self._end_evaluation_batch()
        own, self._evaluated_at = self._evaluated_at, None
        (latest,) = self._ranks.maxima(-1 if own is None else own)
        if latest >= 0:
            if own != latest:
                self._engine.start_evaluation("val", 1, training_loaders=[0])
            self._engine.end_evaluation(step=latest)


def _eager(function: Callable[..., Any]) -> Any:
    """A loop may compile its whole step, or its optimizer's."""
    return torch.compiler.disable(function)


def _is_share(root: Tensor, *, is_scaled: bool) -> bool:
    """Whether the last thing done to a loss, apart from loss scaling, was to divide or multiply it."""
    node: Any = root.grad_fn
    if is_scaled and node is not None:
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("DivBackward", "MulBackward"))
