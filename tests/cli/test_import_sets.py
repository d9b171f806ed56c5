"""`nemo-rl import`, on recipes with several data sets."""

import pytest
import yaml

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.config.compose import compose
from nemo_rl.data.sets import training_sets, validation_sets
from nemo_rl.run.validation import generations_of
from tests.support import jobs, local
from tests.support.data import write
from tests.support.their_recipes import GRPO, importer

MIXTURE = f"""{GRPO}
  train:
    - {{dataset_name: OpenMathInstruct-2, split_validation_size: 0.05, seed: 1}}
    - {{dataset_name: DeepScaler}}
  validation:
    - {{dataset_name: AIME2024, repeat: 16}}
    - {{dataset_name: DAPOMathAIME2024}}
"""
DPO = """
defaults: ../common.yaml
dpo: {seed: 1}
checkpointing: {keep_top_k: 2, higher_is_better: false, metric_name: "val:validation-chat_hard_loss"}
data:
  train: {dataset_name: HelpSteer3}
  validation: {dataset_name: HelpSteer3, split: validation}
  val_data_paths: {chat: a.jsonl, chat_hard: b.jsonl, v1.5: org/pairs}
"""
LOADERS = (
    "data.use_multiple_dataloader=true",
    "data.num_prompts_per_dataloader=1",
    "data.custom_dataloader=examples.custom_dataloader.custom_dataloader.example_custom_dataloader",
    "grpo.max_num_steps=3",
)


@pytest.fixture
def imported(tmp_path, capsys):
    return importer(tmp_path, capsys)


def of_each_set(job, key):
    """The value of a key of `data` that applies to each set, with the training sets first."""
    return [getattr(dataset.data_config(job.data), key) for dataset in job.data_sets]


def generations(job):
    return [generations_of(job, dataset) for dataset in validation_sets(job.data)]


def test_lists_become_named_sets_that_the_defaults_fill_in(imported):
    job, printed = imported(MIXTURE, "data.use_multiple_dataloader=false", "data.num_prompts_per_dataloader=16")
    assert [(source.name, source.dataset_name, source.weight) for source in job.data.train] == [
        ("OpenMathInstruct-2", "nvidia/OpenMathInstruct-2", None),
        ("DeepScaler", "agentica-org/DeepScaleR-Preview-Dataset", None),
    ]
    assert [(dataset.name, dataset.role) for dataset in validation_sets(job.data)] == [
        ("OpenMathInstruct-2", "held out"),
        ("AIME2024", "validation"),
        ("DAPOMathAIME2024", "validation"),
    ]
    assert (job.data.prompt_template, job.env.reward, generations(job)) == ("solve {}\n", ["math"], [1, 16, 1])
    for key in ("data.train.0.seed", "data.train.1.dataset_name", "data.validation.0.repeat"):
        assert f"  {key} →" in printed


def test_a_set_keeps_its_prompts_and_passes_them_only_to_its_held_out_rows(imported, tmp_path):
    (tmp_path / "prompts/system.txt").write_text("Be brief.")
    job, _ = imported(
        MIXTURE,
        "data.train.0.system_prompt_file=prompts/system.txt",
        "data.train.1.prompt_file=null",
        "data.validation.1={dataset_name: OpenMathInstruct-2, split: train_2M, prompt_file: null}",
    )
    assert of_each_set(job, "prompt_template") == ["solve {}\n", None, "solve {}\n", "solve {}\n", None]
    assert of_each_set(job, "system_prompt") == ["Be brief.", None, "Be brief.", None, None]


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        (["data.train.system_prompt_file=prompts/ask.txt"], "system_prompt", ["solve {}\n", None]),
        (["data.validation.system_prompt_file=prompts/ask.txt"], "system_prompt", [None, "solve {}\n"]),
        (["data.validation.prompt_file=null"], "prompt_template", ["solve {}\n", None]),
        (["data.default.system_key=persona", "data.train.system_key=role"], "system_key", ["role", "persona"]),
        (["data.train.dataset_name=squad"], "system_key", ["context", None]),
        (["data.train.max_input_seq_length=50"], "max_input_seq_length", [50, None]),
    ],
)
def test_a_single_validation_set_does_not_inherit_what_only_the_training_set_has(imported, overrides, key, expected):
    job, _ = imported(GRPO, "data.validation.dataset_name=DeepScaler", *overrides)
    assert of_each_set(job, key) == expected


