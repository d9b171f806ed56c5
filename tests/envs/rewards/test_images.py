"""What reward functions, a judge and a reward model get of images."""

import asyncio
import io
from contextlib import closing

import PIL.Image
import pytest

from nemo_rl.base import image as image_module
from nemo_rl.base.image_sources import read_image
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.rewards import model
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.rollouts.scores import Call
from tests.support.image_groups import image, message
from tests.support.judge import serving

RED, BLUE, GREEN = image("red"), image("blue"), image("green")
PROMPT = [message("system", "Look."), message("user", RED, "What is it?")]
CALL = Call(PROMPT, "red", {"image": RED, "masks": [GREEN], "id": 7}, ["red", "blue"], [[1], [2]])
EPISODE = Call(PROMPT, "red", CALL.columns, ["red"], [[1]], dialogues=[(PROMPT, [message("tool", "See ", BLUE)])])


def scores(call, function=None, in_process=True, **env):
    objects = {"rewards.py:function": function} if function else {}
    config = EnvConfig(**{"reward": list(objects)} | env)
    with closing(Rewards(config, list(call.columns), objects, in_process=in_process)) as rewards:
        result = asyncio.run(rewards.score(call))
    assert not result[0].failures, result[0].failures
    return [score.reward for score in result]


@pytest.mark.parametrize("in_process", [True, False])
def test_a_function_gets_its_own_pillow_images_and_parts_as_in_trl(in_process):
    def function(prompts, completions, image, masks, **others):
        system, user = prompts[0]
        assert system == {"role": "system", "content": [{"type": "text", "text": "Look."}]}
        parts = [{"type": "image", "image": image[0]}, {"type": "text", "text": "What is it?"}]
        assert user == {"role": "user", "content": parts}
        assert completions[0] == [{"role": "assistant", "content": "red"}] and masks[1][0].size == (512, 384)
        image[0].putpixel((0, 0), (1, 0, 0))
        return [picture.getpixel((0, 0))[0] for picture in image]

    assert scores(CALL, function, in_process) == [1, 255]


def test_an_image_is_decoded_once_and_only_for_a_function_that_takes_it(monkeypatch):
    decoded, decode = [], image_module._decode
    monkeypatch.setattr(image_module, "_decode", lambda data, origin: decoded.append(data) or decode(data, origin))
    assert scores(CALL, lambda completions, id: id) == [7, 7] and not decoded
    assert scores(CALL, lambda prompts, image: [0, 1]) == [0, 1] and decoded == [RED.read()]


@pytest.mark.parametrize(
    ("settings", "sent", "quoted"),
    [
        ({}, [RED, BLUE], ["[image 1]What is it?", "See [image 2]"]),
        ({"prompt": "{completion} Like {MASKS}?"}, [BLUE, GREEN], ['See [image 1] Like ["[image 2]"]?']),
        ({"send_images": False}, [], ["[image 1]What is it?"]),
    ],
)
def test_a_judge_gets_the_images_that_its_prompt_has(settings, sent, quoted):
    with serving(lambda content: "Score: 1") as judge:
        assert scores(EPISODE, reward="judge", judge={"base_url": judge.url, "model": "judge", **settings}) == [1]
    content = judge.requests[0]["messages"][0]["content"]
    *parts, last = content if sent else [{"text": content}]
    assert [read_image(part, "", None) for part in parts[1::2]] == sent
    assert [part["text"] for part in parts[::2]] == ["[image 1]", "[image 2]"][: len(sent)]
    assert all(text in last["text"] for text in quoted)


def test_a_judge_gets_a_photo_upright_and_without_its_metadata():
    file = io.BytesIO()
    exif = PIL.Image.Exif()
    exif.update({0x0112: 6, 0x010F: "a camera"})  # the orientation, and the maker
    PIL.Image.new("RGB", (4, 2)).save(file, "JPEG", exif=exif)
    call = Call([message("user", read_image(file.getvalue(), "", None), "What?")], "red", {}, ["red"], [[1]])
    with serving(lambda content: "Score: 1") as judge:
        scores(call, reward="judge", judge={"base_url": judge.url, "model": "judge"})
    sent = read_image(judge.requests[0]["messages"][0]["content"][1], "", None).read()
    assert PIL.Image.open(io.BytesIO(sent)).size == (2, 4) and b"camera" not in sent


def test_a_reward_model_reads_the_text_and_the_run_says_so(tmp_path, monkeypatch, capsys):
    given = []

    def classifier(prompts, completions):
        given.extend([*prompts[0], *completions[0]])
        return [1.0]

    monkeypatch.setattr(model, "RewardModel", lambda name: classifier)
    assert scores(EPISODE, reward=str(tmp_path)) == [1]
    assert given == [message("system", "Look."), message("user", "What is it?"), message("tool", "See ")]
    assert "It is not shown the images" in "".join(capsys.readouterr())
