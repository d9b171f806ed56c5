"""What an episode of many turns costs, and that its prompts are still the chat template's."""

import threading
import tracemalloc
from itertools import count

import pytest

from tests.support import programs, tool_model
from tests.support.scripted import call, player
from tests.support.tool_model import KEEPS_HISTORY

LIMITS = {"grpo.max_rollout_turns": 200, "policy.max_total_sequence_length": 2**16}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tool_model.save_model(tmp_path_factory.mktemp("long"), positions=2**16)


@pytest.fixture(scope="module")
def dialogue(folder):
    def user(messages):
        return None if messages[-1]["content"] == "3" else "more"

    with player(folder, LIMITS, tools=[programs.echo], user=user) as play:
        yield play


@pytest.fixture(scope="module")
def agent(folder):
    with player(folder, LIMITS | {"env.agent": "tests.support.programs:asks_until_three"}) as play:
        yield play


def cost(play, turns):
    """How many functions the driver calls in an episode, and the most memory that it holds."""
    script, calls = [*[call("echo", text="x", times=200)] * (turns - 1), "3"], count()
    threading.setprofile_all_threads(lambda frame, event, argument: next(calls))
    try:
        play(*script)
    finally:
        threading.setprofile_all_threads(None)
    tracemalloc.start()
    try:
        episode = play(*script)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (episode.interaction.turns, len(episode.branches), episode.score.reward) == (turns, 1, 1)
    return next(calls), peak


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dialogue", "agent"])
def test_four_times_the_turns_cost_at_most_six_times_the_work_and_memory(request, monkeypatch, kind):
    play = request.getfixturevalue(kind)
    monkeypatch.setattr(play.engine, "keeps_prompts", False)
    play(call("echo", text="x"), "3")  # what is done only once
    (few_calls, few_bytes), (many_calls, many_bytes) = cost(play, 16), cost(play, 64)
    assert many_calls <= 6 * few_calls
    assert many_bytes <= 6 * few_bytes


CONTENT = "{{ m.content | trim }}"
LAST_QUESTION = "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
LAST_QUESTION += "{% set ns.last = loop.index %}{% endif %}{% endfor %}"
HABITS = {
    "keeps all": KEEPS_HISTORY,
    "numbers the messages": KEEPS_HISTORY.replace(CONTENT, CONTENT + "{{ loop.index if m.role == 'tool' }}"),
    "forgets old results": KEEPS_HISTORY.replace(
        CONTENT, CONTENT + "{{ '+' if m.role == 'tool' and loop.revindex < 30 }}"
    ),
    "drops reasoning before the last question": LAST_QUESTION
    + KEEPS_HISTORY.replace(CONTENT, "{{ m.content if loop.index > ns.last else m.content.split('</think>')[-1] }}"),
}


@pytest.mark.slow
@pytest.mark.parametrize("template", HABITS.values(), ids=HABITS)
def test_each_prompt_of_a_long_episode_is_what_the_template_renders(dialogue, monkeypatch, template):
    monkeypatch.setattr(tokenizer := dialogue.environment.chat.encoder.tokenizer, "chat_template", template)
    calls = [call("echo", text=str(number)) for number in range(9)]
    turns = [*calls, "so", "<think>hm</think>" + calls[0], *calls, "so", *calls, "3"]
    messages, tools = dialogue(*turns).interaction.messages, [{"function": {"name": "echo"}}]
    expected = [
        tokenizer.apply_chat_template(messages[:index], tools, tokenize=False, add_generation_prompt=True)
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    assert len(expected) == len(turns)
    assert list(map(tokenizer.decode, dialogue.engine.prompts)) == expected
