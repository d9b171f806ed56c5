"""The sandbox's first process. It starts the program and the tester, enforces the limits, and reports.

As process 1 of its namespace it cannot be signalled from inside, and all other processes die with it. Its arguments are
two open files with JSON: the job, and the tests. It prints `STARTED` before any of the model's code runs, and then one
JSON object. It ends when its standard input is closed.
"""

import json
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from nemo_rl.envs.sandbox.inside import seccomp
from nemo_rl.envs.sandbox.inside.usage import Usage

STARTED = "started\n"
MAX_THREADS = 1024  # that a program may start, in all

_MAX_OPEN_FILES = 128  # of a process. This also bounds the kernel's buffers for pipes and sockets
_POLL_SECONDS = 0.02
_READ_BYTES = 1 << 16


class Supervisor:
    """Runs one job. `job` has the program's `code` and `stdin`, the `package_folders`, and the fields of `Limits`."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._memory_bytes = job["memory_mb"] << 20
        self._tasks_left = {"processes": job["max_processes"], "threads": MAX_THREADS}
        self._pipes = {name: os.pipe() for name in ("stdout", "stderr", "verdict")}
        self._received = {name: bytearray() for name in self._pipes}
        self._listeners: list[int] = []
        self._waiting_children: list[socket.socket] = []

    def run(self, tests_file: int) -> dict[str, Any]:
        """Return the report: the `exit_code`, the limit that was `exceeded`, the outputs and the tester's `verdict`."""
        if os.fstat(tests_file).st_size:
            last_child = self._start_with_tests(tests_file)
        else:
            last_child = self._start(partial(_run_script, self._job["code"], self._job["stdin"]), keep=[])
        print(STARTED, end="", flush=True)
        for channel in self._waiting_children:
            channel.send(b"go")

        exit_code, exceeded = self._watch(last_child)
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # every other process of the sandbox
        with suppress(ChildProcessError):
            while True:
                os.wait()
        for name, (reader, writer) in self._pipes.items():
            os.close(writer)
            while self._read(name, reader):
                pass
        limit = self._job["max_output_bytes"]
        texts = {name: data[:limit].decode(errors="replace") for name, data in self._received.items()}
        texts["verdict"] = self._received["verdict"].decode(errors="replace")
        return {"exit_code": exit_code, "exceeded": exceeded or self._output_exceeded(), **texts}

    def _start_with_tests(self, tests_file: int) -> int:
        """Start the program and the tester, and return the tester's id. Only the tester ever reads the tests."""
        from nemo_rl.envs.sandbox.inside import tester

        program_end, tester_end = (end.detach() for end in socket.socketpair())
        verdict = self._pipes["verdict"][1]
        self._start(partial(tester.serve_program, self._job["code"], program_end), keep=[program_end])
        run_tests = partial(tester.run_tests, tests_file, tester_end, verdict)
        tester_id = self._start(run_tests, keep=[tests_file, tester_end, verdict], is_inspectable=False)
        os.close(program_end)
        os.close(tester_end)
        return tester_id

    def _start(self, work: Callable[[], None], keep: list[int], is_inspectable: bool = True) -> int:
        """Fork a confined child, which has only the descriptors in `keep`. It does `work` once it is told to."""
        channel, child_channel = socket.socketpair()
        child = os.fork()
        if child == 0:
            for inherited in (channel, *self._waiting_children):
                inherited.close()
            self._confine(child_channel, keep)
            seccomp.set_inspectable(is_inspectable)
            work()
            sys.exit()
        child_channel.close()
        _, listeners, _, _ = socket.recv_fds(channel, 16, 1)
        if not listeners:
            sys.exit(1)  # the child has printed why
        self._listeners += listeners
        self._waiting_children.append(channel)
        return child

    def _confine(self, channel: socket.socket, keep: list[int]) -> None:
        with channel:
            socket.send_fds(channel, [b"listener"], [seccomp.install_filter()])
            channel.recv(16)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(self._pipes["stdout"][1], 1)
        os.dup2(self._pipes["stderr"][1], 2)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor > 2 and descriptor not in keep:
                with suppress(OSError):  # the one through which the folder was listed
                    os.close(descriptor)
        for kind, limit in (
            (resource.RLIMIT_AS, self._memory_bytes),
            (resource.RLIMIT_NOFILE, _MAX_OPEN_FILES),
            (resource.RLIMIT_CORE, 1),  # unlike 0, this also keeps a crash from the host's crash reporter
        ):
            _, highest = resource.getrlimit(kind)
            allowed = limit if highest == resource.RLIM_INFINITY else min(limit, highest)
            resource.setrlimit(kind, (allowed, allowed))
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def _watch(self, child: int) -> tuple[int | None, str | None]:
        """Wait until the child has ended or a limit is passed. Return its exit code, and that limit's name."""
        usage = Usage(self._job["timeout_seconds"], self._memory_bytes)
        readers = {reader: name for name, (reader, _) in self._pipes.items()}
        poller = select.poll()
        for descriptor in (0, seccomp.pidfd_open(child), *readers, *self._listeners):
            poller.register(descriptor, select.POLLIN)
        next_measurement = 0.0
        while True:
            exceeded = None
            for descriptor, events in poller.poll(1000 * _POLL_SECONDS):
                if descriptor == 0:
                    sys.exit(1)  # the caller is gone
                elif descriptor in readers:
                    self._read(readers[descriptor], descriptor)
                elif descriptor in self._listeners and events & select.POLLIN:
                    exceeded = exceeded or self._decide_on_new_task(descriptor)
                else:
                    poller.unregister(descriptor)
            exit_code = _reap().get(child)
            if exit_code is not None or time.monotonic() >= next_measurement:
                exceeded = exceeded or usage.exceeded()
                next_measurement = time.monotonic() + _POLL_SECONDS
            exceeded = exceeded or self._output_exceeded()
            if exceeded or exit_code is not None:
                return exit_code, exceeded

    def _decide_on_new_task(self, listener: int) -> str | None:
        """Let a process or a thread start, or return the name of the limit that forbids it."""
        request = seccomp.receive_request(listener)
        if request:
            request_id, is_thread = request
            kind = "threads" if is_thread else "processes"
            if not self._tasks_left[kind]:
                return kind
            self._tasks_left[kind] -= 1
            seccomp.grant(listener, request_id)
        return None

    def _read(self, name: str, reader: int) -> bool:
        data = os.read(reader, _READ_BYTES)
        self._received[name] += data
        return bool(data)

    def _output_exceeded(self) -> str | None:
        size = len(self._received["stdout"]) + len(self._received["stderr"])
        return "output" if size > self._job["max_output_bytes"] else None


