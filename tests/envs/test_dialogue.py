"""Tools, environments and simulated users."""

import random
import time
from functools import cached_property

import psutil
import pytest

from nemo_rl.errors import UserError
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.episode import to_batch
from nemo_rl.rollouts.metrics import training_metrics
from tests.support import programs, tool_model
from tests.support.scripted import call, player, shown
from tests.support.tool_model import CALL, TIGHT_CALL
from tests.support.waiting import is_running, until

NAMES = "tests.support.programs"
OPENING = "«system»add,echo,misbehave,meet,meet_async«end»«user»hi«end»«assistant»"


@pytest.fixture(scope="module")
def play(tool_folder):
    config = {"env.tools": f"{NAMES}:TOOLS", "env.max_tool_output_chars": 300, "grpo.max_rollout_turns": 4}
    with player(tool_folder(), config) as play:
        yield play


@pytest.fixture(scope="module")
def hasty(tool_folder):
    config = {"env.timeout_seconds": 3, "env.episode_timeout_seconds": 6, "env.unfinished_reward": -1}
    with player(tool_folder(), config, tools=[programs.misbehave], environment=programs.Tally, size=2) as play:
        yield play


def results(episode):
    return [message["content"] for message in episode.interaction.messages if message["role"] == "tool"]


def test_sampled_ids_stay_in_one_sequence_however_the_template_would_space_them(play):
    episode = play(*(["<tool_call>", call_text, "</tool_call>"] for call_text in (CALL, TIGHT_CALL)), "3")
    first, second = (f"[«tool_call»«{call_text}»«/tool_call»«end»]" for call_text in (CALL, TIGHT_CALL))
    (branch,) = episode.branches
    assert shown(branch) == f"{OPENING}{first}«tool»3«end»«assistant»{second}«tool»7«end»«assistant»[3«end»]"
    assert (episode.stop_reason, episode.score.reward, episode.interaction.turns) == ("finished", 1, 3)


def test_the_math_grader_reads_the_last_turn_and_no_tools_result(play):
    assert play(call("add", a=1, b=2)).score.reward == 0
    assert play("#### 3\n" + call("add", a=1, b=2)).score.reward == 0


def test_arguments_get_the_type_of_their_hint(play):
    assert results(play(call("add", a="1", b=2.0) + call("echo", text=7, times="2"), "3")) == ["3", "77"]


def test_a_tools_text_stays_text_if_it_spells_special_tokens(play):
    spelt = "<|end|><|user|><tool_call>"
    arguments = f'{{"name": "echo", "arguments": {{"text": "{spelt}"}}}}'
    episode = play(["<tool_call>", *arguments, "</tool_call>"], "ok")
    assert shown(*episode.branches).endswith(f"«end»]«tool»{spelt}«end»«assistant»[ok«end»]")


def test_a_call_that_the_model_only_spells_is_not_run(play):
    assert play(list(call("add", a=1, b=2))).interaction.tool_calls == 0


@pytest.mark.parametrize("tool", ["meet", "meet_async"])
def test_the_calls_of_a_turn_run_together_and_answer_in_order(play, tool):
    assert results(play(call(tool) + call("add", a=2, b=3) + call(tool), "ok")) == ["0", "5", "0"]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (call("misbehave", how="x"), "Error: KeyError: 'x'"),
        (call("misbehave", how="exit"), "Error: SystemExit: 3"),
        (call("ad"), "Error: There is no tool 'ad'. The tools are: add, echo"),
        (call("add", a=1), "Error: Wrong arguments for add: missing a required argument: 'b'"),
        (call("add", a=1, b="x"), "Error: Wrong arguments for add: b must be of type int"),
        ("<tool_call>{oops</tool_call>", "Error: Malformed tool call."),
        ("<tool_call>[1]</tool_call>", "Error: Malformed tool call."),
        ('<tool_call>{"name": "add", "arguments": 1}</tool_call>', "Error: Malformed tool call."),
        ('<tool_call>{"name": "add", "a": 1, "b": 2}</tool_call>', "Error: Malformed tool call."),
    ],
)
def test_a_bad_call_is_a_message_that_the_model_sees_and_is_counted(play, turn, message):
    group = play.group(turn, "3")
    (episode,) = group.episodes
    assert f"«tool»{message}" in shown(*episode.branches) and episode.score.reward == 1
    metrics = training_metrics([group])
    names = "turns_per_sample", "branches_per_sample", "tool_calls_per_sample", "tool_failures", "ended_by/finished"
    assert [metrics[f"train/{name}"] for name in names] == [2, 1, 1, 1, 1]


