"""What all protocols have in common: keys, errors, limits, retries and streams."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from anthropic.types import ModelInfo
from openai.types import Model

from nemo_rl.envs.endpoint import MAX_BODY_BYTES, server
from tests.support.protocols import (
    ASK,
    CHAT,
    COUNT_TOKENS,
    MESSAGES,
    PATHS,
    RESPONSES,
    body_for,
    check_error,
    check_type,
    events_of,
)
from tests.support.scripted import call
from tests.support.waiting import until

in_each_protocol = pytest.mark.parametrize("path", PATHS)


def sampled(episode):
    return [message["content"] for message in episode.interaction.messages if message["role"] == "assistant"]


@pytest.fixture
def quick_keep_alives(monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01)


@in_each_protocol
@pytest.mark.parametrize("stream", [False, True])
def test_responses_and_events_have_the_clients_types(lend, path, stream):
    tool = {"type": "function", "name": "add", "parameters": {"type": "object"}}
    if path == MESSAGES:
        tool = {"name": "add", "input_schema": {"type": "object"}}
    with lend("<think>hm</think>so" + call("add", a=1), "x" * 999, "") as caller:
        replies = [json.dumps(caller.ask(path, body_for(path, tools=[tool], stream=stream))) for _ in range(3)]
    assert all(text in replies[0] for text in ('"hm"', '"so"', '"call00000"'))


@pytest.mark.parametrize("path", [*PATHS, COUNT_TOKENS])
def test_bad_requests_get_the_protocols_error_and_take_no_turn(lend, path):
    with lend("a") as caller:
        body = body_for(path, stream=True)
        for headers in {}, {"Authorization": "Bearer wrong"}, {"x-api-key": "wr\xf6ng"}, {"Authorization": caller.key}:
            assert caller.refusal(path, body, headers)[0] == 401
        assert caller.refusal(path, None, caller.bearer | {"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
        assert caller.refusal(path, b"{}", caller.bearer | {"Content-Encoding": "gzip"})[0] == 400
        for malformed in b"", b"{", b"\xff", b"[" * 10**5, b"9" * 5000, b"null", [], {}:
            assert caller.refusal(path, malformed)[0] == 400
        assert caller.refusal(path, method="GET")[0] == 405
        status, message = caller.refusal(f"{path}/other")
        assert status == 404 and "/v1/responses" in message
    assert caller.episode.interaction.turns == 0
    assert caller.refusal(path, body)[0] == 401


@in_each_protocol
def test_a_call_with_a_number_that_json_lacks_is_malformed(lend, path):
    turns = [call("add", a=0).replace("0", number) for number in ("NaN", "1e999", '[{"b": -Infinity}]')]
    tool = {"name": "add", "input_schema": {}} if path == MESSAGES else {"type": "function", "name": "add"}
    with lend(*turns) as caller:
        for turn in turns:
            assert json.dumps(turn) in json.dumps(caller.ask(path, body_for(path, tools=[tool])), allow_nan=False)
    assert caller.episode.interaction.tool_failures == 3


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, "response_format"),
        (RESPONSES, "text.format"),
        (MESSAGES, "output_config.format"),
        (MESSAGES, "output_format"),
    ],
)
def test_a_schema_for_the_reply_is_reported_once_and_changes_no_prompt(lend, path, field):
    lend.player.environment.has_reported_a_schema = False
    reports, prompts = [], []
    for kind in "text", "json_schema", "json_schema":
        fields = {"type": kind, "schema": {"type": "object"}}
        for key in reversed(field.split(".")):
            fields = {key: fields}
        with lend("a") as caller:
            caller.ask(path, body_for(path) | fields)
        assert caller.episode.score.reward == 1
        reports.append([field in report.cause for report in lend.player.reports])
        prompts += lend.player.engine.prompts
    assert reports == [[], [True], []] and prompts == prompts[:1] * 3


def test_chat_completions_refuses_what_it_lacks_by_name(lend):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "web_search"}]
    tools.append({"type": "custom", "custom": {"name": "patch"}})
    cases = [({"tools": [tool]}, "tools.0.type") for tool in tools]
    cases += [({"web_search_options": {}}, "web_search_options"), ({"functions": []}, "functions")]
    with lend("a") as caller:
        for fields, param in cases:
            with pytest.raises(openai.BadRequestError) as raised:
                caller.openai.chat.completions.create(model="any", messages=[ASK], **fields)
            assert (raised.value.code, raised.value.param) == ("unsupported_value", param)


def test_only_anthropics_protocol_takes_a_key_in_either_header(lend):
    with lend("a") as caller:
        in_own_header = {"x-api-key": caller.key}
        for headers in in_own_header, in_own_header | {"Authorization": "Bearer x"}, caller.bearer | {"x-api-key": "x"}:
            caller.ask(MESSAGES, body_for(MESSAGES), headers)
        assert [caller.refusal(path, body_for(path), in_own_header)[0] for path in (CHAT, RESPONSES)] == [401, 401]


def test_models_and_unknown_paths_have_the_callers_shape(lend):
    with lend("a") as caller:
        (for_openai,) = caller.openai.models.with_raw_response.list().http_response.json()["data"]
        (for_anthropic,) = caller.anthropic.models.with_raw_response.list().http_response.json()["data"]
        assert check_type(Model, for_openai).id == check_type(ModelInfo, for_anthropic).id
        with pytest.raises(anthropic.NotFoundError) as raised:
            caller.anthropic.get("/v1/files", cast_to=object)
        assert "GET /v1/files" in check_error(MESSAGES, raised.value.body)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (CHAT, "maximum context length is 1024 tokens"),
        (RESPONSES, "exceeds the context window"),
        (MESSAGES, "prompt is too long: 2003 tokens > 1023 maximum"),
    ],
)
def test_limits_refuse_a_stream_before_it_starts(lend, path, words):
    with lend("a") as caller:
        status, message = caller.refusal(path, body_for(path, "x" * 2000, stream=True))
        assert status == 400 and words in message
        for _ in range(5):
            caller.ask(path, body_for(path))
        assert caller.refusal(path, body_for(path, stream=True)) == (400, "The episode has had its 5 turns.")
    assert (caller.episode.stop_reason, caller.episode.interaction.turns) == ("max_rollout_turns", 5)


def test_a_retry_gets_the_earlier_reply_of_its_own_protocol(lend):
    with lend(*"abcd") as caller:
        for path, turn in zip(PATHS, "abc", strict=True):  # two of them have the same body
            for _ in range(2):
                reply = caller.ask(path, body_for(path), caller.bearer | {"X-Stainless-Retry-Count": "1"})
                assert f'"{turn}"' in json.dumps(reply)
        caller.reward = [1, 2, 4]
    assert (sampled(caller.episode), caller.episode.score.reward) == (list("abc"), 7)


@in_each_protocol
def test_a_stream_is_kept_alive_and_a_client_that_hangs_up_gets_the_turn_when_it_asks_again(
    lend, quick_keep_alives, path
):
    body = body_for(path, stream=True)
    with lend(None) as caller:
        with caller.open(path, body) as response:
            events = events_of(path, response)
            *_, keep_alive = [next(events) for _ in range(5)]
        assert (keep_alive or {}).get("type") == {CHAT: None, RESPONSES: "response.in_progress", MESSAGES: "ping"}[path]
        caller.openai.models.list()  # by now the endpoint has seen the connection close
        lend.player.engine.turns = ["a", "b"]
        assert '"a"' in json.dumps(caller.ask(path, body))
        assert '"b"' in json.dumps(caller.ask(path, body))
        caller.reward = [1, 2]
    assert (sampled(caller.episode), caller.episode.score.reward) == (["a", "b"], 3)


def streamed_text(caller, path, **options):
    """Read a stream with the official client's accumulator."""
    if path == MESSAGES:
        with caller.anthropic.messages.stream(model="any", messages=[ASK], max_tokens=9, **options) as stream:
            return stream.get_final_text()
    if path == RESPONSES:
        with caller.openai.responses.stream(model="any", input="hi", **options) as stream:
            return stream.get_final_response().output_text
    with caller.openai.chat.completions.stream(model="any", messages=[ASK], **options) as stream:
        return stream.get_final_completion().choices[0].message.content


@pytest.mark.slow
def test_clients_outlast_a_turn_that_is_longer_than_their_read_time_out(lend):
    with lend(None) as caller, ThreadPoolExecutor(3) as threads:
        texts = [threads.submit(streamed_text, caller, path, timeout=2.5) for path in PATHS]
        until(lambda: len(lend.player.engine.prompts) == 3)
        time.sleep(3.5)
        lend.player.engine.turns = ["a"]
        assert [text.result() for text in texts] == ["a"] * 3
    assert caller.episode.interaction.turns == 3


@in_each_protocol
def test_a_stream_whose_episode_ends_gets_an_error_event(lend, path):
    with ThreadPoolExecutor(2) as threads:
        with lend(None) as caller:
            events = threads.submit(caller.ask, path, body_for(path, stream=True))
            text = threads.submit(streamed_text, caller, path)
            until(lambda: len(lend.player.engine.prompts) == 2)
        assert "Incorrect API key" in json.dumps(events.result()[-1])
        with pytest.raises((openai.APIError, anthropic.APIStatusError), match="Incorrect API key"):
            text.result()
