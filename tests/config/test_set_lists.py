"""`data.train` and `data.validation` as lists of sets: composing them, and what each set inherits."""

import pytest
import yaml

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.base.section import as_yaml
from nemo_rl.config.compose import compose, expand_sweep
from nemo_rl.data.sets import validation_sets
from nemo_rl.errors import UserError

MATH = {"name": "math", "data_path": "m.jsonl", "weight": 3}
CODE = {"data_path": "data/code.v2.jsonl", "max_new_tokens": 512, "env": {"reward": "code"}}
JUDGE = {"base_url": "http://127.0.0.1:1/v1", "model": "m"}


def job(*overrides, command="grpo", train=(MATH, CODE), validation=(), **sections):
    data = {"train": train, "validation": validation} | sections.pop("data", {})
    return compose(ALGORITHMS[command], overrides, {"data": data, **sections})


def settings(composed):
    return {setting.dataset.section: setting for setting in composed.rollout_settings}


def test_a_set_has_its_own_keys_and_otherwise_the_jobs():
    math, code = job("policy.generation.max_new_tokens=100", "env.timeout_seconds=5").rollout_settings
    assert (math.dataset.name, math.max_new_tokens, math.env.functions) == ("math", 100, ["math"])
    assert (code.dataset.name, code.max_new_tokens, code.env.functions) == ("code", 512, ["code"])
    assert code.env.timeout_seconds == 5


@pytest.mark.parametrize("label", ["code", "1"])
def test_an_override_finds_a_set_by_its_name_or_its_index(label):
    overrides = [f"data.train.{label}.{key}" for key in ("weight=2", "env.code.memory_mb=99", "system_prompt=1e5")]
    code = job(*overrides, f"~data.train.{label}.max_new_tokens").data.train[1]
    assert (code.weight, code.system_prompt, code.max_new_tokens) == (2, "1e5", None)
    assert code.env == {"reward": "code", "code": {"memory_mb": 99}}


def test_the_command_line_can_give_replace_shorten_and_sweep_a_list():
    given = compose(ALGORITHMS["sft"], ["data.train=[{data_path:a.csv},{data_path:b.csv}]", "data.train.b.weight=2"])
    assert [(source.name, source.weight) for source in given.data.train] == [("a", None), ("b", 2)]
    assert job("data.train.math.weight=9", "data.train={data_path:x.csv}").data.train.data_path == "x.csv"
    assert [source.name for source in job("~data.train.math").data.train] == ["code"]
    added = job("+data.train.extra.data_path=e.csv", "data.train.extra.weight=2", "+data.train.math.subset=null")
    assert [(source.name, source.weight) for source in added.data.train] == [("math", 3), ("code", None), ("extra", 2)]
    sweep = expand_sweep(ALGORITHMS["grpo"], ["data.train.math.weight=1,2"])
    assert [job(*overrides).data.train[0].weight for overrides in sweep] == [1, 2]


def test_a_removed_key_of_a_set_is_inherited_again():
    assert settings(job("env.reward=a.py:f", "~data.train.code.env.reward"))["data.train.code"].env.reward == ["a.py:f"]


def test_sets_from_python_take_the_sections_keys_and_their_own():
    config = {"data.train": {"input_key": "q", "env": {"num_workers": 1}}, "data.train.v1.5.env.reward": "code"}
    fixed = {"data.train": {name: {"data_path": "a.csv"} for name in ("v1", "v1.5")}}
    first, second = compose(ALGORITHMS["grpo"], [], config, fixed).data.train
    assert (first.input_key, first.env) == ("q", {"num_workers": 1})
    assert (second.input_key, second.env) == ("q", {"num_workers": 1, "reward": "code"})
    with pytest.raises(UserError, match=r"data\.train\.v2\.weight: the sets are called v1, v1\.5"):
        compose(ALGORITHMS["grpo"], ["data.train.v2.weight=2"], None, fixed)


def test_a_stored_config_gives_the_same_job(tmp_path):
    agent = {"name": "2024", "data_path": "a.jsonl", "env": {"agent": "a.py:run"}}
    first = job("data.validation=[{data_path:'${data.train.0.data_path}'}]", train=[MATH, CODE, agent])
    (tmp_path / "config.yaml").write_text(as_yaml([first.resolved()]))
    again = compose(ALGORITHMS["grpo"], [], str(tmp_path / "config.yaml"))
    assert again.resolved() == first.resolved() == yaml.safe_load(as_yaml([again.resolved()]))
    assert settings(again)["data.train.2024"].env.reward is None  # so the agent still scores its episodes alone
    assert again.data.validation[0].data_path == "m.jsonl"


def test_a_validation_set_inherits_only_from_the_training_set_of_its_name():
    validation = [{"name": "code", "data_path": "v.jsonl", "max_new_tokens": 9}, {"data_path": "aime.jsonl"}]
    by_section = settings(job(validation=validation))
    code, aime = by_section["data.validation.code"], by_section["data.validation.aime"]
    assert (code.env.functions, code.max_new_tokens) == (["code"], 9)
    assert (aime.env.functions, aime.max_new_tokens) == (["math"], 256)


