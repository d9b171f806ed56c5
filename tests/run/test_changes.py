"""A resume notices what has changed outside the config, and deletes no checkpoint from before a change."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import nemo_rl
from tests.support import jobs, tiny
from tests.support.local import without_ray
from tests.support.python_api import prompts, tiny_grpo

ALLOWED = {"checkpointing.allow_changes": True}
REWARD = "def score(completion_ids):\n    return [sum(ids) / 100 for ids in completion_ids]\n"


@pytest.fixture(autouse=True)
def _in_a_new_folder(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    without_ray(monkeypatch)
    shutil.copytree(model_folder(), "model")


@pytest.fixture(params=["local", "ray"])
def runtime(request):
    """Where rewards run: in this process, or in processes of their own."""
    return {"cluster.runtime": request.param}


def grpo(steps, config=(), **arguments):
    return nemo_rl.train("grpo", tiny_grpo("model", steps, generations=2) | dict(config), data=prompts(4), **arguments)


def saved():
    return sorted(int(path.name.removeprefix("step_")) for path in Path("run/checkpoints").glob("step_*"))


def check_refused_until_allowed(train, name):
    """`train(steps, config)` has been run for one step, and then something has been changed."""
    with pytest.raises(nemo_rl.UserError, match=rf"{name}.* changed.*checkpointing\.allow_changes=true"):
        train(2, {})
    assert saved() == [1]
    train(3, ALLOWED | {"checkpointing.save_period": 1})
    assert saved() == [1, 3]
    (event,) = jobs.read_lines("run/events.jsonl")
    assert (event["step"], event["event"]) == (2, "changed") and name in event["what"]


def scaled_by(settings):
    return lambda completion_ids: [settings["factor"] * sum(ids) for ids in completion_ids]


def test_a_closures_captured_value():
    grpo(1, reward=scaled_by({"factor": 1}))
    check_refused_until_allowed(lambda steps, config: grpo(steps, config, reward=scaled_by({"factor": 2})), "lambda")


def test_an_edit_of_the_rewards_file():
    Path("reward.py").write_text(REWARD)
    grpo(1, reward="reward.py:score")
    Path("reward.py").write_text(REWARD.replace("100", "10"))
    check_refused_until_allowed(lambda steps, config: grpo(steps, config, reward="reward.py:score"), "reward.py")


@pytest.mark.slow
def test_an_edit_of_a_module_that_the_reward_imports_only_when_it_is_called(runtime):
    Path("scale.py").write_text("FACTOR = 1")
    Path("reward.py").write_text(REWARD.replace("    return", "    import scale\n    return"))
    grpo(1, runtime, reward="reward.py:score")
    Path("scale.py").write_text("FACTOR = 2")
    check_refused_until_allowed(lambda steps, config: grpo(steps, config | runtime, reward="reward.py:score"), "scale")


def test_the_policys_config():
    grpo(1, reward=scaled_by({"factor": 1}))
    file = Path("model/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.1}))
    check_refused_until_allowed(
        lambda steps, config: grpo(steps, config, reward=scaled_by({"factor": 1})), "config.json"
    )


@pytest.mark.slow
def test_the_teachers_weights(model_folder):
    def distil(steps, config):
        settings = {"policy.model_name": "model", "teacher.model_name": "teacher", "logger.log_dir": "run"}
        settings |= {"distillation.max_num_steps": steps, "policy.generation.max_new_tokens": 2}
        settings |= {"distillation.num_prompts_per_step": 2}
        nemo_rl.train("distillation", settings | config, data=prompts(4))

    shutil.copytree(model_folder(seed=1), "teacher")
    distil(1, {})
    shutil.copytree(model_folder(seed=2), "teacher", dirs_exist_ok=True)
    check_refused_until_allowed(distil, "teacher's weights")


def test_a_reward_models_folder():
    def save_judge(seed):
        torch.manual_seed(seed)
        AutoModelForSequenceClassification.from_pretrained("model", num_labels=1).save_pretrained("judge")
        tiny.tokenizer().save_pretrained("judge")

    save_judge(1)
    grpo(1, reward="./judge")
    save_judge(2)
    with pytest.raises(nemo_rl.UserError, match=r"judge has changed.*checkpointing\.allow_changes=true"):
        grpo(2, reward="./judge")


SAME_IN_EVERY_PROCESS = """
import dataclasses, enum, functools, logging, re, sys, threading
from random import uniform
import numpy as np
import pydantic
from numpy.random import rand
from nemo_rl.runtime.user_code import object_digest
{padding}
WORDS, PATTERN, LOG, LOCK = {{"a", "b", "c", "d"}}, re.compile("a+"), logging.getLogger("x"), threading.Lock()
RNG = np.random.default_rng()
class Verdict(pydantic.BaseModel):
    score: float = 0
def ping():
    return pong, pang
def pong():
    return pang
def pang():
    return pong, ping
class Level(enum.Enum):
    LOW = 1
@dataclasses.dataclass
class Judge:
    weights: np.ndarray
    def __call__(self, completions):
        return [helper(text) for text in completions if text in {{"x", "y", "z"}}]
@functools.cache
def helper(text, limit={limit}):
    return WORDS, PATTERN, LOG, LOCK, Level.LOW, helper, np, sys, uniform, rand, RNG, Verdict, ping, pong, pang
print(object_digest(functools.partial(Judge(np.full(3, {weight})))))
"""


def test_a_digest_follows_code_and_values_but_not_the_process_or_the_line():
    def digest(hash_seed="1", padding="", limit=1, weight=1):
        Path("script.py").write_text(SAME_IN_EVERY_PROCESS.format(padding=padding, limit=limit, weight=weight))
        return jobs.run(["script.py"], [sys.executable], PYTHONHASHSEED=hash_seed).stdout

    first = digest()
    assert first == digest("2", padding="\n# a comment\n")
    assert len({first, digest(limit=2), digest(weight=2)}) == 3


def test_a_validation_in_which_every_reward_fails_does_not_outrank_negative_rewards():
    def penalty(number, trainer_state):
        return [-1 / (n < 4 or trainer_state.global_step != 2) for n in number]

    grpo(3, {"checkpointing.save_period": 1, "grpo.val_period": 1}, validation=prompts(2, first=4), reward=penalty)
    assert saved() == [3]


@pytest.mark.parametrize("change", [{"validation": slice(2, 4)}, {"sft.max_val_samples": 1}])
def test_checkpoints_are_not_ranked_across_validation_sets(change):
    rows = [{"prompt": f"what is {n}?", "answer": "1" * (1 + n)} for n in range(8)]

    def sft(steps, validation=slice(2), **config):
        config |= {"policy.model_name": "model", "logger.log_dir": "run", "checkpointing.save_period": 1}
        config |= {"sft.max_num_steps": steps, "sft.val_period": 1, "policy.optimizer.kwargs.lr": 1e-2}
        nemo_rl.train("sft", config | {"policy.train_global_batch_size": 4}, data=rows[4:], validation=rows[validation])

    sft(1)
    sft(4, **change)
    assert saved()[0] == 1
