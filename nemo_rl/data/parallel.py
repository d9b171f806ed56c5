"""Mapping a function over a stream, in order, on all cores once that is worth their start-up."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from nemo_rl.base.imports import hide_torchao
from nemo_rl.errors import UserError

SERIAL_SECONDS = 5.0  # about what a new process takes to import transformers
MAX_PROCESSES = 16

_function: Callable[[Any], Any]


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

    pending: deque[Future[B]] = deque()
    # Forking is not safe once Ray, Arrow or a tokenizer has started threads.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start, (pickle.dumps(function),))
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UserError("A process that was tokenising the data died. The usual cause is lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: bytes) -> None:
    global _function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()
    hide_torchao()
    _function = pickle.loads(function)


def _call(item: Any) -> Any:
    return _function(item)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
