"""The Megatron worker's experts: grouped products, router replay, and the load."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl.batch import Batch
from nemo_rl.cli import main
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.stored import MODEL
from nemo_rl.policy.stored.reader import StoredState
from tests.support import local, oracle, tiny
from tests.support.layouts import parse
from tests.support.ranks import save, streamed_weights, take_gradients
from tests.support.training import PADDED, TOLERANCE, Case, check_bfloat16, config, given_loss

AUX = 0.3
# Each has two layers of four experts, which are not its first two layers. The given experts may lie in both groups.
DEEPSEEK = {"architecture": "deepseek_v3", "num_hidden_layers": 3, "n_group": 2}
NEMOTRON = {"architecture": "nemotron_h", "layers_block_type": ["mamba", "moe", "attention", "moe"]}


class ToldRouters:
    """Plain transformers on one sequence at a time, with routers that take the experts that `choose` gives."""

    def __init__(self, folder, choose):
        self.model, self._choose = oracle.load(folder), choose
        routers = [module for name, module in self.model.named_modules() if name.endswith((".gate", ".router"))]
        self.load = torch.zeros(2, 4, dtype=torch.long)
        for number, router in enumerate(routers):
            router.register_forward_hook(partial(self._route, number))

    def logprobs_and_balance(self, sequence, mask):
        self._fed = max(position for position, kept in enumerate([1, *mask[1:]]) if kept)
        self._given, self._balance = self._choose(sequence), 0
        return oracle.logprobs(self.model, sequence, mask), self._balance / 2

    def _route(self, layer, gate, inputs, outputs):
        logits, _, chosen = outputs
        chosen = torch.stack([c if g[0] < 0 else g.long() for c, g in zip(chosen, self._given[:, layer], strict=True)])
        scores = logits.sigmoid() if hasattr(gate, "e_score_correction_bias") else logits.softmax(-1)
        weights = scores.gather(1, chosen)
        scores = scores / scores.sum(1, keepdim=True)
        if getattr(gate, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        if self._fed:
            counts = chosen[: self._fed].flatten().bincount(minlength=gate.num_experts)
            self.load[layer] += counts
            self._balance = self._balance + gate.num_experts * (counts / counts.sum()) @ scores[: self._fed].mean(0)
        return logits, weights * getattr(gate, "routed_scaling_factor", 1), chosen


def by_history(sequence):
    """[tokens, layers, choices], as a sampler's: equal where the history is. Every third is left to the router."""
    rows = []
    for length in range(1, len(sequence) + 1):
        generator = torch.Generator().manual_seed(sum(sequence[:length]) + length)
        drawn = torch.rand(2, 4, generator=generator).topk(2).indices.sort().values
        rows.append(drawn if length % 3 else torch.full_like(drawn, -1))
    return torch.stack(rows).short()


def the_first_two(sequence):
    return torch.tensor([0, 1]).expand(len(sequence), 2, 2).short()


def unknown(sequence):
    return torch.full((len(sequence), 2, 2), -1).short()


@pytest.mark.parametrize(
    ("layout", "choose", "changes", "mode"),
    [
        ("megatron", unknown, {}, PADDED),
        ("megatron recompute", by_history, {"norm_topk_prob": True}, {}),
        ("megatron ep2", the_first_two, {}, {}),  # so the second rank gets no token
        ("megatron tp2 sp", by_history, {"moe_intermediate_size": 12}, {}),  # half of which must be padded
        *(
            pytest.param(layout, by_history, changes, {}, marks=pytest.mark.slow)
            for layout, changes in [
                ("megatron ep2 cp2 tp2 sp pp2 recompute", DEEPSEEK),
                ("megatron tp2 sp etp1 ep2", NEMOTRON),
                ("megatron etp2 ep2", {"architecture": "gpt_oss"}),
            ]
        ),
    ],
)
def test_the_given_experts_are_used_weighed_balanced_and_counted(processes, tmp_path, layout, choose, changes, mode):
    folder, (sequences, masks) = (
        tiny.save_model(tmp_path, **{"architecture": "qwen3_moe"} | changes),
        tiny.conversations(),
    )
    told = ToldRouters(folder, choose)
    logprobs, balances = zip(*map(told.logprobs_and_balance, sequences, masks), strict=True)
    expected = torch.cat(logprobs)
    balance = sum(len(row) * loss for row, loss in zip(logprobs, balances, strict=True)) / len(expected)
    unforced = torch.cat(oracle.all_logprobs(oracle.load(folder), sequences, masks))
    assert (oracle.error(expected, unforced) > 1e-2) == (choose is not unknown)

    replay = {"router_replay": {"enabled": choose is not unknown}, "megatron_cfg": {"moe_aux_loss_coeff": AUX}}
    size, settings = parse(layout, 32, **replay, **mode)
    settings, ones = config(folder, **settings), torch.ones(len(expected))
    workers = processes(size).build(settings, with_reference=True)
    policy = Policy(workers, settings)
    batch = Batch.from_sequences(sequences, masks).with_targets(given=ones, loss_weight=ones / len(ones))
    if choose is not unknown:
        batch = batch.with_tokens(experts=torch.cat([choose(sequence) for sequence in sequences]))
    assert oracle.error(policy.logprobs(batch, Sampling()), expected) < TOLERANCE
    assert oracle.error(policy.logprobs(batch, Sampling(), reference=True), unforced) < TOLERANCE

    done = policy.forward_backward(batch, Sampling(), given_loss)
    assert oracle.error(done.outputs["logprobs"], expected) < TOLERANCE
    assert done.aux_loss == pytest.approx(balance.item(), rel=TOLERANCE)
    assert done.expert_load.tolist() == told.load.tolist()
    gradients = oracle.gradients(told.model, expected.mean() + AUX * balance)
    assert oracle.gradient_error(workers.apply(take_gradients)[0], gradients) < TOLERANCE


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.counts[func.overloadpacket.__name__] += len(result) if isinstance(result, list) else 1
        return result