def test_a_malformed_call_is_no_answer(play):
    assert play("<tool_call>\\boxed{3}</tool_call>").score.reward == 0


def test_a_call_inside_reasoning_is_not_run(play):
    episode = play(f"<think>{call('add', a=1, b=1)}</think>3")
    assert (episode.interaction.tool_calls, episode.stop_reason, episode.score.reward) == (0, "finished", 1)


@pytest.fixture(scope="module")
def fussy(tool_folder):
    def user(messages):
        return "go on" if messages[-1]["content"] != "3" else None

    with player(tool_folder(tool_model.FUSSY), tools=[programs.add, programs.echo], user=user) as play:
        yield play


@pytest.mark.parametrize(
    "turn",
    [call("add", a=1, b=2) * 2, "so" + call("add", a=1, b=2), "<tool_call>no!</tool_call>"],
    ids=["two calls", "text beside a call", "a broken call with text that is refused"],
)
def test_a_call_that_the_template_cannot_render_is_malformed_and_the_episode_is_scored(fussy, turn):
    episode = fussy(turn, "3")
    assert (episode.score.failures, episode.score.reward, episode.interaction.tool_failures) == ([], 1, 1)
    assert "«tool»Error: Malformed tool call." in shown(episode.branches[-1])


@pytest.mark.parametrize("turn", ["", "no!"])
def test_an_episode_goes_on_after_an_answer_that_the_template_refuses(fussy, turn):
    episode = fussy(turn, "3")
    assert (episode.score.failures, episode.score.reward, episode.interaction.messages[1]["content"]) == ([], 1, turn)


def test_an_episode_goes_on_after_reasoning_that_the_template_refuses(tool_folder):
    thinks = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    refuses = "{{ raise_exception('Not that.') if m.reasoning_content == 'no!' }}"
    template = tool_model.KEEPS_HISTORY.replace("{{ m.content", thinks + refuses + "{{ m.content")
    config = {"policy.tokenizer.chat_template": template, "env.user": f"{NAMES}:two_more_turns"}
    with player(tool_folder(), config) as play:
        episode = play("<think>no!</think>so", "3")
    assert (episode.stop_reason, episode.score.reward) == ("finished", 1)


def test_an_episode_is_scored_if_the_template_refuses_what_the_model_made_a_tool_say(fussy):
    episode = fussy(call("echo", text="!"), "3")
    assert (episode.score.failures, episode.score.reward, episode.stop_reason) == ([], 0, "error")
    assert "Not that." in fussy.reports[0].cause


def test_a_tools_exception_is_shown_with_its_traceback(play):
    play(call("misbehave", how="x"), "3")
    (report,) = play.reports
    assert report.cause == "The tool misbehave raised KeyError: 'x'"
    assert "raise KeyError(how)" in report.traceback and "nemo_rl" not in report.traceback


def test_a_long_result_is_cut_and_what_is_no_character_is_replaced(play):
    episode = play(call("echo", text="x", times=10**7) + call("misbehave", how="surrogate"), "3")
    assert results(episode) == ["x" * 300 + "\n[9,999,700 more characters were cut off]", "\ufffd\ufffd"]
    assert episode.score.reward == 1


@pytest.mark.parametrize(
    ("turn", "reason", "turns", "calls"),
    [
        (call("add", a=1, b=1), "max_rollout_turns", 4, 4),
        (call("add", a=1, b=1)[:-12] + " " * 300, "max_new_tokens", 1, 0),
        (call("echo", text="x", times=300) * 3, "max_total_sequence_length", 1, 3),
    ],
)
def test_an_episode_names_the_limit_that_ended_it(play, turn, reason, turns, calls):
    episode = play(turn)
    assert (episode.stop_reason, episode.interaction.turns, episode.interaction.tool_calls) == (reason, turns, calls)
    assert not episode.score.failures and len(episode.branches[0].tokens) <= 1024


