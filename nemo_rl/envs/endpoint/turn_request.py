"""What an agent asks of the model, in one form for all protocols, and how that becomes a `Conversation`.

The form of the messages is that of OpenAI's chat completions. The other protocols build it with the functions here.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from nemo_rl.base.image import Image
from nemo_rl.base.image_sources import source_of
from nemo_rl.chat.images import carries_image, has_image_parts, is_image_part
from nemo_rl.chat.messages import Conversation, Message, Messages, Tools
from nemo_rl.chat.rendering import PrefixCache
from nemo_rl.chat.values import check_depth, map_strings
from nemo_rl.data.columns import read_options, read_tools, read_turns
from nemo_rl.data.rows import MAX_MESSAGES, Row
from nemo_rl.envs.content import without_marks
from nemo_rl.envs.endpoint.errors import ApiError, invalid_value
from nemo_rl.envs.endpoint.validation import read_as, refuse_deep_nesting
from nemo_rl.envs.image_intake import ImageIntake
from nemo_rl.errors import UserError

OWN_TOOLS = "The endpoint has no built-in or hosted tools. Define a function, and run it in the agent"
_ORIGIN = "The request"  # how error messages about a request's content begin


class _Parameters(BaseModel):
    properties: dict[str, dict[str, Any] | bool] | None = None


def function_tool(name: str, description: str | None, parameters: Any, parameters_path: str) -> dict[str, Any]:
    """Make a tool as the chat template gets it. Raises `ApiError` if `parameters` is neither None nor a JSON schema.

    Templates print a tool as JSON, so its keys and their order must not depend on the protocol.
    """
    if parameters is not None:
        read_as(_Parameters, parameters, parameters_path)
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(parts: Sequence[str | dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Make a message's content from texts and results of `image_part`."""
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str | None, content: str | list[dict[str, Any]]) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def refuse_results_without_calls(messages: Messages, path: str) -> None:
    """Raise `ApiError` if a result of `tool_result` has the id of no earlier call."""
    call_ids = {None}  # the Responses API allows a result that names no call
    for message in messages:
        call_ids.update(call["id"] for call in message.get("tool_calls", ()))
        if message.get("tool_call_id") not in call_ids:
            cause = f"No call with the id {message['tool_call_id']!r:.80} comes before the result that has this id"
            raise invalid_value(path, f"{cause}. Send the call too, or leave the result out")


@dataclass(frozen=True)
class TurnRequest:
    """A request for a turn of the model. Making one raises `ApiError` if it is empty, too long or too deeply nested.

    It has no sampling parameters such as `temperature`. They would bias training, so the run's settings apply.
    """

    messages: list[Any]  # `ConversationReader` checks the new ones
    tools: Tools | None = None
    template_options: dict[str, Any] | None = None  # the request's `chat_template_kwargs`
    parses_calls: bool = True  # if not, a call in the reply stays text
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    choice_count: int = 1
    stream: bool = False
    messages_field: str = "messages"  # the field of the body that errors about the messages name
    schema_field: str | None = None  # the field of the body that has a JSON schema for the reply, which is ignored

    def __post_init__(self) -> None:
        if not 1 <= len(self.messages) <= MAX_MESSAGES:
            raise invalid_value(self.messages_field, f"Give between 1 and {MAX_MESSAGES:,} messages")
        refuse_deep_nesting([self.tools], "tools")
        refuse_deep_nesting([self.template_options], "chat_template_kwargs")

    async def read_images(self, intake: ImageIntake) -> int:
        """Replace each data URL in the messages by its `Image`, and return how many characters the URLs had.

        The episode keeps its recent requests, which from then on share one object for each image. Raises `ApiError`.
        """
        url_characters = 0
        try:
            for number, message in enumerate(self.messages, 1):
                if isinstance(message, dict):
                    url_characters += await _read_images_of(message, intake, f"{_ORIGIN}, message {number}")
        except UserError as error:
            raise ApiError(400, str(error), "invalid_value", self.messages_field) from None
        return url_characters


async def _read_images_of(message: dict[str, Any], intake: ImageIntake, origin: str) -> int:
    """`TurnRequest.read_images`, for one message. Raises `UserError`."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    if not any(map(is_image_part, parts)):
        return 0
    if any(isinstance(part, dict) and isinstance(part.get("image"), Image) for part in parts):
        return 0  # a stored response has brought the message, whose images have been read
    check_depth(parts, origin)
    if message.get("role") == "tool" and not _has_tool_images(parts, intake):
        message["content"] = json.dumps(content, ensure_ascii=False)
        return 0
    url_characters = 0
    message["content"] = []
    for part in parts:
        if not is_image_part(part):
            message["content"].append(map_strings(part, without_marks))
            continue
        url = source_of(part)
        if not isinstance(url, str):
            example = '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}'
            raise UserError(f"{origin} has an image part without a data URL. Write {example}.")
        url_characters += len(url)
        message["content"].append({"type": "image", "image": await intake.read_url(url, origin)})
    return url_characters


def _has_tool_images(parts: list[Any], intake: ImageIntake) -> bool:
    """Whether a tool's result has images. For a model that reads only text, MCP's and TRL's parts are plain JSON."""
    images = [part for part in parts if carries_image(part) and (intake.takes_images or part["type"] != "image")]
    return bool(images) and has_image_parts(parts, "tool")


@dataclass
class ConversationReader:
    """Validates the messages of one episode's requests. The messages that a request repeats are not read again."""

    has_developer_role: bool  # whether the chat template knows that role
    _recent: PrefixCache[Messages] = field(default_factory=PrefixCache)

    def read(self, request: TurnRequest) -> Conversation:
        """Return the request's conversation in the form that chat templates take. Raises `ApiError`."""
        entry = self._recent.find(request.messages)
        messages = list(entry.value) if entry else []
        row = Row({"tools": request.tools, "chat_template_kwargs": request.template_options}, _ORIGIN)
        try:
            for message in _read_messages(request.messages, len(messages), request.messages_field):
                if message["role"] == "developer" and not self.has_developer_role:
                    message["role"] = "system"
                elif message["role"] == "tool" and "name" not in message:
                    # Some templates print the tool's name, which the API leaves out.
                    name = _called_tool_name(messages, message.get("tool_call_id"))
                    if name is not None:
                        message["name"] = name
                messages.append(message)
            conversation = Conversation(messages, read_tools(row), read_options(row))
        except UserError as error:
            raise ApiError(400, str(error), "invalid_value", request.messages_field) from None
        self._recent.add(request.messages, messages, entry)
        return conversation


def _read_messages(messages: list[Any], start: int, field_name: str) -> Messages:
    """Validate and convert the messages from index `start` on. Raises UserError."""
    new = messages[start:]
    if not all(isinstance(message, dict) for message in new):
        raise UserError(f'{_ORIGIN} has a message that is not an object. Write {{"role": ..., "content": ...}}.')
    check_depth(new, _ORIGIN)
    try:
        return read_turns(Row({field_name: new}, _ORIGIN), field_name, "user") if new else []
    except UserError:
        # Fail again on the whole list, so that the error has the right message number.
        read_turns(Row({field_name: messages}, _ORIGIN), field_name, "user")
        raise


def _called_tool_name(earlier: Messages, call_id: Any) -> str | None:
    """Return the name of the tool in the latest call with this id."""
    for message in reversed(earlier):
        for call in reversed(message.get("tool_calls", ())):
            if str(call.get("id")) == str(call_id):
                return call["function"]["name"]
    return None
