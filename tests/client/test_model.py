"""Sampling, stepping, saving and wrong calls, through the public API."""

import json

import pytest
import torch

import nemo_rl
from nemo_rl.cli import main
from nemo_rl.nn.outputs import NAMES
from tests.client.conftest import RATE
from tests.support import forked, jobs, local, oracle, tiny
from tests.support.training import TOLERANCE

PROMPTS = [tiny.tokens(5, 0), tiny.tokens(3, 1), tiny.tokens(5, 0)]
SEQUENCES, MASKS = [tiny.tokens(9, 2), tiny.tokens(6, 3)], [[0] * 3 + [1] * 6, [0] * 2 + [1] * 4]
BATCH = nemo_rl.Batch.from_sequences(SEQUENCES, MASKS)
ADAM = {"name": "AdamW", "kwargs": {"lr": 1e-2}}


def likelihood(logprobs, batch):
    return -logprobs


def train(model, lr=None):
    model.forward_backward(BATCH, likelihood)
    return model.optim_step(lr)


def logprobs(model):
    return model.forward(BATCH)["logprobs"]


def oracle_logprobs(model):
    return torch.cat(oracle.all_logprobs(model, SEQUENCES, MASKS))


def sampling_error(model, **settings):
    groups = model.sample(PROMPTS, n=3, max_new_tokens=4, **settings)
    batch = nemo_rl.Batch.from_completions(PROMPTS, groups)
    trainers = model.forward(batch, sampling=nemo_rl.Sampling(**settings))["logprobs"]
    return oracle.error(batch.per_target["generation_logprobs"], trainers)


@pytest.mark.parametrize(
    ("layout", "lora"), [("local", False), ("local", True), ("local megatron", False), ("megatron pp2", True)]
)
def test_samples_come_from_the_current_weights(connect, layout, lora):
    policy = connect(layout, lora={"enabled": lora}).policy
    before = logprobs(policy)
    assert sampling_error(policy) < TOLERANCE
    train(policy, lr=1)
    assert oracle.error(logprobs(policy), before) > 100 * TOLERANCE
    assert sampling_error(policy, temperature=0.6, top_k=9) < TOLERANCE
    assert oracle.error(policy.forward(BATCH, reference=True)["logprobs"], before) < TOLERANCE


def test_a_seed_repeats_the_samples_and_no_seed_draws_anew(connect):
    policy = connect().policy
    seeded = policy.sample(PROMPTS, n=4, max_new_tokens=6, seed=1)
    assert seeded == policy.sample(PROMPTS, n=4, max_new_tokens=6, seed=1)
    assert seeded[0] != seeded[2]  # although the two prompts are the same
    assert policy.sample(PROMPTS, max_new_tokens=6) != policy.sample(PROMPTS, max_new_tokens=6)
    assert [len(group) for group in seeded] == [4] * 3 and policy.sample([]) == []
    for completion in seeded[0]:
        assert PROMPTS[0] + completion.tokens and len(completion.logprobs) == len(completion.tokens)
        assert completion.stop_reason == ("stop_token" if completion.tokens[-1] == tiny.EOS else "length")


def test_a_completion_ends_at_a_stop_text_or_at_the_length_limit(connect):
    policy = connect(max_total_sequence_length=9).policy
    ((greedy,),) = policy.sample(PROMPTS[:1], max_new_tokens=100, temperature=0)
    assert (len(greedy.tokens), greedy.stop_reason) == (4, "length")
    ((stopped,),) = policy.sample(PROMPTS[:1], temperature=0, stop=[policy.tokenizer.decode(greedy.tokens[0])])
    assert (stopped.tokens, stopped.stop_reason) == (greedy.tokens[:1], "stop_string")


@pytest.mark.parametrize("container", [list, torch.tensor])
def test_each_prompt_may_have_a_limit_of_its_own(connect, container):
    policy = connect(max_total_sequence_length=9).policy
    whole = policy.sample(PROMPTS, n=2, max_new_tokens=100, seed=0)
    limited = policy.sample(PROMPTS, n=2, max_new_tokens=container([1, 5, 100]), seed=0)
    for limit, group, whole_group in zip([1, 5, 4], limited, whole, strict=True):  # 4 is what the sequence has room for
        assert [sample.tokens for sample in group] == [sample.tokens[:limit] for sample in whole_group]
        assert max(len(sample.tokens) for sample in group) == limit