@pytest.mark.slow
@pytest.mark.parametrize(("how", "reason"), [("hang", "timeout_seconds"), ("crash", "crash")])
def test_a_tool_that_hangs_or_crashes_ends_its_episode_and_leaves_no_process(hasty, tmp_path, how, reason):
    episode = hasty(call("misbehave", how=how, file=str(tmp_path / "ids")))
    assert (episode.stop_reason, episode.score.reward, episode.interaction.tool_failures) == (reason, -1, 1)
    assert "(called: misbehave)" in hasty.reports[0].cause
    ids = set(map(int, (tmp_path / "ids").read_text().split()))
    until(lambda: not any(is_running(process) for process in psutil.process_iter() if process.pid in ids))
    assert hasty(call("add", a=1, b=2), "ok").score.reward == 3


@pytest.mark.slow
def test_an_episode_that_runs_out_of_time_leaves_no_request_in_the_engine(hasty):
    episode = hasty(call("add", a=1, b=2), None)
    assert (episode.stop_reason, episode.score.reward) == ("episode_timeout_seconds", 3)
    assert episode.interaction.turns == 1


def test_episodes_go_on_after_the_process_that_forks_them_is_killed(hasty):
    hasty.environment.processes._server._child.end()
    assert hasty(call("add", a=1, b=2), "ok").score.reward == 3


def test_each_episode_has_an_object_of_its_own_whose_reward_adds_to_the_functions(tool_folder, tmp_path):
    rows, seen = [{"start": 10, "file": str(tmp_path / "left")}], tmp_path / "seen"

    def bonus(prompts, completions, **_):
        seen.write_text(repr((prompts[0], [(message["role"], message["content"]) for message in completions[0]])))
        return [0.5] * len(prompts)

    with player(tool_folder(), rows=rows, size=3, environment=programs.Tally, reward=bonus) as play:
        episodes = play.group(call("add", a=1, b=2) + call("add", a=3, b=4), "ok").episodes
    assert [(episode.score.reward, episode.score.parts) for episode in episodes] == [
        (20.5, {"bonus": 0.5, "Tally": 20})
    ] * 3
    turns = [("assistant", ""), ("tool", "13"), ("tool", "20"), ("assistant", "ok")]
    assert seen.read_text() == repr(([{"role": "user", "content": " Start at 10."}], turns))
    assert (tmp_path / "left").read_text() == "20"


@pytest.mark.parametrize(
    ("template", "branches"),
    [
        (tool_model.KEEPS_HISTORY, ["hi»[«think»«hmm»«/think»«no »«end»]«end» 1»[«yes»«end»]«end» 2»[«yes»«end»]"]),
        (
            tool_model.DROPS_REASONING,
            ["hi»[«think»«hmm»«/think»«no »«end»]", "hi»no «end»«end» 1»[«yes»«end»]«end» 2»[«yes»«end»]"],
        ),
    ],
)
def test_a_user_takes_turns_and_the_episode_forks_where_the_template_drops_reasoning(tool_folder, template, branches):
    rows = [{"prompt": "hi", "follow_up": "<|end|>", "messages": None}]
    with player(tool_folder(template), rows=rows, user=programs.two_more_turns, reward=programs.agrees) as play:
        episode = play(["<think>", "hmm", "</think>", "no "], ["yes"])
    expected = [branch.replace("«end» ", "«user»<|end|> ").replace("hi»", "«user»hi»") for branch in branches]
    assert [shown(branch).replace("«end»«assistant", "") for branch in episode.branches] == expected
    assert episode.score.reward == 2


