"""Recognising an HTTP client's error by its message.

A user's agent may call our OpenAI-compatible endpoint with any client or framework. The clients' exceptions have no
common type or attribute, but their messages all quote the status code. This holds for urllib in Python 3.12, for
openai, and for the frameworks on top of openai.
"""

import re
from collections.abc import Iterable


def quotes_status(message: str, statuses: Iterable[int]) -> bool:
    """Whether an exception's message has one of these HTTP status codes."""
    return any(re.search(rf"\b{status}\b", message) for status in statuses)
