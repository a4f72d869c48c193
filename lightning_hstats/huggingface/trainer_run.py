"""Turning one call of `Trainer.train` into the engine's calls."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import transformers
from accelerate.utils.memory import should_reduce_batch_size

from lightning_hstats import transformers_private as private
from lightning_hstats.errors import SetupError
from lightning_hstats.huggingface.checkpoints import Checkpoints
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.wrapping import argument, missing_names, wrapped_method


def check_trainer(trainer: Any) -> None:
    if trainer is None:
        raise SetupError("`HStatsCallback` belongs in the `callbacks` of a `transformers.Trainer`.")
    if missing := missing_names(trainer, private.TRAINER):
        raise SetupError(
            f"`HStatsCallback` does not support the Trainer of transformers {transformers.__version__}, which has no "
            f"{missing}. It supports 5.3 to 5.27. Upgrade lightning-hstats, or pip install 'transformers==5.27.*'."
        )


class HuggingFaceRun:
    """Wraps a few of a Trainer's methods until `close`."""

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self.checkpoints = Checkpoints(trainer, engine)
        self._end_batch: Callable[[], None] = lambda: None
        self._batches = 0  # of this epoch
        self._evaluating = False
        self.retried: dict[str, Any] = {}  #: the state for the next start, if the Trainer tries a smaller batch
        self._wrappers = ExitStack()
        wrappers: dict[str, Callable[..., Any]] = {
            "training_step": self._train_on,
            "prediction_step": self._predict,
            "evaluation_loop": self._evaluate,
            private.SAVE_CHECKPOINT: self.checkpoints.save,
            private.RUN_EPOCH: self._run_epoch,
        }
        if trainer.args.load_best_model_at_end:
            wrappers["log"] = self._close_before_best_model
        self._before_epochs = self._wrappers.enter_context(ExitStack())  # for `eval_on_start`
        self._before_epochs.enter_context(wrapped_method(trainer, "evaluate", self._call_or_close))
        for method, around in wrappers.items():
            self._wrappers.enter_context(wrapped_method(trainer, method, around))
        # Callbacks that come before ours end their loggers' runs there.
        self._wrappers.enter_context(wrapped_method(trainer.callback_handler, "on_train_end", self._close_and_call))
        self._wrappers.enter_context(wrapped_method(trainer.callback_handler, "on_epoch_begin", self._call_or_close))
        if trainer.is_deepspeed_enabled:
            self._wrappers.enter_context(wrapped_method(trainer.deepspeed, "step", self._step_deepspeed))

    def end_step(self) -> None:
        with self._closing_on_error():
            self._end_batch()

    def close(self, error: BaseException | None = None) -> None:
        self._wrappers.close()
        self._engine.close(error)
        if self._trainer.args.auto_find_batch_size and should_reduce_batch_size(error):
            self.retried = {"run_id": self._engine.context.origin.run_id}

    def _close_and_call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.close()
        return method(*args, **kwargs)

    def _close_before_best_model(self, log: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The last report is of the last step's weights. A Trainer logs its totals just before it loads others."""
        if "train_runtime" in argument(args, kwargs, 0, "logs", {}):
            self.close()
        return log(*args, **kwargs)

    def _call_or_close(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._closing_on_error():
            return method(*args, **kwargs)

    def _step_deepspeed(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Accelerate calls it inside `backward`, and the Trainer's own `optimizer.step` then does nothing."""
        self._engine.before_update(self._trainer.deepspeed.optimizer, None)
        return step(*args, **kwargs)

    def _run_epoch(self, run_epoch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._before_epochs.close()
        self._batches = private.skipped_batches(args, kwargs)
        return self._call_or_close(run_epoch, *args, **kwargs)

    def _train_on(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer, engine, state = self._trainer, self._engine, self._trainer.state
        with self._closing_on_error():
            ends_run = state.global_step + 1 == state.max_steps
            inputs = argument(args, kwargs, 1, "inputs")
            engine.start_batch(inputs, int(state.epoch or 0), self._batches, ends_run=ends_run)
            self._batches += 1
            loss = training_step(*args, **kwargs)
            # The losses of a step's batches add up to the step's, each weighted by its share of the tokens.
            batches, updates = trainer.current_gradient_accumulation_steps, trainer.accelerator.sync_gradients
            weighted = batches > 1 or trainer.args.world_size > 1
            self._end_batch = partial(engine.end_batch, loss * batches, accumulating=not updates, weighted=weighted)
            if not updates:
                self.end_step()
            elif not trainer.is_deepspeed_enabled:
                engine.before_update(trainer.optimizer, trainer.accelerator.scaler)
        return loss

    def _evaluate(self, evaluation_loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.checkpoints.before_evaluation()
        prefix = argument(args, kwargs, 4, "metric_key_prefix", "eval")
        split = "val" + prefix.removeprefix("eval") if prefix.startswith("eval") else prefix
        with self._engine.evaluating(split):
            self._evaluating = True
            try:
                return evaluation_loop(*args, **kwargs)
            finally:
                self._evaluating = False

    def _predict(self, prediction_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._evaluating:
            return prediction_step(*args, **kwargs)
        self._engine.start_evaluation_batch(argument(args, kwargs, 1, "inputs"), None, None)
        result = prediction_step(*args, **kwargs)
        self._engine.end_evaluation_batch()
        return result

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """A Trainer tells no callback of an exception."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise
