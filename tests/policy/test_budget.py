"""`train_mb_tokens=auto`, and going on after running out of memory."""

from math import prod

import pytest
import torch

from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from nemo_rl.nn import memory
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy import batching
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.roles import ValueConfig
from tests.support import oracle, tiny
from tests.support.layouts import parse
from tests.support.ranks import take_gradients
from tests.support.training import PADDED, TEMPERATURE, TOLERANCE, Case, config, dynamic, packed

CPU, MIB = torch.device("cpu"), 2**20
WORKERS = [{}, {"megatron_cfg": {"enabled": True}}]


@pytest.fixture(scope="module")
def case(model_folder):
    return Case.of(model_folder(), *tiny.conversations())


def largest(plan):
    return max(prod(microbatch.shape) for microbatch in plan.microbatches)


def test_the_peak_counts_what_is_alive_at_one_time():
    def allocate():
        kept = torch.empty(MIB, dtype=torch.uint8)
        for size in (3, 2):
            torch.empty(size * MIB, dtype=torch.uint8)
        return kept

    assert memory.peak_bytes(allocate, CPU) == 4 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("settings", [packed("auto"), dynamic("auto", multiple=20), packed("auto") | WORKERS[1]])
def test_auto_follows_the_free_memory_and_a_full_microbatch_fits(one_rank, model_folder, monkeypatch, settings):
    settings = config(model_folder(), max_total_sequence_length=100, **settings)
    workers, found = one_rank.build(settings), []
    for free in (8 * MIB, 16 * MIB):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        policy = Policy(workers, settings)
        count = policy.measured_budget // 100
        full = Case.of(model_folder(), [tiny.tokens(100, seed) for seed in range(count)], [[1] * 100] * count)
        assert free / 4 < memory.peak_bytes(lambda full=full, policy=policy: full.train(policy), CPU) < free
        assert oracle.gradient_error(workers.apply(take_gradients)[0], full.gradients) < TOLERANCE
        found.append(policy.measured_budget)
    assert found[1] == 2 * found[0]


def test_auto_holds_the_longest_sequence(one_rank, model_folder, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 0)
    settings = config(model_folder(), max_total_sequence_length=1000, **packed("auto"))
    assert Policy(one_rank.build(settings), settings).measured_budget == 1000


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dtensor cp2", "megatron pp2"])
def test_auto_works_on_several_ranks(two_ranks, model_folder, case, monkeypatch, layout):
    monkeypatch.setattr(batching, "MAX_AUTO_TOKENS_ON_CPU", 512)
    settings = config(model_folder(), max_total_sequence_length=128, **parse(layout)[1] | packed("auto"))
    policy = Policy(two_ranks.build(settings, with_reference=True), settings)
    assert policy.measured_budget == 512 * settings.parallelism.context
    case.train(policy)
    assert oracle.gradient_error(two_ranks.apply(take_gradients)[0], case.gradients) < TOLERANCE


@pytest.mark.slow
def test_auto_tries_a_scalar_head_where_the_model_has_one(two_ranks, model_folder, monkeypatch):
    monkeypatch.setattr(batching, "MAX_AUTO_TOKENS_ON_CPU", 512)
    keys = parse("megatron dp2")[1] | packed("auto")
    settings = ValueConfig(model_name=model_folder(), max_total_sequence_length=128, **keys)
    assert Policy(two_ranks.build(settings), settings).measured_budget == 512


def run_out_of_memory(worker, above):
    """A real allocation fails in the first layer: late in backward, or in a forward that has none."""

    def fail(module, inputs, output):
        if output.numel() // output.shape[-1] <= above:
            return
        if not output.requires_grad:
            torch.empty(2**60, dtype=torch.uint8)
        output.register_hook(lambda _: torch.empty(2**60, dtype=torch.uint8))

    model = worker.model.chunks if worker.config.megatron_cfg.enabled else worker.packed_model
    next(
        m for name, m in model.named_modules() if name.endswith(("input_layernorm", "blocks.0.norm"))
    ).register_forward_hook(fail)


SHARDED = {"dtensor_cfg": {"cpu_offload": True}}  # which makes a lone rank use FSDP, as it does on a GPU


@pytest.mark.parametrize("settings", [*WORKERS, SHARDED, dynamic(500)])
def test_one_rank_replans_after_running_out_of_memory_and_gets_the_same_gradient(
    one_rank, model_folder, case, settings
):
    settings, said = config(model_folder(), **settings), []
    workers = one_rank.build(settings, with_reference=True)
    run_out_of_memory(workers.worker, above=25)
    policy = Policy(workers, settings, report=said.append)
    assert oracle.error(policy.logprobs(case.batch, Sampling(TEMPERATURE)), case.logprobs) < TOLERANCE
    done = case.train(policy)
    assert largest(done.plan) <= 25 and oracle.error(done.loss, case.loss) < TOLERANCE
    assert oracle.gradient_error(workers.apply(take_gradients)[0], case.gradients) < TOLERANCE
    assert "logprob_mb_tokens=" in said[0] and "train_mb_tokens=" in said[-1]

    said.clear()
    assert case.train(policy).plan == done.plan and not said


def test_a_lowered_budget_still_takes_a_longer_sequence(one_rank, model_folder):
    short = Case.of(model_folder(), [tiny.tokens(11, seed) for seed in range(4)], [[1] * 11] * 4)
    long = Case.of(model_folder(), [tiny.tokens(31, 0)], [[1] * 31])
    workers = one_rank.build(settings := config(model_folder()))
    run_out_of_memory(workers.worker, above=30)
    policy = Policy(workers, settings, report=lambda _: None)
    assert [largest(case.train(policy).plan) for case in (short, long)] == [20, 30]


@pytest.mark.parametrize("settings", [{}, PADDED])
def test_what_no_budget_can_mend_is_raised(one_rank, model_folder, case, settings):
    workers = one_rank.build(settings := config(model_folder(), **settings))
    run_out_of_memory(workers.worker, above=10)
    with pytest.raises(RuntimeError, match="allocate memory"):
        case.train(Policy(workers, settings, report=lambda _: None))


@pytest.mark.parametrize("value", [0, -1, 1.5, "Auto", True])
def test_a_bad_budget_gets_one_message(value):
    with pytest.raises(UserError, match=r"\Apolicy\.sequence_packing\.train_mb_tokens=[^\n]*\Z"):
        compose(SFTJob, [f"policy.sequence_packing.train_mb_tokens={value}"], None)