def test_a_pass_counts_the_tokens_of_its_batch_and_those_that_it_computed(connect):
    sequences = [[*tiny.tokens(6, 0), token, 4, 5] for token in (7, 8)]
    batch = nemo_rl.Batch.from_sequences(sequences, [[0] * 6 + [1] * 3] * 2)
    result = connect().policy.forward_backward(batch, likelihood)
    assert (result.num_tokens, result.computed_tokens) == (18, 6 + 2 + 2)  # no sequence's last token is fed


@pytest.mark.parametrize("lr", [None, 0.03])
def test_a_step_is_that_of_plain_sgd_and_clears_the_gradient(connect, lr):
    policy = connect().policy
    model = oracle.load(policy.config.model_name)
    gradients = oracle.gradients(model, -oracle_logprobs(model).mean())
    torch.optim.SGD(model.parameters(), lr or RATE).step()
    result = train(policy, lr)
    assert result.lr == (lr or RATE)
    assert oracle.error(result.grad_norm, torch.cat([g.flatten() for g in gradients.values()]).norm()) < TOLERANCE
    assert oracle.error(logprobs(policy), oracle_logprobs(model)) < TOLERANCE
    assert policy.optim_step().grad_norm == 0


def test_a_step_without_a_pass_leaves_the_weights_alone(connect):
    policy = connect(optimizer=ADAM).policy
    train(policy)
    before = logprobs(policy)
    assert policy.optim_step().grad_norm == 0 and logprobs(policy).equal(before)


def test_a_save_restores_weights_optimizer_and_sampling_in_another_layout(connect, tmp_path):
    policy = connect(optimizer=ADAM).policy
    policy.save(tmp_path / "saved")
    train(policy)
    policy.sample(PROMPTS, max_new_tokens=2)
    policy.save(tmp_path / "saved")  # which replaces the first
    train(policy)
    expected, next_samples = logprobs(policy), policy.sample(PROMPTS, max_new_tokens=4)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]

    for model in (policy, connect("megatron pp2", optimizer=ADAM).policy):
        model.forward_backward(BATCH, likelihood)
        model.load(tmp_path / "saved")
        train(model)
        assert oracle.error(logprobs(model), expected) < TOLERANCE
        samples = model.sample(PROMPTS, max_new_tokens=4)
        assert [group[0].tokens for group in samples] == [group[0].tokens for group in next_samples]


@pytest.mark.parametrize(("layout", "lora"), [("local", False), ("local", True), ("megatron pp2", False)])
def test_an_export_and_the_export_of_a_save_give_the_models_logprobs(connect, tmp_path, layout, lora):
    policy = connect(layout, lora={"enabled": lora}).policy
    train(policy, lr=1)
    policy.export(tmp_path / "direct")
    policy.save(tmp_path / "saved")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "later")]) == 0
    for name in ("direct", "later"):
        assert oracle.error(oracle_logprobs(oracle.load(tmp_path / name)), logprobs(policy)) < TOLERANCE
    assert {path.name for path in tmp_path.iterdir()} == {"direct", "saved", "later"}


def test_a_jobs_checkpoint_loads_but_is_never_overwritten(connect, model_folder, tmp_path):
    local.run("grpo", [*jobs.tiny_job(model_folder(), tmp_path, 1), "grpo.val_period=0"])
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    policy = connect(optimizer=ADAM).policy
    policy.load(tmp_path / "run")
    assert oracle.error(logprobs(policy), oracle_logprobs(oracle.load(tmp_path / "out"))) < TOLERANCE
    for folder in ("run/checkpoints/step_1", "out"):
        with pytest.raises(nemo_rl.UserError, match="not from an earlier save"):
            policy.save(tmp_path / folder)


def test_a_save_of_another_model_or_setup_is_refused(connect, model_folder, tmp_path):
    session = connect()
    session.policy.save(tmp_path / "saved")
    sgd = {"optimizer.name": "SGD", "precision": "float32"}
    for name, config, message in [
        ("other", sgd | {"model_name": model_folder(seed=1)}, "other.model_name=.* has other weights"),
        ("adapted", sgd | {"lora.enabled": True}, "adapted.lora.enabled is True"),
        ("adam", {}, "saved with optimizer.name=SGD"),
    ]:
        with pytest.raises(nemo_rl.UserError, match=message):
            session.add_model(name, config).load(tmp_path / "saved")


