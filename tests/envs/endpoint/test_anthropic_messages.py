"""What is special to Anthropic's Messages API."""

import json

import anthropic
import pytest
from anthropic.types import MessageTokensCount

from nemo_rl.envs import transcript
from tests.support.image_programs import data_url, png
from tests.support.protocols import ASK, COUNT_TOKENS, MESSAGES, body_for, check_type
from tests.support.scripted import call, shown

ADD = {"name": "add", "input_schema": {"type": "object"}}


def test_a_stream_has_the_events_of_each_block_in_order(lend):
    with lend("<think>hm</think>so" + call("add", a=1)) as caller:
        events = caller.ask(MESSAGES, body_for(MESSAGES, tools=[ADD], stream=True))
    names = [event.get("delta", {}).get("type", event["type"]) for event in events if event["type"] != "ping"]
    start, stop = "content_block_start", "content_block_stop"
    assert names == [
        "message_start",
        *(start, "thinking_delta", "signature_delta", stop),
        *(start, "text_delta", stop),
        *(start, "input_json_delta", stop),
        *("message_delta", "message_stop"),
    ]
    assert events[0]["message"]["usage"]["input_tokens"] == len(lend.player.engine.prompts[0])


@pytest.mark.parametrize(
    ("turn", "fields", "text", "reason", "sequence", "tokens"),
    [
        ("abc", {"stop_sequences": ["x"]}, "abc", "end_turn", None, 4),
        ("abcdef", {"stop_sequences": ["x", "cd"]}, "ab", "stop_sequence", "cd", 4),
        ("abcdef", {"max_tokens": 3}, "abc", "max_tokens", None, 3),
        ("abcdef", {"messages": [ASK | {"content": "x" * 1019}]}, "ab", "model_context_window_exceeded", None, 2),
        ("so" + call("add"), {"tools": [ADD]}, "so", "tool_use", None, 37),
        (call("add"), {"tools": [ADD], "tool_choice": {"type": "none"}}, call("add"), "end_turn", None, 35),
    ],
)
def test_stop_reasons_and_usage(lend, turn, fields, text, reason, sequence, tokens):
    request = body_for(MESSAGES, model="any") | fields
    with lend(turn) as caller, caller.anthropic.messages.stream(**request) as stream:
        replies = [stream.get_final_message(), caller.anthropic.messages.create(**request)]
    for reply in replies:
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)
        assert (reply.usage.input_tokens, reply.usage.output_tokens) == (len(lend.player.engine.prompts[0]), tokens)


def test_counting_tokens_takes_no_turn_and_goes_past_the_context(lend, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_COUNTED_TOKENS", 2000)
    with lend("a") as caller:
        caller.ask(MESSAGES, body_for(MESSAGES))
        for length in [2000, *range(1, 60)]:  # more than the requests in a row that may go without a turn
            with caller.open(COUNT_TOKENS, {"messages": [ASK | {"content": "x" * length}]}) as response:
                assert check_type(MessageTokensCount, json.load(response)).input_tokens == length + 3
        assert "prompt is too long" in caller.refusal(COUNT_TOKENS, body_for(MESSAGES, "x" * 4000))[1]
    episode = caller.episode
    assert (episode.stop_reason, episode.score.reward, len(episode.interaction.messages)) == ("finished", 1, 2)


def test_a_turn_that_is_split_over_messages_continues_and_text_after_results_is_the_users(lend):
    with lend("<think>hm</think>so" + call("add"), "done") as caller:
        blocks = caller.ask(MESSAGES, body_for(MESSAGES, tools=[ADD]))["content"]
        result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "is_error": True}
        messages = [ASK, *({"role": "assistant", "content": [block]} for block in blocks)]
        messages.append({"role": "user", "content": [result, {"type": "text", "text": "go on"}]})
        caller.ask(MESSAGES, body_for(MESSAGES, messages=messages, tools=[ADD]))
    assert shown(*caller.episode.branches).endswith("]«tool»addcall00000«end»«user»go on«end»«assistant»[done«end»]")


def test_the_beta_client_harmless_fields_and_a_base_url_with_v1_change_nothing(lend):
    harmless = {
        "betas": ["interleaved-thinking-2025-05-14"],
        "thinking": {"type": "adaptive"},
        "metadata": {"user_id": "x"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        "output_config": {"effort": "high"},
        "mcp_servers": [],
        "system": "",
    }
    with lend("a") as caller:
        request = {"model": "any", "messages": [ASK]}
        with_v1 = caller.anthropic.with_options(base_url=caller.url)
        caller.anthropic.messages.create(**request, max_tokens=9)
        caller.anthropic.beta.messages.create(**request, max_tokens=9, **harmless)
        with_v1.messages.create(**request, max_tokens=9)
        assert with_v1.beta.messages.count_tokens(**request).input_tokens == 5
    first, *others = lend.player.engine.prompts
    assert others == [first, first]


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner_goes_on_without_its_thread(lend, stream):
    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        return str(a + b)

    with lend("<think>hm</think>so" + call("add", a=1, b=2) + call("add", a=3, b=4), "done") as caller:
        request = body_for(MESSAGES, model="any", tools=[add], stream=stream, max_tokens=200)
        assert caller.anthropic.beta.messages.tool_runner(**request).until_done().content[0].text == "done"
    (branch,) = caller.episode.branches
    assert shown(branch).endswith("«tool»addcall000003«end»«tool»addcall000017«end»«assistant»[done«end»]")
    assert (caller.episode.stop_reason, caller.episode.score.reward, lend.player.reports) == ("finished", 1, [])


def test_what_the_endpoint_lacks_is_refused_by_name(lend_with_images):
    def with_block(**block):
        return {"messages": [ASK | {"content": [block]}]}

    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "x"}}
    cases = [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type: 'web_search_20250305'"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "Give the tool an input_schema"),
        ({"tools": [{"type": "function", "function": {"name": "add"}}]}, "tools.0: The tool is in OpenAI's format"),
        (with_block(type="tool_result", tool_use_id="x"), "messages: No call with the id 'x'"),
        ({"thread": {"type": "create"}}, "Send all messages"),
        ({"tools": [{"name": "add"}]}, "tools.0.input_schema"),
        (with_block(**document), "messages.0.content.0.type: 'document'"),
        (with_block(type="tool_result", tool_use_id="x", content=[document]), "content.0.content.0.type: 'document'"),
        (with_block(type="image", source={"type": "file", "file_id": "x"}), "stores no files"),
        (with_block(type="image", source={"type": "url", "url": "cat.png"}), "never read"),
        ({"messages": [ASK, {"role": "assistant", "content": "The answer is"}]}, "Prefilling"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ({"container": "x"}, "container"),
        ({"max_tokens": None}, "max_tokens"),
    ]
    with lend_with_images("a") as caller:
        for fields, words in cases:
            with pytest.raises(anthropic.BadRequestError) as raised:
                caller.anthropic.post(MESSAGES, body=body_for(MESSAGES) | fields, cast_to=object)
            assert words in raised.value.body["error"]["message"]
        large = {"type": "url", "url": data_url(png("red") + bytes(7 * 2**20))}  # images do not count as the body
        caller.ask(MESSAGES, body_for(MESSAGES) | with_block(type="image", source=large))
    assert len(caller.episode.branches[0].images) == 1
