"""A script that runs an MCP server's command, and kills the server when its episode's process is gone.

The official client starts a command in a new session, so the server is outside the process group that is killed at
the end of an episode. A server that hangs does not notice that its input has closed, either. So the client starts
this script in the server's place. The server is its child, and shares its input, output and process group.

Usage: supervisor.py EPISODE_PROCESS_ID COMMAND... It imports only the standard library, to start quickly.
"""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time

_POLL_SECONDS = 0.1


def _kill_group() -> None:
    """Kill the server, the programs that it has started, and this process."""
    os.killpg(os.getpid(), signal.SIGKILL)


def _kill_when_orphaned(episode_id: int) -> None:
    while os.getppid() == episode_id:
        time.sleep(_POLL_SECONDS)
    _kill_group()


def _why_not(program: str, error: OSError) -> str:
    if not os.path.isfile(program):
        return f"{error.strerror}. No shell runs the command."
    if program.endswith(".py"):
        return f"it is a script. Write: python {shlex.quote(program)}"
    return "it is not an executable on PATH. Put its interpreter first, or make it executable and give its path."


def _main() -> None:
    episode_id, *command = sys.argv[1:]
    # The client sends SIGTERM to the whole group. This process must outlast a server that ignores the signal.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    threading.Thread(target=_kill_when_orphaned, args=(int(episode_id),), daemon=True).start()
    try:
        status = subprocess.call(command)
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        print(f"[The server {ending}.]", file=sys.stderr, flush=True)
    except OSError as error:
        print(f"[Cannot run {command[0]}: {_why_not(command[0], error)}]", file=sys.stderr, flush=True)
    finally:
        _kill_group()


if __name__ == "__main__":
    _main()
