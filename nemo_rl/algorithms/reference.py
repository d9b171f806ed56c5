"""DPO's reference logprobs. Each pair's are computed once and kept, so no second model is loaded."""

import time
from collections.abc import Sequence
from itertools import batched, chain
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from xxhash import xxh3_64_intdigest

from nemo_rl.algorithms.preference import sequence_sums
from nemo_rl.batch import Batch
from nemo_rl.data.examples import Example
from nemo_rl.data.pairs import pair_batch
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from nemo_rl.run.run import Session

FILE = "reference.safetensors"
PAIRS_PER_RANK, REPORT_SECONDS = 16, 30


class KeptReference:
    def __init__(self) -> None:
        self._sums: dict[int, tuple[float, float]] = {}  # by a hash of the pair's tokens and targets

    def prepare(self, validation: Sequence[Example], session: Session) -> None:
        """Before the policy leaves its starting weights, compute all that the rest of the run will need."""
        if session.resumed_from:
            stored = load_file(session.resumed_from / FILE)
            self._sums |= zip(stored["pairs"].tolist(), map(tuple, stored["logprobs"].tolist()), strict=True)
        policy, schedule, reported = session.policy, session.schedule, time.monotonic()
        if policy.config.lora.enabled:  # the base is always at hand
            return
        positions = range(schedule.position(session.done), schedule.position(len(schedule)))
        coming = schedule.rows if len(positions) >= len(schedule.rows) else map(schedule.row, positions)
        total, size = len(validation) + min(len(positions), len(schedule.rows)), PAIRS_PER_RANK * policy.workers.size
        session.run.terminal.say(f"Preparing the reference logprobs of {total:,} pairs.")
        for number, pairs in enumerate(batched(chain(validation, coming), size)):
            if time.monotonic() > reported + REPORT_SECONDS:
                reported = time.monotonic()
                session.run.terminal.say(f"  {number * size:,}/{total:,}")
            self._add(policy, pairs)

    def batch_of(self, policy: Policy, pairs: Sequence[Example]) -> Batch:
        if policy.config.lora.enabled:
            self._add(policy, pairs)
        sums = torch.tensor([self._sums[_key(pair)] for pair in pairs], dtype=torch.float64)
        return pair_batch(pairs).with_sequences(reference=sums.flatten())

    def write(self, folder: Path) -> None:
        sums = torch.tensor(list(self._sums.values()), dtype=torch.float64)
        (folder / FILE).write_bytes(save({"pairs": torch.tensor(list(self._sums)), "logprobs": sums}))

    def _add(self, policy: Policy, pairs: Sequence[Example]) -> None:
        if missing := {key: pair for pair in pairs if (key := _key(pair)) not in self._sums}:
            batch = pair_batch(list(missing.values()))
            logprobs = policy.logprobs(batch, Sampling(), reference=policy.config.lora.enabled)
            self._sums |= zip(missing, map(tuple, sequence_sums(logprobs, batch).view(-1, 2).tolist()), strict=True)


def _key(pair: Example) -> int:
    return xxh3_64_intdigest(pair.tokens.tobytes()) >> 1
