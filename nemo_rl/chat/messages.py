"""Conversations in the form that chat templates expect, and reading messages and tools from the other usual forms.

A message is a dict with a `role` and text as its `content`. The assistant's may have `tool_calls`, as in OpenAI's
chat API but with the arguments as a dict. Rows of data, agents' requests and parsed replies are all read here.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from nemo_rl.chat.images import take_out_images
from nemo_rl.chat.values import as_text, decode_if_json, is_blank, without_nulls
from nemo_rl.errors import UserError

type Message = dict[str, Any]
type Messages = list[Message]
type Tools = list[dict[str, Any]]  # a JSON schema for each

# Each name that data sets use for a speaker, with the role that it stands for.
ROLES: dict[str, str] = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
# The keys of a message in which chat templates look for the assistant's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Matches the name of a key or column that holds an image, a video or a sound.
MEDIA_KEY = re.compile(r"(image|img|video|audio)s?(_(path|url|file)s?)?|pixel_values")
MAX_WEIGHT = 1e6  # the largest loss weight that a message may have

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# The keys under which data sets say whether, or how much, a message is learned.
_WEIGHT_KEYS = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "learn"),
)
_EXCLUSION_KEYS = ("masked", "ignore")  # true means that the message is not learned
_PARTIAL_WEIGHT_KEYS = ("train_detail", "training_detail")  # weights for parts of a message
# Arguments of `apply_chat_template` that decide what is rendered and returned, and so are not the user's to set.
_RESERVED_OPTIONS = (
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask", "self"),
)
_SCHEMA_KEY_ALIASES = {"input_schema": "parameters", "inputSchema": "parameters"}  # Anthropic's name, and MCP's


@dataclass(frozen=True)
class Conversation:
    """Messages with their tools. A message's `weight`, if it has one, scales the loss of its tokens."""

    messages: Messages
    tools: Tools | None = None
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments for the chat template
    context: int = 0  # the number of leading messages that are only a prompt, so that answers in them are not learned

    def with_system(self, text: str | None) -> Self:
        """Put a system message first, unless `text` is None or the conversation already begins with one."""
        if text is None or self.messages[0]["role"] in ("system", "developer"):
            return self
        messages = [{"role": "system", "content": text}, *self.messages]
        return replace(self, messages=messages, context=self.context + 1 if self.context else 0)


def check_template_options(options: Mapping[str, Any], origin: str) -> None:
    """Refuse `chat_template_kwargs` that would change the targets, or that a template would misread."""
    for name in options:
        if name in _RESERVED_OPTIONS:
            raise UserError(f"{origin}: chat_template_kwargs cannot set {name}, on which the targets rest. Remove it.")
    for name, value in options.items():
        if str(name).startswith("enable_") and not isinstance(value, bool | None):  # templates test `is false`
            raise UserError(f"{origin}: chat_template_kwargs.{name} must be true or false, not {value!r:.40}.")


def read_message(given: Any, origin: str, null_filled: bool = False, image_folder: Path | None = None) -> Message:
    """Convert a message from OpenAI's, ShareGPT's or a similar form to the form that chat templates expect.

    Args:
        given: A dict, or its JSON text.
        origin: Where the message is from, for error messages.
        null_filled: Whether the message comes from Arrow, which gives all objects in a column the same keys, and fills
            the missing ones with null.
        image_folder: What the relative paths of images start from. With None, no path is read.

    Returns:
        The message. Among its `images`, None stands for a part that only marks a place, which `place_images` fills.

    Raises:
        UserError: The message has no known role or no content, has a video or a sound, or has a loss weight that
            cannot be applied.
    """
    given = decode_if_json(given, origin)
    # What is left in `fields`, once the known keys are popped, is passed on to the template.
    fields = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}

    speaker = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    if speaker not in ROLES:
        cause = f"has the unknown role {speaker!r:.40}" if speaker else "has no role"
        raise UserError(f"{origin} {cause}. Give it a role: system, user, assistant or tool.")
    role = ROLES[speaker]

    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    calls = decode_if_json(fields.pop("tool_calls", None) or fields.pop("function_call", None), origin)
    if speaker == "function_call":  # in ShareGPT, such a message's content is the call
        calls = decode_if_json(content, origin)
        content = None
    if content is None and not calls and not given.keys() & {"content", "value"}:
        raise UserError(f"{origin} has no content: its keys are {', '.join(given)}.")

    _check_supported_keys(fields, origin)
    fields.pop("images", None)  # it is empty, and the project's form of a message has a key of that name
    weight = _pop_weight(fields, origin)
    if weight is not None:
        fields["weight"] = weight

    content, images = take_out_images(content, role, origin, image_folder)
    message = {"role": role, "content": _content_as_text(content, role, origin), **fields}
    if images and role == "assistant":
        raise UserError(f"{origin} has an image, but the assistant writes only text. Move it to the user or a tool.")
    if images:
        message["images"] = images
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [read_call(call, origin, null_filled) for call in calls]
    return message


