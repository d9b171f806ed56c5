"""Recording the layers of a decoding step once, and replaying them for each token.

A recording reads and writes fixed addresses. So each step copies its inputs into the recording's buffers, and a
recording is dropped whenever the weights or the store move.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.generation.paged.model import DenseModel
from nemo_rl.generation.paged.store import SCRATCH_SLOT, KVStore, Slots

LEAST_KEY_SLOTS = 2**16


@dataclass(frozen=True)
class StepBuffers:
    """The inputs of a step, for a fixed number of rows. An unused row has the scratch slot, and no keys."""

    hidden: Tensor  # [rows, hidden size]; the step leaves its result here
    cos: Tensor  # [rows, head dim]
    sin: Tensor
    new_slots: Tensor  # [rows]: where each row's new key and value go
    key_offsets: Tensor  # [rows + 1]: where each row begins and ends in `key_slots`
    key_slots: Tensor  # the slots of all rows, including the new ones


class Recorder(Protocol):
    """How one kind of device records a step."""

    least_rows: int  # no recording is made for fewer rows

    def record(self, model: DenseModel, store: KVStore, buffers: StepBuffers) -> Callable[[int], None]:
        """Record `model.run_layers`. The result replays it, and takes the number of rows in use."""


class RecordedSteps:
    """Runs decoding steps, with one recording for each power of two of rows."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._recordings: dict[int, tuple[StepBuffers, Callable[[int], None]]] = {}  # by their number of rows
        self._key_slots = torch.empty(0)  # which all recordings share

    def forget(self) -> None:
        self._recordings.clear()

    def run(self, model: DenseModel, store: KVStore, rows: Sequence[Slots]) -> Tensor:
        """Compute the last token of each row. The hidden states that it returns are valid until the next step."""
        count = len(rows)
        lengths = np.array([len(row) for row in rows])
        ends = lengths.cumsum()
        key_slots = np.concatenate(rows)
        new_slots = key_slots[ends - 1]
        buffers, replay = self._recording(model, store, count, len(key_slots))

        unused = len(buffers.hidden) - count
        indices = [store.tokens[new_slots], lengths - 1]
        indices += [new_slots, np.full(unused, SCRATCH_SLOT), [0], ends, np.full(unused, ends[-1]), key_slots]
        sizes = [count, count, len(buffers.new_slots), len(buffers.key_offsets), len(key_slots)]
        uploaded = upload(torch.from_numpy(np.concatenate(indices)), model.device)  # one transfer for all of them
        tokens, positions, padded_new_slots, key_offsets, uploaded_key_slots = uploaded.split(sizes)

        buffers.hidden[:count], buffers.cos[:count], buffers.sin[:count] = model.embed(tokens, positions)
        buffers.new_slots.copy_(padded_new_slots)
        buffers.key_offsets.copy_(key_offsets)
        buffers.key_slots[: len(key_slots)] = uploaded_key_slots
        replay(count)
        return buffers.hidden[:count]

    def _recording(
        self, model: DenseModel, store: KVStore, rows: int, keys: int
    ) -> tuple[StepBuffers, Callable[[int], None]]:
        if keys > len(self._key_slots):
            self.forget()
            self._key_slots = torch.zeros(max(LEAST_KEY_SLOTS, 4 * keys), dtype=torch.int64, device=model.device)
        size = max(self._recorder.least_rows, 1 << (rows - 1).bit_length())
        if size not in self._recordings:
            buffers = StepBuffers(
                hidden=model.final_norm.new_zeros(size, model.hidden_size),
                cos=model.final_norm.new_zeros(size, model.head_dim),
                sin=model.final_norm.new_zeros(size, model.head_dim),
                new_slots=self._key_slots.new_full((size,), SCRATCH_SLOT),
                key_offsets=self._key_slots.new_zeros(size + 1),
                key_slots=self._key_slots,
            )
            self._recordings[size] = buffers, self._recorder.record(model, store, buffers)
        return self._recordings[size]
