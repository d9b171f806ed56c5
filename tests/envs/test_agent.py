"""The endpoint, as agents see it. Each row names a function below, which runs in the episode's process."""

import http.client
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

from nemo_rl.envs.endpoint import MAX_BODY_BYTES
from nemo_rl.errors import Diverged
from nemo_rl.rollouts import summary
from tests.support.programs import SCHEMA
from tests.support.scripted import call, player, shown
from tests.support.tool_model import FUSSY, TIGHT_CALL
from tests.support.waiting import until

ASK = {"role": "user", "content": "hi"}


def create(client, messages=(ASK,), **more):
    return client.chat.completions.create(model="any", messages=list(messages), **more)


def raw(client, body=b"", path="/v1/chat/completions", method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=60)
    connection.request(method, path, body, {"Authorization": f"Bearer {client.api_key}"} | headers)
    response = connection.getresponse()
    error = json.loads(response.read())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["code"]


def uses_a_tool(client, row):
    first = create(client, tools=[SCHEMA], temperature=0, tool_choice="required")
    (choice,) = first.choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, first.model) == ("tool_calls", None, "any")
    assert (made.function.name, json.loads(made.function.arguments)) == ("add", {"a": 3, "b": 4})
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (10, 4, 14)
    result = {"role": "tool", "tool_call_id": made.id, "content": [{"type": "text", "text": "<|end|>"}]}
    (last,) = create(client, [ASK, choice.message, result], tools=[SCHEMA]).choices
    assert (last.finish_reason, last.message.content) == ("stop", "done")
    assert len(client.models.list().data) == 1
    return 1


def streams(client, row):
    settings = {"model": "any", "messages": [ASK], "tools": [SCHEMA], "stream_options": {"include_usage": True}}
    chunks = list(client.chat.completions.create(**settings, stream=True))
    deltas = [chunk.choices[0].delta for chunk in chunks[:-1]]
    calls = [tool_call for delta in deltas for tool_call in delta.tool_calls or []]
    assert "".join(delta.content or "" for delta in deltas) == "so"
    assert [(tool_call.index, json.loads(tool_call.function.arguments)) for tool_call in calls] == [
        (0, {"a": 1}),
        (1, {"a": 2}),
    ]
    assert len({tool_call.id for tool_call in calls}) == 2 and deltas[0].role == "assistant"
    assert chunks[-2].choices[0].finish_reason == "tool_calls" and chunks[-1].usage.prompt_tokens == 10
    return 1


def sets_limits(client, row):
    (stopped,) = create(client, stop=["cd", "x"]).choices
    (cut,) = create(client, max_tokens=3).choices
    endings = [(choice.message.content, choice.finish_reason) for choice in (stopped, cut)]
    assert endings == [("ab", "stop"), ("abc", "length")]
    return 1


def votes(client, row):
    in_turn = [create(client).choices[0].message.content for _ in range(2)]
    with ThreadPoolExecutor(3) as threads:
        together = [reply.choices[0].message.content for reply in threads.map(create, [client] * 3)]
    assert (in_turn, sorted(together)) == (["a", "b"], ["c", "d", "e"])
    return 1


def loses_a_reply(client, row):
    create(client)
    again = create(client, extra_headers={"x-stainless-retry-count": "1"})
    assert (again.choices[0].message.content, create(client).choices[0].message.content) == ("a", "b")
    return 1


def hangs_up(client, row):
    """Its first request is held in the engine until the file exists."""
    with pytest.raises(openai.APITimeoutError):
        create(client.with_options(timeout=0.5, max_retries=0))
    client.models.list()  # by now the endpoint has seen the connection close
    Path(row["file"] + ".free").touch()
    assert [create(client).choices[0].message.content for _ in range(2)] == ["a", "b"]
    return 1


def sends_flat_tools(client, row):
    for tool in SCHEMA, SCHEMA["function"], SCHEMA["function"] | {"type": "function"}:
        assert create(client, tools=[tool]).choices[0].message.tool_calls
    return 1


