"""The probe as monitors use it: one fixed batch, run between training steps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.model.discovery.stream import first_states, float_tensors, state_like
from lightning_hstats.model.discovery.tokens import TokenLayout
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.model.discovery.vocabulary import Vocabulary
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.given import check_ids
from lightning_hstats.model.probe.readout import ToLogits
from lightning_hstats.model.probe.runner import Hooks, Runner, States
from lightning_hstats.model.probe.trial import WorkingProbe

T = TypeVar("T")


class NoProbe(Exception):
    """No probe pass can be run, and the user knows. A monitor that lets this through only skips its report."""


class Probe:
    """Runs the model in eval mode and full precision, without gradients, and restores its state afterwards.

    Under sharding, passes are collective: every rank must ask for the same ones.

    Args:
        working: The probe that start-up has made, or None if there is none.
        problem: Why there is none, if the user has not been told yet. Any use then raises it as a `SetupError`.
    """

    def __init__(self, working: WorkingProbe | None = None, problem: str | None = None) -> None:
        self._working, self.problem = working, problem
        self.lost = False  # a pass has failed after the start
        self._has_readout = True
        self._checking = False
        self._states: States | None = None

    def without_readout(self) -> "Probe":
        """Return the same probe, for a model whose readout has turned out not to give its logits."""
        probe = copy(self)
        probe._has_readout = False
        return probe

    @property
    def usable(self) -> bool:
        return self._working is not None and not self.lost

    @property
    def can_read(self) -> bool:
        """Whether `read` can turn states into the model's own logits."""
        if self._working is None or self.lost or not self._has_readout:
            return False
        return self._working.readout.method is not None and self._working.readout.gap is None

    @property
    def batch(self) -> ProbeBatch | None:
        return self._working.batch if self._working else None

    @property
    def runner(self) -> Runner | None:
        """What runs passes on other batches, for a caller that deals with their failures itself."""
        return self._working.runner if self._working is not None and not self.lost else None

    @property
    def passes_are_collective(self) -> bool:
        """Whether a pass waits for other ranks."""
        working = self._working
        return working is not None and (working.communicates or working.runner.parts.sharding.passes_are_collective)

    @property
    def is_readout_verified(self) -> bool:
        """False while only the training loss can tell whether the final norm and the head give the model's logits."""
        return self._working is None or not self._has_readout or self._working.readout.is_verified

    @contextmanager
    def checking(self) -> Iterator[None]:
        """While monitors check that they can run: a failure is then the monitor's own, and leaves the probe usable."""
        self._checking = True
        try:
            yield
        finally:
            self._checking, self._states = False, None

    @contextmanager
    def _in_use(self) -> Iterator[WorkingProbe]:
        if self._working is None or self.lost:
            raise SetupError(self.problem) if self.problem and self._checking else NoProbe
        try:
            yield self._working
        except NoProbe:
            raise
        except Exception as error:
            if self._checking:
                raise
            self.lost, self._states = True, None
            warn(f"A probe pass failed with {error!r:.300}. Step jumps and snapshots are disabled. Training continues.")
            raise NoProbe from None

    def saving_once(self) -> AbstractContextManager[None]:
        """Enclose several passes, so that the model's state is saved only once. Do not change the model inside."""
        return nullcontext() if self._working is None else self._working.runner.save_once.enclosing()

    def clear_cache(self) -> None:
        """Drop the cached probe states. Call it after the weights change."""
        self._states = None

    @property
    def tokens(self) -> TokenLayout:
        """The probe's tokens. Its states are those where ``token_mask`` is true, in row order."""
        with self._in_use() as working:
            return working.batch.tokens

    def texts(self, vocabulary: Vocabulary) -> tuple[str, ...]:
        """Return the text of each of those tokens."""
        rows = zip(self.tokens.ids.cpu(), self.tokens.token_mask.cpu(), strict=True)
        return tuple(text for ids, token_mask in rows for text in vocabulary.each(ids[token_mask].tolist()))

    @property
    def vocab_size(self) -> int:
        """The width of the readout's logits."""
        with self._in_use() as working:
            return working.readout.vocab_size

    def states(self) -> States:
        """Return the probe's states under the present weights."""
        with self._in_use() as working:
            if self._states is None:
                self._states = working.runner.states(working.batch).states
            return self._states

    def run(self, hooks: Hooks = (), around: AbstractContextManager[Any] | None = None) -> None:
        """Run one pass up to the head, with forward hooks by module path, and with ``around`` entered for the call.

        The hooks must leave the outputs alone: the pass also gives the `states` of these weights.
        """
        with self._in_use() as working:
            self._states = working.runner.states(working.batch, hooks, around=around).states

    def rerounded_states(self) -> States | None:
        """If passes run in 16 bits, return the states when the first block's output rounds the other way at random."""
        with self._in_use() as working:
            runner = working.runner
            narrow = runner.pass_options.autocast or self.states().values.dtype
            if narrow.itemsize > 2:
                return None

            def nudge(_module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
                for states in map(local_part, state_like(float_tensors(output), first_states(args, kwargs))):
                    generator = torch.Generator(states.device).manual_seed(0)
                    noise = torch.rand(states.shape, generator=generator, device=states.device) - 0.5
                    states.copy_(states.float() * (1 + 2 * torch.finfo(narrow).eps * noise))

            return runner.states(working.batch, [(runner.parts.blocks[self.states().order[0]], nudge)]).states

    def read(self, work: Callable[[ToLogits], T]) -> T:
        """Run ``work`` with a function from ``[rows, width]`` states to the logits that the model makes of them."""
        if not self._has_readout:
            raise NoProbe
        with self._in_use() as working:
            return working.readout.read(work)

    def normalised(self, states: Tensor) -> Tensor:
        """Return ``[..., width]`` states after the final norm, if there is one."""
        with self._in_use() as working:
            return working.readout.normalised(states)

    @contextmanager
    def model(self) -> Iterator[nn.Module]:
        """Give the model to a user's own code, under the conditions of a probe pass."""
        with self._in_use() as working, working.runner.using_model():
            yield unwrapped(working.runner.parts.root)

    def logits(self, ids: Tensor, what: str = "The batch") -> Tensor:
        """Return the model's ``[batch, time, vocabulary]`` logits for other ids, which a refusal calls ``what``."""
        with self._in_use() as working:
            runner, template = working.runner, working.runner.template
            if self._checking:
                check_ids(what, ids, runner.parts, runner.first.tokens.ids.shape[1])
            if template is not None and template.unsafe and runner.options.forward_fn is None:
                raise SetupError(
                    f"the model's argument `{template.unsafe[0]}` cannot be adapted to other tokens. Pass `forward_fn`."
                )
            batch = ProbeBatch.of_ids(ids.to(runner.device))
            if (logits := runner.logits_by_token(runner.run(batch, logits=True), batch)) is not None:
                return logits
            last = runner.states(batch).states.values[-1]
            return self.read(lambda to_logits: to_logits(last)).reshape(*ids.shape, -1)
