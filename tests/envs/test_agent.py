"""The endpoint, as agents see it. The agents are in tests/support/agents.py."""

from pathlib import Path

import openai
import pytest

from nemo_rl.envs.endpoint import MAX_BODY_BYTES
from nemo_rl.errors import Diverged
from nemo_rl.rollouts import summary
from tests.support.agents import (
    CASES,
    asks_for_many,
    asks_nothing,
    compacts,
    crashes,
    create,
    errs,
    gives_up,
    hangs,
    hangs_up,
    loops,
    loses_a_reply,
    never_ends,
    overflows,
    raises,
    sends_broken_tools,
    sends_flat_tools,
    sets_limits,
    streams,
    trips_after_the_limit,
    uses_a_tool,
    votes,
)
from tests.support.scripted import call, player, shown
from tests.support.tool_model import FUSSY, TIGHT_CALL
from tests.support.waiting import until


@pytest.fixture(scope="module")
def play(tool_folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("agent") / "key"
    columns = {"file": str(file), "answer": "3", "max_body_bytes": MAX_BODY_BYTES}
    rows = [{"case": number, **columns} for number in range(len(CASES))]
    config = {"grpo.max_rollout_turns": 5, "env.timeout_seconds": 4, "env.unfinished_reward": -1}
    with player(tool_folder(), config | {"env.agent": "tests.support.agents:agent"}, rows) as scripted:

        def run(case, *turns):
            episode = scripted(*turns, row=CASES.index(case))
            assert case in (raises, asks_nothing) or not episode.score.failures, episode.score.failures[0].traceback
            return episode

        run.file = file
        run.player = scripted
        yield run


def test_the_openai_client_calls_a_tool_and_the_episode_is_one_sequence_of_sampled_ids(play):
    episode = play(uses_a_tool, ["<tool_call>", TIGHT_CALL, "</tool_call>"], "done")
    first = f"«system»add«end»«user»hi«end»«assistant»[«tool_call»«{TIGHT_CALL}»«/tool_call»«end»]"
    assert shown(*episode.branches) == f"{first}«tool»<|end|>«end»«assistant»[done«end»]"
    assert [message["role"] for message in episode.interaction.messages] == ["user", "assistant", "tool", "assistant"]
    assert (episode.score.parts, episode.interaction.tool_calls, episode.stop_reason) == ({"agent": 1}, 1, "finished")


def test_a_stream_has_the_text_the_calls_and_the_usage(play):
    assert play(streams, "so" + call("add", a=1) + call("add", a=2)).score.reward == 1


def test_stop_and_max_tokens_end_a_turn_and_not_the_episode(play):
    episode = play(sets_limits, "abcdef")
    assert [shown(branch).partition("[")[2] for branch in episode.branches] == ["abcd]", "abc]"]
    assert not episode.truncated


def turns_of(episode):
    return [shown(branch).partition("[")[2].removesuffix("«end»]") for branch in episode.branches]


def test_identical_requests_are_separate_samples_whether_sent_in_turn_or_together(play):
    assert sorted(turns_of(play(votes, *"abcde"))) == list("abcde")
    assert not play.player.reports


def test_a_retry_that_the_client_declares_gets_the_lost_reply_which_is_trained_on_once(play):
    assert turns_of(play(loses_a_reply, *"abc")) == ["a", "b"]


def test_a_request_whose_client_hung_up_is_replayed_once(play, monkeypatch):
    engine = play.player.engine
    generate = engine.generate

    def held(requests):
        until(Path(f"{play.file}.free").exists)
        return generate(requests)

    monkeypatch.setattr(engine, "generate", held)
    assert turns_of(play(hangs_up, *"abc")) == ["a", "b"]


def test_a_tool_without_its_wrapper_gives_the_same_prompt(play):
    play(sends_flat_tools, call("add"))
    wrapped, *flat = play.player.engine.prompts
    assert flat == [wrapped, wrapped]


def test_a_tool_that_is_no_function_is_a_bad_request(play):
    assert play(sends_broken_tools, "a").score.reward == 1


def test_what_the_template_refuses_of_the_models_text_never_fails_the_episode(tool_folder):
    rows = [{"follow_up": "go on"}, {"follow_up": "you said {}"}]
    config = {"env.agent": "tests.support.programs:asks_until_three", "env.unfinished_reward": -1}
    with player(tool_folder(FUSSY), config, rows) as play:
        episodes = [play(turn, "3") for turn in (call("add") * 2, "so" + call("add"), "", "no!")]
        quoted = play("no!", row=1)
    assert [(episode.score.reward, episode.interaction.turns) for episode in episodes] == [(1, 2)] * 4
    assert [episode.interaction.tool_failures for episode in episodes] == [1, 1, 0, 0]
    assert (len(quoted.score.failures), quoted.score.reward, quoted.stop_reason) == (0, -1, "error")


def test_a_sub_task_or_an_edited_history_forks_and_none_leaves_the_reward_to_the_grader(play):
    episode = play(compacts, ["yes"], "b", "c", "3")
    assert [shown(branch).replace("«end»«assistant»", ":").replace("«user»", "") for branch in episode.branches] == [
        "hi:[«yes»«end»]",
        "sub:[b«end»]",
        "hi:«yes»«end»more:[c«end»]",
        "hi:y e s«end»more:[3«end»]",
    ]
    assert [message["content"] for message in episode.interaction.messages] == [
        "hi",
        "yes",
        "sub",
        "b",
        "more",
        "c",
        "3",
    ]
    assert episode.score.parts == {"math": 1}


def test_errors_have_openais_shapes_and_a_key_dies_with_its_episode(play):
    assert play(errs, "a").stop_reason == "finished"
    url, key = play.file.read_text().split()
    with pytest.raises(openai.AuthenticationError):
        create(openai.OpenAI(base_url=url, api_key=key))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "reason", "turns"),
    [
        (never_ends, "max_rollout_turns", 5),
        (overflows, "max_total_sequence_length", 1),
        (loops, "max_rollout_turns", 1),
        (hangs, "timeout_seconds", 1),
        (crashes, "crash", 1),
    ],
)
def test_an_agent_that_is_cut_short_gets_the_unfinished_reward(play, case, reason, turns):
    episode = play(case, "3")
    assert (episode.stop_reason, episode.interaction.turns, episode.score.reward) == (reason, turns, -1)