def test_each_model_of_a_session_has_its_own_weights_optimizer_and_engine(connect, model_folder):
    session = connect()
    critic = session.add_model("critic", {"model_name": model_folder("qwen3"), "optimizer": ADAM})
    assert session.models == {"policy": session.policy, "critic": critic}
    before = logprobs(session.policy)
    session.policy.forward_backward(BATCH, likelihood)
    assert train(critic).lr == 1e-2
    assert logprobs(session.policy).equal(before) and session.policy.optim_step().grad_norm > 0
    assert sampling_error(critic) < TOLERANCE and sampling_error(session.policy) < TOLERANCE


def test_a_model_that_cannot_start_names_its_section_and_leaves_the_session_usable(connect):
    session = connect()
    for name, config, message in [
        ("policy", {}, "already has a model"),
        ("my critic", {}, "cannot name a model"),
        ("critic", {"policy.model_name": "x"}, "without a section"),
        ("critic", {"lora.dimm": 4}, r"Unknown key critic.lora.dimm. Did you mean critic.lora.dim\?"),
        ("critic", {"model_name": "nowhere/at_all"}, "critic.model_name=nowhere/at_all"),
        ("critic", {"optimizer.name": "Nope"}, "critic.optimizer.name=Nope"),
        ("critic", {"dtensor_cfg.tensor_parallel_size": 2}, "critic.dtensor_cfg.tensor_parallel_size=2"),
    ]:
        with pytest.raises(nemo_rl.UserError, match=message):
            session.add_model(name, config)
    assert oracle.error(logprobs(session.add_model("critic")), logprobs(session.policy)) < TOLERANCE


def test_wrong_calls_are_refused_and_leave_the_model_usable(connect, tmp_path):
    policy = connect(max_total_sequence_length=12).policy
    before, size = logprobs(policy), policy.vocab_size

    def sequence(ids):
        return nemo_rl.Batch.from_sequences([[1, 2], ids], [[0, 1], [1] * len(ids)])

    calls = {
        f"Sequence 1 has the id {size}": lambda: policy.forward(sequence([1, size])),
        "Sequence 1 has the id -100": lambda: policy.forward_backward(sequence([-100, 1]), likelihood),
        "policy.max_total_sequence_length is 12": lambda: policy.forward(sequence([1] * 20)),
        "made by nemo_rl.Batch": lambda: policy.forward(SEQUENCES),
        f"names from {', '.join(NAMES)}": lambda: policy.forward(BATCH, ["logits"]),
        "need top=K": lambda: policy.forward(BATCH, ["top_ids"]),
        "which given_logprobs needs": lambda: policy.forward(BATCH, ["given_logprobs"]),
        "The column given_ids": lambda: policy.forward(BATCH.with_targets(given_ids=BATCH.tokens[BATCH.mask])),
        "one number for each sequence": lambda: BATCH.with_sequences(episode=[[0], [1]]),
        "what Model.sample returns": lambda: nemo_rl.Batch.from_completions([[1]], [[[2, 3]]]),
        "takes a nemo_rl.Sampling": lambda: policy.forward(BATCH, sampling=0.7),
        "no reduction 'mean'": lambda: policy.forward_backward(BATCH, likelihood, "mean"),
        "one finite weight for each target": lambda: policy.forward_backward(BATCH, likelihood, [1.0]),
        "function of two arguments": lambda: policy.forward_backward(BATCH, lambda logprobs: logprobs),
        "overwrite the batch's column": lambda: policy.forward_backward(
            BATCH.with_targets(logprobs=before), likelihood
        ),
        "lr must be a finite number": lambda: policy.optim_step(lr=float("nan")),
        "Prompt 0 must be a list": lambda: policy.sample(PROMPTS[0]),
        "apply_chat_template": lambda: policy.sample(["What is 1 + 1?"]),
        "Prompt 1 is empty": lambda: policy.sample([[1], []]),
        f"Prompt 0 has the id {size}": lambda: policy.sample([[size]]),
        "leaves no room": lambda: policy.sample([[1] * 12]),
        "n must be a whole number": lambda: policy.sample(PROMPTS, n=0),
        "max_new_tokens must be": lambda: policy.sample(PROMPTS, max_new_tokens=0),
        r"max_new_tokens\[1\] must be": lambda: policy.sample(PROMPTS, max_new_tokens=[2, 0, 2]),
        "3 prompts, but max_new_tokens is a list of length 2": lambda: policy.sample(PROMPTS, max_new_tokens=[2, 2]),
        "seed must be": lambda: policy.sample(PROMPTS, seed=-1),
        "temperature": lambda: policy.sample(PROMPTS, temperature=-1),
        "stop takes a list": lambda: policy.sample(PROMPTS, stop="\n"),
        "No checkpoint at": lambda: policy.load(tmp_path / "nothing"),
        "LoRA": lambda: policy.export(tmp_path / "out", adapter=True),
        "path of a folder": lambda: policy.save(None),
    }
    for message, call in calls.items():
        with pytest.raises(nemo_rl.UserError, match=message):
            call()
    assert logprobs(policy).equal(before) and not list(tmp_path.iterdir())
    assert sampling_error(policy) < TOLERANCE and train(policy).grad_norm > 0


