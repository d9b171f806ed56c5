import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl.errors import UserError
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny
from tests.support.ranks import is_tied, local_sizes, master_weights, streamed_weights
from tests.support.training import TEMPERATURE, TOLERANCE, Case, config, given_loss

SGD = {"name": "SGD", "kwargs": {"lr": 0.1}}


@pytest.fixture(scope="module")
def case(model_folder):
    return Case.of(model_folder(), *tiny.conversations())


def edit_weights(folder, target, change):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    weights = load_file(f"{folder}/model.safetensors")
    change(weights)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return str(target)


@pytest.mark.parametrize("limit", [None, 0.05, 1e6])
def test_a_step_clips_the_gradient_and_reports_its_norm_before(ranks, model_folder, case, limit):
    settings = config(model_folder(), optimizer=SGD, max_grad_norm=limit)
    workers = ranks.build(settings)
    policy, before = Policy(workers, settings), workers.apply(master_weights)[0]
    case.train(policy)
    result = policy.step()

    norm = math.hypot(*(gradient.norm().item() for gradient in case.gradients.values()))
    assert result.grad_norm == pytest.approx(norm, rel=TOLERANCE)
    scale = 0.1 * min(1, (limit or math.inf) / norm)
    for name, after in workers.apply(master_weights)[0].items():
        torch.testing.assert_close(after, before[name] - scale * case.gradients[name], rtol=0, atol=1e-6)


def test_the_schedule_sets_the_rate_of_each_step(one_rank, model_folder):
    settings = config(model_folder(), optimizer=SGD, scheduler={"name": "linear", "warmup_steps": 2})
    policy = Policy(one_rank.build(settings), settings, total_steps=lambda: 6)
    assert [policy.step().lr for _ in range(6)] == pytest.approx([0.05, 0.1, 0.1, 0.075, 0.05, 0.025])


def test_the_reference_stays_the_starting_model(ranks, model_folder, case):
    settings = config(model_folder(), optimizer=SGD)
    policy = Policy(ranks.build(settings, with_reference=True), settings)
    case.train(policy)
    policy.step()
    assert oracle.error(policy.logprobs(case.batch, Sampling(TEMPERATURE), reference=True), case.logprobs) < TOLERANCE
    assert oracle.error(policy.logprobs(case.batch, Sampling(TEMPERATURE)), case.logprobs) > 1e-2


def test_a_non_finite_gradient_skips_the_step_and_three_in_a_row_stop(ranks, model_folder, case):
    settings = config(model_folder(), optimizer=SGD)
    workers = ranks.build(settings)
    policy, before = Policy(workers, settings), workers.apply(master_weights)[0]
    given = torch.ones(case.batch.num_targets)
    given[0] = math.inf  # on one rank only

    def bad_step():
        policy.forward_backward(case.batch.with_targets(given=given), Sampling(), given_loss)
        return policy.step()

    assert not math.isfinite(bad_step().grad_norm)
    assert not math.isfinite(bad_step().grad_norm)
    torch.testing.assert_close(workers.apply(master_weights)[0], before, rtol=0, atol=0)
    with pytest.raises(UserError, match="3 optimizer steps in a row"):
        bad_step()


def test_each_rank_stores_only_its_shard(two_ranks, model_folder):
    for sizes in two_ranks.build(config(model_folder())).apply(local_sizes):
        assert all(stored <= 0.52 * total for stored, total in sizes)


def test_ties_and_float32_buffers_survive_sharding_a_step_and_the_stream(ranks, model_folder):
    folder = model_folder("deepseek_v3")
    settings = config(folder, precision="bfloat16", optimizer=SGD)
    workers = ranks.build(settings)
    policy = Policy(workers, settings)
    Case.of(folder, *tiny.conversations()).train(policy)
    assert policy.step().grad_norm > 0

    assert all(workers.apply(is_tied))
    stream, masters = workers.apply(streamed_weights)[0], workers.apply(master_weights)[0]
    assert "lm_head.weight" not in stream
    assert all(master.dtype == torch.float32 for master in masters.values())
    assert all(torch.equal(stream[name], master.bfloat16()) for name, master in masters.items())
    buffer = "model.layers.1.mlp.gate.e_score_correction_bias"
    stored = load_file(f"{folder}/model.safetensors")[buffer]
    assert not torch.equal(stored.bfloat16().float(), stored)
    torch.testing.assert_close(stream[buffer], stored, rtol=0, atol=0)


def test_small_updates_reach_the_master_weights_under_bfloat16(one_rank, model_folder):
    adam = {"name": "torch.optim.Adam", "kwargs": {"lr": 1e-6}}
    settings = config(model_folder(), precision="bfloat16", optimizer=adam)
    workers = one_rank.build(settings)
    policy, case = Policy(workers, settings), Case.of(model_folder(), [[5, 6, 7]], [[1, 1, 1]])
    assert workers.apply(master_weights)[0]["model.norm.weight"].eq(1).all()
    for _ in range(100):
        case.train(policy)
        policy.step()
    moved = (workers.apply(master_weights)[0]["model.norm.weight"] - 1).abs()
    assert moved.median().item() == pytest.approx(1e-4, rel=0.1)


def test_a_checkpoint_that_unties_what_its_config_ties_loads_both_tensors(ranks, model_folder, tmp_path):
    head = torch.randn(len(tiny.VOCABULARY), 32)
    folder = edit_weights(model_folder(), tmp_path, lambda weights: weights.update({"lm_head.weight": head}))
    Case.of(folder, *tiny.conversations()).check(ranks.build(config(folder)), config(folder))


def test_a_checkpoint_with_a_missing_tensor_is_refused(one_rank, model_folder, tmp_path):
    folder = edit_weights(model_folder(), tmp_path, lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(UserError, match=r"no weights for model\.norm\.weight"):
        one_rank.build(config(folder))


def test_activation_checkpointing_saves_fewer_tensors(one_rank, model_folder, case):
    def saved_bytes(enabled):
        settings = config(model_folder(), dtensor_cfg={"activation_checkpointing": enabled})
        policy, sizes = Policy(one_rank.build(settings), settings), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            case.train(policy)
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 3


def test_padding_stops_at_the_last_learned_position(one_rank, model_folder):
    folder = model_folder("gpt2", max_position_embeddings=30)
    settings = config(folder, sequence_packing={"enabled": False}, dynamic_batching={"sequence_length_round": 16})
    plan = Case.of(folder, *tiny.conversations()).check(one_rank.build(settings), settings)
    assert plan.microbatches[0].shape[1] == 30


def test_building_a_megatron_worker_leaves_torchs_tensors_unpatched(one_rank, model_folder):
    one_rank.build(config(model_folder(), megatron_cfg={"enabled": True}))
    assert not {"type", "cuda"} & {*vars(torch.Tensor), *vars(torch.nn.Parameter)}
