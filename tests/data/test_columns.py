"""No column that belongs to a prompt is left out silently, and no other column gets in the way."""

import csv
import json
import re
import shlex

import pytest

from nemo_rl.errors import UserError
from tests.support.inputs import turn

REPLIES = {"sft": {"completion": "1"}, "grpo": {"answer": "1"}, "dpo": {"chosen": "1", "rejected": "2"}}
OWN_REWARD = "env.reward=tests.support.rewards:digits"


@pytest.mark.parametrize("opening", ["Step 1: ", "<think>\nHm. "])
@pytest.mark.parametrize(
    "prompt", [{"user_query": "1+1"}, {"trajectory": [turn("user", "1+1")]}, {"source": "What is 1+1"}]
)
def test_a_shared_opening_is_no_prompt_if_another_column_could_be(inputs, opening, prompt):
    rows = [prompt | {"chosen": opening + "2", "rejected": opening + "3"}]
    with pytest.raises(UserError, match=r"line 1 has no prompt.*data\.train\.input_key"):
        inputs.prepared("dpo", rows)
    assert "1+1" in inputs.shown("dpo", rows, f"data.train.input_key={next(iter(prompt))}")[0]


def test_labels_beside_two_whole_texts_are_no_prompt(inputs):
    rows = [{"id": "a-7", "source": "helpful-base", "score": "0.5", "chosen": "H: 1? A: 2", "rejected": "H: 1? A: 3"}]
    assert inputs.shown("dpo", rows) == ["H: 1? A: [2«endoftext»]|H: 1? A: [3«endoftext»]"]


@pytest.mark.parametrize("side", [["hi", "there"], [{"speaker": "A", "text": "hi"}], "c-17", 17])
def test_a_side_column_named_like_a_conversation_is_not_parsed(inputs, side):
    whole = {name: [turn("user", "q"), turn("assistant", text)] for name, text in REPLIES["dpo"].items()}
    assert inputs.shown("dpo", [whole | {"conversation": side}]) == inputs.shown("dpo", [whole])
    for command, reply in REPLIES.items():
        row = {"question": "q", **reply}
        assert inputs.shown(command, [row | {"conversation": side}]) == inputs.shown(command, [row])


@pytest.mark.parametrize("command", REPLIES)
@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": "Who?", "context": "Ann won."},
        {"prompt": [turn("user", "Who?")], "context": "Ann won."},
        {"prompt": "Answer briefly.", "question": "Who won?"},
        {"question": "Who?", "passage": "Ann won."},
        {"question": "Who?", "context": ["Ann won.", "Bob lost."]},
        {"question": "Who?", "Retrieved Documents": [{"text": "Ann won."}]},
        {"question": "Who?", "choices": ["Ann", "Bob"]},
        {"question": "Who?", "option_a": "Ann", "option_b": "Bob"},
        {"question": "Who?", "A": "Ann", "B": "Bob", "C": "Cy"},
        {"question": "Who?", "a": "Ann", "b": "Bob", "c": "Cy", "d": "Di"},
        {"Question": "Who?", "Body": "Ann won."},
        {"question": "Who?", "text": "Ann won."},
        {"question": "Who?", "pre_text": ["Ann won."], "post_text": ["Bob lost."]},
        {"question": "Who?", "answerA": "Ann", "answerB": "Bob"},
        {"question": "Who?", "sol1": "Ann", "sol2": "Bob"},
        {"question": "How many?", "option_a": 17, "option_b": 18},
        {"question": "Who?", "passage": "安赢了3次"},
    ],
)
def test_context_that_the_model_would_not_see_is_refused_until_columns_are_chosen(inputs, command, columns):
    rows = [columns | REPLIES[command]]
    with pytest.raises(UserError, match=r"line 1.*would not see.*data\.prompt_template.*data\.train\.input_key"):
        inputs.prepared(command, rows)
    assert len(inputs.prepared(command, rows, f"data.train.input_key={next(iter(columns))}").train) == 1


@pytest.mark.parametrize("command", REPLIES)
def test_metadata_and_context_that_the_prompt_repeats_need_no_setting(inputs, command):
    row = {"prompt": "Ann won.\nWho?", **REPLIES[command]}
    more = {"context": "Ann won.", "question": "Who?", "level": "Level 1", "num_choices": 4, "context_length": 9}
    assert inputs.shown(command, [row | more]) == inputs.shown(command, [row])


@pytest.mark.parametrize("command", REPLIES)
@pytest.mark.parametrize("template", ["{context} {{}} {}\n{choices}", "{Context} {{}} {question}\n{choices}"])
def test_a_prompt_template_names_columns(inputs, command, template):
    row = {"question": "Who?", "context": "Ann {won}.", "choices": ["Ann", "Bob"], **REPLIES[command]}
    expected = inputs.shown(command, [{"prompt": "Ann {won}. {} Who?\nAnn\nBob", **REPLIES[command]}])
    assert inputs.shown(command, [row], data={"prompt_template": template}) == expected


