import pytest
import torch

from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.algorithms.losses import ClippedLoss
from nemo_rl.batch import Batch
from tests.support import oracle, tiny
from tests.support.combinations import pairwise
from tests.support.grpo import update
from tests.support.ranks import master_weights
from tests.support.training import TOLERANCE, config

SEQUENCES = [tiny.tokens(7, index // 3) + tiny.tokens(2 + index, 10 + index) for index in range(6)]
MASKS = [[0] * 7 + [1] * (len(sequence) - 7) for sequence in SEQUENCES]
MOMENTUM = {"lr": 0.1, "momentum": 0.9}


def rollouts(folder, advantages):
    sampled = torch.cat(oracle.all_logprobs(oracle.load(folder), SEQUENCES, MASKS)).detach()
    batch = Batch.from_sequences(SEQUENCES, MASKS)
    return batch.with_targets(advantage=batch.spread(torch.tensor(advantages)), generation_logprobs=sampled)


def plain_training(folder, advantages, size, beta, per_token):
    """Nothing is skipped here. Returns each weight's change, and the mean loss."""
    model, start = oracle.load(folder), oracle.load(folder)
    optimizer = torch.optim.SGD(model.parameters(), **MOMENTUM)
    old, losses = oracle.all_logprobs(start, SEQUENCES, MASKS), []
    for first in range(0, 6, size):
        part = slice(first, first + size)
        new = oracle.all_logprobs(model, SEQUENCES[part], MASKS[part])
        losses.append(oracle.grpo_loss(new, old[part], advantages[part], old[part], beta, per_token=per_token))
        oracle.gradients(model, losses[-1])
        optimizer.step()
    return {name: p - start.get_parameter(name) for name, p in model.named_parameters()}, sum(losses) / len(losses)


@pytest.mark.parametrize(
    ("ranks", "size", "beta", "per_token"),
    pairwise(["one_rank", "two_ranks"], [6, 2], [0, 0.5], [True, False]),
    indirect=["ranks"],
)
def test_an_update_equals_plain_training_that_skips_nothing(ranks, model_folder, size, beta, per_token):
    folder, advantages = model_folder(), [1.0, 0.0, 0.0, 0.0, -0.5, 2.0]  # the second pair has nothing to compute
    optimizer = {"name": "SGD", "kwargs": MOMENTUM}
    settings = config(
        folder, max_total_sequence_length=16, train_global_batch_size=size, optimizer=optimizer, max_grad_norm=None
    )
    loss = ClippedLoss(LossConfig(reference_policy_kl_penalty=beta, token_level_loss=per_token))
    workers = ranks.build(settings, loss.needs_reference)
    before = workers.apply(master_weights)[0]
    metrics = update(workers, settings, rollouts(folder, advantages), loss)

    expected, expected_loss = plain_training(folder, advantages, size, beta, per_token)
    changes = {name: after - before[name] for name, after in workers.apply(master_weights)[0].items()}
    assert oracle.gradient_error(changes, expected) < TOLERANCE
    assert oracle.error(metrics["train/loss"], expected_loss) < TOLERANCE
    assert metrics["train/token_mult_prob_error"] == pytest.approx(1, abs=TOLERANCE)
    assert (metrics["train/kl_penalty"] > 1e-3) == (beta > 0 and size < 6)


@pytest.mark.parametrize(("advantages", "tokens"), [([1.0, 0, 0, 0, 0, 0], 8), ([0.0] * 6, 0)])
def test_only_sequences_with_a_gradient_reach_the_model_and_only_once(one_rank, model_folder, advantages, tokens):
    settings = config(model_folder(), max_total_sequence_length=16)
    workers, seen = one_rank.build(settings), []
    workers.worker.packed_model.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: seen.append(args[0].numel())
    )
    batch = rollouts(model_folder(), advantages)
    metrics = update(workers, settings, batch, ClippedLoss(LossConfig()))
    assert workers.worker.reference is None
    assert sum(seen) == metrics["packing/computed_tokens"] == tokens
    assert metrics["packing/real_tokens"] == sum(map(len, SEQUENCES))
    assert metrics["train/global_valid_toks"] == sum(map(sum, MASKS))


def test_drift_is_the_mean_factor_between_generator_and_trainer(one_rank, model_folder):
    settings, batch = config(model_folder(), max_total_sequence_length=16), rollouts(model_folder(), [1.0] * 6)
    shifts = 0.1 * (-1) ** torch.arange(batch.num_targets)
    batch = batch.with_targets(generation_logprobs=batch.per_target["generation_logprobs"] + shifts)
    metrics = update(one_rank.build(settings), settings, batch, ClippedLoss(LossConfig()))
    assert metrics["train/token_mult_prob_error"] == pytest.approx(1.10517, rel=TOLERANCE)
    assert metrics["train/gen_kl_error"] == pytest.approx(0.005, rel=0.02)
