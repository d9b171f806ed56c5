"""A run that a release stored goes on with the rows that it had, even those that a new run refuses."""

import shutil

import pytest

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from nemo_rl.run.resume import with_stored_settings
from nemo_rl.run.rows import load_examples, load_problems
from tests.support import jobs
from tests.support.inputs import texts, turn

RELEASE = jobs.ROOT / "tests/releases/946bc7c"
PRINTED = str(turn("assistant", "2"))


def resumed(inputs, command, stored_run, rows):
    """The rows of a job whose folder holds one of the release's runs. A new job must refuse them."""
    with pytest.raises(UserError, match="line"):
        inputs.prepared(command, rows)
    folder = shutil.copytree(RELEASE / stored_run, inputs.folder / "run")
    job = with_stored_settings(compose(ALGORITHMS[command], inputs.overrides(rows, f"logger.log_dir={folder}")))
    return (load_problems if command == "grpo" else load_examples)(job, ModelInfo.open(job.policy)).train


def test_gold_answers_and_totals_stay_as_they_were_written(inputs):
    answers = ["n/a", "2,5", "[]", PRINTED, "7"]
    path = inputs.folder / "a.csv"
    path.write_text("question;answer\n" + "".join(map("{};{}\n".format, [*"pqrs", "Total"], answers)))
    assert [problem.answer for problem in resumed(inputs, "grpo", "grpo_with_reference", path)] == answers


def test_printed_and_empty_messages_stay_as_they_were_written(inputs):
    rows = [{"prompt": "q", "completion": PRINTED}, {"messages": [turn("user", ""), turn("assistant", "x")]}]
    printed, empty = texts(resumed(inputs, "sft", "dtensor_sft", rows))
    assert f"[{PRINTED}«end»]" in printed and "[x«end»]" in empty
