"""Experts on the DTensor worker: their spread over ranks, their load, and the replay of a sampler's choices."""

from contextvars import copy_context

import numpy as np
import pytest
import torch

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.errors import UserError
from nemo_rl.generation.protocol import Request
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.experts import REPLAYED_EXPERTS, enable_router_replay
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from nemo_rl.rollouts.episode import Episode, to_batch
from tests.support import engines, jobs, local, oracle, tiny
from tests.support.layouts import parse
from tests.support.ranks import master_weights, save, streamed_weights, take_gradients
from tests.support.training import PADDED, TOLERANCE, Case, config

REPLAY = {"router_replay": {"enabled": True}}


@pytest.fixture
def start(processes, one_rank):
    def build(layout, folder, **settings):
        size, settings = parse(layout, 32, **settings)
        settings = config(folder, **settings)
        return (processes(size) if size > 1 else one_rank).build(settings, with_reference=True), settings

    return build


def choices(model, sequence):
    """[tokens, layers, choices], as plain transformers makes them."""
    found = []
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [layer.register_forward_pre_hook(lambda _, inputs: found.append(inputs[1])) for layer in layers]
    model(torch.tensor([sequence]))
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1)


@pytest.mark.parametrize(
    "layout",
    [
        *("dtensor", "dtensor ep2 dp2 recompute"),
        *(
            pytest.param(f"dtensor {axes}", marks=pytest.mark.slow)
            for axes in ("ep4 cp2", "tp2 sp cp2", "ep2 cp4 dynamic", "ep2 offload", "ep2 dp4")
        ),
    ],
)
def test_gradient_load_and_step_match_the_oracle(start, model_folder, layout):
    folder, (sequences, masks) = model_folder("qwen3_moe"), tiny.nested()
    optimizer = {"optimizer": {"name": "AdamW", "kwargs": {"lr": 0.01, "eps": 1e-3}}, "max_grad_norm": 0.5}
    (workers, settings), case = start(layout, folder, **optimizer), Case.of(folder, sequences, masks)
    case.check(workers, settings, with_reference=True)

    model, policy = oracle.load(folder), Policy(workers, settings)
    chosen = torch.cat([choices(model, sequence[:-1]) for sequence in sequences])
    assert case.train(policy).expert_load.tolist() == [
        layer.flatten().bincount().tolist() for layer in chosen.unbind(1)
    ]
    for name, parameter in model.named_parameters():
        parameter.grad = case.gradients[name]
    assert oracle.error(policy.step().grad_norm, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)) < TOLERANCE
    torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3).step()
    assert oracle.gradient_error(workers.apply(streamed_weights)[0], dict(model.named_parameters())) < TOLERANCE


def test_a_rank_whose_experts_get_no_token_keeps_up(start, model_folder):
    folder = model_folder("qwen3_moe")
    workers, settings = start("dtensor ep2", folder, **REPLAY)
    batch = with_weights(Batch.from_sequences([tiny.tokens(6, 0)], [[1] * 6]), "token_mean")  # one rank has a filler
    batch = batch.with_tokens(experts=torch.tensor([0, 1], dtype=torch.int16).expand(6, 2, 2))
    done = Policy(workers, settings).forward_backward(batch, Sampling(), negative_log_likelihood)
    assert done.expert_load.tolist() == [[5, 5, 0, 0]] * 2
    gradient = workers.apply(take_gradients)[0]["model.layers.0.mlp.experts.down_proj"]
    assert gradient.flatten(1).any(1).tolist() == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("saver", "loader"), [("ep2 dp2", "dp2"), ("", "ep2 dp2")])
def test_a_checkpoint_resumes_with_the_experts_spread_otherwise(start, model_folder, tmp_path, saver, loader):
    folder, ends = model_folder("qwen3_moe"), []
    case = Case.of(folder, *tiny.nested())
    for layout in (saver, loader):
        workers, settings = start(f"dtensor {layout}", folder, optimizer={"kwargs": {"lr": 0.01, "eps": 1e-3}})
        policy = Policy(workers, settings)
        if ends:
            policy.load(tmp_path, 1, 0)
        else:
            case.train(policy), policy.step(), save(policy, tmp_path)
        case.train(policy), policy.step()
        ends.append(workers.apply(master_weights)[0])
    assert oracle.gradient_error(*ends) < TOLERANCE


