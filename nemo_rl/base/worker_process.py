"""The state that a worker's code shares with the runtime in the same process, so that neither imports the other.

The runtime (`nemo_rl.runtime`) is the layer that starts workers and calls their methods.

Progress: the worker reports each piece of work that it finishes, and the runtime counts a call's deadline from the
latest report. So a long call that keeps making progress is not taken for a stall.

Ports: the runtime reserves the port for a process group's rendezvous, and the worker later serves on it. The port stays
open in between, so that no other process can pick it.
"""

import socket
import time

_last_progress = time.monotonic()
_reserved_ports: dict[int, socket.socket] = {}


def report_progress() -> None:
    """Record that this process has just finished a piece of work, such as a microbatch or a tensor."""
    global _last_progress
    _last_progress = time.monotonic()


def seconds_since_progress() -> float:
    """The time since the last `report_progress` in this process."""
    return time.monotonic() - _last_progress


def reserve_port(address: str) -> int:
    """Listen on a free port of `address`, and return the port. A peer that connects early waits in the backlog."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    _reserved_ports[port] = listener
    return port


def take_reserved_port(port: int) -> socket.socket | None:
    """Hand over the listening socket of a port, or return None if this process has not reserved it."""
    return _reserved_ports.pop(port, None)