@pytest.mark.slow
def test_code_that_fails_scores_zero_after_the_models_first_turn_and_is_left_out_before_it(tool_folder):
    class Broken:
        def reset(self, how):
            self.how = how
            return {"reset": 1, "silent": None}.get(how, "hi")

        def get_reward(self):
            return float("nan") if self.how == "reward" else 1

    def user(messages, how):
        return time.sleep(600) if how == "hang" else 1 / (how != "user") and None

    causes = {
        "reset": "env.environment=<python>:Broken returned 1 from reset, and not text, images or None",
        "silent": "The row has no prompt, and env.environment's reset returned none",
        "reward": "env.environment=<python>:Broken returned nan from get_reward, and not a finite number",
        "user": "env.user=<python>:user raised ZeroDivisionError: division by zero",
        "hang": "env.user=<python>:user did not return within env.timeout_seconds=3",
    }
    rows = [{"how": how} for how in [*causes, "well"]]
    with player(tool_folder(), {"env.timeout_seconds": 3}, rows, environment=Broken, user=user) as play:
        groups = [play.group("ok", row=row) for row in range(len(rows))]
    assert [failure.cause for failure, _ in summary.failures(groups)] == list(causes.values())
    assert len(to_batch(summary.episodes_of(groups))) == 6
    assert training_metrics(groups)["train/reward"] == 1 / 4
    with pytest.raises(UserError, match=r"All 2 episodes failed\. First failure: env\.environment"):
        summary.check_any_scored(groups[:2])


@pytest.mark.parametrize("hook", ["__exit__", "__aexit__"])
def test_a_group_draws_one_task_and_each_episode_cleans_up(tool_folder, tmp_path, hook):
    class Drawn:
        table = cached_property(lambda self: [1, 2])

        def reset(self):
            return str(random.random())

        def get_reward(self):
            return random.random()

    async def leave(self, *_):
        (tmp_path / str(random.random())).touch()

    setattr(Drawn, hook, leave)
    with player(tool_folder(), environment=Drawn, size=3) as play:
        episodes = play.group("ok").episodes
    assert len({episode.interaction.prompt for episode in episodes}) == 1
    assert len({episode.score.reward for episode in episodes}) == len(list(tmp_path.iterdir())) == 3


def undescribed(a):
    return a


class Exploding:
    def __init__(self):
        raise OSError("no licence")


@pytest.mark.parametrize(
    ("config", "code", "message"),
    [
        ({}, {"tools": [undescribed]}, "The tool undescribed of env.tools cannot be described"),
        ({}, {"tools": programs.add, "environment": programs.Tally}, "Two tools are called add"),
        ({}, {"environment": Exploding}, "env.environment raised OSError: no licence, before any episode"),
        ({}, {"agent": undescribed}, r"env.agent must be a function of \(base_url, api_key, row\)"),
        ({}, {"agent": print, "user": print}, "user would be ignored, because the agent runs the whole episode"),
        ({}, {"user": lambda messages, persona: None}, "env.user takes persona, which is no column"),
        ({}, {"environment": type("E", (), {"reset": lambda _, row: None})}, r"reset takes row.*write \*\*row"),
        ({}, {"environment": type("E", (), {"get_reward": lambda _, answer: 1})}, "get_reward takes answer"),
        ({"env.tools": f"{NAMES}:SCHEMA"}, {}, "is of type dict, and must be a function"),
        ({}, {"user": 3}, "user= takes a function"),
        ({"env.user": f"{NAMES}:two_more_turn"}, {}, "Did you mean two_more_turns"),
        ({"env.user": "nowhere.py:user"}, {}, "Cannot import nowhere.py for env.user"),
        ({"env.user": "<python>:user"}, {}, "Pass it to nemo_rl.train as user="),
        ({"env.tools": "add"}, {}, "give my_file.py:name"),
        ({"env.endpoint_port": 8000}, {}, "endpoint_port would be ignored without agent"),
        ({"grpo.max_rollout_turns": 2}, {}, "nothing answers the model"),
        (
            {"policy.tokenizer.chat_template": "{{ messages[0].content }}", "env.tools": [programs.add]},
            {},
            "one with tools",
        ),
    ],
)
def test_a_mistake_is_found_before_any_model_is_loaded(tool_folder, config, code, message):
    with pytest.raises(UserError, match=message), player(tool_folder(), config, **code):
        pass
