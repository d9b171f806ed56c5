"""What the driver starts in the workers for a refit. Each function gets the worker, and a dict that its actor keeps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nemo_rl.generation.protocol import Engine
from nemo_rl.generation.weight_sync import broadcast, ipc
from nemo_rl.generation.weight_sync.stream import BucketStream, StreamSpec
from nemo_rl.policy.protocol import PolicyWorker

type State = dict[str, Any]


def listen(engine: Engine, state: State) -> str:
    _close(state)
    state["end"] = ipc.IpcReceiver()
    return state["end"].address


def accept(engine: Engine, state: State) -> None:
    state["end"].accept()


def join_as_receiver(engine: Engine, state: State, route: broadcast.Route, rank: int) -> None:
    _close(state)
    state["end"] = broadcast.LaneReceiver(route, rank)


def join_as_sender(worker: PolicyWorker, state: State, spec: StreamSpec, to: broadcast.Route | Sequence[str]) -> None:
    _close(state)
    stream = BucketStream(worker, spec)
    state["end"] = broadcast.LaneSender(stream, to) if isinstance(to, broadcast.Route) else ipc.IpcSender(stream, to)


def send(worker: PolicyWorker, state: State, with_base: bool = True) -> bool:
    with _hanging_up_on_error(state):
        return state["end"].send(with_base)


def receive(engine: Engine, state: State, with_base: bool = True) -> bool:
    with _hanging_up_on_error(state):
        return state["end"].receive(engine, with_base)


@contextmanager
def _hanging_up_on_error(state: State) -> Iterator[None]:
    """Or the other end would go on waiting, and the policy could not save its last step."""
    try:
        yield
    except Exception:
        _close(state)
        raise


def _close(state: State) -> None:
    if "end" in state:
        state.pop("end").close()