def sends_broken_tools(client, row):
    functions = ["", None, [], 0, {}, {"name": 1}, {"name": ""}, {"name": "f", "parameters": {"properties": 1}}]
    for tool in [{}, {"type": "function"}, *({"type": "function", "function": function} for function in functions)]:
        assert raw(client, json.dumps({"messages": [ASK], "tools": [tool]})) == (400, "invalid_value")
    create(client)
    return 1


def compacts(client, row):
    history = [ASK, create(client).choices[0].message]
    create(client, [{"role": "user", "content": "sub"}])
    history += [{"role": "user", "content": "more"}]
    create(client, history)
    create(client, [ASK, {"role": "assistant", "content": "y e s"}, history[-1]])


def errs(client, row):
    Path(row["file"]).write_text(f"{client.base_url} {client.api_key}")
    good = {"messages": [ASK]}
    assert raw(client, json.dumps(good), Authorization="Bearer wrong") == (401, "invalid_api_key")
    assert raw(client, path="/v1/models", method="GET", Authorization="") == (401, "invalid_api_key")
    assert raw(client, **{"Content-Length": str(MAX_BODY_BYTES + 1)}) == (413, "request_too_large")  # none is sent
    assert raw(client, iter([b" " * MAX_BODY_BYTES, b"{}"])) == (413, "request_too_large")
    assert raw(client, path="/v1/responses") == (404, "unknown_url")
    assert {raw(client, body) for body in (b"{", b"\xff", b"[" * 10**5)} == {(400, "invalid_json")}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    wrong = [{"messages": messages} for messages in ([], "hi", [{"role": "x", "content": ""}], [image])]
    wrong += [
        good | fields for fields in ({"max_tokens": 0}, {"stop": [""]}, {"n": 99}, {"functions": []}, {"tools": [1]})
    ]
    assert {raw(client, json.dumps(body)) for body in [[], *wrong]} == {(400, "invalid_value")}
    assert raw(client, json.dumps({"messages": [ASK | {"content": "x" * 2000}]})) == (400, "context_length_exceeded")
    create(client, [ASK | {"content": "ok"}])
    return 1


def never_ends(client, row):
    for seed in range(99):
        create(client, seed=seed)


def overflows(client, row):
    create(client)
    create(client, [ASK | {"content": "x" * 2000}])


def loops(client, row):
    create(client)
    while True:
        create(client, extra_headers={"x-stainless-retry-count": "1"})


def hangs(client, row):
    create(client)
    time.sleep(600)


def crashes(client, row):
    create(client)
    os.kill(os.getpid(), signal.SIGKILL)


def gives_up(client, row):
    create(client)
    with pytest.raises(openai.APITimeoutError):
        create(client.with_options(timeout=2.5, max_retries=1), seed=1)  # longer in all than env.timeout_seconds
    return 1


def raises(client, row):
    raise KeyError(create(client).choices[0].message.content)


def trips_after_the_limit(client, row):
    with suppress(openai.BadRequestError):
        never_ends(client, row)
    raise KeyError


def asks_for_many(client, row):
    create(client)
    create(client, n=5)


def asks_nothing(client, row):
    return 1


CASES = [uses_a_tool, streams, sets_limits, votes, compacts, errs, never_ends, overflows, loops, hangs, crashes]
CASES += [trips_after_the_limit, asks_for_many, gives_up, raises, asks_nothing, loses_a_reply, hangs_up]
CASES += [sends_flat_tools, sends_broken_tools]


def agent(base_url, api_key, row):
    assert urlsplit(base_url).hostname == "127.0.0.1"
    return CASES[row["case"]](openai.OpenAI(base_url=base_url, api_key=api_key), row)


@pytest.fixture(scope="module")
def play(tool_folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("agent") / "key"
    rows = [{"case": number, "file": str(file), "answer": "3"} for number in range(len(CASES))]
    config = {"grpo.max_rollout_turns": 5, "env.timeout_seconds": 4, "env.unfinished_reward": -1}
    with player(tool_folder(), config | {"env.agent": f"{__file__}:agent"}, rows) as scripted:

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
    config = {"env.agent": f"{__file__}:agent", "env.unfinished_reward": -1}
    with player(tool_folder(), config, rows, reward=lambda completions: [5.0] * len(completions)) as play:
        assert [play("abcdef", row=row).score.reward for row in (0, 1, 0)] == [5, 1, -1]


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
