"""Recognising an HTTP client's error by its message.

A user's agent may call our OpenAI-compatible endpoint with any client or framework. The clients' exceptions have no
common type or attribute, but their messages all quote the status code. This holds for urllib in Python 3.12, for
openai, and for the frameworks on top of openai.
"""

import importlib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

# openai 3.76 misses `response.completed` at the end of a stream, and openai-agents 0.30 names `response.incomplete`.
_CUT_OFF_REPLY = re.compile(r"`response\.(completed|incomplete)`")


def quotes_status(message: str, statuses: Iterable[int]) -> bool:
    """Whether an exception's message has one of these HTTP status codes."""
    return any(re.search(rf"\b{status}\b", message) for status in statuses)


def is_about_a_cut_off_reply(message: str) -> bool:
    """Whether an exception's message is a client's complaint that a limit on tokens has cut a reply off."""
    return bool(_CUT_OFF_REPLY.search(message))


def import_lazy_modules() -> None:
    """Import what the user's HTTP clients would import on first use, which would cost each episode a second."""
    if "openai" in sys.modules:
        with suppress(ImportError):
            importlib.import_module("openai.resources.chat")