def _check_supported_keys(fields: dict[str, Any], origin: str) -> None:
    for name in _PARTIAL_WEIGHT_KEYS:
        if fields.get(name):
            raise UserError(f"{origin} has {name!r}, but a message is learned whole. Give input_ids and loss_mask.")
    for name, value in fields.items():
        if MEDIA_KEY.fullmatch(str(name)) and value:
            raise UserError(
                f"{origin} has {name!r}, which the model would not see. An image goes in a part of the content, or in "
                "the row's column 'images'. Video and audio are not supported."
            )
    if "mask" in fields:
        raise UserError(f"{origin} has 'mask', which may mean to learn it or not to. Name it 'loss' or 'masked'.")


def _pop_weight(fields: dict[str, Any], origin: str) -> float | None:
    """Remove the keys that set a message's loss weight, and return that weight. None if no key sets it."""
    weights = [_read_weight(fields.pop(name), name, origin) for name in _WEIGHT_KEYS if name in fields]
    for name in _EXCLUSION_KEYS:
        if name in fields and _read_weight(fields.pop(name), name, origin):
            weights.append(0.0)
    if fields.get("label") is False:
        weights.append(0.0)
    # The same weight under two keys counts once.
    return math.prod(set(weights)) if weights else None


def _read_weight(value: Any, name: str, origin: str) -> float:
    number = {"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value
    try:
        weight = float(number)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight <= MAX_WEIGHT:
        raise UserError(f"{origin} has the {name} {value!r:.40}. Give true, false or a number from 0 to a million.")
    return weight


def _content_as_text(content: Any, role: str, origin: str) -> str:
    """Convert content to one string. It may be text, a number, a list of text parts, or any JSON from a tool."""
    if content is None:
        return ""
    text = as_text(content)
    if text is not None:
        return text
    parts = [content] if isinstance(content, dict) and content.get("type") == "text" else content
    if isinstance(parts, list):
        texts = [_text_of_part(part, role) for part in parts]
        if None not in texts:
            _check_parts_have_no_weights(parts, origin)
            return "".join(map(str, texts))
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise UserError(
        f"{origin} has content that is neither text nor an image. Video and audio are not supported, and reasoning "
        "goes in reasoning_content."
    )


def _text_of_part(part: Any, role: str) -> str | None:
    """Return the text of one part of a message's content, or None if the part is not text.

    A bare string in a tool's result gives None too, so that a list of strings is rendered as a JSON list.
    """
    if not isinstance(part, dict):
        return part if isinstance(part, str) and role != "tool" else None
    if part.get("type") in ("text", "input_text", "output_text"):
        keys = ["text", "value", "content"]
    elif role == "tool" or not part.get("type"):
        keys = ["text"]
    else:
        return None
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def _check_parts_have_no_weights(parts: list[Any], origin: str) -> None:
    for name in (*_WEIGHT_KEYS, *_EXCLUSION_KEYS):
        if any(isinstance(part, dict) and part.get(name) is not None for part in parts):
            raise UserError(f"{origin} has {name!r} on a part, but is learned whole. Give input_ids and loss_mask.")


def read_call(given: Any, origin: str, null_filled: bool = False) -> dict[str, Any]:
    """Convert one tool call to the form that chat templates expect. The arguments are as for `read_message`."""
    call = decode_if_json(given, origin)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f'{origin} has a tool call with no name. Write {{"name": ..., "arguments": ...}}.')

    arguments = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    while isinstance(arguments, str) and arguments.lstrip().startswith('"'):  # JSON that was encoded again
        try:
            arguments = json.loads(arguments)
        except ValueError:
            break
    if isinstance(arguments, dict) and null_filled:
        arguments = without_nulls(arguments)
    arguments = {} if is_blank(arguments) else decode_if_json(arguments, origin)
    if not isinstance(arguments, dict):
        raise UserError(f"{origin}: the arguments of {function['name']} are not a JSON object.")

    id_field = {} if call.get("id") is None else {"id": call["id"]}
    return {**id_field, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def as_openai_tool(tool: dict[str, Any], origin: str) -> dict[str, Any]:
    """Give a tool's schema the `function` wrapper of OpenAI's chat API, which chat templates are written for."""
    if "function" in tool:
        function = tool["function"] or {}
    elif "name" not in tool and tool.get("type", "function") != "function":  # a tool built into the template
        return tool
    else:
        function = {key: value for key, value in tool.items() if key != "type"}
    function = {_SCHEMA_KEY_ALIASES.get(key, key): value for key, value in function.items()}
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f'{origin} has a tool with no name. Write {{"name": ..., "parameters": ...}}.')
    if "parameters" in function:  # a table keeps a schema as JSON text
        function["parameters"] = decode_if_json(function["parameters"], origin)
    return {"type": "function", "function": function}