def start_counting(worker):
    worker.operations = Operations().__enter__()


def stop_counting(worker):
    worker.operations.__exit__(None, None, None)
    return worker.operations.counts


def test_more_experts_take_no_more_operations(processes, model_folder):
    def operations(experts):
        folder = model_folder("qwen3_moe", num_experts=experts)
        settings = config(folder, **parse("megatron ep2")[1])
        workers = processes(2).build(settings)
        policy, case = Policy(workers, settings), Case.of(folder, *tiny.conversations())
        workers.apply(start_counting)
        case.train(policy)
        return workers.apply(stop_counting)[0]

    few = operations(4)
    assert few == operations(16) and few["_grouped_mm"] == 2 * 2 * 3  # layers, maps, and products with backward


@pytest.mark.slow
def test_experts_in_bfloat16_are_as_close_as_the_oracles_own(processes, model_folder):
    """Every expert is chosen, as rounding would flip choices."""
    size, settings = parse("megatron ep2")
    check_bfloat16(processes(size), model_folder("qwen3_moe", num_experts_per_tok=4), "cpu", **settings)


@pytest.mark.slow
def test_frozen_routers_stay_as_they_were_through_a_resume_and_an_export(two_ranks, model_folder, tmp_path):
    overrides = [f"policy.model_name={model_folder('qwen3_moe')}", f"logger.log_dir={tmp_path / 'run'}"]
    overrides += ["policy.megatron_cfg={enabled:true,freeze_moe_router:true}", "policy.optimizer.kwargs.lr=1e-2"]
    overrides += ["policy.train_global_batch_size=4", "sft.val_period=0"]
    for steps, axis in enumerate(["pipeline", "expert"], 1):
        layout = f"policy.megatron_cfg.{axis}_model_parallel_size=2"
        local.run("sft", [*overrides, layout, f"sft.max_num_steps={steps}"], two_ranks)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    before, after = (oracle.load(folder).state_dict() for folder in (model_folder("qwen3_moe"), tmp_path / "out"))
    assert {name for name in before if before[name].equal(after[name])} == {
        f"model.layers.{n}.mlp.gate.weight" for n in (0, 1)
    }


def test_a_frozen_router_takes_a_checkpoints_values_and_saves_them_unrounded(one_rank, model_folder, tmp_path):
    folder, name = model_folder("gpt_oss"), "model.layers.0.mlp.router.bias"
    trained = config(folder, optimizer={"kwargs": {"lr": 0.1}})
    frozen = config(folder, precision="bfloat16", megatron_cfg={"enabled": True, "freeze_moe_router": True})
    policy = Policy(first := one_rank.build(trained), trained)
    Case.of(folder, *tiny.conversations()).train(policy), policy.step(), save(policy, tmp_path / "trained")
    expected = first.apply(streamed_weights)[0][name]

    policy = Policy(workers := one_rank.build(frozen), frozen)
    policy.load(tmp_path / "trained", 1, 0)
    save(policy, tmp_path / "frozen")
    assert workers.apply(streamed_weights)[0][name].equal(expected.bfloat16())
    assert StoredState(str(tmp_path / "frozen")).whole(MODEL + name).equal(expected)


class Sums(TorchDispatchMode):
    """Collects the operations that add several floating-point values into one place, which a GPU does atomically."""

    def __init__(self):
        super().__init__()
        self.atomic = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__.strip("_")
        if name in ("index_add", "scatter_add") and args[0].is_floating_point():
            _, dim, index, *_ = args
            if (index.sort(dim if index.ndim > 1 else 0).values.diff(dim=dim if index.ndim > 1 else 0) == 0).any():
                self.atomic.append(name)
        elif name.startswith(("index_put", "scatter_reduce", "embedding_dense_backward")):
            self.atomic.append(name)
        return func(*args, **kwargs or {})


def atomic_sums_in_a_mixture(worker):
    from nemo_rl.policy.megatron.layers.routing import RoutingInputs

    mixture = worker.model.chunks[0].decoder.layers[0].blocks[1].mixer
    hidden = torch.randn(20, 32, requires_grad=True)
    with Sums() as sums:
        mixture(hidden, SimpleNamespace(routing=RoutingInputs(None, torch.ones(20), None))).square().sum().backward()
    assert hidden.grad.all()
    return sums.atomic


def test_experts_are_summed_without_atomic_adds_forward_and_backward(processes, model_folder):
    size, settings = parse("megatron etp2 ep2")
    workers = processes(size).build(config(model_folder("gpt_oss", num_experts_per_tok=3), **settings))
    assert workers.apply(atomic_sums_in_a_mixture) == [[]] * size