def perturbed(folder):
    """An engine whose routers lean towards other experts than the policy's."""
    engine = TransformersEngine(folder, "float32", engines.stops(), 16, with_experts=True)
    torch.manual_seed(0)
    for name, parameter in engine.model.named_parameters():
        if name.endswith(("gate.weight", "router.weight", "router.proj.weight")):
            parameter.add_(0.1 * torch.randn_like(parameter))
    return engine


def sample(engine):
    """Two groups, of which the second joins late. Their prompts open alike, and differ in length."""
    prompts = [np.int32(tiny.tokens(60, 0)[:length] + tiny.tokens(3, length)) for length in (52, 55)]
    requests = {n: Request(prompts[n // 3], Sampling(), 12, n // 3, n % 3) for n in range(6)}
    done = engine.generate({n: requests[n] for n in (0, 1, 2)}) | engine.generate({n: requests[n] for n in (3, 4, 5)})
    while len(done) < len(requests):
        done |= engine.generate({})
    return [Episode(advantage=1.0).with_turn(request.prompt, done[n]) for n, request in requests.items()]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "nemotron_h", "gemma4_text", "llama4_text"])
def test_a_sampler_whose_router_is_perturbed_gives_its_choices_to_the_trainer(start, model_folder, family):
    engine = perturbed(model_folder(family))
    episodes = sample(engine)
    branches = [episode.branches[0] for episode in episodes]
    for branch in branches:
        assert (np.sort(branch.experts) == np.sort(choices(engine.model, branch.tokens[:-1].tolist()))).all()
    sampled = torch.from_numpy(np.concatenate([branch.experts for branch in branches])).long()
    load = [layer.flatten().bincount(minlength=4).tolist() for layer in sampled.unbind(1)]

    batch = with_weights(to_batch(episodes), "token_mean")
    policy = Policy(
        *start("dtensor recompute", model_folder(family), **REPLAY | {"sequence_packing": {"train_mb_tokens": 500}})
    )
    done = policy.forward_backward(batch, Sampling(), negative_log_likelihood)
    assert done.expert_load.tolist() == load and done.plan.computed_tokens < len(sampled) / 2
    unreplayed = Batch(batch.tokens, batch.mask, batch.offsets, batch.per_target)
    assert policy.forward_backward(unreplayed, Sampling(), negative_log_likelihood).expert_load.tolist() != load
    assert (
        oracle.error(policy.logprobs(batch, Sampling(), reference=True), policy.logprobs(unreplayed, Sampling()))
        < TOLERANCE
    )


def following(model, routes):
    """Qwen3-MoE's routers take their experts from `routes[0]`, and weigh them by their own softmax."""
    for number, layer in enumerate(model.model.layers):

        def route(router, _, outputs, number=number):
            chosen = routes[0][:, number].long()
            return outputs[0], outputs[0].softmax(-1).gather(1, chosen), chosen

        layer.mlp.gate.register_forward_hook(route)
    return model


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ("dtensor", {}),
        ("dtensor", PADDED),
        ("dtensor ep2 cp2 recompute", {}),
        ("dtensor tp2 sp", {}),
        ("dtensor tp2 sp", PADDED),
    ],
)
def test_a_prefix_that_was_routed_in_two_ways_is_computed_in_both(start, model_folder, layout, keys):
    folder, (sequences, masks), routes = model_folder("qwen3_moe"), tiny.nested(), []
    torch.manual_seed(0)
    by_token = torch.rand(len(tiny.VOCABULARY), 2, 4).argsort()[..., :2].sort().values.short()
    given = [by_token[sequence] for sequence in sequences]
    given[1][6, 0] = torch.tensor([expert for expert in range(4) if expert not in given[1][6, 0]])
    model, logprobs = following(oracle.load(folder), routes), []
    for sequence, mask, experts in zip(sequences, masks, given, strict=True):
        routes[:] = [experts]
        logprobs.append(oracle.logprobs(model, sequence, mask))

    workers, settings = start(layout, folder, **REPLAY | {"sequence_packing": {"train_mb_tokens": 128}} | keys)
    batch = with_weights(Batch.from_sequences(sequences, masks), "token_mean").with_tokens(experts=torch.cat(given))
    done = Policy(workers, settings).forward_backward(batch, Sampling(), negative_log_likelihood)
    assert oracle.error(done.outputs["logprobs"], torch.cat(logprobs)) < TOLERANCE
    expected = oracle.gradients(model, -torch.cat(logprobs).mean())
    assert oracle.gradient_error(workers.apply(take_gradients)[0], expected) < TOLERANCE
    pairs = zip(sequences, given, strict=True)
    histories = {
        str((tokens[:end], experts[:end].tolist())) for tokens, experts in pairs for end in range(1, len(tokens))
    }
    assert keys or done.plan.computed_tokens - done.plan.padding == len(histories) > 51  # as many as with one way


