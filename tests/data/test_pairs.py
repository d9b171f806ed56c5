"""Every shape of a preference pair gives the same tokens and targets, and what is dropped is counted."""

import csv
import json

import pytest

from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.data.config import PairDataConfig
from nemo_rl.data.converter import LengthLimit
from nemo_rl.data.pairs import PairConverter
from nemo_rl.data.prepare import prepare
from nemo_rl.errors import UserError
from tests.support import jobs, local, tiny
from tests.support.data import write

TOKENIZER = tiny.tokenizer()


def turn(role, text):
    return {"role": role, "content": text}


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def shapes(question, good, bad):
    asked, yes, no = [turn("user", question)], [turn("assistant", good)], [turn("assistant", bad)]
    return {
        "text": {"prompt": question, "chosen": good, "rejected": bad},
        "other names": {"Question": question, "chosen_response": good, "rejected_response": bad, "id": 7},
        "messages": {"prompt": asked, "chosen": yes, "rejected": no},
        "whole": {"chosen": asked + yes, "rejected": asked + no},
        "whole with its prompt": {"prompt": question, "chosen": asked + yes, "rejected": asked + no},
        "messages as cells": {"prompt": question, "chosen": json.dumps(yes[0]), "rejected": json.dumps(no[0])},
        "text beside messages": {"prompt": question, "messages": asked + yes, "chosen": good, "rejected": bad},
        "text beside stray ids": {
            "prompt": question,
            "chosen": good,
            "rejected": bad,
            "chosen_ids": [5],
            "rejected_ids": [6],
        },
        "whole beside messages": {
            "prompt": question,
            "messages": asked + yes,
            "chosen": asked + yes,
            "rejected": asked + no,
        },
        "sharegpt": {
            "conversations": [{"from": "human", "value": question}],
            "chosen": {"from": "gpt", "value": good},
            "rejected": {"from": "gpt", "value": bad},
        },
        "ranked": {"context": asked, "completions": [{"rank": 1, "completion": no}, {"rank": 0, "completion": yes}]},
        "helpsteer": {"context": asked, "response1": bad, "response2": good, "overall_preference": 2},
        "ids": {
            "prompt_ids": ids(f"<s>u:{question}</s>a:"),
            "chosen_ids": ids(f"{good}</s>"),
            "rejected_ids": ids(f"{bad}</s>"),
        },
    }


def load(path, max_length=64, **settings):
    keys = {name: settings.pop(name) for name in ("prompt_template",) if name in settings}
    config = PairDataConfig(train={"data_path": str(path)}, **keys)
    converter = PairConverter(Encoder(TOKENIZER), LengthLimit.stated(max_length), len(tiny.VOCABULARY), **settings)
    return prepare(config, lambda _: converter)


def shown(pair):
    """Each sequence's text, and that of its targets."""
    return [(TOKENIZER.decode(side.ids), TOKENIZER.decode(side.ids[side.mask])) for side in pair.sequences()]


@pytest.mark.parametrize("shape", shapes("", "", ""))
def test_a_shape_gives_the_prompt_and_both_answers(tmp_path, shape):
    (pair,) = load(write(tmp_path / "a.jsonl", [shapes("1+1?", "2", "no 3")[shape]])).train
    assert shown(pair) == [("<s>u:1+1?</s>a:2</s>", "2</s>"), ("<s>u:1+1?</s>a:no 3</s>", "no 3</s>")]


@pytest.mark.parametrize("command", ["dpo", "rm"])
def test_all_shapes_give_the_same_loss(tmp_path, model_folder, command):
    losses = set()
    for name in ("text", "whole", "sharegpt", "ranked", "ids"):
        rows = write(tmp_path / f"{name}.jsonl", [shapes(f"{n}+1?", str(n + 1), "no")[name] for n in range(4)])
        overrides = [
            f"policy.model_name={model_folder()}",
            f"data.train.data_path={rows}",
            "checkpointing.enabled=false",
        ]
        overrides += ["policy.train_global_batch_size=2", "policy.optimizer.kwargs.lr=1e-2"]
        local.run(command, [*overrides, f"logger.log_dir={tmp_path / name}"])
        losses.add(tuple(row["train/loss"] for row in jobs.read_lines(tmp_path / name / "metrics.jsonl")))
    ((first, second),) = losses
    assert first != second


