"""Telling the keys in an entry of `env.mcp_servers` from its plain settings.

A key that is written out is refused, because the run stores its config. A key in a variable is redacted. A setting
must not be, since a host or a project's name also occurs in the run's paths and samples.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from nemo_rl.base.secrets import is_secret, name_suggests_secret

_NAME_OF_A_LOGIN = re.compile(r"(?i)(?:authorization|cookie|password)$")
_WELL_KNOWN_KEY = re.compile(r"(?:sk-|ghp_|github_pat_|xox[a-z]-|Bearer )\S{6}")
_GENERATED = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|[a-f\d]{8}-[a-f\d-]{27}", re.IGNORECASE)  # or a UUID
_PATH = re.compile(r"(?:~|\.\.?)?/")
_BASE_64 = re.compile(r"(?=.*[A-Z])[A-Za-z\d+/=]{32,}")  # which may begin with a slash too
_PASSWORD_IN_A_URL = re.compile(r"://[^/\s:]*:([^/\s]+)@")
_QUERY_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^&#\s]+)")
_ASSIGNMENT = re.compile(r"([\w-]+)(?:=|:(?!//) ?)(.+)")  # --api-key=x, API_KEY=x or "Authorization: x"
_FLAG_FOR_A_KEY = re.compile(r"(?i)-[\w-]*(?:key|token|secret|password)")

type NamedValue = tuple[str, str]


def parts_of_url(text: str) -> list[NamedValue]:
    """The password and the query parameters of a URL in the text."""
    passwords = [("a URL's password", password) for password in _PASSWORD_IN_A_URL.findall(text)]
    return passwords + _QUERY_PARAMETER.findall(text)


def parts_of_command(words: Sequence[str]) -> Iterator[NamedValue]:
    """The values that a command's words give names to."""
    for previous, word in pairwise(["", *words]):
        yield from parts_of_url(word)
        if assignment := _ASSIGNMENT.fullmatch(word):
            yield assignment[1], assignment[2]
        if _FLAG_FOR_A_KEY.fullmatch(previous) and not word.startswith("-"):
            yield previous, word


def is_key(name: str, value: str) -> bool:
    """Whether a value is surely a key, by the name that it is given or by how it begins."""
    if not value or _is_path(value):
        return False
    return bool(_NAME_OF_A_LOGIN.search(name) or _WELL_KNOWN_KEY.match(value) or is_secret(_as_variable(name), value))


def may_be_key(name: str, value: str) -> bool:
    """As `is_key`, but a doubtful name or a generated look is enough."""
    if _is_path(value):
        return False
    if name_suggests_secret(_as_variable(name)) or _GENERATED.search(value):
        return True
    return any(is_key(*part) for part in [(name, value), *parts_of_url(value)])


def _is_path(value: str) -> bool:
    return bool(_PATH.match(value)) and not _BASE_64.fullmatch(value)


def _as_variable(name: str) -> str:
    """Spell the name of a header or a flag as that of an environment variable."""
    return name.replace("-", "_")
