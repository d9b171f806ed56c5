"""What users of the public API rely on: a faulty loss breaks no rank, and the worker's calls work in any order."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from pydantic import ValidationError

from nemo_rl.batch import Batch, with_weights
from nemo_rl.errors import UserError
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.packing.plan import FlopsModel, plan
from nemo_rl.policy.batching import choose_modes, memory_advice
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.roles import TeacherConfig
from nemo_rl.policy.stored import MODEL
from nemo_rl.policy.stored.reader import StoredState
from nemo_rl.policy.worker import Capabilities, PolicyWorker
from tests.support import oracle, tiny
from tests.support.layouts import parse
from tests.support.ranks import master_weights, streamed_weights, take_gradients
from tests.support.training import TOLERANCE, config

QUICK_LAYOUTS = ["dtensor", "dtensor dp2", "megatron", "megatron pp2"]
SLOW_LAYOUTS = ["dtensor tp2 sp", "dtensor cp2 recompute", "dtensor dp2 offload", "megatron dp2", "megatron tp2 sp"]
each_layout = pytest.mark.parametrize(
    "layout", [*QUICK_LAYOUTS, *(pytest.param(layout, marks=pytest.mark.slow) for layout in SLOW_LAYOUTS)]
)
each_worker = pytest.mark.parametrize("layout", ["dtensor", "megatron"])
BATCH = with_weights(Batch.from_sequences(*tiny.conversations()), "token_mean")
ADAM = {"name": "AdamW", "kwargs": {"lr": 1e-2}}


class Workers:
    """The ranks of one model, called without the driver, with several microbatches for each."""

    def __init__(self, ranks, settings):
        self.ranks = ranks
        parallel = settings.parallelism
        modes = choose_modes(settings, True, Capabilities(FlopsModel(), 1.0, None, "", on_gpu=False))
        shards = plan(BATCH, modes, FlopsModel(), parallel.data_shards(ranks.size), parallel.microbatches).shards
        self._work = []
        for rank in range(ranks.size):
            microbatches = shards[parallel.data_shard_of(rank, ranks.size)]
            self._work.append([(BATCH.select(microbatch.sequences), microbatch) for microbatch in microbatches])

    def train(self, loss, spec=None):
        return self.ranks.scatter("forward_backward", self._work, spec or OutputSpec(), loss)

    def logprobs(self, reference=False):
        last_rank = self.ranks.scatter("forward", self._work, OutputSpec(), reference)[-1]
        return torch.cat([outputs["logprobs"] for outputs in last_rank.outputs])

    def take_gradients(self):
        return self.ranks.apply(take_gradients)[0]

    def weights(self):
        return self.ranks.apply(master_weights)[0]

    def save(self, folder, with_optimizer=True):
        self.ranks.call("start_save", str(folder), with_optimizer)
        assert all(isinstance(files, dict) for files in self.ranks.call("finish_save", str(folder)))


@pytest.fixture
def start(processes, one_rank, model_folder):
    def build(layout, architecture="llama", **settings):
        size, settings = parse(layout, per_rank=22, **{"optimizer": ADAM} | settings)
        settings = config(model_folder(architecture), **settings)
        return Workers((one_rank if size == 1 else processes(size)).build(settings), settings)

    return build


@pytest.fixture(scope="module")
def expected_gradients(model_folder):
    model = oracle.load(model_folder())
    return oracle.gradients(model, -torch.cat(oracle.all_logprobs(model, *tiny.conversations())).mean())


def negative_logprobs(logprobs, batch):
    return -logprobs


def negates_in_place(logprobs, batch):
    return logprobs.neg_()


def constant(logprobs, batch):
    return torch.zeros_like(logprobs)


def reads_a_missing_column(logprobs, batch):
    return logprobs * batch.per_target["advantage"]


def returns_a_scalar(logprobs, batch):
    return logprobs.mean()


def returns_integers(logprobs, batch):
    return logprobs.long()


def returns_nothing(logprobs, batch):
    pass


def fails_in_backward(logprobs, batch):
    return logprobs.exp().add_(1)


def runs_out_of_memory(logprobs, batch):
    raise torch.OutOfMemoryError("CUDA out of memory")


def reads_top_ids(logprobs, batch):
    return -logprobs * (batch.per_target["top_ids"][:, 0] >= 0)


class FailsLaterOnTheLastRank:
    calls = 0

    def __call__(self, logprobs, batch):
        self.calls += 1
        if self.calls > 1 and dist.get_rank() == dist.get_world_size() - 1:
            raise ValueError("too late")
        return -logprobs


def assert_all_zero(gradients):
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.slow
@each_layout
def test_a_faulty_loss_leaves_the_ranks_in_step_and_the_gradient_as_it_was(start, expected_gradients, layout):
    workers = start(layout)
    results = workers.train(FailsLaterOnTheLastRank())
    assert "ValueError: too late" in results[-1].loss_error
    assert results[-1].added_gradient
    assert not any(result.loss_error for result in results[:-1])
    workers.ranks.call("clear_gradients")

    assert workers.train(negative_logprobs)[-1].loss_had_gradient
    results = workers.train(returns_a_scalar)
    assert "It returned a tensor of shape []." in results[-1].loss_error
    assert not any(result.added_gradient for result in results)
    results = workers.train(constant)
    assert not any(result.loss_error or result.loss_had_gradient or result.added_gradient for result in results)
    assert oracle.gradient_error(workers.take_gradients(), expected_gradients) < TOLERANCE


def test_the_message_says_what_the_loss_did(start):
    workers = start("dtensor")
    [result] = workers.train(reads_a_missing_column)
    assert "in reads_a_missing_column" in result.loss_error
    assert result.loss_error.endswith("KeyError: 'advantage'")
    assert "worker.py" not in result.loss_error
    [result] = workers.train(returns_a_scalar)
    assert f"the shape [{len(result.outputs[0]['logprobs'])}]" in result.loss_error
    assert "a tensor of dtype torch.int64" in workers.train(returns_integers)[0].loss_error
    assert "It returned None" in workers.train(returns_nothing)[0].loss_error
    assert "inplace operation" in workers.train(fails_in_backward)[0].loss_error
    assert_all_zero(workers.take_gradients())
    with pytest.raises(torch.OutOfMemoryError):
        workers.train(runs_out_of_memory)


@each_worker
def test_a_loss_may_change_its_input_and_read_integer_outputs(start, expected_gradients, layout):
    workers = start(layout)
    [result] = workers.train(negates_in_place)
    assert (result.outputs[0]["logprobs"] < 0).all()
    assert oracle.gradient_error(workers.take_gradients(), expected_gradients) < TOLERANCE
    workers.train(reads_top_ids, OutputSpec(names=("logprobs", "top_ids", "top_logprobs"), top=2))
    assert oracle.gradient_error(workers.take_gradients(), expected_gradients) < TOLERANCE


def test_an_auxiliary_loss_counts_as_an_added_gradient(start):
    workers = start("megatron", "qwen3_moe", megatron_cfg={"moe_aux_loss_coeff": 0.1})
    [result] = workers.train(returns_nothing)
    assert result.added_gradient
    assert not result.loss_had_gradient


@each_layout
def test_gradients_accumulate_across_all_other_calls(start, expected_gradients, tmp_path, layout):
    workers = start(layout)
    workers.train(negative_logprobs)
    workers.logprobs()
    workers.logprobs(reference=True)
    workers.save(tmp_path)
    workers.train(negative_logprobs)
    for keep_weights in (True, True, False, False):
        workers.ranks.call("offload", keep_weights)
    workers.ranks.apply(streamed_weights)
    workers.ranks.call("onload")
    workers.ranks.call("onload")
    workers.train(negative_logprobs)
    tripled = {name: 3 * gradient for name, gradient in expected_gradients.items()}
    assert oracle.gradient_error(workers.take_gradients(), tripled) < TOLERANCE

    workers.train(negative_logprobs)
    workers.ranks.call("offload", False)
    workers.ranks.call("clear_gradients")
    workers.train(negative_logprobs)
    assert oracle.gradient_error(workers.take_gradients(), expected_gradients) < TOLERANCE


@pytest.mark.slow
@each_layout
def test_load_undoes_later_steps_and_drops_the_gradient(start, tmp_path, layout):
    workers = start(layout)

    def train_and_step():
        workers.train(negative_logprobs)
        workers.ranks.call("step", 1.0)
        return workers.weights()

    starting_logprobs = workers.logprobs()
    workers.save(tmp_path / "start")
    after_one_step = train_and_step()
    workers.save(tmp_path / "one_step")
    after_two_steps = train_and_step()
    for name, expected in [("one_step", after_two_steps), ("start", after_one_step)]:
        workers.train(negative_logprobs)
        workers.ranks.call("load", str(tmp_path / name))
        torch.testing.assert_close(train_and_step(), expected, rtol=0, atol=0)
    assert oracle.error(workers.logprobs(reference=True), starting_logprobs) < TOLERANCE  # which is loaded only now
    assert oracle.error(workers.logprobs(), starting_logprobs) > 1e-2


@each_worker
def test_a_save_can_leave_out_the_optimizer(start, tmp_path, layout):
    workers = start(layout)
    workers.train(negative_logprobs)
    workers.ranks.call("step", 1.0)
    workers.save(tmp_path, with_optimizer=False)
    weights = workers.weights()
    stored = StoredState(tmp_path)
    assert not stored.values
    torch.testing.assert_close({key.removeprefix(MODEL): stored.whole(key) for key in stored.shapes}, weights)

    workers.ranks.call("step", 1.0)
    workers.ranks.call("load", str(tmp_path))
    torch.testing.assert_close(workers.weights(), weights, rtol=0, atol=0)


@each_worker
def test_a_checkpoint_of_another_model_is_refused_and_changes_nothing(start, expected_gradients, tmp_path, layout):
    start(layout, "qwen3").save(tmp_path)
    workers = start(layout)
    workers.train(negative_logprobs)
    with pytest.raises(UserError, match=str(tmp_path)):
        workers.ranks.call("load", str(tmp_path))
    workers.train(negative_logprobs)
    doubled = {name: 2 * gradient for name, gradient in expected_gradients.items()}
    assert oracle.gradient_error(workers.take_gradients(), doubled) < TOLERANCE


@each_worker
def test_a_given_rate_holds_for_one_step(start, expected_gradients, layout):
    workers = start(layout, optimizer={"name": "SGD", "kwargs": {"lr": 0.1}}, max_grad_norm=None)
    expected = {name: weight - 0.3 * expected_gradients[name] for name, weight in workers.weights().items()}
    workers.train(negative_logprobs)
    assert workers.ranks.call("step", 0.5, 0.3)[0].lr == 0.3
    torch.testing.assert_close(workers.weights(), expected, rtol=0, atol=1e-6)
    assert workers.ranks.call("step", 0.5)[0].lr == 0.05


def test_the_reference_pass_drops_only_the_replayed_experts(start, monkeypatch):
    worker: PolicyWorker = start("dtensor").ranks.worker
    columns = []
    monkeypatch.setattr(worker, "_forward", lambda work, *_: columns.extend(work[0][0].per_token) or [])
    worker.forward([(BATCH.with_tokens(experts=BATCH.tokens, image=BATCH.tokens), None)], OutputSpec(), reference=True)
    assert columns == ["image"]


def test_a_config_names_its_keys_under_its_section():
    critic = PolicyConfig.model_validate({"model_name": "m"}, context={"section": "critic"})
    assert PolicyConfig(model_name="m").section == "policy"
    for copied in (critic.with_budget(True, 4096), copy.deepcopy(critic), pickle.loads(pickle.dumps(critic))):
        assert copied.section == "critic"
    assert critic.parallel_keys["tensor"] == "critic.dtensor_cfg.tensor_parallel_size"
    assert memory_advice(critic).startswith("Lower critic.sequence_packing.train_mb_tokens=")
    with pytest.raises(ValidationError, match=r"needs critic\.dtensor_cfg\.tensor_parallel_size of 2"):
        values = {"model_name": "m", "dtensor_cfg": {"sequence_parallel": True}}
        PolicyConfig.model_validate(values, context={"section": "critic"})


def test_a_teacher_names_the_keys_that_it_inherits_under_the_policy():
    student = PolicyConfig(model_name="m", max_total_sequence_length=64)
    assert TeacherConfig(model_name="t").beside(student).section == "teacher"
    advice = r"teacher\.sequence_packing\.train_mb_tokens=8 .* lower policy\.max_total_sequence_length=64"
    with pytest.raises(ValidationError, match=advice):
        TeacherConfig(model_name="t", sequence_packing={"train_mb_tokens": 8}).beside(student)