def test_an_expert_outside_the_routers_own_groups_keeps_its_weight(tmp_path, monkeypatch):
    groups = {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}
    monkeypatch.setitem(tiny.ARCHITECTURES, "deepseek_v2", tiny.ARCHITECTURES["deepseek_v3"] | groups)
    model, seen = oracle.load(tiny.save_model(tmp_path, "deepseek_v2")), []
    enable_router_replay(model)
    block, rows = model.model.layers[1].mlp, torch.randn(1, 9, 32)
    block.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[2]))
    copy_context().run(lambda: (REPLAYED_EXPERTS.set(torch.tensor([0, 3]).expand(9, 1, 2)), block(rows)))
    assert oracle.error(seen[0], (rows[0] @ block.gate.weight.T).softmax(-1)[:, [0, 3]]) < TOLERANCE


def test_a_later_turn_leaves_the_choices_of_earlier_ones(model_folder):
    engine = perturbed(model_folder("qwen3_moe"))
    first = sample(engine)[0]
    prompt = np.int32([*first.branches[0].tokens, 5, 6])
    engine.model.model.layers[0].mlp.gate.weight.neg_()
    (completion,) = engine.generate({0: Request(prompt, Sampling(), 3, 0)}).values()
    (before,), (after,) = first.branches, first.with_turn(prompt, completion).branches
    assert (after.experts == np.concatenate([before.experts, completion.experts[len(before.tokens) - 1 :]])).all()
    assert len(after.experts) == len(after.tokens) - 1 and (completion.experts[:9] != after.experts[:9]).any()


def test_a_router_that_cannot_be_told_is_refused(one_rank, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ARCHITECTURES, "phimoe", tiny.BLOCK | {"num_local_experts": 4})
    with pytest.raises(UserError, match="do not choose by a top-k"):
        one_rank.build(config(tiny.save_model(tmp_path, "phimoe"), **REPLAY))


def test_a_run_replays_and_logs_the_load_of_each_expert(model_folder, tmp_path):
    job = [*jobs.tiny_job(model_folder("qwen3_moe"), tmp_path, 2), "policy.router_replay.enabled=true"]
    local.run("grpo", [*job, "grpo.val_period=0", "grpo.val_at_start=false", "grpo.val_at_end=false"])
    rows, loads = (jobs.read_lines(tmp_path / "run" / name) for name in ("metrics.jsonl", "expert_load.jsonl"))
    assert [load["step"] for load in loads] == [1, 2]
    for row, load in zip(rows[-2:], loads, strict=True):
        tokens = np.array(load["tokens"])
        assert tokens.shape == (2, 4) and row["train/token_mult_prob_error"] < 1.001
        shares = tokens / tokens.mean(1, keepdims=True)
        assert (row["train/expert_load_min"], row["train/expert_load_max"]) == pytest.approx(
            (shares.min(), shares.max())
        )
        assert row["packing/computed_tokens"] < row["packing/real_tokens"] / 2
