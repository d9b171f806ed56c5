"""What is known about the HTTP clients of users' agents: the messages of their errors, and what they import late.

An agent may call our endpoint with any client or framework. The clients' exceptions have no common type or attribute,
but their messages all quote the status code. This holds for urllib in Python 3.12, for openai and anthropic, and for
the frameworks on top of them.
"""

import importlib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

# openai 3.76 misses `response.completed` at the end of a stream, and openai-agents 0.30 names `response.incomplete`.
_CUT_OFF_REPLY = re.compile(r"`response\.(completed|incomplete)`")
# For each library, the modules that it imports only on first use, as of openai 3.76, anthropic 2.25 and httpx2 2.18.
_TRANSPORT_MODULES = ("encodings.idna", "anyio._backends._asyncio", "httpcore2", "truststore")
_LAZY_MODULES = {
    "openai": (
        "openai.resources.chat.chat",
        "openai.resources.chat.completions.completions",
        "openai.resources.responses.responses",
        *_TRANSPORT_MODULES,
    ),
    "anthropic": ("anthropic.resources.messages", *_TRANSPORT_MODULES),
}
# The largest of the types whose pydantic schemas openai builds on first use.
_LAZY_RESPONSE_TYPES = ("Response", "ResponseCreatedEvent", "ResponseInProgressEvent", "ResponseCompletedEvent")


def quotes_status(message: str, statuses: Iterable[int]) -> bool:
    """Whether an exception's message has one of these HTTP status codes."""
    return any(re.search(rf"\b{status}\b", message) for status in statuses)


def is_about_a_cut_off_reply(message: str) -> bool:
    """Whether an exception's message is a client's complaint that a limit on tokens has cut a reply off."""
    return bool(_CUT_OFF_REPLY.search(message))


def import_lazy_modules() -> None:
    """Load what the user's HTTP clients would load on first use, so that the process of each episode need not."""
    for library, modules in _LAZY_MODULES.items():
        for module in modules if library in sys.modules else ():
            with suppress(ImportError):  # another version of the library
                importlib.import_module(module)
    response_types = sys.modules.get("openai.types.responses")
    for name in _LAZY_RESPONSE_TYPES:
        with suppress(AttributeError):
            getattr(response_types, name).model_rebuild()
