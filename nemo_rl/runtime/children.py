"""Child processes that run one of our modules. Unlike multiprocessing's, they never import the user's script."""

import os
import subprocess
import sys
from collections.abc import Collection
from multiprocessing.connection import Connection


def start_module(
    name: str, connections: list[Connection], *arguments: str, without_variables: Collection[str] = ()
) -> subprocess.Popen[bytes]:
    """Its arguments begin with the descriptors of these connections, which are closed here.

    It leads a session of its own, so Ctrl-C does not reach it, and what it starts can be ended with it.
    """
    descriptors = [connection.fileno() for connection in connections]
    environment = {variable: value for variable, value in os.environ.items() if variable not in without_variables}
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", name, *map(str, descriptors), *arguments],
            env=environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )
    finally:
        for connection in connections:
            connection.close()