@pytest.mark.parametrize(
    "media",
    [
        {"images": ["a.png"]},
        {"image_1": "a.png"},
        {"image_name": "a.png"},
        {"diagram": "x.png"},
        {"prompt": "<image>Find x", "file": "x.JPG"},
        {"figure": {"bytes": None, "path": "a.png"}},
        {"attachment": "data:image/png;base64,AAAA"},
    ],
)
def test_a_text_model_refuses_images_whatever_the_reward(inputs, media):
    with pytest.raises(UserError, match=r"line 1.*reads only text"):
        inputs.prepared("grpo", [{"prompt": "How many?", **media}], OWN_REWARD)


def table(inputs, row):
    with (path := inputs.folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    return path


@pytest.mark.parametrize(
    ("command", "column"), [("sft", "completion"), ("dpo", "chosen"), ("grpo", "answer"), ("grpo", "prompt")]
)
@pytest.mark.parametrize(
    "cell",
    [
        str(turn("assistant", "2")),
        str([{"name": None, **turn("assistant", "it's 2")}]),
        " [{'role': 'user', 'content': 'q'}\n {'role': 'assistant', 'content': '2'}]",
        str([{"value": "2", "from": "gpt"}]),
        str([{"type": "text", "text": "2"}]),
        json.dumps([turn("assistant", "2")])[:-3],
    ],
)
def test_messages_that_are_not_json_are_never_learned_as_text(inputs, command, column, cell):
    with pytest.raises(UserError, match=rf"line 2: '{column}' holds messages.*JSON"):
        inputs.prepared(command, table(inputs, {"prompt": "q", **REPLIES[command], column: cell}))


@pytest.mark.parametrize("answer", ["{'name': 'Ann', 'role': 'user'}", '{"role": "pilot"}', "[{'a': 1}]"])
def test_a_structured_answer_stays_text(inputs, answer):
    assert f"[{answer}«end»]" in inputs.shown("sft", table(inputs, {"prompt": "q", "completion": answer}))[0]


def test_a_spreadsheets_row_of_totals_is_no_problem(inputs):
    (path := inputs.folder / "sums.csv").write_text("question,answer\nSum,3\n2 + 2?,4\n")
    assert len(inputs.prepared("grpo", path).train) == 2
    path.write_text(path.read_text() + "Total,7\n,\n")
    with pytest.raises(UserError, match="line 4 is a row of totals"):
        inputs.prepared("grpo", path)


@pytest.mark.parametrize("content", [None, ""])
def test_a_conversation_that_asks_nothing_is_refused(inputs, content):
    asked = [turn("user", content)]
    for command in ("sft", "dpo"):
        with pytest.raises(UserError, match=r"line 1: every message of the user is empty"):
            inputs.prepared(command, [{"prompt": asked, **REPLIES[command]}])


@pytest.mark.parametrize("command", REPLIES)
@pytest.mark.parametrize(
    "more",
    [
        {"custom_instruction": False, "document": 17, "source_doc": "docs/x.md", "docs": ["a.md", "b.md"]},
        {"solution_1": "Add them.", "r1_solution_2": "Count on.", "solution_type": "Sum", "source": "scan.png"},
        {"text": "### Question\nWhat is 3 + 4?\n### Answer\n1", "a": 3, "b": 4, "functions": ["add"]},
    ],
)
def test_flags_ids_solutions_and_a_rendered_copy_need_no_setting(inputs, command, more):
    row = {"question": "What is 3 + 4?", **REPLIES[command]}
    assert inputs.shown(command, [row | more]) == inputs.shown(command, [row])


def test_the_template_that_a_refusal_advises_can_be_pasted_into_a_shell(inputs):
    rows = [{"Body": "Tom has 5.", "Question": "How many?", "Answer": 5}]
    with pytest.raises(UserError) as refusal:
        inputs.prepared("grpo", rows)
    (override,) = shlex.split(re.search(r'"data\.prompt_template=.*"', str(refusal.value))[0])
    assert "Tom has 5. How many?" in inputs.shown("grpo", rows, override)[0]


def test_grpo_lists_unread_columns_unless_code_of_the_users_may_read_them(inputs):
    rows = [{"prompt": "q", "reward_model": {"ground_truth": "1"}, "hint": "Count."}]
    assert inputs.prepared("grpo", rows).summaries["data.train"].unread == ["hint"]
    assert inputs.prepared("grpo", rows, OWN_REWARD).summaries["data.train"].unread == []
