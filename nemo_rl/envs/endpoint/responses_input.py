"""Converting the input items and the tools of OpenAI's Responses API to messages and tools. See `responses.py`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from nemo_rl.chat.messages import Message, Messages
from nemo_rl.envs.endpoint.errors import ApiError, invalid_value, unsupported
from nemo_rl.envs.endpoint.exchange import EpisodeContext
from nemo_rl.envs.endpoint.turn_request import OWN_TOOLS, content_of, function_tool, image_part, tool_call, tool_result
from nemo_rl.envs.endpoint.validation import Fields, Name, as_list, read_by_type

CUSTOM_ARGUMENT = "input"  # the model sees a custom tool as a function with this one argument
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
}
NOT_STORED = "A response is kept only for its own episode, and not at all if its request had store=false."


class _FunctionTool(Fields):
    name: Name
    description: str | None = None
    parameters: Any = None


class _CustomFormat(Fields):
    syntax: str | None = None
    definition: str | None = None  # of a grammar


class _CustomTool(Fields):
    name: Name
    description: str | None = None
    format: _CustomFormat | None = None


class _Namespace(Fields):
    name: str = Field(min_length=1, max_length=256)  # the name of each of its tools repeats it
    tools: list[Any]


@dataclass(frozen=True)
class OfferedTool:
    """A tool of a request."""

    for_template: dict[str, Any]
    name: str  # without the namespace
    namespace: str | None
    is_custom: bool  # whether it takes free text, and not JSON


def read_tools(tools: list[Any], path: str = "tools", namespace: str | None = None) -> Iterator[OfferedTool]:
    """Read a request's tools, including those inside namespaces. Raises `ApiError`."""
    models: dict[str, type[Fields]] = {"function": _FunctionTool, "custom": _CustomTool}
    if namespace is None:
        models["namespace"] = _Namespace
    for index, given in enumerate(tools):
        tool_path = f"{path}.{index}"
        match tool := read_by_type(models, given, tool_path, OWN_TOOLS):
            case _Namespace():
                yield from read_tools(tool.tools, f"{tool_path}.tools", tool.name)
            case _FunctionTool():
                name = _full_name(namespace, tool.name)
                function = function_tool(name, tool.description, tool.parameters, f"{tool_path}.parameters")
                yield OfferedTool(function, tool.name, namespace, is_custom=False)
            case _CustomTool():
                name = _full_name(namespace, tool.name)
                function = function_tool(name, _custom_description(tool), _CUSTOM_PARAMETERS, tool_path)
                yield OfferedTool(function, tool.name, namespace, is_custom=True)


def _full_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


def _custom_description(tool: _CustomTool) -> str | None:
    """Show the model the tool's grammar, if it has one. To enforce the grammar would bias training."""
    if not (tool.format and tool.format.definition):
        return tool.description
    grammar = f"The {CUSTOM_ARGUMENT} must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return f"{tool.description}\n\n{grammar}" if tool.description else grammar


class _Text(Fields):
    text: str


class _Refusal(Fields):
    refusal: str


class _Image(Fields):
    image_url: str | None = None


class _Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: Any


class _Reasoning(Fields):
    id: str | None = None
    content: list[_Text] | None = None
    encrypted_content: str | None = None
    summary: list[_Text] | None = None


class _Call(Fields):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: str


class _CustomCall(_Call):
    input: str


class _CallOutput(Fields):
    call_id: str | None = None
    output: Any


class _Reference(Fields):
    id: str


_PARTS: dict[str, type[Fields]] = {
    "input_text": _Text,
    "output_text": _Text,
    "text": _Text,
    "refusal": _Refusal,
    "input_image": _Image,
}
_ITEMS: dict[str, type[Fields]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "item_reference": _Reference,
}


def read_items(items: list[Any], context: EpisodeContext) -> Messages:
    """Convert input items to messages. Raises `ApiError`.

    A turn of the model is up to three kinds of items: its reasoning, its text and its calls. They become one message.
    """
    reader = _ItemReader(context)
    for index, item in enumerate(items):
        reader.add(item, f"input.{index}")
    return reader.messages


