"""One conversation gives the same tokens and targets, whichever protocol and client carry it."""

import base64
import json
from functools import partial

import pytest

from tests.support import tool_model
from tests.support.image_programs import data_url, png
from tests.support.protocols import lender
from tests.support.scripted import call, shown
from tests.support.tool_model import TIGHT_CALL

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
CACHED = {"cache_control": {"type": "ephemeral"}}
# The first call is spaced otherwise than the template would, and no text encodes to the tokens of "hmm" and "yes".
TURNS = [
    ["<think>", "hmm", "</think>", *"so", "<tool_call>", TIGHT_CALL, "</tool_call>"],
    "<think>two</think>" + call("add", a=1) + call("add", a=2),
    ["<think>", "well", "</think>", "yes"],
    "",
    "done",
]
QUESTIONS = ["hi", "more", "again"]


def through_chat(caller, picture, stream=False):
    def content(text):
        image = [{"type": "image_url", "image_url": {"url": data_url(picture)}}] if picture else []
        return [{"type": "text", "text": text}, *image]

    def ask():
        function = {"parameters": PARAMETERS, "strict": True, "name": "add", "description": "Adds."}
        request = {"model": "any", "messages": messages, "tools": [{"function": function, "type": "function"}]}
        if not stream:
            return caller.openai.chat.completions.create(**request).choices[0].message
        with caller.openai.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0].message

    messages = [{"role": "system", "content": "Be brief."}]
    for question in QUESTIONS:
        messages.append({"role": "user", "content": content(question)})
        while messages[-1]["role"] != "assistant":
            reply = ask()
            messages.append(reply.to_dict())
            for made in reply.tool_calls or ():
                result = content(str(json.loads(made.function.arguments)["a"]))
                messages.append({"role": "tool", "tool_call_id": made.id, "content": result})


def without_reasoning_text(item):
    """What a client that stores nothing sends back: no ids, and only the encrypted form of reasoning."""
    return item.model_dump(exclude={"id", "content"} if item.type == "reasoning" else {"id"})


def as_reference(item):
    return {"type": "item_reference", "id": item.id}


def through_responses(caller, picture, stream=False, chained=False, send_back=lambda item: item, **settings):
    def content(text):
        image = [{"type": "input_image", "image_url": data_url(picture), "detail": "auto"}] if picture else []
        return [{"type": "input_text", "text": text}, *image]

    def ask():
        tool = {"strict": False, "description": "Adds.", "name": "add", "type": "function", "parameters": PARAMETERS}
        request = {"model": "any", "instructions": "Be brief.", "input": items, "tools": [tool], **settings}
        if not stream:
            return caller.openai.responses.create(**request)
        with caller.openai.responses.stream(**request) as events:
            return events.get_final_response()

    items = []
    for question in QUESTIONS:
        new_items = [{"role": "user", "content": content(question)}]
        while new_items:
            items += new_items
            response = ask()
            items += map(send_back, response.output)
            if chained:
                items, settings["previous_response_id"] = [], response.id
            calls = [(item.call_id, item.arguments) for item in response.output if item.type == "function_call"]
            new_items = [
                {"type": "function_call_output", "call_id": call_id, "output": content(str(json.loads(text)["a"]))}
                for call_id, text in calls
            ]


def through_messages(caller, picture, stream=False):
    def content(text):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture or b"").decode()}
        return [{"type": "text", "text": text, **CACHED}, *([{"type": "image", "source": source}] if picture else [])]

    def ask():
        texts = [f"x-anthropic-billing-header: cch={len(messages)};", "Be ", "brief."]
        request = {
            "model": "any",
            "system": [{"type": "text", "text": text, **CACHED} for text in texts],
            "messages": messages,
            "tools": [{"input_schema": PARAMETERS, "name": "add", "description": "Adds.", **CACHED}],
        }
        count = caller.anthropic.messages.count_tokens(**request)
        if stream:
            with caller.anthropic.messages.stream(**request, max_tokens=200) as events:
                reply = events.get_final_message()
        else:
            reply = caller.anthropic.messages.create(**request, max_tokens=200)
        assert count.input_tokens == reply.usage.input_tokens
        return reply

    messages = []
    for question in QUESTIONS:
        blocks = content(question)
        while blocks:
            messages.append({"role": "user", "content": blocks})
            reply = ask()
            messages.append({"role": "assistant", "content": reply.content})
            blocks = [
                {"type": "tool_result", "tool_use_id": block.id, "content": content(str(block.input["a"]))}
                for block in reply.content
                if block.type == "tool_use"
            ]


WAYS = {
    "chat, streamed": partial(through_chat, stream=True),
    "responses": through_responses,
    "responses, streamed": partial(through_responses, stream=True),
    "responses, by previous_response_id": partial(through_responses, chained=True),
    "responses, by item references": partial(through_responses, send_back=as_reference),
    "responses, not stored": partial(through_responses, send_back=without_reasoning_text, store=False),
    "messages": through_messages,
    "messages, streamed": partial(through_messages, stream=True),
}


def common_branches(lend, picture=None):
    """Play the conversation in every way, check that all agree with chat completions, and return its sequences."""

    def play(way):
        with lend(*TURNS) as caller:
            way(caller, picture)
            caller.reward = [1, 2, 3, 4, 5]
        episode = caller.episode
        assert (episode.score.reward, episode.stop_reason, lend.player.reports) == (15, "finished", [])
        branches = [(shown(branch), [each.image.digest for each in branch.images]) for branch in episode.branches]
        return branches, episode.interaction.tool_calls, episode.score.turn_rewards

    expected = play(through_chat)
    for name, way in WAYS.items():
        assert play(way) == expected, name
    return [text for text, _ in expected[0]]


def test_reasoning_in_a_field_calls_and_schemas_make_one_sequence(lend):
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
    two_calls = "".join(f'«tool_call»{{"name": "add", "arguments": {{"a": {a}}}}}«/tool_call»' for a in (1, 2))
    assert common_branches(lend) == [
        f"«system»{json.dumps(tools)}«end»«system»Be brief.«end»«user»hi«end»"
        f"«assistant»[«think»«hmm»«/think»so«tool_call»«{TIGHT_CALL}»«/tool_call»«end»]«tool»addcall000003«end»"
        f"«assistant»[«think»two«/think»{two_calls}«end»]«tool»addcall000011«end»«tool»addcall000022«end»"
        "«assistant»[«think»«well»«/think»«yes»«end»]«user»more«end»"
        "«assistant»[«end»]«user»again«end»«assistant»[done«end»]"
    ]


def test_images_from_the_user_and_from_tools_make_one_sequence_with_reasoning_in_the_text(lend_with_images):
    (text,) = common_branches(lend_with_images, png("red"))
    assert text.count("«image»" * 4 + "«end»") == 6 and f"«tool»3{'«image»' * 4}" in text


# Like Qwen3's, it keeps the field only in the turns since the user's last message.
DROPS_THE_FIELD = tool_model.PRINTS_EVERYTHING.replace(
    "if m.reasoning_content", "if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role')"
)


@pytest.mark.slow
@pytest.mark.parametrize(("template", "count"), [(tool_model.DROPS_REASONING, 4), (DROPS_THE_FIELD, 2)], ids="tf")
def test_a_template_that_drops_reasoning_forks_alike(tool_folder, template, count):
    with lender(tool_folder(template)) as lend:
        assert len(common_branches(lend)) == count