@pytest.mark.parametrize("tokens", [[], [[]], [[1]], [[1, 2, 3]]])
def test_a_batch_without_targets_has_no_loss_and_no_gradient(connect, tokens):
    policy = connect().policy
    batch = nemo_rl.Batch.from_sequences(tokens, [[0] * len(sequence) for sequence in tokens])
    assert policy.forward(batch)["logprobs"].shape == (0,)
    assert policy.forward_backward(batch, likelihood).loss == 0
    assert policy.forward_backward_custom(batch, lambda logprobs, _: logprobs.sum()).loss == 0
    assert policy.optim_step().grad_norm == 0


def test_a_closed_session_says_so(connect):
    with connect() as session:
        policy = session.policy
    for call in (lambda: logprobs(policy), lambda: policy.sample(PROMPTS), lambda: session.add_model("critic")):
        with pytest.raises(nemo_rl.UserError, match="session is closed"):
            call()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"grpo.max_num_steps": 3}, "only the sections policy and cluster"),
        ({"policy.train_global_batch_size": 8}, "your loop chooses its batches"),
        ({"policy.scheduler.name": "cosine"}, "needs policy.scheduler.decay_steps"),
        ({"policy.lora.enable": True}, "Did you mean policy.lora.enabled"),
        ({"cluster": {"runtime": "local", "cpu_workers": 2}}, "cluster.runtime=ray"),
    ],
)
def test_a_config_that_would_be_ignored_is_refused(config, message):
    with pytest.raises(nemo_rl.UserError, match=message):
        nemo_rl.connect(config)


def test_the_local_runtime_calls_the_loss_itself(connect):
    seen = []
    connect().policy.forward_backward(BATCH, lambda logprobs, batch: seen.append(len(logprobs)) or -logprobs)
    assert sum(seen) == BATCH.num_targets


ON_RAY = """
import json, sys, torch, nemo_rl
from neighbour import SCALE

config = {"policy.model_name": sys.argv[1], "policy.optimizer.kwargs.lr": 0.01} | json.loads(sys.argv[2])
with nemo_rl.connect(config) as session:
    policy, prompts, figures = session.policy, [[5, 6, 7], [8, 9]], []
    other = session.add_model("other")
    for step in range(2):
        batch = nemo_rl.Batch.from_completions(prompts, policy.sample(prompts, n=3, max_new_tokens=4, seed=step))
        try:
            policy.forward_backward(batch, lambda logprobs, batch: logprobs.sum())
        except nemo_rl.UserError:
            figures.append(-1)
        figures.append(policy.forward_backward(batch, lambda logprobs, batch: -SCALE() * logprobs).loss)
        figures.append(policy.forward_backward_custom(batch, lambda logprobs, batch: logprobs.var()).loss)
        figures.append(policy.optim_step().grad_norm)
    policy.save("saved")
    other.load("saved")
    figures += other.sample(prompts, max_new_tokens=4, seed=0)[0][0].logprobs
print(json.dumps(figures))
"""


@pytest.mark.slow
def test_a_script_gives_the_same_figures_on_two_ray_ranks_as_locally(model_folder, tmp_path):
    (tmp_path / "script.py").write_text(ON_RAY)
    (tmp_path / "neighbour.py").write_text("def SCALE():\n    return 2\n")
    figures = []
    for cluster in ({"runtime": "local"}, {"cpu_workers": 2}):
        arguments = [model_folder(), json.dumps({"cluster": cluster | {"gpus_per_node": 0}})]
        done = forked.succeed(["script.py", *arguments], cwd=tmp_path)
        figures.append(json.loads(done.stdout.splitlines()[-1]))
    assert figures[1] == pytest.approx(figures[0], rel=1e-3) and figures[0].count(-1) == 2
