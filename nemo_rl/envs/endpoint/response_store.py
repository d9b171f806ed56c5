"""What the Responses API remembers of one episode, so that a request can refer to earlier responses by their ids."""

from dataclasses import dataclass, field
from typing import Any

from nemo_rl.chat.messages import Message, Messages
from nemo_rl.chat.rendering import PrefixCache


@dataclass(frozen=True, eq=False)
class _Link:
    """The last message of a conversation. Conversations that begin alike share the links of that beginning."""

    message: Message
    earlier: "_Link | None"


@dataclass
class ResponseStore:
    """The responses of one episode. It holds a message once, however many requests repeat it."""

    items: dict[str, dict[str, Any]] = field(default_factory=dict)  # the output items of stored responses, by id
    # The next three restore what a client's copy of a turn may lack, so they are also kept under `store=false`.
    reasoning: dict[str, str] = field(default_factory=dict)  # by the id of its item
    custom_arguments: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)  # by `call_id` and `input`
    previous_calls: dict[str, str] = field(default_factory=dict)  # by `call_id`, that of the call before it in its turn

    _last_links: dict[str, _Link] = field(default_factory=dict)  # by the id of a response
    _recent: PrefixCache[_Link | None] = field(default_factory=PrefixCache)  # the last links of recent requests

    def add(self, response_id: str, messages: Messages, reply: Message, output: list[dict[str, Any]]) -> None:
        """Store a response: the `messages` that it answers, and its turn as a message and as output items."""
        known = self._recent.find(messages)
        link = known.value if known else None
        for message in messages[len(known.messages) if known else 0 :]:
            link = _Link(message, link)
        self._recent.add(messages, link, known)
        self._last_links[response_id] = _Link(reply, link)
        self.items |= {item["id"]: item for item in output}

    def conversation(self, response_id: str) -> Messages | None:
        """Return the messages up to and including a response's turn, or None if no such response is stored."""
        link = self._last_links.get(response_id)
        messages = []
        while link:
            messages.append(link.message)
            link = link.earlier
        return messages[::-1] or None
