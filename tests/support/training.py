"""One training problem, posed to the product and to the oracle."""

from dataclasses import dataclass

import torch

from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.algorithms.losses import ClippedLoss
from nemo_rl.batch import Batch, with_weights
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny
from tests.support.ranks import take_gradients

TOLERANCE = 1e-4
TEMPERATURE, BETA = 0.8, 0.3
PADDED = {"sequence_packing": {"enabled": False}, "dynamic_batching": {"enabled": False}}


def packed(budget, **settings):
    return {"sequence_packing": {"train_mb_tokens": budget, **settings}}


def dynamic(budget, multiple=1):
    batching = {"train_mb_tokens": budget, "sequence_length_round": multiple}
    return {"sequence_packing": {"enabled": False}, "dynamic_batching": batching}


def config(folder, **settings):
    return PolicyConfig(**{"model_name": folder, "max_total_sequence_length": 8, "precision": "float32"} | settings)


def given_loss(logprobs, batch):
    """The column `given` is the loss, and its gradient with respect to each logprob."""
    return batch.per_target["given"] * (1 + logprobs - logprobs.detach())


@dataclass
class Case:
    batch: Batch
    logprobs: torch.Tensor
    loss: float
    gradients: dict

    @classmethod
    def of(cls, folder, sequences, masks, device="cpu", dtype=torch.float32, spread=0.3):
        """Old and reference logprobs lie around the true ones, so that some ratios clip and some do not."""
        model = oracle.load(folder, device, dtype)
        new = oracle.all_logprobs(model, sequences, masks, temperature=TEMPERATURE)
        torch.manual_seed(0)
        old, reference = ([row.detach() + spread * torch.randn_like(row) for row in new] for _ in range(2))
        advantages = (torch.randn(len(sequences)) + 1).tolist()
        loss = oracle.grpo_loss(new, old, advantages, reference, BETA)
        batch = with_weights(Batch.from_sequences(sequences, masks), "token_mean")
        batch = batch.with_targets(
            advantage=batch.spread(torch.tensor(advantages)),
            old_logprobs=torch.cat(old).cpu(),
            reference_logprobs=torch.cat(reference).cpu(),
        )
        return cls(batch, torch.cat(new).detach().cpu(), loss.item(), oracle.gradients(model, loss))

    def train(self, policy):
        loss = ClippedLoss(LossConfig(reference_policy_kl_penalty=BETA))
        return policy.forward_backward(self.batch, Sampling(TEMPERATURE), loss)

    def check(self, workers, policy_config, with_reference=False):
        policy = Policy(workers, policy_config)
        for reference in {False, with_reference}:
            logprobs = policy.logprobs(self.batch, Sampling(TEMPERATURE), reference)
            assert oracle.error(logprobs, self.logprobs) < TOLERANCE
        done = self.train(policy)
        assert oracle.error(done.outputs["logprobs"], self.logprobs) < TOLERANCE
        assert oracle.error(done.loss, self.loss) < TOLERANCE
        assert oracle.gradient_error(workers.apply(take_gradients)[0], self.gradients) < TOLERANCE
        return done.plan


def check_bfloat16(ranks, folder, device, **settings):
    """We must be about as close to the float32 oracle as the oracle itself is when run in bfloat16."""
    settings = config(folder, precision="bfloat16", **settings)
    # With no spread no ratio is near a clip, which rounding could flip.
    exact = Case.of(folder, *tiny.conversations(), spread=0)
    rounded = Case.of(folder, *tiny.conversations(), device, torch.bfloat16, spread=0)
    workers = ranks.build(settings)
    policy = Policy(workers, settings)
    assert policy.capabilities.fallback is None

    done = exact.train(policy)
    assert oracle.error(done.outputs["logprobs"], exact.logprobs) < 3 * oracle.error(rounded.logprobs, exact.logprobs)
    assert oracle.error(done.loss, exact.loss) < 2e-2
    ours, theirs, true = (
        torch.cat([gradients[name].flatten().float().cpu() for name in exact.gradients])
        for gradients in (workers.apply(take_gradients)[0], rounded.gradients, exact.gradients)
    )
    assert oracle.error(ours, true) < 3 * oracle.error(theirs, true) < 0.3
    exact.train(policy)
    assert oracle.error(policy.step().grad_norm, true.norm()) < 5e-2
