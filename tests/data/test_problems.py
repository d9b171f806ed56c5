import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl.chat.config import TokenizerConfig
from nemo_rl.chat.tokenizer import PLAIN_TEMPLATE, Encoder, load_tokenizer
from nemo_rl.data.config import DataConfig
from nemo_rl.data.converter import LengthLimit
from nemo_rl.data.prepare import prepare
from nemo_rl.data.problems import ProblemConverter
from nemo_rl.errors import UserError
from tests.support import tiny
from tests.support.data import write

TOKENIZER = tiny.tokenizer()
USER = {"role": "user", "content": "q"}


def load_problems(config, tokenizer, max_length, needs_answer=False):
    limit = LengthLimit.stated(max_length)
    converter = ProblemConverter(Encoder(tokenizer), limit, 99, config.system_prompt, needs_answer)
    return prepare(config, lambda _: converter)


@pytest.fixture
def load(tmp_path):
    def from_rows(rows, tokenizer=TOKENIZER, max_length=100, system_prompt=None, **train):
        train = {"dataset_name": "arithmetic", "data_path": write(tmp_path / "a.jsonl", rows), **train}
        return load_problems(DataConfig(train=train, system_prompt=system_prompt), tokenizer, max_length)

    return from_rows


def test_the_built_in_validation_sums_are_unseen_in_either_order():
    problems = load_problems(DataConfig(), TOKENIZER, 100)
    train, validation = (
        {tuple(sorted(map(int, re.findall(r"\d+", p.prompt)))): int(p.answer) for p in part}
        for part in (problems.train, problems.validation)
    )
    assert len(validation) == 128
    assert not train.keys() & validation.keys()
    assert all(sum(pair) == answer for pair, answer in (train | validation).items())


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "answer": "7"},
        {"Question": "q", "Answer ": 7},
        {"prompt": [USER], "ground_truth": ["7"]},
        {"problem": "q", "solution": "long", "answer": "7"},
        {"input": "q", "output": "7", "prompt": None},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "7"}]},
        {"instruction": "q", "input": "", "output": "7"},
        {"messages": [USER, {"role": "assistant", "content": "7"}]},
    ],
)
def test_usual_rows_need_no_keys(load, row):
    problems = load([row])
    assert (TOKENIZER.decode(problems.train[0].tokens), problems.train[0].answer) == ("<s>u:q</s>a:", "7")
    assert not problems.validation  # the built-in set goes with the built-in task


