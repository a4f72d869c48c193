"""`HStatsCallback`: the way in for the Hugging Face Trainer."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback

from lightning_hstats.errors import SetupError
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.huggingface.checkpoints import load_state, resumed_checkpoint, saved_tensors
from lightning_hstats.huggingface.held_out import held_out_batch
from lightning_hstats.huggingface.log_folder import log_folder
from lightning_hstats.huggingface.reporters import hyperparameters_of, trackers_of
from lightning_hstats.huggingface.trainer_run import HuggingFaceRun, check_trainer
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import Settings, options_from
from lightning_hstats.recorder.state import readable
from lightning_hstats.transformers_private import calling_trainer


class HStatsCallback(TrainerCallback):
    """`HStats` for `transformers.Trainer` and its subclasses: ``Trainer(..., callbacks=[HStatsCallback()])``.

    The Trainer does not give its callbacks the batch, the loss or the unclipped gradients. So this callback wraps a few
    of the Trainer's methods during training.

    The integrations in ``report_to`` receive values at the Trainer's ``global_step``, which is the HStats step plus 1.
    The default probe comes from ``eval_dataset``, if that is a list or a `datasets.Dataset` without a transform.

    Args:
        monitors: See `HStats`.
        extra: See `HStats`.
        every_n_steps: See `HStats`.
        recovery: A `Rewind`, to roll back after an instability. Checkpoints that were saved after the problem began are
            renamed to ``spoiled-checkpoint-N``, and the restored weights are saved instead.
        name: See `HStats`.
        log_dir: A path or an fsspec URL. By default, ``_hstats`` in the Trainer's ``output_dir``, which ``push_to_hub``
            does not upload.
        share_text: See `HStats`.
        options: The other arguments of `HStats`. The default tokenizer is the Trainer's ``processing_class``.

    Example:
        >>> callbacks = [HStatsCallback(recovery=Rewind(), probe="The quick brown fox jumps over the lazy dog.")]
    """

    def __init__(
        self,
        monitors: Sequence[Monitor] | None = None,
        *,
        extra: Sequence[Monitor] = (),
        every_n_steps: int | None = None,
        recovery: Rewind | None = None,
        name: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        share_text: bool = False,
        **options: Any,
    ) -> None:
        self._settings = Settings(
            monitors=monitors,
            extra=extra,
            every_n_steps=every_n_steps,
            name=name,
            recovery=recovery,
            share_text=share_text,
            options=options_from(options),
        )
        self._log_dir = log_dir
        self._run: HuggingFaceRun | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        retried = self._run.retried if self._run is not None else {}
        self.on_train_end(args, state, control)
        if args.n_gpu > 1:
            raise SetupError(
                "`DataParallel` is not supported, because it runs the model in several threads. Start one process "
                "per GPU, as with `torchrun`."
            )
        trainer, given = calling_trainer(Trainer)
        check_trainer(trainer)
        settings = self._settings
        if settings.options.tokenizer is None:
            settings = replace(settings, options=replace(settings.options, tokenizer=_tokenizer_of(trainer)))
        checkpoint = resumed_checkpoint(trainer, given)
        saved = retried | readable(load_state(trainer, checkpoint, settings.name))
        info = RunInfo(
            log_dir=log_folder(trainer, self._log_dir),
            loggers=trackers_of(trainer),
            hyperparameters=partial(hyperparameters_of, trainer),
            held_out=held_out_batch(trainer) if settings.options.probe is None else None,
            saved_tensors=partial(saved_tensors, trainer),
            saved=saved,
            checkpoint=checkpoint,
            step=state.global_step,
            divides_sequences=trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1,
        )
        model = trainer.model_wrapped if trainer.is_fsdp_enabled else trainer.model
        self._run = HuggingFaceRun(trainer, Engine(model, settings, info))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.end_step()
            self._run.checkpoints.follow_verdict(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.checkpoints.follow_verdict(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()


def _tokenizer_of(trainer: Any) -> Any:
    processor = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return processor if hasattr(processor, "decode") else None
