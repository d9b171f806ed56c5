"""Direct preference optimization (DPO) and its variant IPO.

Each step raises the logprob of each pair's chosen answer against that of its rejected one, both taken relative to the
reference model, which is the policy as it was at the start. docs/reference/dpo.md has the formulas.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import batched, chain
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, model_validator
from safetensors.numpy import load_file, save
from xxhash import xxh3_64_intdigest

import nemo_rl

REFERENCE_FILE = "reference.safetensors"  # in each checkpoint
REFERENCE_PAIRS_PER_RANK = 16  # in one forward pass
PROGRESS_SECONDS = 30


class DPOConfig(nemo_rl.LoopConfig):
    """The `dpo` section."""

    loss_type: Literal["sigmoid", "ipo"] = "sigmoid"
    """The preference loss: `sigmoid` for DPO, or `ipo` for IPO."""

    reference_policy_kl_penalty: PositiveFloat = 0.05
    """The β of DPO and IPO. A larger value keeps the policy closer to the reference model."""

    preference_loss_weight: NonNegativeFloat = 1.0
    """The weight of the preference loss."""

    sft_loss_weight: NonNegativeFloat = 0.0
    """The weight of an additional SFT loss, which is the negative logprob of the chosen answer."""

    preference_average_log_probs: bool | None = None
    """Whether the preference loss takes the mean of an answer's logprobs, instead of their sum. Null means true for
    IPO, and false for DPO.
    """

    sft_average_log_probs: bool = False
    """Whether the SFT loss takes the mean of the chosen answer's logprobs, instead of their sum."""

    @property
    def averages_log_probs(self) -> bool:
        """Unless the user says otherwise, IPO averages over a sequence's targets, and DPO sums."""
        if self.preference_average_log_probs is None:
            return self.loss_type == "ipo"
        return self.preference_average_log_probs

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.preference_loss_weight or self.sft_loss_weight):
            raise ValueError("preference_loss_weight and sft_loss_weight are both 0, so nothing would be learned")
        return self


class DPOJob(nemo_rl.PairJob):
    algorithm = "dpo"
    defaults_file = "dpo"

    dpo: DPOConfig = DPOConfig()
    """How long DPO runs, and its loss. See docs/reference/dpo.md."""

    def train(self, run: nemo_rl.Run) -> None:
        loss = nemo_rl.losses.PairLoss(
            beta=self.dpo.reference_policy_kl_penalty,
            is_ipo=self.dpo.loss_type == "ipo",
            averages=self.dpo.averages_log_probs,
            preference_weight=self.dpo.preference_loss_weight,
            sft_weight=self.dpo.sft_loss_weight,
            sft_averages=self.dpo.sft_average_log_probs,
        )
        reference = ReferenceLogprobCache(run)
        reference.fill()  # until `run.steps` begins, the policy has its starting weights, also in a resumed run

        def measure(pairs: Sequence[nemo_rl.Example]) -> tuple[dict[str, float], int]:
            batch = reference.to_batch(pairs)
            return loss.metrics(run.policy.forward(batch)["logprobs"], batch), len(pairs)

        for step in run.steps(validate=lambda: run.validation_means(measure)):
            batch = reference.to_batch(run.rows(step))
            result = run.policy.forward_backward(batch, loss, reduction="sequence_sum", whole_episodes=True)
            run.policy.optim_step()
            metrics = loss.metrics(result.outputs["logprobs"], batch)
            run.log({f"train/{name}": value for name, value in metrics.items()})
            run.add_to_checkpoint(reference.write)

    def resolved(self) -> dict[str, Any]:
        values = super().resolved()
        values["dpo"]["preference_average_log_probs"] = self.dpo.averages_log_probs
        return values


class ReferenceLogprobCache:
    """The reference model's summed logprobs for each pair. They are computed once, so no second model is loaded.

    Without LoRA they are all computed before the first update. With LoRA the base model is always at hand, so each
    pair's are computed when it is first used.
    """

    def __init__(self, run: nemo_rl.Run) -> None:
        self._run = run
        self._has_adapter = run.policy.config.lora.enabled
        self._sums: dict[int, list[float]] = {}  # of the chosen and the rejected answer, by a hash of the pair
        if run.resumed_from:
            stored = load_file(run.resumed_from / REFERENCE_FILE)
            self._sums = dict(zip(stored["pairs"].tolist(), stored["logprobs"].tolist(), strict=True))

    def fill(self) -> None:
        """Compute the logprobs for the rest of the run, while the policy still has its starting weights."""
        if self._has_adapter:
            return
        training_pairs, validation_pairs = self._run.remaining_rows(), self._run.validation_rows
        total = len(validation_pairs) + len(training_pairs)
        pairs_per_pass = REFERENCE_PAIRS_PER_RANK * self._run.session.num_ranks
        self._run.say(f"Preparing the reference logprobs of {total:,} pairs.")
        last_report = time.monotonic()
        for index, pairs in enumerate(batched(chain(validation_pairs, training_pairs), pairs_per_pass)):
            if time.monotonic() > last_report + PROGRESS_SECONDS:
                last_report = time.monotonic()
                self._run.say(f"  {index * pairs_per_pass:,}/{total:,}")
            self._compute_missing(pairs)

    def to_batch(self, pairs: Sequence[nemo_rl.Example]) -> nemo_rl.Batch:
        """The batch of these pairs, with the per-sequence column `reference`."""
        if self._has_adapter:
            self._compute_missing(pairs)
        sums = np.array([self._sums[_hash(pair)] for pair in pairs], dtype=np.float64)
        return self._run.to_batch(pairs).with_sequences(reference=sums.flatten())

    def write(self, folder: Path) -> None:
        hashes = np.array(list(self._sums), dtype=np.int64)
        sums = np.array(list(self._sums.values()), dtype=np.float64)
        (folder / REFERENCE_FILE).write_bytes(save({"pairs": hashes, "logprobs": sums}))

    def _compute_missing(self, pairs: Sequence[nemo_rl.Example]) -> None:
        missing = {_hash(pair): pair for pair in pairs if _hash(pair) not in self._sums}
        if missing:
            batch = self._run.to_batch(list(missing.values()))
            logprobs = self._run.policy.forward(batch, reference=self._has_adapter)["logprobs"]
            sums = batch.sequence_sums(logprobs.double()).view(-1, 2)
            self._sums.update(zip(missing, sums.tolist(), strict=True))


def _hash(pair: nemo_rl.Example) -> int:
    """Hash a pair's tokens, targets and images. The hash has 63 bits, so that it fits a signed integer."""
    return xxh3_64_intdigest(pair.identity()) >> 1
