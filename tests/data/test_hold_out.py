"""No row is both trained and validated on."""

import pytest

from nemo_rl.errors import UserError
from tests.support.data import write
from tests.support.inputs import texts

COMMANDS = ["sft", "dpo", "grpo"]


def rows_of(command, numbers):
    """Each row has an id of its own, so that duplicates differ in a column that the model does not see."""
    reply = {"chosen": "1", "rejected": "2"} if command == "dpo" else {"answer": "1"}
    return [{"id": place, "question": f"q{number}", **reply} for place, number in enumerate(numbers)]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_hold_out_keeps_duplicates_on_one_side(inputs, command):
    data = inputs.prepared(command, rows_of(command, [*range(10)] * 4), "data.train.split_validation_size=0.2")
    assert (len(data.train), len(data.validation)) == (32, 8)
    assert not set(texts(data.train)) & set(texts(data.validation))


def test_a_hold_out_smaller_than_any_group_of_duplicates_takes_the_smallest(inputs):
    data = inputs.prepared("sft", rows_of("sft", [0] * 9 + [1] * 3), "data.train.split_validation_size=1")
    assert (len(data.train), len(data.validation)) == (9, 3)


def test_rows_that_are_all_the_same_cannot_be_split(inputs):
    with pytest.raises(UserError, match=r"All 4 rows.*data\.allow_validation_overlap=true"):
        inputs.prepared("sft", rows_of("sft", [0] * 4), "data.train.split_validation_size=1")


def test_the_hold_out_of_distinct_rows_never_changes(inputs):
    data = inputs.prepared("grpo", rows_of("grpo", range(8)), "data.train.split_validation_size=3")
    order = [problem.row.columns["id"] for problem in [*data.validation, *data.train]]
    assert order == [1, 5, 3, 6, 4, 0, 2, 7]
    split = "data.train.split_validation_size=3", "data.allow_validation_overlap=true"
    data = inputs.prepared("grpo", rows_of("grpo", [0, 1] * 4), *split)
    assert [problem.row.columns["id"] for problem in [*data.validation, *data.train]] == order


@pytest.mark.parametrize("command", COMMANDS)
def test_validation_rows_that_are_trained_on_are_left_out_and_counted(inputs, command):
    held = write(inputs.folder / "held.jsonl", rows_of(command, [3, 4, 5]))
    data = inputs.prepared(command, rows_of(command, range(5)), f"data.validation.data_path={held}")
    assert len(data.train) == 5
    assert ["q5" in text for text in texts(data.validation)] == [True]
    assert "2 left out of validation" in " ".join(data.summaries["data.validation"].describe())


def test_a_validation_file_inside_the_training_glob_is_refused_until_allowed(inputs):
    write(inputs.folder / "sets" / "train.jsonl", rows_of("sft", range(3)))
    held = write(inputs.folder / "sets" / "test.jsonl", rows_of("sft", [3, 4]))
    job = "sft", inputs.folder / "sets" / "*.jsonl", f"data.validation.data_path={held}"
    with pytest.raises(UserError, match=r"All 2 rows.*data\.allow_validation_overlap=true"):
        inputs.prepared(*job)
    assert len(inputs.prepared(*job, "data.allow_validation_overlap=true").validation) == 2


def test_documents_are_compared_before_they_are_joined(inputs):
    def letters(windows):
        return set("".join(texts(windows))) & set("ABCDE")

    documents, limit = [{"text": letter * 7} for letter in "ABCDE"], "policy.max_total_sequence_length=12"
    data = inputs.prepared("sft", documents * 3, limit, "data.train.split_validation_size=0.2")
    assert letters(data.validation) and not letters(data.validation) & letters(data.train)

    held = write(inputs.folder / "held.jsonl", documents[3:])
    data = inputs.prepared("sft", documents[:4], limit, f"data.validation.data_path={held}")
    assert letters(data.validation) == {"E"}