@pytest.mark.parametrize(
    ("case", "cause"), [(trips_after_the_limit, "raised KeyError"), (asks_for_many, "n=5 is more")]
)
def test_an_agents_mistake_at_a_limit_is_reported(play, case, cause):
    play(case, "3")
    assert [cause in report.cause for report in play.player.reports] == [True]


def test_env_reward_scores_what_is_cut_short_only_for_an_agent_that_returns_none(tool_folder):
    rows = [{"case": CASES.index(case)} for case in (crashes, sets_limits)]
    config = {"env.agent": "tests.support.agents:agent", "env.unfinished_reward": -1}
    with player(tool_folder(), config, rows, reward=lambda completions: [5.0] * len(completions)) as play:
        assert [play("abcdef", row=row).score.reward for row in (0, 1, 0)] == [5, 1, -1]


@pytest.mark.slow
def test_waiting_for_the_model_is_no_hang_and_a_turn_that_nobody_read_is_dropped(play):
    episode = play(gives_up, "a", None)
    assert (episode.interaction.turns, episode.score.reward, len(play.player.engine.prompts)) == (1, 1, 2)


@pytest.mark.parametrize(("case", "cause"), [(raises, "raised KeyError: 'a'"), (asks_nothing, "without a turn")])
def test_an_agents_own_failure_is_left_out(play, case, cause):
    ((failure, _),) = summary.failures([play.player.group("a", row=CASES.index(case))])
    assert cause in failure.cause


def test_a_failure_of_the_generator_ends_the_run_and_not_just_the_agent(play):
    with pytest.raises(Diverged):
        play(raises, Diverged("not finite"))
