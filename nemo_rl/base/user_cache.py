"""Where the project caches things for a user, unless a config names another folder."""

import os
from pathlib import Path


def user_cache_folder() -> Path:
    """`nemo_rl` in `$XDG_CACHE_HOME`, or else in `~/.cache`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo_rl").expanduser()