def test_a_table_holds_pairs_as_text_or_as_json(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        whole = shapes("1+1?", "2", "3")["whole"]
        rows = [["1+1?", 2, 3], ["", json.dumps(whole["chosen"]), json.dumps(whole["rejected"])]]
        csv.writer(file).writerows([["prompt", "good", "bad"], *rows])
    first, second = load(tmp_path / "a.csv", chosen_key="good", rejected_key="bad").train
    assert shown(first) == shown(second) == [("<s>u:1+1?</s>a:2</s>", "2</s>"), ("<s>u:1+1?</s>a:3</s>", "3</s>")]


def test_earlier_answers_are_context_and_the_system_prompt_and_template_apply(tmp_path):
    history = [turn("user", "hi"), turn("assistant", "yo"), turn("user", "1?")]
    rows = [
        {"prompt": history, "chosen": "a", "rejected": "b"},
        {"chosen": [*history, turn("assistant", "a")], "rejected": [*history, turn("assistant", "b")]},
    ]
    for pair in load(write(tmp_path / "a.jsonl", rows), system_prompt="be", prompt_template="q {}.").train:
        assert shown(pair) == [
            (f"<s>s:be</s>u:q hi.</s>a:yo</s>u:1?</s>a:{answer}</s>", f"{answer}</s>") for answer in "ab"
        ]


def test_two_texts_have_their_common_opening_as_the_prompt(tmp_path):
    (pair,) = load(write(tmp_path / "a.jsonl", [{"chosen": "h: 1?\nr: 2", "rejected": "h: 1?\nr: 34"}])).train
    assert [targets for _, targets in shown(pair)] == ["2</s>", "34</s>"]


def test_a_score_is_taken_at_the_last_token_that_is_not_padding(tmp_path):
    (pair,) = load(
        write(tmp_path / "a.jsonl", [shapes("1?", "2", "3")["text"]]), for_scores=True, pad_id=tiny.EOS
    ).train
    assert shown(pair) == [(f"<s>u:1?</s>a:{answer}<pad>", "<pad>") for answer in "23"]


@pytest.mark.parametrize("for_scores", [False, True])
def test_rows_that_teach_nothing_or_do_not_fit_are_counted(tmp_path, for_scores):
    answers = [("2", "3"), ("2", "2"), ("4", "4"), ("2", " "), ("2", "3" * 30), ("3" * 30 + "1", "3" * 30 + "2")]
    rows = [shapes("1?", *pair)["text"] for pair in answers] + [
        shapes("1?", "2", "3")["helpsteer"] | {"overall_preference": 0}
    ]
    path = write(tmp_path / "a.jsonl", rows)
    pairs = load(path, 20, overlong="drop", for_scores=for_scores)
    assert len(pairs.train) == 1
    assert pairs.summaries["data.train"].describe()[1:5] == [
        f"2 dropped, as the two answers are the same (first: {path}, line 2)",
        f"1 dropped, as an answer is empty (first: {path}, line 4)",
        f"2 dropped, as longer than policy.max_total_sequence_length=20 (first: {path}, line 5)",
        f"1 dropped, as neither answer is preferred (first: {path}, line 7)",
    ]
    truncated = load(path, 20, overlong="truncate", for_scores=for_scores)
    assert (len(truncated.train), truncated.longest) == (2, 20)
    with pytest.raises(UserError, match=r"2 of 7 rows are longer.*line 5"):
        load(path, 20, overlong="error")


def test_an_empty_answer_is_dropped_in_any_shape(tmp_path):
    rows = shapes("1?", "2", "3")
    rows = [rows["text"], rows["whole"] | {"rejected": None}, rows["ids"] | {"chosen_ids": []}]
    assert (
        "2 dropped, as an answer is empty"
        in load(write(tmp_path / "a.jsonl", rows)).summaries["data.train"].describe()[1]
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "1?", "completion": "2"}, "is no preference pair"),
        ({"ask": "1?", "chosen": "2", "rejected": "3"}, "has no prompt"),
        ({"chosen": [turn("assistant", "2")], "rejected": [turn("assistant", "3")]}, "has no prompt"),
        ({"chosen": "2", "rejected": "3"}, "has no prompt"),
        ({"task": "1+1", "chosen": "it is 2", "rejected": "it is 0"}, "has no prompt"),
        ({"system": "be", "chosen": "h: 1 r: 2", "rejected": "h: 1 r: 3"}, "take no system message"),
        ({"prompt": "hi", "chosen_ids": [5, 6], "rejected_ids": [8, 9]}, "Give prompt_ids"),
        (shapes("1?", "2", "3")["whole"] | {"prompt": "a document"}, "does not begin with"),
        ({"prompt": " ", "chosen": "2", "rejected": "3"}, "is empty"),
        ({"prompt": "1?", "chosen": shapes("1?", "2", "3")["whole"]["chosen"], "rejected": "3"}, "Give both alike"),
        (shapes("1?", "2", "3")["whole"] | {"prompt": [turn("user", "5?")]}, "does not begin with"),
        ({"context": "1?", "completions": [{"rank": n, "completion": "2"} for n in range(3)]}, "3 completions"),
        ({"context": "1?", "completions": [{"completion": "2"}, {"completion": "3"}]}, "with numbers"),
        ({"context": "1?", "completions": "2"}, "must be a list"),
        ({"prompt_ids": [1], "chosen_ids": [999], "rejected_ids": [3]}, "token id 999"),
        ({"prompt": "1?", "chosen": "2", "rejected": "3", "images": ["a.png"]}, "only text"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        load(write(tmp_path / "a.jsonl", [row]))