def test_single_sets_that_agree_stay_plain_sections(imported):
    job, _ = imported(GRPO, "data.validation={dataset_name: AIME2024, repeat: 4}")
    assert (job.data.train.name, job.data.validation.name, generations(job)) == (None, None, [4])


def test_the_default_columns_reach_only_the_kinds_of_set_that_read_them(imported):
    job, printed = imported(
        "defaults: ../common.yaml\nsft: {seed: 1}\ncheckpointing: {metric_name: null}",
        "data.default={dataset_name: ResponseDataset, data_path: d.jsonl, input_key: ask, output_key: reply}",
        "data.train=[{}, {data_path: b.jsonl, input_key: q, max_input_seq_length: 64}, {dataset_name: squad},"
        " {dataset_name: openai_format, data_path: c.jsonl}]",
        algorithm="sft",
    )
    assert [(source.name, source.input_key, source.output_key) for source in job.data.train] == [
        ("d", "ask", "reply"),
        ("b", "q", "reply"),
        ("squad", "question", "answers"),
        ("c", "messages", None),
    ]
    assert of_each_set(job, "system_key") == [None, None, "context", None]
    assert [source.max_total_sequence_length for source in job.data.train] == [None, 64, None, None]
    assert "NeMo RL reads only data.max_input_seq_length" in printed


def test_every_set_gets_a_distinct_valid_name(imported):
    names = {
        "m/train.jsonl": "m_train",
        "c/train.jsonl.gz": "c_train",
        "/x/same.csv": "x_same",
        "/y/x/same.csv": "x_same_2",
        "rewards.jsonl": "set_rewards",
        "0.jsonl": "set_0",
        "/data/shards/*.parquet": "shards",
        "org/Rows-v1.5": "Rows-v1_5",
        "a" * 80 + ".jsonl": "a" * 56,
    }
    job, _ = imported(GRPO, f"data.train={[{'data_path': path} for path in names]}")
    assert [source.name for source in job.data.train] == list(names.values())


def test_a_known_set_brings_no_validation_rows_that_the_recipe_lacks(imported):
    job, _ = imported(MIXTURE, "data.train.1.dataset_name=gsm8k", "data.validation=null")
    assert [dataset.name for dataset in validation_sets(job.data)] == ["OpenMathInstruct-2"]


def test_variables_and_secrets_stay_out_of_the_names_and_the_file(imported, tmp_path, monkeypatch):
    for name, value in {"ROWS": "hunter2", "SHARE": "0.25", "MY_API_KEY": "s3cret" * 20}.items():
        monkeypatch.setenv(name, value)
    entries = [
        {"data_path": "/${oc.env:ROWS}.jsonl", "split_validation_size": "${oc.env:SHARE}"},
        {"data_path": f"/{'s3cret' * 20}.jsonl"},
    ]
    _, printed = imported(GRPO, f"data.train={entries}")
    shown = printed + (tmp_path / "out.yaml").read_text()
    assert "hunter2" not in shown and "s3cret" not in shown

    monkeypatch.setenv("ROWS", "other")
    monkeypatch.setenv("SHARE", "0.5")
    first = training_sets(compose(GRPOJob, [], str(tmp_path / "out.yaml")).data)[0].source
    assert (first.data_path, first.split_validation_size) == ("/other.jsonl", 0.5)


def test_repeats_multiply_the_generations_unless_validation_is_greedy(imported):
    several = "grpo.val_num_generations_per_prompt=2"
    assert generations(imported(MIXTURE, several)[0]) == [2, 32, 2]
    assert generations(imported(MIXTURE, several, "policy.generation.val_temperature=0")[0]) == [1, 1, 1]


def test_a_limit_on_validation_rows_is_carried_over_if_it_suits_every_set(imported):
    assert imported(MIXTURE, "grpo.max_val_samples=9", "data.validation.0.max_samples=20")[0].grpo.max_val_samples == 9
    both = [f"data.validation.{index}.max_samples=5" for index in (0, 1)]
    assert imported(MIXTURE, "data.train.0.split_validation_size=0", *both)[0].grpo.max_val_samples == 5


