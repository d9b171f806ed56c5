"""`PagedDecoder`: rows of tokens as lists of slots in one `KVStore`. `../decoder.py` documents its methods."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.generation.decoder import fault_of
from nemo_rl.generation.paged.model import DenseModel
from nemo_rl.generation.paged.step import RecordedSteps, Recorder
from nemo_rl.generation.paged.store import KVStore, Slots
from nemo_rl.generation.paged.torch_operators import TorchOperators, project
from nemo_rl.generation.prompt_images import FIRST_IMAGE_TOKEN, PromptImages
from nemo_rl.nn.attention import attend
from nemo_rl.nn.kernels import plain
from nemo_rl.packing.segments import Segments


@dataclass(frozen=True, eq=False)
class PagedState:
    """A `DecoderState`. Its slots stay reserved for as long as it exists."""

    rows: list[Slots]
    logits: Tensor
    store: KVStore

    @property
    def nbytes(self) -> int:
        return self.logits.nbytes + self.store.bytes_per_slot * sum(map(len, self.rows))

    def tokens_of(self, row: int) -> NDArray[np.int64]:
        return self.store.tokens[self.rows[row]]

    def experts_of(self, row: int) -> None:
        return None


class PagedDecoder:
    """A `Decoder` for a model that `model.covers` accepts.

    Args:
        model: The transformers model.
        recorder: Records decoding steps on the model's device.
        factors: The factors of a LoRA adapter, by name. Empty without an adapter.
        lora_scale: The adapter's scale.
        images: The engine's images, if the model takes any.
    """

    can_pad = True
    can_join = True
    can_resume = True

    def __init__(
        self,
        model: Any,
        recorder: Recorder,
        factors: Mapping[str, Tensor],
        lora_scale: float,
        images: PromptImages | None = None,
    ) -> None:
        self._images = images
        self._transformers_model = model
        self._factors = factors
        self._read_model = partial(DenseModel, model, factors, lora_scale)
        self._model = self._read_model()
        self._steps = RecordedSteps(recorder)
        self._states: WeakSet[PagedState] = WeakSet()
        self._store = KVStore(self._model, partial(_rows_of, self._states), on_move=self._steps.forget)

    def fault(self) -> str | None:
        """Check prefilling, forking, decoding and resuming against the model's forward. Returns None if they agree."""
        prompts = [[5, 6, 7, 8, 9, 5, 6], [7, 9, 8], [5, 6, 7, 8, 5, 9, 8]]

        def logits() -> Tensor:
            forked = self.extend(self.prefill(prompts), [(1, 5), (2, 7), (1, 7)])
            resumed = self.resume([self.copy_row(forked, 0)], [[9, 6]])
            return self.extend(self.join(forked, resumed), [(1, 8), (2, 5), (3, 7)]).logits

        sequences = [[*prompts[2], 7, 8], [*prompts[1], 7, 5], [*prompts[1], 5, 9, 6, 7]]
        generator = torch.Generator().manual_seed(0)
        for factor in self._factors.values():  # they are zero until the first refit, which would hide a fault
            factor.copy_(0.02 * torch.randn(factor.shape, generator=generator))
        fault = fault_of(self._transformers_model, logits, sequences)
        for factor in self._factors.values():
            factor.zero_()
        self.release()
        return fault

    def prefill(self, prompts: Sequence[Sequence[int]]) -> PagedState:
        # In sorted order, a prompt shares its longest prefix with the one before it, and takes over those slots.
        order = sorted(range(len(prompts)), key=lambda index: list(prompts[index]))
        in_order = [np.array(prompts[index], np.int64) for index in order]
        shared = [0, *map(_reusable_tokens, in_order, in_order[1:])]
        new_slots = self._allocate([prompt[count:] for prompt, count in zip(in_order, shared, strict=True)])
        rows = [new_slots[0]]
        for count, slots in zip(shared[1:], new_slots[1:], strict=True):
            rows.append(np.concatenate([rows[-1][:count], slots]))

        logits = self._forward(rows, new_slots)
        places = np.argsort(order)
        return self._state([rows[place] for place in places], logits[upload(torch.from_numpy(places), logits.device)])

    def extend(self, state: PagedState, rows: Sequence[tuple[int, int]]) -> PagedState:
        new_slots = self._store.allocate(np.array([token for _, token in rows]))
        extended = []
        for index, (parent, _) in enumerate(rows):
            extended.append(np.concatenate([state.rows[parent], new_slots[index : index + 1]]))
        return self._state(extended, self._logits(self._steps.run(self._model, self._store, extended)))

    def recompute(self, state: PagedState, rows: list[int]) -> PagedState:
        prompts = [state.tokens_of(row).tolist() for row in rows]
        state.rows.clear()  # or the old and the new keys would be in the store at once
        return self.prefill(prompts)

    def copy_row(self, state: PagedState, row: int) -> PagedState:
        return self._state([state.rows[row]], state.logits[row : row + 1].clone())

    def can_shorten(self, state: PagedState) -> bool:
        return True

    def shorten(self, state: PagedState, count: int) -> PagedState:
        return self._state([row[: len(row) - count] for row in state.rows], state.logits)

    def resume(self, states: Sequence[PagedState], new_tokens: Sequence[Sequence[int]]) -> PagedState:
        new_slots = self._allocate([np.array(tokens, np.int64) for tokens in new_tokens])
        rows = [np.concatenate([state.rows[0], slots]) for state, slots in zip(states, new_slots, strict=True)]
        return self._state(rows, self._forward(rows, new_slots))

    def is_worth_joining(self, first: PagedState, second: PagedState) -> bool:
        return True

    def join(self, *states: PagedState) -> PagedState:
        rows = [row for state in states for row in state.rows]
        return self._state(rows, torch.cat([state.logits for state in states]))

    def release(self) -> None:
        self._states.clear()
        self._store.release()

    def notice_moved_weights(self) -> None:
        self._steps.forget()
        self._model = self._read_model()

    def _state(self, rows: list[Slots], logits: Tensor) -> PagedState:
        state = PagedState(rows, logits, self._store)
        self._states.add(state)
        return state

    def _allocate(self, tokens_by_row: Sequence[NDArray[np.int64]]) -> list[Slots]:
        ends = np.cumsum([len(tokens) for tokens in tokens_by_row])
        return np.split(self._store.allocate(np.concatenate(tokens_by_row)), ends[:-1])

    def _forward(self, rows: Sequence[Slots], new_slots: Sequence[Slots]) -> Tensor:
        """Compute the tokens in `new_slots`, which end their rows, in one packed forward. Returns each row's logits."""
        model = self._model
        counts = [len(slots) for slots in new_slots]
        segments = Segments.of(counts, [torch.from_numpy(row) for row in rows], gather=True).to(model.device)
        slots = np.concatenate(new_slots)
        positions = [np.arange(len(row) - count, len(row)) for row, count in zip(rows, counts, strict=True)]
        indices = np.stack([slots, self._store.tokens[slots], np.concatenate(positions)])
        uploaded_slots, tokens, uploaded_positions = upload(torch.from_numpy(indices), model.device)

        hidden, cos, sin = self._embed(tokens, uploaded_positions)
        attention = partial(attend, segments=segments, scale=model.attention_scale, fused=True)
        model.run_layers(TorchOperators(model, self._store, uploaded_slots, cos, sin, attention), hidden)
        return self._logits(hidden[segments.query_offsets[1:] - 1])

    def _embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `DenseModel.embed`, with an image's features as the hidden states of its tokens."""
        if self._images is None or tokens.max() < FIRST_IMAGE_TOKEN:
            return self._model.embed(tokens, positions)
        hidden, cos, sin = self._model.embed(self._images.plain_ids(tokens), positions)
        hidden[tokens >= FIRST_IMAGE_TOKEN] = self._images.features(tokens)
        return hidden, cos, sin

    def _logits(self, hidden: Tensor) -> Tensor:
        return project(plain.rms_norm(hidden, self._model.final_norm, self._model.eps), self._model.head)


def _rows_of(states: WeakSet[PagedState]) -> Iterator[Slots]:
    for state in states:
        yield from state.rows


def _reusable_tokens(earlier: NDArray[np.int64], prompt: NDArray[np.int64]) -> int:
    """How many leading tokens the prompt can take from an earlier one. Its last is always computed, for the logits."""
    length = min(len(earlier), len(prompt) - 1)
    return int(np.logical_and.accumulate(earlier[:length] == prompt[:length]).sum())
