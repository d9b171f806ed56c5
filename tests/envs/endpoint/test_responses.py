"""What is special to the Responses API."""

import json
import tracemalloc

import openai
import pytest

from nemo_rl.envs.endpoint.response_store import ResponseStore
from tests.support import tool_model
from tests.support.protocols import ASK, CHAT, RESPONSES, lender
from tests.support.scripted import call, shown

ADD = {"type": "function", "name": "add"}


def prompts(lend):
    return list(map(lend.player.engine.stops.tokenizer.decode, lend.player.engine.prompts))


def test_a_stream_has_the_events_of_each_item_in_order(lend):
    with lend("<think>hm</think>so" + call("add", a=1)) as caller:
        events = caller.ask(RESPONSES, {"input": "hi", "tools": [ADD], "stream": True})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events if event["type"] != "response.in_progress"]
    opens, closes = ["output_item.added", "content_part.added"], ["content_part.done", "output_item.done"]
    assert names == [
        "created",
        *(*opens, "reasoning_text.delta", "reasoning_text.done", *closes),
        *(*opens, "output_text.delta", "output_text.done", *closes),
        *(opens[0], "function_call_arguments.delta", "function_call_arguments.done", closes[1]),
        "completed",
    ]
    assert [event["delta"] for event in events if "delta" in event] == ["hm", "so", '{"a": 1}']
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]


def test_usage_and_a_turn_that_is_cut_off(lend):
    with lend("<think>hm</think>abcdef") as caller:
        whole = caller.openai.responses.create(model="mine", input="hi")
        cut = caller.ask(RESPONSES, {"input": "hi", "max_output_tokens": 6, "stream": True})[-1]
    usage = whole.usage
    assert (whole.status, whole.model, whole.output_text) == ("completed", "mine", "abcdef")
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (5, 11, 16)
    assert usage.output_tokens_details.reasoning_tokens == 2
    assert cut["type"] == "response.incomplete"
    assert cut["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert cut["response"]["output"][-1]["content"][0]["text"] == "ab"


def test_a_previous_response_brings_its_messages_but_not_its_instructions_and_can_be_continued_twice(lend):
    with lend(*"abcd") as caller:
        first = caller.ask(RESPONSES, {"input": "hi", "instructions": "old"})
        for fields in {"input": "x"}, {"input": "y", "instructions": "new"}, {}:
            caller.ask(RESPONSES, {"previous_response_id": first["id"], **fields})
    history = "<|user|>hi<|end|><|assistant|>a<|end|>"
    assert prompts(lend)[1:] == [
        f"{history}<|user|>x<|end|><|assistant|>",
        f"<|system|>new<|end|>{history}<|user|>y<|end|><|assistant|>",
        f"{history}<|assistant|>",
    ]


def test_only_its_own_episode_finds_a_response_and_only_if_it_is_stored(lend):
    with lend("a") as caller:
        of_another_episode = caller.ask(RESPONSES, {"input": "hi"})
    with lend("a") as caller:
        for response in of_another_episode, caller.ask(RESPONSES, {"input": "hi", "store": False}):
            with pytest.raises(openai.BadRequestError) as raised:
                caller.openai.responses.create(model="any", input="x", previous_response_id=response["id"])
            assert raised.value.code == "previous_response_not_found"
            status, message = caller.refusal(RESPONSES, {"input": [{"id": response["output"][0]["id"]}]})
            assert status == 400 and "not found" in message
        reference = {"id": caller.ask(RESPONSES, {"input": "hi"})["output"][0]["id"]}
        assert "twice" in caller.refusal(RESPONSES, {"input": [ASK, reference, ASK, reference]})[1]


@pytest.mark.parametrize("resends_everything", [False, True])
def test_the_stores_memory_is_linear_in_the_number_of_turns(resends_everything):
    def memory(turns):
        store, history = ResponseStore(), []
        tracemalloc.start()
        try:
            for turn in range(turns):
                if resends_everything:
                    history = json.loads(json.dumps(history))
                reply = {"role": "assistant", "content": str(turn)}
                history = [*history, ASK | {"content": f"{turn:500}"}]
                store.add(str(turn), history, reply, [])
                history = store.conversation(str(turn))
            assert len(history) == 2 * turns
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert memory(128) < 5 * memory(32)


@pytest.mark.parametrize(
    ("arguments", "text"), [({"input": "a\nb"}, "a\nb"), ({"patch": 1}, '{"patch": 1}')], ids=["right", "wrong"]
)
def test_a_custom_tool_is_a_function_of_one_string(lend, arguments, text):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[ab]+"}
    tools = [{"type": "custom", "name": "patch", "description": "Edits.", "format": grammar}]
    with lend(call("patch", **arguments), "done") as caller:
        request = {"tools": tools, "store": False, "stream": True}
        (item,) = caller.ask(RESPONSES, {"input": "hi", **request})[-1]["response"]["output"]
        assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", text)
        result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "ok"}
        caller.ask(RESPONSES, {"input": [ASK, item, result], **request})
    (branch,) = caller.episode.branches
    assert "[ab]+" in prompts(lend)[0] and "«tool»patchcall00000ok«end»" in shown(branch)


