"""Images from tools, environments, simulated users and agents. Their code is in tests/support/image_programs.py."""

import gc
import json
import math
import weakref

import numpy as np
import pytest

from nemo_rl.base import image as image_module
from nemo_rl.base.image_sources import read_image
from nemo_rl.chat.images import images_of
from nemo_rl.envs.content import ContentReader, WrongResult
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.episode import to_batch
from tests.support import image_programs, jobs, local
from tests.support import judge as judge_server
from tests.support.data import write
from tests.support.image_programs import SEARCH_RESULT, png
from tests.support.scripted import call, player, shown
from tests.support.waiting import until

NAMES = "tests.support.image_programs"
IMAGE = "«image»" * 4
RED, BLUE = (255, 0, 0), (0, 0, 255)


def colours(branch):
    return [image_input.image.open().getpixel((0, 0)) for image_input in branch.images]


@pytest.fixture(scope="module")
def image_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("images") / "red.png"
    path.write_bytes(png("red"))
    return str(path)


@pytest.fixture(scope="module")
def play(image_tool_folder):
    config = {"env.tools": f"{NAMES}:look", "env.max_tool_output_chars": 200}
    with player(image_tool_folder, config, size=2) as play:
        yield play


@pytest.mark.parametrize(
    ("how", "result", "expected"),
    [
        ("alone", IMAGE, [RED]),
        ("parts", f"a{IMAGE}b\ufffd{IMAGE}", [RED, BLUE]),
        ("url", IMAGE, [BLUE]),
        ("long", f"{'x' * 150}{IMAGE}{'y' * 50}{IMAGE}\n[100 more characters were cut off]", [RED, BLUE]),
        ("search", str(SEARCH_RESULT), []),
    ],
    ids=lambda value: value if value in ("alone", "parts", "url", "long", "search") else "",
)
def test_a_tools_images_continue_the_sequence(play, how, result, expected):
    episode = play(call("look", how=how), "3")
    (branch,) = episode.branches
    assert shown(branch).endswith(f"«tool»{result}«end»«assistant»[3«end»]")
    assert colours(branch) == expected and not play.reports
    assert to_batch([episode]).images == ((branch.images,) if expected else ())


def test_the_turns_and_episodes_of_a_group_share_one_object_for_an_image(play):
    group = play.group(call("look", how="alone"), call("look", how="alone"), "3")
    in_messages = [image for episode in group.episodes for image in images_of(episode.interaction.messages)]
    in_branches = [each.image for episode in group.episodes for each in episode.branches[0].images]
    assert len(in_messages) == len(in_branches) == 4 and len({*map(id, in_messages + in_branches)}) == 1


def test_text_stays_text_if_it_is_a_path_a_data_url_or_the_placeholder(play, image_file):
    for text in (image_file, image_programs.data_url(png("red")), "<image>"):
        arguments = json.dumps({"name": "look", "arguments": {"how": "text", "path": text}})
        episode = play(call("look", how="alone"), ["<tool_call>", *arguments, "</tool_call>"], "3")
        (branch,) = episode.branches
        assert shown(branch).endswith(f"«tool»{text}«end»«assistant»[3«end»]") and colours(branch) == [RED]


@pytest.mark.parametrize(
    ("how", "cause"),
    [("path", "never read"), ("broken", "broken image"), ("huge", "Scale it down"), ("nested", "inside other data")],
)
def test_an_unusable_image_is_a_fault_that_the_episode_goes_on_from(play, image_file, how, cause):
    episode = play(call("look", how=how, path=image_file), "3")
    assert "«tool»Error: The tool returned an image that cannot be shown.«end»" in shown(*episode.branches)
    assert (episode.score.reward, episode.interaction.tool_failures) == (1, 1)
    assert play.reports[0].cause.startswith("The tool look returned") and cause in play.reports[0].cause


