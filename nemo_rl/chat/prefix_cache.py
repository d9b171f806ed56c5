"""What is known about an episode's recent conversations, so that a turn costs only as much as its new messages."""

from dataclasses import dataclass, field

from nemo_rl.chat.messages import Messages

MAX_CONVERSATIONS = 16


@dataclass(eq=False)
class Entry[T]:
    messages: Messages
    value: T
    parent: "Entry[T] | None"  # the conversation that this one extends


@dataclass
class PrefixCache[T]:
    """An agent may keep several conversations going, and may extend one of them in two ways."""

    _entries: list[Entry[T]] = field(default_factory=list)  # the newest is last

    def find(self, messages: Messages) -> Entry[T] | None:
        """The longest conversation that `messages` begin with."""
        longest_first = sorted(self._entries, key=lambda entry: -len(entry.messages))
        return next((entry for entry in longest_first if messages[: len(entry.messages)] == entry.messages), None)

    def add(self, messages: Messages, value: T, parent: Entry[T] | None) -> None:
        """`parent` is what `find` returned for `messages`. It stays, and its own parent is forgotten."""
        known = parent.messages if parent else []
        if parent and len(known) == len(messages):
            parent.value = value
            return
        if parent:
            self._entries = [entry for entry in self._entries if entry is not parent.parent]
            parent.parent = None
        self._entries.append(Entry([*known, *messages[len(known) :]], value, parent))
        for oldest in self._entries[:-MAX_CONVERSATIONS]:
            oldest.parent = None
        del self._entries[:-MAX_CONVERSATIONS]