def test_verls_parquet_layout_needs_no_keys(tmp_path):
    row = {"data_source": "x", "prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "7"}}
    pq.write_table(pa.Table.from_pylist([row | {"extra_info": {"index": 3}}]), tmp_path / "a.parquet")
    (problem,) = load_problems(DataConfig(train={"data_path": str(tmp_path)}), TOKENIZER, 100).train
    assert (problem.prompt, problem.answer, problem.row.columns["extra_info"]) == ([USER], "7", {"index": 3})


def test_the_math_reward_needs_an_answer_in_every_row(tmp_path):
    config = DataConfig(
        train={"data_path": write(tmp_path / "a.jsonl", [{"prompt": "q", "answer": 1}, {"prompt": "q"}])}
    )
    with pytest.raises(UserError, match="line 2 has no answer"):
        load_problems(config, TOKENIZER, 100, needs_answer=True)


def test_keys_choose_columns_and_small_numbers_keep_their_digits(load):
    (problem,) = load([{"question": "no", "x": "q", "y": 1e-7}], input_key="x", output_key="y").train
    assert (problem.prompt, problem.answer) == ("q", "0.0000001")


def test_validation_takes_the_column_keys_of_training_where_it_has_those_columns(tmp_path):
    train = {"data_path": write(tmp_path / "a.jsonl", [{"x": "q", "y": "7"}]), "input_key": "x", "output_key": "y"}
    for row in ({"x": "v", "y": "8", "answer": "no"}, {"question": "v", "answer": "8"}):
        config = DataConfig(train=train, validation={"data_path": write(tmp_path / "b.jsonl", [row])})
        (problem,) = load_problems(config, TOKENIZER, 100).validation
        assert (problem.prompt, problem.answer) == ("v", "8")


def test_a_system_prompt_is_added_unless_the_row_has_one(load):
    rows = [{"prompt": "q"}, {"prompt": [{"role": "system", "content": "own"}, USER]}]
    texts = [TOKENIZER.decode(problem.tokens) for problem in load(rows, system_prompt="ours").train]
    assert texts == ["<s>s:ours</s>u:q</s>a:", "<s>s:own</s>u:q</s>a:"]


def test_a_reply_begun_in_the_prompt_is_continued(load):
    (problem,) = load([{"prompt": [USER, {"role": "assistant", "content": "so"}]}]).train
    assert TOKENIZER.decode(problem.tokens) == "<s>u:q</s>a:so"


def test_a_model_without_a_template_gets_plain_text(load):
    (problem,) = load([{"prompt": "q"}], tiny.tokenizer(PLAIN_TEMPLATE), system_prompt="s").train
    assert TOKENIZER.decode(problem.tokens) == "s\nq"


def test_a_template_can_be_given_as_text_or_as_a_file(model_folder, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}=")
    for template in ("{{ messages[0].content }}=", str(tmp_path / "t.jinja")):
        tokenizer = load_tokenizer(TokenizerConfig(chat_template=template), model_folder())
        assert tokenizer.apply_chat_template([USER], tokenize=False) == "q="


@pytest.mark.parametrize(("size", "held"), [(0.25, 5), (3, 3)])
def test_a_validation_split_takes_rows_out_of_training(load, size, held):
    problems = load([{"prompt": str(number)} for number in range(20)], split_validation_size=size)
    assert len(problems.validation) == held
    assert sorted(int(problem.prompt) for problem in [*problems.train, *problems.validation]) == list(range(20))


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([], {}, "has no rows"),
        (
            [{"prompt": "q"}, {"text": "q"}],
            {},
            "line 2 has no prompt: its columns are 'text'. Set data.train.input_key",
        ),
        ([{"prompt": "q"}], {"input_key": "promt"}, "Did you mean prompt"),
        ([{"prompt": " "}], {}, "line 1: the prompt in 'prompt' is empty"),
        ([{"prompt": [1]}], {}, "must be text"),
        ([{"prompt": "q"}], {"split_validation_size": 1}, "leaves none"),
    ],
)
def test_bad_rows_are_refused_with_their_line(load, rows, settings, message):
    with pytest.raises(UserError, match=message):
        load(rows, **settings)


def test_a_hub_data_set_is_read_with_its_subset_and_splits(tmp_path, monkeypatch):
    """`datasets` takes a folder with the hub's layout in place of the hub."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    card = "---\nconfigs:\n"
    for subset in ("main", "socratic"):
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("train", "test"):
            write(tmp_path / f"openai/gsm8k/{subset}/{split}.jsonl", [{"question": f"{subset} {split}", "answer": "1"}])
            card += f"  - split: {split}\n    path: {subset}/{split}.jsonl\n"
    (tmp_path / "openai/gsm8k/README.md").write_text(card + "---\n")

    def prompts(**data):
        problems = load_problems(DataConfig(**data), TOKENIZER, 100)
        return [problem.prompt for problem in [*problems.train, *problems.validation]]

    assert prompts(train={"dataset_name": "gsm8k"}) == ["main train", "main test"]
    assert prompts(train={"dataset_name": "gsm8k", "split": "train[:1]"}) == ["main train", "main test"]
    assert prompts(train={"dataset_name": "openai/gsm8k", "subset": "socratic"}) == ["socratic train", "socratic test"]
    with pytest.raises(UserError, match=r"Cannot load split 'dev'.*data\.train\.dataset_name"):
        prompts(train={"dataset_name": "gsm8k", "split": "dev"})