def test_held_out_rows_and_companions_are_validation_sets():
    train = [MATH | {"split_validation_size": 2}, {"dataset_name": "openai/gsm8k"}]
    roles = [(dataset.name, dataset.role) for dataset in validation_sets(job(train=train, validation={}).data)]
    assert len(validation_sets(job(train=train, validation=[]).data)) == 1
    assert roles == [("math", "held out"), ("gsm8k", "companion")]
    named = validation_sets(job(train=train, validation={"data_path": "aime.csv"}).data)
    assert [dataset.name for dataset in named] == ["math", "aime"]


def test_a_sets_reward_and_agent_take_the_place_of_the_keys_that_belong_to_the_jobs():
    env = {"reward": ["math", "a.py:f"], "reward_weights": [1, 2], "tools": "a.py:t", "judge": JUDGE}
    judged = {"name": "j", "data_path": "j.csv", "env": {"reward": "judge", "agent": "a.py:a", "judge": {"model": "n"}}}
    found = settings(job(train=[MATH, judged], env=env))["data.train.j"].env
    assert (found.weights, found.program) == ({"judge": 1}, {"agent": ["a.py:a"]})
    assert (found.judge.base_url, found.judge.model) == (JUDGE["base_url"], "n")


def test_checkpoints_can_be_ranked_by_one_set():
    metric = "checkpointing.metric_name=validation/aime/avg_length"
    assert job(metric, validation=[{"data_path": "aime.jsonl"}]).ranking.higher_is_better is False


@pytest.mark.parametrize(
    ("overrides", "keys", "message"),
    [
        ([], {"train": []}, "at least one set"),
        ([], {"train": [MATH, MATH]}, "two sets are called math"),
        ([], {"train": [MATH | {"name": "a/b"}]}, r"data.train.0.name=a/b: .* no /"),
        ([], {"train": [MATH | {"name": "rewards"}]}, "none of rewards"),
        ([], {"train": [{"data_path": "*.jsonl"}]}, "needs a name"),
        ([], {"train": ["m.jsonl"]}, "data.train.0 is a section"),
        ([], {"train": [{"name": "a"}]}, "data.train.a: set data_path"),
        ([], {"train": [MATH | {"weight": 0}]}, "weight 0"),
        ([], {"train": [MATH | {"weight": -1}]}, "data.train.math.weight=-1"),
        ([], {"train": [MATH | {"wieght": 1}]}, r"Did you mean data.train.math.weight\?"),
        (["data.train.math.reward=code"], {}, r"Did you mean data.train.math.env.reward\?"),
        (["data.train.mth.data_path=a.csv"], {}, r"has none called mth.* \+data.train.NAME"),
        ([], {"train": [MATH | {"name": str(n)} for n in range(401)]}, "at most 400 sets"),
        ([], {"train": [MATH | {"env": {"rewrad": "code"}}]}, r"Did you mean data.train.math.env.reward\?"),
        ([], {"train": [MATH | {"env": {"reward": "judge"}}]}, "judge of data.train.math needs env.judge.base_url"),
        ([], {"train": [MATH | {"env": {"tool_parser": "x"}}]}, "data.train.math.env: tool_parser would be ignored"),
        ([], {"train": [MATH | {"max_rollout_turns": 3}]}, "data.train.math.max_rollout_turns=3 would be ignored"),
        ([], {"train": [MATH | {"chosen_key": "a"}]}, "data.train.math.chosen_key would be ignored"),
        ([], {"train": [MATH | {"system_prompt": "a", "env": {"agent": "a.py:a"}}]}, "math.system_prompt would be"),
        ([], {"env": {"judge": JUDGE}}, "judge would be ignored without reward=judge"),
        ([], {"command": "sft"}, "data.train.code.env would be ignored, because SFT"),
        ([], {"validation": [{"name": "v"}]}, "the set v needs data_path"),
        ([], {"validation": [{"data_path": "v.csv", "weight": 1}]}, "only training sets have weights"),
        (["data.train.math.split_validation_size=2"], {"validation": [{"data_path": "math.csv"}]}, "called math"),
        (["data.train.data_path=a.csv"], {}, "list of the sets math, code"),
        (["data.train.2.weight=1"], {}, "list of the sets math, code"),
        (["~data.train.math.env.reward"], {}, "which is not set"),
        (["env.reward=a.py:f", "~data.train.math"], {}, "env.reward would be ignored"),
        (["data.train.math=3"], {}, "data.train.math is a set"),
        (["policy.max_total_sequence_length=300"], {}, "code.max_new_tokens=512 is more than policy.max_total"),
        (["policy.max_total_sequence_length=600", "data.train.math.max_total_sequence_length=700"], {}, "every set"),
        (["checkpointing.metric_name=validation/nobody/accuracy"], {}, "choose one of"),
    ],
)
def test_a_mistake_names_its_set_and_its_key(overrides, keys, message):
    with pytest.raises(UserError, match=message):
        job(*overrides, **keys)