def _reap() -> dict[int, int]:
    """Return the exit codes of the children that have ended, by id. Orphans are children of process 1 too."""
    exit_codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            exit_codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return exit_codes


def _run_script(code: str, stdin: str) -> NoReturn:
    """Replace this process with a new interpreter that runs `code` as `python main.py` would."""
    for name, text in (("main.py", code), (".stdin", stdin)):
        with open(name, "w", errors="replace") as file:
            file.write(text)
    os.dup2(os.open(".stdin", os.O_RDONLY), 0)
    os.unlink(".stdin")
    os.execv(sys.executable, [sys.executable, "-u", "main.py"])


def main() -> None:
    if os.getpid() != 1:  # anywhere else, kill(-1) would end all of the user's processes
        sys.exit("This script runs only as the first process of a sandbox.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 receives only the signals that it handles
    seccomp.set_inspectable(False)
    job_file, tests_file = map(int, sys.argv[1:])
    with open(job_file) as file:
        job = json.load(file)
    # The program and the tester inherit this path. Only programs that they start read the variable.
    sys.path += job["package_folders"]
    os.environ["PYTHONPATH"] = os.pathsep.join(job["package_folders"])
    print(json.dumps(Supervisor(job).run(tests_file)))


if __name__ == "__main__":
    main()
