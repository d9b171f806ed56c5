"""Removing what would identify a user or a machine from the report, as tracebacks and warnings often do."""

import getpass
import re
import socket
from contextlib import suppress
from pathlib import Path

from nemo_rl.base.streams import printable

REPOSITORY = Path(__file__).resolve().parents[2]

_PATH_START = r"(?:(?<![\w.])|(?<=-[IL]))"  # a compiler's flag has no space before its folder
_INSTALLED_PACKAGES = re.compile(rf"""{_PATH_START}[~/][^\s"']*/(?:site|dist)-packages/""")
_HOME_FOLDER = re.compile(rf"{_PATH_START}/(?:home|Users)/[\w.@-]+")
_FOLDERS_OF_A_PATH = re.compile(rf"{_PATH_START}~?/(?:[\w.+@%=~-]+/)+|~/")
# Folders whose names come from the system or from CUDA. Any other below /usr/local or /opt may name a project.
_SYSTEM_FOLDERS = re.compile(
    r"/(?:usr|usr/local|opt|dev|etc|proc)/"
    r"|(?:/usr|/usr/local)?/(?:s?bin|lib|lib64|include)/(?:\w[\w.+-]*/)*"
    r"|/(?:usr/local|opt)/(?:cuda|nvidia)(?:-[\d.]+)?/(?:\w[\w.+-]*/)*"
)
_IPV4_ADDRESS = re.compile(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?![\w-]|\.\d)")
_IPV6_ADDRESS = re.compile(r"(?<![\w:])(?:(?:[\da-f]{1,4}:){7}[\da-f]{1,4}|[\da-f]{4}(?::[\da-f]{1,4})*::[\da-f:]+)\b")


def anonymous(text: str) -> str:
    """Remove secrets, folders, network addresses, and the names of this user and this host from a text.

    A file of this repository or of an installed package keeps its path from there on, and a file of the system or
    of CUDA keeps its whole path. Any other keeps only its name.
    """
    text = printable(text, keep="\n")
    text = text.replace(f"{REPOSITORY}/", "")
    with suppress(RuntimeError):  # in a container, a user may have no home
        if Path.home().name:
            text = re.sub(rf"{_PATH_START}{re.escape(str(Path.home()))}(?![\w-])", "~", text)
    text = _HOME_FOLDER.sub("~", text)
    text = _INSTALLED_PACKAGES.sub("", text)
    text = _FOLDERS_OF_A_PATH.sub(_hide_unless_system_folders, text)
    text = _IPV4_ADDRESS.sub("ADDRESS", text)
    text = _IPV6_ADDRESS.sub("ADDRESS", text)
    for name, placeholder in _names().items():
        # An underscore separates too, as in torch's folder torchinductor_alice.
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, text)
    return text


def _hide_unless_system_folders(folders: re.Match[str]) -> str:
    return folders[0] if _SYSTEM_FOLDERS.fullmatch(folders[0]) else ".../"


def _names() -> dict[str, str]:
    """The placeholder for each name. The host's full name comes first, as it may contain the others."""
    host = socket.gethostname()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with suppress(KeyError, OSError):  # in a container, a user may have no name
        names[getpass.getuser()] = "USER"
    return {name: placeholder for name, placeholder in names.items() if name}
