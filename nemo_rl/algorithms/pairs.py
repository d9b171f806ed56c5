"""The step and the validation that DPO and reward models share."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import torch
from torch import Tensor

from nemo_rl.algorithms.preference import PairLoss
from nemo_rl.batch import Batch
from nemo_rl.data.examples import Example
from nemo_rl.data.pairs import pair_batch
from nemo_rl.nn.sampling import Sampling
from nemo_rl.packing.plan import Plan
from nemo_rl.policy.driver import Policy, TrainingPass
from nemo_rl.policy.metrics import expert_load, training_metrics
from nemo_rl.run.run import Session

PAIRS_AT_ONCE = 512


@dataclass(frozen=True)
class PairTraining:
    loss: PairLoss
    output: str  # what the loss takes of each target
    batch_of: Callable[[Sequence[Example]], Batch] = pair_batch

    def step(self, session: Session) -> dict[str, float]:
        with session.timer("policy_and_reference_logprobs"):
            batch = self.batch_of(session.schedule.rows_of(session.step))
        with session.timer("policy_training"):
            trained = self.forward_backward(session.policy, batch)
            stepped = session.policy.step()
        session.run.store_expert_load(session.step, expert_load([trained]))
        own = self.loss.metrics(trained.outputs[self.output], batch)
        shared = training_metrics(session.policy, batch, [trained], [stepped], session.timer.seconds["policy_training"])
        return {f"train/{name}": value for name, value in own.items()} | shared

    def validate(self, session: Session, pairs: Sequence[Example]) -> dict[str, float]:
        totals = defaultdict[str, float](float)
        for batch in map(self.batch_of, batched(pairs, PAIRS_AT_ONCE)):
            for name, value in self.loss.metrics(self._values(session.policy, batch), batch).items():
                totals[f"validation/{name}"] += value * len(batch) / 2 / len(pairs)
        return dict(totals)

    def forward_backward(self, policy: Policy, batch: Batch) -> TrainingPass:
        for_plan = partial(self._with_partners, policy, batch)
        return policy.forward_backward(batch, Sampling(), self.loss, (self.output,), for_plan)

    def _with_partners(self, policy: Policy, batch: Batch, plan: Plan) -> Batch:
        """Only the pairs that the plan has split need a forward pass first."""
        places = {own: n for n, microbatch in enumerate(plan.microbatches) for own in microbatch.sequences}
        if not (split := [own for own in range(len(batch)) if places[own] != places[own ^ 1]]):
            return batch
        partners, part = torch.zeros(len(batch), dtype=torch.float64), batch.select(split)
        partners[[own ^ 1 for own in split]] = self.loss.rewards(self._values(policy, part), part)
        return batch.with_sequences(partner=partners)

    def _values(self, policy: Policy, batch: Batch) -> Tensor:
        return policy.forward(batch, Sampling(), (self.output,))[self.output]
