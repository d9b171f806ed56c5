"""KTO (Ethayarajh et al., 2024), which learns from completions that were each rated good or bad, with no pairs.

This is a whole algorithm in one file. It gets a config, logging, checkpoints and resuming from `nemo_rl.Job`:

    uv run nemo-rl run examples/kto.py:KTOJob data.train.data_path=examples/ratings.jsonl kto.beta=0.1

Each row has a `prompt`, a `completion`, and a `label` that is true if the completion is a good one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

import nemo_rl

type Row = dict[str, Any]


class KTOConfig(nemo_rl.LoopConfig):
    """The `kto` section. It also has the keys of every loop, such as max_num_steps and val_period."""

    beta: PositiveFloat = 0.1
    desirable_weight: PositiveFloat = 1.0
    undesirable_weight: PositiveFloat = 1.0


class KTOJob(nemo_rl.Job):
    algorithm = "kto"

    kto: KTOConfig = KTOConfig()

    def train(self, run: nemo_rl.Run) -> None:
        for step in run.steps(validate=partial(self.validate_on, run)):
            batch = rated_batch(run.policy, run.rows(step))
            # The loss of each row depends on the whole batch, through the KL estimate. So it runs here, on all of it.
            result = run.policy.forward_backward_custom(batch, self.loss)
            run.policy.optim_step()
            run.log({"train/kl": kl_estimate(log_ratios(result.outputs["logprobs"], batch))})

    def loss(self, logprobs: Tensor, batch: nemo_rl.Batch) -> Tensor:
        """A good completion should gain more over the reference than an arbitrary one does, and a bad one less."""
        ratios = log_ratios(logprobs, batch)
        gains = self.kto.beta * (ratios.chunk(2)[0] - kl_estimate(ratios))
        is_good = batch.per_sequence["is_good"].chunk(2)[0]
        good_losses = self.kto.desirable_weight * (1 - gains.sigmoid())
        bad_losses = self.kto.undesirable_weight * (1 - (-gains).sigmoid())
        return torch.where(is_good, good_losses, bad_losses).mean()

    def validate_on(self, run: nemo_rl.Run) -> dict[str, Tensor]:
        if not run.validation_rows:
            return {}
        batch = rated_batch(run.policy, run.validation_rows)
        return {"validation/loss": self.loss(run.policy.forward(batch)["logprobs"], batch)}


def rated_batch(policy: nemo_rl.Model, rows: Sequence[Row]) -> nemo_rl.Batch:
    """The first half has each row. The second half has each prompt with the next row's completion, for the KL."""
    completions = [row["completion"] for row in rows]
    prompts = [row["prompt"] for row in rows] * 2
    sequences, masks = [], []
    for prompt, completion in zip(prompts, [*completions, *completions[1:], completions[0]], strict=True):
        question = [{"role": "user", "content": prompt}]
        prompt_ids = encode(policy, question, add_generation_prompt=True)
        ids = encode(policy, [*question, {"role": "assistant", "content": completion}], add_generation_prompt=False)
        sequences.append(ids)
        masks.append([index >= len(prompt_ids) for index in range(len(ids))])
    batch = nemo_rl.Batch.from_sequences(sequences, masks).with_sequences(is_good=[is_good(row) for row in rows] * 2)
    return batch.with_targets(reference_logprobs=policy.forward(batch, reference=True)["logprobs"])


def encode(policy: nemo_rl.Model, messages: list[dict[str, str]], add_generation_prompt: bool) -> list[int]:
    ids: Any = policy.tokenizer.apply_chat_template(
        messages, add_generation_prompt=add_generation_prompt, return_dict=False
    )
    return list(ids)


def is_good(row: Row) -> bool:
    """A CSV file has its labels as text."""
    label = str(row.get("label")).lower()
    if label not in ("true", "false", "1", "0"):
        raise nemo_rl.UserError(f"Each row needs a label that is true or false, but one has {row.get('label')!r}.")
    return label in ("true", "1")


def log_ratios(logprobs: Tensor, batch: nemo_rl.Batch) -> Tensor:
    """[sequences]: how much likelier each completion is under the policy than under the reference."""
    return batch.sequence_sums(logprobs - batch.per_target["reference_logprobs"])


def kl_estimate(ratios: Tensor) -> Tensor:
    """From the mismatched half of the batch. As in the paper, it has no gradient, and is never negative."""
    return ratios.chunk(2)[1].mean().clamp(min=0).detach()
