"""An ordered, parallel `map`, with which `prepare.py` tokenises a data set on all cores.

Run as a script, this module is one of the child processes.
"""

import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from nemo_rl.compat.hidden_imports import hide_unneeded
from nemo_rl.errors import UserError
from nemo_rl.runtime.children import ChildDied, ChildProcess, init_child_process

# How long to work in this process before starting children: about what a child takes to import transformers.
SERIAL_SECONDS = 5.0
MAX_PROCESSES = 16


def ordered_map[A, B](function: Callable[[A], B], inputs: Iterator[A]) -> Generator[B]:
    """Yield `function(argument)` for each of `inputs`, in order, reading only a few inputs ahead.

    The work begins in this process. Child processes take over if it lasts longer than they need to start, so
    `function` must be picklable. An exception of `function` is raised here.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    process_count = min(cores, MAX_PROCESSES)
    deadline = time.monotonic() + SERIAL_SECONDS
    for argument in inputs:
        yield function(argument)
        if process_count > 1 and time.monotonic() > deadline:
            yield from _map_in_children(function, inputs, process_count)
            return


def _map_in_children[A, B](function: Callable[[A], B], inputs: Iterator[A], process_count: int) -> Generator[B]:
    payload = pickle.dumps(function)
    idle_children = SimpleQueue[ChildProcess]()
    pending = deque[Future[B]]()
    # The children are ended first, which frees any thread that is still waiting for a child's answer.
    with ThreadPoolExecutor(process_count) as threads, ExitStack() as stack, _explaining_a_dead_child():
        for _ in range(process_count):
            child = stack.enter_context(ChildProcess(__name__))
            child.send(payload)
            idle_children.put(child)
        for argument in inputs:
            pending.append(threads.submit(_ask_idle_child, idle_children, argument))
            if len(pending) > 2 * process_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _ask_idle_child(idle_children: SimpleQueue[ChildProcess], argument: Any) -> Any:
    child = idle_children.get()
    try:
        return child.ask(argument)
    finally:
        idle_children.put(child)


@contextmanager
def _explaining_a_dead_child() -> Iterator[None]:
    try:
        yield
    except ChildDied as error:
        raise UserError("A process that was tokenising the data died. The usual cause is lack of memory.") from error


def _main() -> None:
    """Receive the function, and then apply it to each message until the parent closes the connection."""
    parent = init_child_process()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    payload = parent.receive()  # unpickling it imports transformers. Meanwhile the parent can start the next child
    hide_unneeded()
    function = pickle.loads(payload)
    while True:
        argument = parent.receive()
        try:
            answer = function(argument)
        except Exception as error:
            answer = error
        parent.send(answer)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _main()