def test_a_text_model_is_shown_json_as_text_and_an_image_is_a_fault(tool_folder):
    with player(tool_folder(), {"env.tools": f"{NAMES}:look"}) as play:
        assert "«tool»[{'type': 'image', 'image': 'cat.png'}]" in shown(*play(call("look", how="json"), "3").branches)
        assert not play.reports
        assert play(call("look", how="alone"), "3").interaction.tool_failures == 1
        assert "the policy reads only text. Set policy.model_name" in play.reports[0].cause


@pytest.mark.slow
def test_an_image_from_reset_for_a_text_model_leaves_the_episode_out(tool_folder):
    with player(tool_folder(), {"env.environment": f"{NAMES}:Canvas"}, [{"prompt": "hi", "shade": "red"}]) as play:
        episode = play("3")
    assert math.isnan(episode.reward) and not episode.branches
    assert "Canvas returned an image that cannot be used" in episode.score.failures[0].cause


def test_an_image_from_reset_joins_the_prompt_and_rewards_get_pillow_images(image_tool_folder):
    given = {}

    def reward(prompts, completions):
        given.update(prompt=prompts[0], completion=completions[0])
        return [1.0]

    rows = [{"prompt": "hi", "shade": "blue"}]
    config = {"env.environment": f"{NAMES}:Canvas", "cluster.runtime": "local"}
    with player(image_tool_folder, config, rows, reward=reward) as play:
        (branch,) = play(call("add", a=1, b=2), "3").branches
    assert f"«user»hi {IMAGE}«end»" in shown(branch) and colours(branch)[0] == BLUE
    ((text, image),) = (message["content"] for message in given["prompt"])
    assert text == {"type": "text", "text": "hi "} and image["image"].getpixel((0, 0)) == BLUE
    image, text = given["completion"][1]["content"]
    assert image["image"].getpixel((0, 0)) == colours(branch)[1] and text["text"] == "3"
    assert "images" not in given["completion"][1]


@pytest.mark.slow
def test_a_simulated_user_sees_pillow_images_and_answers_with_one(image_tool_folder):
    rows = [{"prompt": "hi", "image": png("blue"), "answer": "3"}]
    with player(image_tool_folder, {"env.user": f"{NAMES}:describes"}, rows) as play:
        (branch,) = play("a", "3").branches
    expected = f"«user»{IMAGE}hi«end»«assistant»[a«end»]«user»{BLUE} (16, 12){IMAGE}«end»«assistant»[3«end»]"
    assert shown(branch) == expected
    assert [image_input.image.size for image_input in branch.images] == [(16, 12), (12, 16)]


def test_a_judge_and_a_stored_sample_have_the_image_of_a_prompt_that_is_plain_text(image_tool_folder):
    with judge_server.serving(lambda content: "Score: 1") as judge:
        config = {"env.reward": "judge", "env.judge.base_url": judge.url, "env.judge.model": "judge"}
        with player(image_tool_folder, config, [{"prompt": "Is <image> red?", "image": png("red")}]) as play:
            (sample,) = summary.samples([play.group("yes")])
    _, image, text = judge.requests[0]["messages"][0]["content"]
    assert read_image(image, "", None) == read_image(png("red"), "", None) and "Is [image 1] red?" in text["text"]
    assert [part["type"] for part in sample.prompt[0]["content"]] == ["text", "image", "text"]


CASES = ["goes on", "swaps", "large", "names", "json", "row"]


@pytest.fixture(scope="module")
def run_agent(image_tool_folder, image_file):
    rows = [{"case": case, "file": image_file, "image": png("blue")} for case in CASES]
    with player(image_tool_folder, {"env.agent": f"{NAMES}:agent"}, rows) as play:

        def run(case):
            episode = play("a", "b", "c", row=CASES.index(case))
            assert not episode.score.failures, episode.score.failures[0].traceback
            return episode

        yield run


def test_an_agent_that_resends_its_images_adds_no_copy_and_no_decoding(run_agent, monkeypatch):
    run_agent("row")  # so that the processor has seen this size
    decoded, decode = [], image_module._decode
    monkeypatch.setattr(image_module, "_decode", lambda data, origin: decoded.append(data) or decode(data, origin))
    episode = run_agent("goes on")
    assert len(decoded) == len(set(decoded)) <= 2
    (branch,) = episode.branches
    assert shown(branch) == "".join(f"«user»{IMAGE}?«end»«assistant»[{turn}«end»]" for turn in "abc")
    assert colours(branch) == [RED, BLUE, RED] and branch.images[0].image is branch.images[2].image


