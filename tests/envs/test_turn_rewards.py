"""Rewards per turn from environments, agents and reward functions, in real episodes with a scripted model."""

import pytest

from nemo_rl.rollouts.metrics import training_metrics
from tests.support import turn_agents
from tests.support.scripted import call, player
from tests.support.tool_model import DROPS_REASONING


class Recital:
    """Its reward is the row's `result`, evaluated."""

    def reset(self, result):
        self._result = result

    def wait(self) -> str:
        """Do nothing."""
        return "ok"

    def get_reward(self, model_turns):
        return eval(self._result, {"turns": model_turns})


RESULTS = [
    "[1, 0, 2]",
    "{'reward': [1, {'reward': 0, 'n': 1}, {'reward': 2, 'n': 4}], 'found': True}",
    "[len(turn['content']) for turn in turns]",
    "[1, 2]",
    "[1, float('nan'), 2]",
    "3",
]


@pytest.fixture(scope="module")
def recite(tool_folder):
    rows = [{"prompt": "hi", "result": result} for result in RESULTS]
    config = {"grpo.max_rollout_turns": 4, "policy.generation.max_new_tokens": 60}
    with player(tool_folder(), config, rows=rows, environment=Recital) as scripted:
        yield lambda result, *turns: scripted.group(*turns, row=RESULTS.index(result))


THREE_TURNS = call("wait"), call("wait"), "done"


@pytest.mark.parametrize(
    ("result", "by_turn"), [(RESULTS[0], [1, 0, 2]), (RESULTS[1], [1, 0, 2]), (RESULTS[2], [0, 0, 4]), ("3", [0, 0, 3])]
)
def test_an_environment_gives_each_turn_a_reward(recite, result, by_turn):
    (episode,) = recite(result, *THREE_TURNS).episodes
    assert episode.turn_rewards.tolist() == by_turn
    assert (episode.reward, episode.score.parts) == (sum(by_turn), {"Recital": sum(by_turn)})


def test_further_numbers_are_logged(recite):
    metrics = training_metrics([recite(RESULTS[1], *THREE_TURNS)])
    assert (metrics["train/logged/found"], metrics["train/logged/n"], metrics["train/reward"]) == (1, 2.5, 3)


@pytest.mark.parametrize(
    ("result", "cause"),
    [("[1, 2]", "length 2, but the model took 3 turns"), (RESULTS[4], "returned nan for turn 2 from get_reward")],
)
def test_a_wrong_list_fails_the_episode(recite, result, cause):
    (episode,) = recite(result, *THREE_TURNS).episodes
    assert cause in episode.score.failures[0].cause
    assert (episode.turn_rewards.tolist(), episode.stop_reason) == ([0, 0, 0], "error")


@pytest.mark.parametrize(
    ("turns", "stop_reason", "by_turn"),
    [([call("wait")], "max_rollout_turns", [1, 0, 2, 0]), ([call("wait"), "x" * 99], "max_new_tokens", [1, 2])],
)
def test_a_list_keeps_its_sum_when_a_limit_ends_the_episode(recite, turns, stop_reason, by_turn):
    (episode,) = recite("[1, 0, 2]", *turns).episodes
    assert (episode.stop_reason, episode.turn_rewards.tolist()) == (stop_reason, by_turn)


def test_functions_and_the_environment_add_up_by_turn_in_a_forked_episode_with_a_user(tool_folder):
    class Counter:
        def reset(self, model_turns):
            self._turns = model_turns
            self._points = {}

        def earn(self, points: int) -> str:
            """Earn points.

            Args:
                points: How many.
            """
            self._points[len(self._turns)] = self._points.get(len(self._turns), 0) + points
            return "ok"

        def get_reward(self):
            by_turn = [self._points.get(number, 0) for number in range(1, len(self._turns) + 1)]
            return {"reward": by_turn, "n": 1}

    def user(messages):
        return "Go on." if messages[-1]["content"].endswith("first") else None

    def talks(model_turns):
        return [[{"reward": "tool_calls" not in turn, "n": 2} for turn in turns] for turns in model_turns]

    def whole(completions):
        return [1] * len(completions)

    code = {"environment": Counter, "user": user, "reward": [talks, whole]}
    with player(tool_folder(DROPS_REASONING), {"env.reward_weights": [0.5, 10]}, **code) as scripted:
        malformed = "<tool_call>{</tool_call>"
        episode = scripted("<think>hm</think>first", malformed, call("earn", points=2) + call("earn", points=3), "last")
    score = episode.score
    assert len(episode.branches) > 1 and episode.turn_rewards.tolist() == [0.5, 0.5, 5, 10.5]
    assert score.parts == {"Counter": 5, "talks": 3, "whole": 1} and score.weights == {"talks": 0.5, "whole": 10}
    assert score.metrics == {"n": 2, "Counter/n": 1}


@pytest.fixture(scope="module")
def run_agent(tool_folder):
    rows = [{"case": case} for case in turn_agents.CASES]
    config = {"env.agent": "tests.support.turn_agents:agent", "grpo.max_rollout_turns": 3}
    config |= {"env.reward": "tests.support.turn_agents:length_of_each_turn"}
    with player(tool_folder(), config, rows) as scripted:

        def run(case):
            return scripted("a", "bb", "ccc", row=list(turn_agents.CASES).index(case))

        run.engine = scripted.engine
        yield run


@pytest.mark.parametrize("case", ["in_order", "retries_and_is_refused", "asks_for_choices", "goes_past_the_limit"])
def test_an_agent_gives_a_reward_for_each_reply_that_it_has_received(run_agent, case):
    assert run_agent(case).turn_rewards.tolist() == [1, 2, 3]


def test_a_reward_function_can_tell_the_models_turns_from_messages_that_the_agent_repeats(run_agent):
    episode = run_agent("keeps_a_window")
    assert sum(message["role"] == "assistant" for message in episode.interaction.messages) > 3
    assert episode.turn_rewards.tolist() == [1, 2, 3]


def test_an_agents_list_of_the_wrong_length_fails_the_episode(run_agent):
    episode = run_agent("miscounts")
    assert "length 2, but the model took 1 turn." in episode.score.failures[0].cause and episode.reward == 0


@pytest.mark.parametrize(("case", "by_turn"), [("asks_at_once", [0, 3, 3]), ("does_not_wait", [0, 2, 3])])
def test_no_reward_goes_to_the_wrong_one_of_two_turns_that_are_sampled_together(run_agent, monkeypatch, case, by_turn):
    engine, generate, held = run_agent.engine, run_agent.engine.generate, {}

    def waiting_for_a_second_request(requests):
        if engine.prompts:
            return generate(requests)
        held.update(requests)
        return generate(held) if len(held) == 2 else {}

    monkeypatch.setattr(engine, "generate", waiting_for_a_second_request)
    assert run_agent(case).turn_rewards.tolist() == by_turn
