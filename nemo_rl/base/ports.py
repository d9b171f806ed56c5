"""Ports that a process holds from when it picks them until it serves on them, so that no other can pick them too."""

import socket

_held: dict[int, socket.socket] = {}


def hold(address: str) -> int:
    """Listen on a free port. Whoever connects early waits in its queue."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    _held[port := listener.getsockname()[1]] = listener
    return port


def take(port: int) -> socket.socket | None:
    """The listening socket, if this process holds that port."""
    return _held.pop(port, None)