def test_a_tool_in_a_namespace_is_called_by_its_full_name(lend):
    tools = [{"type": "namespace", "name": "math", "description": "Sums.", "tools": [ADD]}]
    with lend(call("math__add", a=1), "done") as caller:
        (item,) = caller.ask(RESPONSES, {"input": "hi", "tools": tools})["output"]
        assert (item["namespace"], item["name"]) == ("math", "add")
        result = {"type": "function_call_output", "call_id": item["call_id"], "output": "1"}
        caller.ask(RESPONSES, {"input": [ASK, item, result], "tools": tools})
    assert len(caller.episode.branches) == 1


@pytest.mark.parametrize("store", [False, True])
def test_calls_that_alternate_with_their_outputs_go_back_to_their_turns(lend, store):
    turns = "<think>hm</think>so" + call("add", a=1) * 3, call("add", a=2), call("add", a=3) * 2, "done"
    with lend(*turns) as caller:
        items = [ASK]
        for _ in turns:
            for item in caller.ask(RESPONSES, {"input": items, "tools": [ADD], "store": store})["output"]:
                items.append(item)
                if item["type"] == "function_call":
                    items.append({"type": "function_call_output", "call_id": item["call_id"], "output": "ok"})
    (branch,) = caller.episode.branches
    assert (shown(branch).count("«assistant»"), shown(branch).count("«tool»")) == (4, 6)


def test_leading_instructions_are_joined_only_if_the_template_refuses_them_apart(lend, tool_folder):
    messages = [{"role": "developer", "content": "two"}, ASK]
    with lend("a") as caller:
        caller.ask(RESPONSES, {"instructions": "one", "input": messages})
    assert prompts(lend)[0].startswith("<|system|>one<|end|><|system|>two<|end|>")

    refusal = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('Only first.') }}{% endfor %}"
    with lender(tool_folder(refusal + tool_model.KEEPS_HISTORY)) as strict, strict("a") as caller:
        first = caller.ask(RESPONSES, {"instructions": "one", "input": messages})
        caller.ask(RESPONSES, {"instructions": "one", "input": "more", "previous_response_id": first["id"]})
        assert "Only first" in caller.refusal(CHAT, {"messages": [{"role": "system", "content": "one"}, *messages]})[1]
        with pytest.raises(openai.BadRequestError, match="Only first") as raised:
            caller.openai.responses.create(model="any", input=messages[::-1])
        assert raised.value.param == "input"
    (branch,) = caller.episode.branches
    assert shown(branch).startswith("«system»one\n\ntwo«end»«user»hi«end»")


def test_errors_about_the_conversation_name_the_field_input(lend):
    inputs = [
        [ASK] * 10_001,
        "x" * 2000,
        [ASK | {"content": [{"type": "input_image", "image_url": "data:,"}]}],
        [ASK, {"type": "function_call", "call_id": "x", "name": "add", "arguments": "1"}],
        [ASK, {"type": "function_call_output", "call_id": "x", "output": "1"}],
    ]
    with lend("a") as caller:
        for given in inputs:
            with caller.open(RESPONSES, {"input": given}) as response:
                error = json.load(response)["error"]
            assert (response.status, error["param"]) == (400, "input")
            assert "'messages'" not in error["message"] and not error["message"].startswith("messages")
    assert "No call with the id 'x'" in error["message"]


def test_harmless_fields_change_nothing_and_tool_choice_none_leaves_a_call_as_text(lend):
    harmless = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "metadata": {"run": "1"},
        "prompt_cache_key": "key",
        "parallel_tool_calls": False,
        "truncation": "auto",
        "temperature": 0,
        "background": False,
        "tool_choice": {"type": "function", "name": "add"},
    }
    with lend(call("add")) as caller:
        requests = [{"input": "hi", "tools": [ADD], **fields} for fields in ({}, harmless, {"tool_choice": "none"})]
        kinds = [caller.ask(RESPONSES, request)["output"][0]["type"] for request in requests]
    assert kinds == ["function_call", "function_call", "message"] and len(set(prompts(lend))) == 1


def test_what_the_endpoint_lacks_is_refused_by_name(lend):
    def with_part(**part):
        return {"input": [ASK | {"content": [part]}]}

    cases = [
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: 'web_search'"),
        ({"tools": [{"type": "mcp", "server_label": "x"}]}, "hosted tools"),
        ({"input": [ASK, {"type": "computer_call", "id": "x"}]}, "input.1.type: 'computer_call'"),
        (with_part(type="input_file", file_id="x"), "input.0.content.0.type: 'input_file'"),
        (with_part(type="input_image", file_id="x"), "Send a data URL"),
        (with_part(type="input_image", image_url="data:,"), "reads only text"),
        ({"background": True}, "background"),
        ({"conversation": "x"}, "Use previous_response_id"),
        ({"prompt": {"id": "x"}}, "as instructions"),
        ({"input": []}, "input: Give at least one message"),
    ]
    with lend("a") as caller:
        for fields, words in cases:
            status, message = caller.refusal(RESPONSES, {"input": "hi", **fields})
            assert status == 400 and words in message
