"""Decodes fixed prompts during training, and records when each prediction changes, is committed and settles."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.functional import settling
from lightning_hstats.functional.unmasking import NO_PREDICTION, random_priority, unmask
from lightning_hstats.model.probe.probe import NoProbe
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.decoding import Decoding

Text = str | Sequence[int] | Tensor
Choice = Literal["confidence", "random"]
Sampler = Callable[[nn.Module, Tensor], tuple[Tensor, Tensor]]

MOST_CELLS = 2**22  # prompts × steps × length in one record
MOST_LOGITS = 2**26  # in one model call, unless a single prompt needs more


class DecodingTrace(Monitor):
    """Decodes fixed prompts by masked diffusion during training, and shows when the answers settle.

    Args:
        prompts: Strings, id lists or tensors, of any length. No special tokens are added to text.
        answers: The correct answer for each prompt.
        answer_start: Where the answer begins in the generated tokens: one offset, or one per prompt.
        every_n_steps: Training steps between snapshots. Each costs ``steps`` passes over the prompts.
        mask_id: The id of the mask token. By default, the tokenizer's ``mask_token_id``.
        length: How many tokens to generate.
        steps: The total number of decoding steps. By default, one per token.
        block_length: Tokens are filled from left to right in chunks of this size. By default, there is one chunk.
        choice: Which masked positions a step commits: "confidence" for the most confident ones, or "random".
        seed: The seed for ``choice="random"``.
        suffix: Tokens to append after the generated ones, such as a BERT model's ``"[SEP]"``.
        sampler: Your own decoder. ``sampler(module, prompt)`` receives one prompt's ids, ``[time]``. It returns two
            ``[steps, length]`` tensors: the predicted ids (negative for none), and whether each is committed at that
            step.

    Example:
        >>> trace = DecodingTrace(prompts=["2 + 3 ="], answers=["5"], length=8, steps=8, block_length=4)
    """

    wants = frozenset({"probe"})
    reports_first_step = True

    def __init__(
        self,
        *,
        prompts: Sequence[Text] | Tensor,
        answers: Sequence[Text] | Tensor | None = None,
        answer_start: int | Sequence[int] | Tensor = 0,
        every_n_steps: int = 500,
        mask_id: int | None = None,
        length: int = 32,
        steps: int | None = None,
        block_length: int | None = None,
        choice: Choice = "confidence",
        seed: int = 0,
        suffix: Text = (),
        sampler: Sampler | None = None,
    ) -> None:
        super().__init__(every_n_steps=every_n_steps)
        self.prompts = _texts("prompts", prompts)
        self.answers = None if answers is None else _texts("answers", answers)
        given = answer_start.tolist() if isinstance(answer_start, Tensor) else answer_start
        starts = given if isinstance(given, Sequence) else [given] * len(self.prompts)
        self.answer_starts = [whole_number("answer_start", start, least=0) for start in starts]
        self.mask_id = None if mask_id is None else whole_number("mask_id", mask_id, least=0)
        self.length = whole_number("length", length)
        self.steps = self.length if steps is None else whole_number("steps", steps)
        self.block_length = self.length if block_length is None else whole_number("block_length", block_length)
        self.choice = choice
        self.seed = whole_number("seed", seed, least=0)
        self.suffix = _text("suffix", suffix)
        self.sampler = sampler

        for name, values in (("answers", self.answers), ("answer_start", self.answer_starts)):
            if values is not None and len(values) != len(self.prompts):
                raise SetupError(
                    f"`{name}` has {len(values)} items for {len(self.prompts)} prompts: pass one for each."
                )
        blocks, rest = divmod(self.length, self.block_length)
        if rest:
            raise SetupError(f"`length` is {length}, but must be a multiple of `block_length`, {block_length}.")
        if self.steps % blocks:
            raise SetupError(f"`steps` is {steps} in total, but must be a multiple of the number of blocks, {blocks}.")
        if (cells := len(self.prompts) * self.steps * self.length) > MOST_CELLS:
            raise SetupError(f"prompts × `steps` × `length` is {cells:,}, over {MOST_CELLS:,}: pass fewer `prompts`.")
        if choice not in get_args(Choice):
            raise SetupError(f'`choice` must be "confidence" or "random", but is {choice!r:.60}.')
        if sampler is not None and not callable(sampler):
            raise SetupError(f"`sampler` must be a function of the module and a prompt, but is {sampler!r:.60}.")
        for index, answer in enumerate(self.answers or ()):
            if not isinstance(answer, str):  # text waits for the tokenizer
                self._span(index, answer)

    def start(self, context: Context) -> None:
        super().start(context)
        self._prompts = [self._encode("prompts", prompt) for prompt in self.prompts]
        self._suffix = self._encode("suffix", self.suffix)
        self._mask_id = context.vocabulary.special("mask") if self.mask_id is None else self.mask_id
        if self._mask_id is None and self.sampler is None:
            raise SetupError(
                "`DecodingTrace` found no tokenizer with a `mask_token_id`. "
                "Pass `mask_id=`, or `sampler=` for a model that does not decode by unmasking."
            )
        if self._mask_id is not None and self._mask_id >= (context.model.id_limit or self._mask_id + 1):
            raise SetupError(f"`mask_id` is {self._mask_id}, but the model has {context.model.id_limit} tokens.")
        self._spans = []
        self._answers = torch.full((len(self.prompts), self.length), -1, device="cpu")
        for index, answer in enumerate(self.answers or ()):
            ids = self._encode("answers", answer)
            start, stop = self._span(index, ids)
            self._spans.append((start, stop))
            self._answers[index, start:stop] = torch.tensor(ids)

    def check(self) -> None:
        longest = max(self._prompts, key=len)
        try:
            if self.sampler is None:
                self._unmask([longest], steps=1, block_length=self.length)
            else:
                self._ask(self.sampler, longest)
        except (SetupError, NoProbe):
            raise
        except Exception as error:
            advice = (
                "Check `sampler`." if self.sampler else "Check `mask_id`, and that the model accepts this many tokens."
            )
            raise SetupError(
                f"`DecodingTrace` could not decode {self.length} tokens after its longest prompt, of {len(longest)} "
                f"({type(error).__name__}: {error}). {advice}"
            ) from error

    def report(self, step: int) -> Iterable[Decoding]:
        predictions, committed = self._decode()
        vocabulary = self.context.vocabulary
        record = Decoding(
            step=step,
            predictions=predictions.int().numpy(),
            changed=settling.changed(predictions).numpy(),
            committed=committed.numpy(),
            prompts=tuple(given if isinstance(given, str) else vocabulary.decode(given) for given in self.prompts),
            words={str(i): vocabulary.each([i])[0] if i >= 0 else "" for i in predictions.unique().tolist()},
        )
        if self.answers is None:
            return [record]
        right = settling.right(predictions, self._answers)
        settled = settling.settling_step(right)

        def share_of_steps(at: Tensor) -> float | None:
            counted = at[(settled > 0) & (at > 0)]
            return float(counted.double().mean()) / self.steps if len(counted) else None

        record = replace(
            record,
            answers=tuple(vocabulary.decode(self._answers[i, a:b].tolist()) for i, (a, b) in enumerate(self._spans)),
            given_answers=tuple(
                vocabulary.decode([token for token in predictions[i, -1, a:b].tolist() if token != NO_PREDICTION])
                for i, (a, b) in enumerate(self._spans)
            ),
            answer_spans=torch.tensor(self._spans, device="cpu").numpy(),
            right=right.numpy(),
            settled=settled.numpy(),
            accuracy=float(right[:, -1].double().mean()),
            settled_at=share_of_steps(settled),
            first_match=share_of_steps(settling.first_step(right)),
            committed_at=share_of_steps(settling.commit_step(committed, self._answers)),
        )
        return [record]

    def _decode(self) -> tuple[Tensor, Tensor]:
        """Predictions and commits of all prompts, ``[prompts, steps, length]``, on the CPU."""
        predictions = torch.empty(len(self._prompts), self.steps, self.length, dtype=torch.int64, device="cpu")
        committed = torch.empty_like(predictions, dtype=torch.bool)
        if self.sampler is not None:
            for row, prompt in enumerate(self._prompts):
                predictions[row], committed[row] = self._ask(self.sampler, prompt)
            return predictions, committed
        # Only prompts of one length share a batch: padding would change the result of a model that takes no mask.
        for size in sorted({len(prompt) for prompt in self._prompts}):
            group = [row for row, prompt in enumerate(self._prompts) if len(prompt) == size]
            logits = (size + self.length + len(self._suffix)) * (self.context.vocabulary.size or 1)
            most = max(1, MOST_LOGITS // logits)
            for first in range(0, len(group), most):
                rows = group[first : first + most]
                prompts = [self._prompts[row] for row in rows]
                predictions[rows], committed[rows] = self._unmask(prompts, self.steps, self.block_length)
        return predictions, committed

    def _unmask(self, prompts: list[list[int]], steps: int, block_length: int) -> tuple[Tensor, Tensor]:
        assert self._mask_id is not None
        ids = self._on_device(prompts)
        predictions, committed = unmask(
            lambda tokens: self.context.probe.logits(
                tokens, f"It could not decode {self.length} tokens, since a prompt with them"
            ),
            ids,
            mask_id=self._mask_id,
            length=self.length,
            steps=steps,
            block_length=block_length,
            suffix=self._on_device(self._suffix),
            priority=random_priority(ids, self.length, self.seed) if self.choice == "random" else None,
        )
        return predictions.cpu(), committed.cpu()

    def _ask(self, sampler: Sampler, prompt: list[int]) -> tuple[Tensor, Tensor]:
        """One prompt's history from the user's sampler, as ``[steps, length]`` even if it stopped early."""
        with self.context.probe.model() as module:
            history = sampler(module, self._on_device(prompt))
        if not (isinstance(history, tuple | list) and len(history) == 2):
            raise SetupError(f"`sampler` must return (predictions, committed), but returned {history!r:.60}.")
        ids, commits = (torch.as_tensor(part).cpu() for part in history)
        fits = ids.ndim == 2 and 0 < len(ids) <= self.steps and ids.shape[1] <= self.length
        if not fits or commits.shape != ids.shape or ids.is_floating_point():
            raise SetupError(
                f"`sampler` must return ids and flags of one shape, at most [`steps`, `length`] = [{self.steps}, "
                f"{self.length}], but returned {ids.dtype} {list(ids.shape)} and {commits.dtype} {list(commits.shape)}."
            )
        ids = ids.long().clamp(min=NO_PREDICTION)
        if self._mask_id is not None:
            ids = ids.masked_fill(ids == self._mask_id, NO_PREDICTION)
        more_steps, more_tokens = self.steps - len(ids), self.length - ids.shape[1]
        ids = nn.functional.pad(
            torch.cat([ids, ids[-1:].expand(more_steps, -1)]), (0, more_tokens), value=NO_PREDICTION
        )
        return ids, nn.functional.pad(commits.bool(), (0, more_tokens, 0, more_steps))

    def _on_device(self, ids: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(ids, dtype=torch.int64, device=self.context.device)

    def _encode(self, name: str, text: str | list[int]) -> list[int]:
        vocabulary = self.context.vocabulary
        ids = vocabulary.encode(text) if isinstance(text, str) else text
        # On a GPU, an id past the embedding would end the process.
        if vocabulary.size is not None and max(ids, default=0) >= vocabulary.size:
            raise SetupError(f"`{name}` contains the id {max(ids)}, but the model has {vocabulary.size} tokens.")
        return ids

    def _span(self, index: int, answer: list[int]) -> tuple[int, int]:
        start = self.answer_starts[index]
        if not 0 < len(answer) <= self.length - start:
            raise SetupError(
                f"Answer {index} has {len(answer)} tokens from `answer_start` {start}. It needs at least one token, "
                f"and must fit in the generated `length` of {self.length}. Count `answer_start` from the end of the "
                "prompt."
            )
        return start, start + len(answer)


def _texts(name: str, texts: Any) -> list[str | list[int]]:
    items = texts.tolist() if hasattr(texts, "tolist") else texts
    if isinstance(items, str) or not isinstance(items, Sequence) or not items:
        raise SetupError(f"`{name}` must be a list of one or more strings, id lists or tensors, but is {texts!r:.60}.")
    return [_text(f"{name}[{index}]", item) for index, item in enumerate(items)]


def _text(name: str, text: Any) -> str | list[int]:
    if isinstance(text, str):
        return text
    ids = text.tolist() if hasattr(text, "tolist") else text
    if not isinstance(ids, Sequence):
        raise SetupError(f"`{name}` must be a string or a list of ids, but is {text!r:.60}.")
    return [whole_number(f"{name}[{index}]", token, least=0) for index, token in enumerate(ids)]