def test_an_episodes_images_are_freed_without_a_garbage_collection(play, run_agent):
    gc.collect()
    gc.disable()
    try:
        for run in (lambda: play(call("look", how="parts"), "3"), lambda: run_agent("goes on")):
            image = weakref.ref(images_of(run().interaction.messages)[0])
            play("3")  # the sampler may still refer to its latest requests
            run_agent("json")
            until(lambda image=image: image() is None, seconds=10)
    finally:
        gc.enable()


def test_a_prompt_with_the_same_text_and_another_image_forks(run_agent):
    episode = run_agent("swaps")
    first, second = episode.branches
    assert shown(first) == f"«user»{IMAGE}?«end»«assistant»[a«end»]"
    assert shown(second) == f"«user»{IMAGE}?«end»«assistant»a«end»«user»now?«end»«assistant»[b«end»]"
    assert (colours(first), colours(second)) == ([RED], [BLUE])
    assert len(set(images_of(episode.interaction.messages))) == 2


@pytest.mark.parametrize("case", ["large", "names", "row"])
def test_the_endpoint_takes_large_images_and_refuses_paths_and_urls(run_agent, case):
    assert colours(*run_agent(case).branches) == [RED]


def test_an_agents_json_and_a_spelt_placeholder_stay_text(run_agent):
    assert shown(*run_agent("json").branches).startswith(f"«user»<image>«end»«tool»{json.dumps(SEARCH_RESULT)}«end»")


@pytest.mark.slow
def test_the_endpoint_of_a_text_model_refuses_an_image(tool_folder):
    with player(tool_folder(), {"env.agent": f"{NAMES}:agent"}, [{"case": "text model"}]) as play:
        episode = play("a")
    assert not episode.score.failures, episode.score.failures[0].traceback
    assert '«tool»[{"type": "image", "image": "cat.png"}]«end»' in shown(*episode.branches)


def test_grpo_trains_on_the_images_of_an_environment(image_tool_folder, tmp_path):
    rows = [{"prompt": "paint", "shade": shade} for shade in image_programs.COLOURS]
    overrides = [f"policy.model_name={image_tool_folder}", f"data.train.data_path={write(tmp_path / 'a.jsonl', rows)}"]
    overrides += [
        f"logger.log_dir={tmp_path / 'run'}",
        "checkpointing.enabled=false",
        "policy.optimizer.kwargs.lr=1e-4",
    ]
    overrides += ["grpo={max_num_steps:2,num_prompts_per_step:2,num_generations_per_prompt:4,max_rollout_turns:3}"]
    overrides += [f"env.environment={NAMES}:Canvas", "policy.generation.max_new_tokens=8"]
    local.run("grpo", [*overrides, "data.train.split_validation_size=1"])
    steps = [row for row in jobs.read_lines(tmp_path / "run/metrics.jsonl") if row["step"]]
    assert [row["train/grad_norm"] > 0 and row["train/turns_per_sample"] > 1 for row in steps] == [True] * 2
    assert all(1 <= row["train/token_mult_prob_error"] < 1.001 and not row["train/tool_failures"] for row in steps)
    for log in ("rollouts.jsonl", "validation.jsonl"):
        sample = jobs.read_lines(tmp_path / "run" / log)[0]
        assert (tmp_path / "run" / sample["messages"][0]["content"][1]["thumbnail"]).is_file()
    assert len(list((tmp_path / "run/thumbnails").iterdir())) == len(image_programs.COLOURS)


@pytest.mark.parametrize("result", [np.zeros((4, 4, 3), np.uint8), png("red")], ids=["frame", "file"])
def test_an_image_as_an_array_or_as_bytes_is_a_fault_and_not_text(result):
    with pytest.raises(WrongResult, match="Return a PIL image"):
        ContentReader(max_chars=100, takes_images=True).of_tool(result)
