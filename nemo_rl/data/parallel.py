"""Mapping a function over a stream, in order, on all cores once that is worth their start-up."""

import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

from nemo_rl.base.imports import hide_unneeded
from nemo_rl.errors import UserError
from nemo_rl.runtime.children import start_module

SERIAL_SECONDS = 5.0  # about what a new process takes to import transformers
MAX_PROCESSES = 16


def ordered_map[A, B](function: Callable[[A], B], items: Iterator[A]) -> Generator[B]:
    """Only a few items are read ahead."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes, deadline = min(cores, MAX_PROCESSES), time.monotonic() + SERIAL_SECONDS
    for item in items:
        yield function(item)
        if processes > 1 and time.monotonic() > deadline:
            break
    else:
        return

    pending, idle, payload = deque[Future[B]](), SimpleQueue[Connection](), pickle.dumps(function)
    with ThreadPoolExecutor(processes) as threads, ExitStack() as stack:
        for _ in range(processes):
            ours, theirs = Pipe()
            stack.callback(stack.enter_context(start_module(__name__, [theirs])).kill)
            ours.send_bytes(payload)
            idle.put(ours)
        for item in items:
            pending.append(threads.submit(_ask, idle, item))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _ask(idle: SimpleQueue[Connection], item: Any) -> Any:
    connection = idle.get()
    try:
        connection.send(item)
        answer = connection.recv()
    except (EOFError, OSError) as error:
        raise UserError("A process that was tokenising the data died. The usual cause is lack of memory.") from error
    finally:
        idle.put(connection)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _serve(connection: Connection) -> None:
    """It ends when the parent's end of the connection closes."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    payload = connection.recv_bytes()  # before the slow imports, so that the parent can start the next process
    hide_unneeded()
    function = pickle.loads(payload)
    while True:
        item = connection.recv()
        try:
            answer = function(item)
        except Exception as error:
            answer = error
        connection.send(answer)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
