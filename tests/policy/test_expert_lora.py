"""The DTensor worker with `lora.adapt_experts`."""

import pytest
import torch

from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.stored.reader import StoredState
from tests.policy.test_lora import moved
from tests.support import merged_oracle, oracle, tiny
from tests.support.layouts import parse
from tests.support.ranks import master_weights, save, streamed_weights, take_gradients
from tests.support.training import TEMPERATURE, TOLERANCE, Case, config, given_loss

EXPERTS = {"adapt_experts": True, "dim": 3, "alpha": 6}  # a rank that the grouped products have to pad


def expected_of(folder, weights):
    """The oracle's logprobs, and their mean's gradient for each factor."""
    factors = merged_oracle.merge(model := oracle.load(folder), weights, scale=2)
    logprobs = torch.cat(oracle.all_logprobs(model, *tiny.conversations(), temperature=TEMPERATURE))
    return logprobs.detach(), dict(zip(factors, torch.autograd.grad(logprobs.mean(), [*factors.values()]), strict=True))


def found_by(workers, policy, case):
    batch = case.batch.with_targets(given=torch.ones(len(case.logprobs)))
    logprobs = policy.forward_backward(batch, Sampling(TEMPERATURE), given_loss).outputs["logprobs"]
    return logprobs, {name: grad for name, grad in workers.apply(take_gradients)[0].items() if lora.is_factor(name)}


def check(ranks, folder, settings, targets=None):
    workers, policy, case = moved(ranks, folder, EXPERTS | {"target_modules": targets}, **settings)
    assert oracle.error(policy.logprobs(case.batch, Sampling(TEMPERATURE), reference=True), case.logprobs) < TOLERANCE

    weights = workers.apply(master_weights)[0]
    expected, expected_gradients = expected_of(folder, weights)
    logprobs, gradients = found_by(workers, policy, case)
    assert oracle.error(logprobs, expected) < TOLERANCE < 1e-3 < oracle.error(case.logprobs, expected)
    assert oracle.gradient_error(gradients, expected_gradients) < TOLERANCE
    assert all(gradient.any() for gradient in gradients.values())

    model = oracle.load(folder)
    factors = {name: weights[name] for name in lora.factor_shapes(model, policy.config.lora)}
    assert {factor.ndim for factor in factors.values()} == ({3} if targets == [] else {2, 3})
    stream = workers.apply(streamed_weights)[0]
    torch.testing.assert_close(stream, factors | pretrained.named_weights(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "layout", "targets"),
    [
        ("gpt_oss", "dtensor", None),
        ("nemotron_h", "dtensor", []),
        ("llama4_text", "dtensor ep2 recompute", []),
        pytest.param("qwen3_moe", "dtensor tp2 sp", None, marks=pytest.mark.slow),
    ],
)
def test_gradients_reference_and_streamed_weights_match_the_oracle(
    one_rank, processes, model_folder, architecture, layout, targets
):
    size, settings = parse(layout)
    check(one_rank if size == 1 else processes(size), model_folder(architecture), settings, targets)


def test_a_checkpoint_has_the_factors_by_name_and_goes_on_in_another_layout(
    one_rank, two_ranks, model_folder, tmp_path
):
    folder = model_folder("qwen3_moe")
    adapter = {"enabled": True, "target_modules": ["q_proj"], **EXPERTS}
    plain, split = (config(folder, lora=adapter, **parse(layout)[1]) for layout in ("dtensor", "dtensor ep2"))
    first, second = two_ranks.build(split), one_rank.build(plain)
    torch.testing.assert_close(first.apply(master_weights)[0], second.apply(master_weights)[0], rtol=0, atol=0)

    case = Case.of(folder, *tiny.conversations())
    saving, loading = Policy(first, split), Policy(second, plain)
    case.train(saving)
    saving.step()
    save(saving, tmp_path)
    shapes = {name: tuple(shape) for name, shape in lora.factor_shapes(oracle.load(folder), plain.lora).items()}
    stored = StoredState(tmp_path).shapes
    assert {key.removeprefix("model/"): tuple(stored[key]) for key in stored if key.startswith("model/")} == shapes
    assert all(tuple(stored[f"optimizer/{name}/exp_avg"]) == shape for name, shape in shapes.items())

    loading.load(tmp_path, steps=1, skipped_in_a_row=0)
    for policy in (saving, loading):
        case.train(policy)
        policy.step()
    assert oracle.gradient_error(second.apply(master_weights)[0], first.apply(master_weights)[0]) < TOLERANCE
