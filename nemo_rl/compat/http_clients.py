"""Recognising an HTTP client's error by its message.

A user's agent may call the endpoint with any client or framework. Their exceptions have no common type or attribute,
but all quote the status code: urllib's in Python 3.12, and those of openai and of the frameworks on top of it.
"""

from collections.abc import Iterable


def quotes_status(message: str, statuses: Iterable[int]) -> bool:
    """Whether an exception's message has one of these HTTP status codes."""
    return any(str(status) in message for status in statuses)
