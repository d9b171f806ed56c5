"""The keys of `data` that shape a prompt: its template, its system message's column, and its limit."""

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from nemo_rl.run.rows import load_problems
from tests.support.data import load, shown, write

ROW = {"question": "1{}?", "answer": "2"}


def test_a_template_is_text_or_a_file_and_a_changed_file_is_other_data(tmp_path):
    rows, file = write(tmp_path / "a.jsonl", [ROW]), tmp_path / "ask.txt"
    file.write_text("in {{}}: {}", "utf-8-sig")
    first = load(rows, prompt_template=str(file))
    assert shown(first) == shown(load(rows, prompt_template="in {{}}: {}")) == ["<s>u:in {}: 1{}?</s>a:[2</s>]"]
    file.write_text("{}!")
    second = load(rows, prompt_template=str(file))
    assert shown(second) == ["<s>u:1{}?!</s>a:[2</s>]"]
    assert len({prepared.summaries["data.train"].digest for prepared in (first, second, load(rows))}) == 3


@pytest.mark.parametrize(
    "template",
    ["{} in \\boxed{}", "{unknown}", "{} in \\boxed{answer}", "{0.__class__}", "{:>999999999}", "{", "gone.txt"],
)
def test_a_template_needs_plain_fields_that_are_not_the_answer(tmp_path, template):
    with pytest.raises(UserError, match=r"data\.prompt_template"):
        load(write(tmp_path / "a.jsonl", [ROW]), prompt_template=template)


def test_squads_context_is_the_system_message_and_its_first_answer_the_reply(tmp_path):
    row = {"context": "c", "question": "q", "answers": {"text": ["x", "y"], "answer_start": [0, 1]}}
    examples = load(write(tmp_path / "a.jsonl", [row]), keys={"output_key": "answers"}, system_key="context")
    assert shown(examples) == ["<s>s:c</s>u:q</s>a:[x</s>]"] and not examples.summaries["data.train"].unread


def test_a_prompt_over_its_limit_is_dropped_and_counted_on_request(tmp_path, model_folder):
    rows = write(tmp_path / "a.jsonl", [ROW | {"question": "1" * size} for size in (4, 5)])
    overrides = [f"data.train.data_path={rows}", "data.max_input_seq_length=10", "policy.max_total_sequence_length=64"]
    job = compose(GRPOJob, [f"policy.model_name={model_folder()}", "data.overlong=drop", *overrides])
    problems = load_problems(job, ModelInfo.open(job.policy))
    assert [len(problem.tokens) for problem in problems.train] == [10]
    assert (
        "1 dropped, as the prompt is over data.max_input_seq_length=10"
        in problems.summaries["data.train"].describe()[0]
    )