@pytest.mark.parametrize(
    "override",
    [
        "data.train.1.env_name=code",
        "data.validation.1.env_name=reward_model",
        "data.train.1.processor=multichoice_qa_processor",
        "data.train.1.dataset_name=Unheard",
        "data.train.1.repeat=3",
        "data.train.1.weight=3",
        "data.train.1=DeepScaler",
        "data.validation.1.max_samples=5",
        "data.default.never_heard_of=1",
        "data.val_data_paths.extra=a.jsonl",
    ],
)
def test_what_a_set_cannot_have_here_is_refused_by_its_position(imported, override):
    assert f"\n  {override}: " in imported(MIXTURE, override)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train.dataset_name=DeepScaler"], "data.train is a list"),
        (["data.train.2.split=test"], "data.train.0 to data.train.1"),
        (["data.train.1.dataset_name=null"], "no data.train.1.dataset_name"),
        (["data.train=[]"], "no data.train.dataset_name"),
        (["data.train=[{data_path: a.jsonl}]", "data.train.split=test"], "Cannot read the overrides"),
        ([*LOADERS, "data.custom_dataloader=mine.mix"], "only NeMo RL's example"),
        ([*LOADERS, "data.num_prompts_per_dataloader=2"], "must be 2 times"),
        ([*LOADERS, "grpo.max_num_steps=-1"], "set grpo.max_num_steps"),
    ],
)
def test_no_set_is_lost_or_mixed_differently_in_silence(imported, overrides, message):
    assert message in imported(MIXTURE, *overrides)


def test_named_paths_replace_the_validation_section_and_can_rank_checkpoints(imported):
    job, printed = imported(DPO, algorithm="dpo")
    locations = {source.name: source.location for source in job.data.validation}
    assert locations == {"chat": "a.jsonl", "chat_hard": "b.jsonl", "v1_5": "org/pairs"}
    assert (job.ranking.metric_name, job.ranking.higher_is_better) == ("validation/chat_hard/loss", False)
    assert "data.val_data_paths is read in its place" in printed

    def ranked_by(metric, *overrides):
        return imported(DPO, f"checkpointing.metric_name=val:validation-{metric}", *overrides, algorithm="dpo")

    assert ranked_by("v1.5_accuracy")[0].ranking.metric_name == "validation/v1_5/accuracy"
    held_out = ranked_by("default_loss", "data.train.split_validation_size=0.1")[0]
    assert held_out.ranking.metric_name == "validation/HelpSteer3/loss"
    for metric in ("default_loss", "other_loss", "chat_sft_loss"):
        assert "\n  checkpointing.metric_name=" in ranked_by(metric)


def test_an_imported_mixture_runs_with_the_prompts_of_each_data_loader(imported, tmp_path, model_folder):
    write(tmp_path / "small.jsonl", [{"input": f"{n}+1", "output": str(n + 1)} for n in range(2)])
    write(tmp_path / "large.jsonl", [{"ask": f"{n}+2", "output": str(n + 2)} for n in range(20)])
    write(tmp_path / "exam.jsonl", [{"input": f"{n}+3", "output": str(n + 3)} for n in range(3)])
    train = [{"data_path": "small.jsonl"}, {"data_path": "large.jsonl", "input_key": "ask", "split_validation_size": 4}]
    recipe = yaml.safe_load(GRPO)
    recipe["data"] |= {"train": train, "validation": {"data_path": "exam.jsonl", "repeat": 2}}
    recipe["grpo"] |= {"max_num_epochs": 1, "val_at_end": True}
    job, _ = imported(yaml.dump(recipe), *LOADERS, f"policy.model_name={model_folder()}")
    assert job.grpo.max_num_epochs is None

    overrides = ["policy.generation.backend=transformers", "policy.generation.max_new_tokens=4"]
    local.run("grpo", [f"logger.log_dir={tmp_path / 'run'}", *overrides], config_file=str(tmp_path / "out.yaml"))
    rows = jobs.read_lines(tmp_path / "run/metrics.jsonl")
    steps = [row for row in rows if "train/reward" in row]
    assert [(row["train/small/prompts"], row["train/large/prompts"]) for row in steps] == [(1, 1)] * 3
    assert (rows[-1]["validation/large/problems"], rows[-1]["validation/exam/problems"]) == (4, 3)
