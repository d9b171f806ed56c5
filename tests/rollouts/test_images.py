"""Images in episodes, in the stored buffer, and in the groups that a validation keeps."""

import weakref
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from nemo_rl.base.image import Image
from nemo_rl.batch import Prompt
from nemo_rl.envs.single_turn import SingleTurn
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts import runner, summary
from nemo_rl.rollouts.buffer import BufferState, PendingGroup
from nemo_rl.rollouts.episode import Episode, to_batch
from nemo_rl.rollouts.group_images import as_prepared, for_algorithms, for_reports
from nemo_rl.rollouts.metrics import validation_metrics
from nemo_rl.rollouts.scores import Score
from nemo_rl.rollouts.stored import ARRAYS, read_buffer, write_buffer
from nemo_rl.run.validation import keep_for_reports
from nemo_rl.runtime.local import LocalGroup
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import RunFolder
from nemo_rl.tracking.logger import RunLogger
from nemo_rl.tracking.samples import as_records
from tests.support import tool_model
from tests.support.image_groups import PLACEHOLDER, completion, group, image, inputs, problem
from tests.support.scripted import ScriptedEngine

RED, BLUE = image("red"), image("blue")


def test_equal_tokens_with_another_image_fork():
    first = np.int32([1, PLACEHOLDER, PLACEHOLDER])
    second = np.int32([*first, 3, PLACEHOLDER, PLACEHOLDER])
    started = Episode().with_turn(first, completion(3), inputs(RED))
    continued = started.with_turn(second, completion(4), inputs(RED, BLUE))
    forked = started.with_turn(second, completion(4), inputs(BLUE, BLUE))
    batch = to_batch([continued, forked, Episode()])
    assert batch.images == (inputs(RED, BLUE), inputs(RED), inputs(BLUE, BLUE), ())
    assert batch.tokens[batch.mask].tolist() == [3, 4, 3, 4]
    assert continued.branches[0].first_prompt() == Prompt(first.tolist(), inputs(RED))


def test_a_stored_buffer_has_each_image_once_and_needs_no_other_file(tmp_path):
    (tmp_path / "red.png").write_bytes(RED.read())
    stored = group(Image.from_file(tmp_path / "red.png", "test"), from_tool=BLUE, size=3)
    write_buffer(BufferState((PendingGroup(7, 0, 4, stored), PendingGroup(8, 0, 4, stored)), (6, 2)), tmp_path)
    (tmp_path / "red.png").unlink()
    assert [(tmp_path / ARRAYS).read_bytes().count(each.read()) for each in (RED, BLUE)] == [1, 1]

    first, second = (pending.group for pending in read_buffer(tmp_path, str, with_groups=True).pending)
    for episode, expected in zip(first.episodes, group(RED, from_tool=BLUE, size=3).episodes, strict=True):
        np.testing.assert_equal(asdict(episode), asdict(expected))
    assert first.episodes[0].branches[0].images == inputs(RED, BLUE)
    assert first.episodes[0].branches[0].images[1].image is second.episodes[2].interaction.messages[2]["images"][0]


def test_algorithms_read_pillow_images_and_reports_stay_the_same():
    whole = group(RED, from_tool=BLUE)
    columns = for_algorithms(whole).problem.row.columns
    assert (columns["image"].getpixel((0, 0)), dict(columns)["image"].size, columns["id"]) == ((255, 0, 0), RED.size, 7)
    assert as_prepared(for_algorithms(whole).problem).row == whole.problem.row
    for changed in (for_algorithms(whole), for_reports(whole)):
        assert as_records(summary.samples([changed])) == as_records(summary.samples([whole]))
        assert validation_metrics([changed]) == validation_metrics([whole])


def test_a_validation_holds_a_bounded_number_of_images_and_keeps_its_order(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MAX_GROUPS_WITH_IMAGES", 8)
    tokenizer = tool_model.tokenizer()
    engine = ScriptedEngine(tokenizer, size=1)
    engine.turns = ["yes"]

    async def score(call):
        return [Score(call.columns["image"].size[0])]

    tasks = SimpleNamespace(
        environment_of=lambda _: SingleTurn(tokenizer, 8, 64),
        rewards_of=lambda _: SimpleNamespace(score=score),
        wait_for_any=lambda futures, timeout: wait(futures, timeout, FIRST_COMPLETED),
    )
    alive, counts = weakref.WeakSet(), []

    def requests():
        for width in range(1, 101):
            shown = image("red", (width, 1))
            alive.add(shown)
            counts.append(len(alive))
            yield runner.GroupRequest(replace(problem(shown), answer=None), width, 1, Sampling())

    with (
        RunFolder(str(tmp_path)) as folder,
        closing(Sampler(LocalGroup(engine))) as sampler,
        closing(runner.Runner(tasks, lambda: sampler, print)) as playing,
    ):
        groups = playing.collect(requests(), partial(keep_for_reports, RunLogger(LoggerConfig(), folder, {}, 1)))
    assert [each.episodes[0].reward for each in groups] == list(range(1, 101))
    assert max(counts) <= 3 * 8 and len(list(tmp_path.glob("thumbnails/*.jpg"))) == 100