@dataclass
class _ItemReader:
    context: EpisodeContext
    messages: Messages = field(default_factory=list)
    _turn_has_text: bool = False  # whether the latest message of the assistant has had its `message` item
    _open_calls: list[dict[str, Any]] = field(default_factory=list)  # the calls of that message
    _looked_up: set[str] = field(default_factory=set)  # ids of items

    def add(self, given: Any, path: str) -> None:
        is_reference = isinstance(given, dict) and "id" in given and "role" not in given
        default_type = "item_reference" if is_reference else "message"
        match item := read_by_type(_ITEMS, given, path, OWN_TOOLS, default_type):
            case _Reference():
                self.add(self._stored_item(item.id, path), path)
            case _Message(role="assistant"):
                content = _read_content(item.content, f"{path}.content")
                turn = self._new_turn() if self._turn_has_text else self._current_turn()
                turn["content"] = content
                self._turn_has_text = True
            case _Message():
                self.messages.append({"role": item.role, "content": _read_content(item.content, f"{path}.content")})
            case _Reasoning():
                reasoning = self._reasoning_of(item, path)
                if reasoning is not None:
                    self._new_turn()[self.context.chat.parser.reasoning_field] = reasoning
            case _FunctionCall():
                self._add_call(item, item.arguments)
            case _CustomCall():
                sampled = self.context.store.custom_arguments.get((item.call_id, item.input))
                self._add_call(item, {CUSTOM_ARGUMENT: item.input} if sampled is None else sampled)
            case _CallOutput():
                self.messages.append(tool_result(item.call_id, _read_content(item.output, f"{path}.output")))

    def _new_turn(self) -> Message:
        self.messages.append({"role": "assistant", "content": ""})
        self._turn_has_text = False
        self._open_calls = []
        return self.messages[-1]

    def _current_turn(self) -> Message:
        return self.messages[-1] if self.messages and self.messages[-1]["role"] == "assistant" else self._new_turn()

    def _add_call(self, item: _Call, arguments: str | dict[str, Any]) -> None:
        call = tool_call(item.call_id, _full_name(item.namespace, item.name), arguments)
        # An agent may put each output right after its call. The calls that were sampled together are still one turn.
        previous_id = self.context.store.previous_calls.get(item.call_id)
        if not (self._open_calls and self._open_calls[-1]["id"] == previous_id):
            self._open_calls = self._current_turn().setdefault("tool_calls", [])
        self._open_calls.append(call)

    def _reasoning_of(self, item: _Reasoning, path: str) -> str | None:
        """Clients send back different fields of a reasoning item. Its `encrypted_content` is its id once more."""
        if item.content:
            return "".join(part.text for part in item.content)
        remembered = self.context.store.reasoning
        for key in (item.encrypted_content, item.id):
            if key in remembered:
                self._look_up_once(key, path)
                return remembered[key]
        return "\n\n".join(part.text for part in item.summary) if item.summary else None

    def _stored_item(self, item_id: str, path: str) -> dict[str, Any]:
        if item_id not in self.context.store.items:
            message = f"Item with id {item_id!r:.80} not found. {NOT_STORED}"
            raise ApiError(400, message, "item_not_found", f"{path}.id")
        self._look_up_once(item_id, path)
        return self.context.store.items[item_id]

    def _look_up_once(self, item_id: str, path: str) -> None:
        """Keep a small request from growing into a huge conversation."""
        if item_id in self._looked_up:
            raise invalid_value(path, f"The input has the item {item_id} twice. Remove one")
        self._looked_up.add(item_id)


def _read_content(content: Any, path: str) -> str | list[dict[str, Any]]:
    parts: list[str | dict[str, Any]] = []
    for index, given in enumerate(as_list(content, path, "input_text")):
        match part := read_by_type(_PARTS, given, f"{path}.{index}", "Send the content of a file as text or images"):
            case _Text():
                parts.append(part.text)
            case _Refusal():
                parts.append(part.refusal)
            case _Image(image_url=str(url)):
                parts.append(image_part(url))
            case _Image():
                raise unsupported(f"{path}.{index}.image_url", "The endpoint stores no files. Send a data URL")
    return content_of(parts)
