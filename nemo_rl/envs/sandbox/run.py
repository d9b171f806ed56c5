"""Running one Python program in a new sandbox: `run_python` for users' tools, and `run_in_sandbox` for the reward."""

import json
import math
import os
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import Any

from nemo_rl.compat.python_syscalls import memfd_create
from nemo_rl.envs.sandbox import bubblewrap
from nemo_rl.envs.sandbox.inside.supervisor import MAX_THREADS, STARTED
from nemo_rl.envs.sandbox.inside.usage import MAX_FILES, WALL_TIME_FACTOR
from nemo_rl.errors import UserError

LEAST_MEMORY_MB = 64  # Python itself needs about half of this

_PAUSES_BEFORE_ATTEMPTS = (0, 0.2, 1)  # in seconds. A start can fail for a moment, as when the machine is out of ids
_EXTRA_SECONDS = 120  # for a sandbox to start and to report
_CANCEL_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Limits:
    """What one program may use. `run_python` describes the fields."""

    timeout_seconds: float = 10
    memory_mb: int = 1024
    max_processes: int = 32
    files_mb: int = 64
    max_output_bytes: int = 1_000_000

    def __post_init__(self) -> None:
        least = {"timeout_seconds": 0.001, "memory_mb": LEAST_MEMORY_MB, "files_mb": 1}
        for name, value in asdict(self).items():
            kind, types = ("a number", (int, float)) if name == "timeout_seconds" else ("an integer", (int,))
            if not (isinstance(value, types) and least.get(name, 0) <= value < math.inf):
                raise UserError(f"{name} must be {kind} of at least {least.get(name, 0)}, not {value!r}.")

    @property
    def longest_seconds(self) -> float:
        """The longest that `run_in_sandbox` can take."""
        return len(_PAUSES_BEFORE_ATTEMPTS) * _longest_attempt_seconds(self)

    def describe(self, exceeded: str) -> str:
        """Say in words what a program has done, given the supervisor's name for the limit."""
        return {
            "time": f"ran for more than {self.timeout_seconds:g} s",
            "memory": f"used more than {self.memory_mb:,} MB of memory",
            "processes": f"started more than {self.max_processes:,} processes",
            "threads": f"started more than {MAX_THREADS:,} threads",
            "files": f"wrote more than {self.files_mb:,} MB or {MAX_FILES:,} files",
            "output": f"printed more than {self.max_output_bytes:,} bytes",
            "sandbox": "brought down its sandbox",
        }[exceeded]


@dataclass(frozen=True)
class ProgramResult:
    """How a program that :func:`run_python` ran has ended.

    `str(result)` is a text to show to a model: the output, the errors, and the limit that stopped the program.

    Attributes:
        stdout: What the program printed.
        stderr: What it wrote to its standard error, such as a traceback.
        exit_code: Its exit status, which is negative if a signal ended it. None if it was stopped at a limit.
        exceeded: The limit that it passed, in words such as "ran for more than 10 s". None if it kept to all.
    """

    stdout: str
    stderr: str
    exit_code: int | None
    exceeded: str | None

    @property
    def ok(self) -> bool:
        """Whether the program ended with status 0, within its limits."""
        return self.exit_code == 0

    def __str__(self) -> str:
        parts = [self.stdout.rstrip("\n"), self.stderr.rstrip("\n")]
        if self.exceeded:
            parts.append(f"The program was stopped: it {self.exceeded}.")
        elif self.exit_code and not self.stderr:
            parts.append(f"The program ended with status {self.exit_code}.")
        return "\n".join(filter(None, parts))


def run_python(
    code: str,
    *,
    stdin: str = "",
    timeout_seconds: float = Limits.timeout_seconds,
    memory_mb: int = Limits.memory_mb,
    max_processes: int = Limits.max_processes,
    files_mb: int = Limits.files_mb,
    max_output_bytes: int = Limits.max_output_bytes,
) -> ProgramResult:
    """Run a Python script in a new sandbox, the same as that of the reward `code`, and wait for it.

    The script has no network, and none of your files or environment variables. It can import the standard library and
    the installed packages. It starts in an empty folder, which is deleted afterwards. Any thread may call this.

    Args:
        code: The script's source.
        stdin: The text on its standard input.
        timeout_seconds: How long it may compute or sleep. Time in which it waits for a busy core does not count.
        memory_mb: The most memory of all its processes together, and the most address space of each.
        max_processes: How many further processes it may start, in all.
        files_mb: The size of its folder.
        max_output_bytes: How much it may print.

    Returns:
        Its output, and how it ended. A script that fails or passes a limit raises nothing here.

    Raises:
        UserError: An argument is invalid, or this machine has no working sandbox. The message says what to install.
    """
    if not (isinstance(code, str) and isinstance(stdin, str)):
        raise UserError("run_python takes code and stdin as text.")
    limits = Limits(timeout_seconds, memory_mb, max_processes, files_mb, max_output_bytes)
    report = run_in_sandbox(code, limits, stdin=stdin)
    if report["exceeded"]:
        return ProgramResult(report["stdout"], report["stderr"], None, limits.describe(report["exceeded"]))
    return ProgramResult(report["stdout"], report["stderr"], report["exit_code"], None)


def run_in_sandbox(
    code: str,
    limits: Limits,
    stdin: str = "",
    tests: Mapping[str, Any] | None = None,
    cancelled: threading.Event | None = None,
) -> dict[str, Any]:
    """Run a program, alone or against `tests`, and return the supervisor's report.

    Raises:
        UserError: The sandbox does not start.
        InterruptedError: `cancelled` was set.
    """
    command = bubblewrap.command(limits.files_mb)
    job = {"code": code, "stdin": stdin, "package_folders": list(bubblewrap.package_folders()), **asdict(limits)}
    inputs = [json.dumps(job), json.dumps(tests) if tests else ""]
    for pause in _PAUSES_BEFORE_ATTEMPTS:
        time.sleep(pause)
        try:
            output, errors = _attempt(command, inputs, _longest_attempt_seconds(limits), cancelled)
        except InterruptedError:
            raise
        except OSError as error:
            output, errors = "", str(error)
        with suppress(ValueError):
            return json.loads(output.removeprefix(STARTED))
    if not output.startswith(STARTED):
        raise bubblewrap.start_error(errors)
    # The sandbox started each time, and was lost each time that this program ran in it.
    return {"exit_code": None, "exceeded": "sandbox", "stdout": "", "stderr": "", "verdict": ""}


def _attempt(
    command: list[str], inputs: list[str], seconds: float, cancelled: threading.Event | None
) -> tuple[str, str]:
    """Run the supervisor once, and return its standard output and error."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(memfd_create("sandbox"), "w+")) for _ in inputs]
        for file, text in zip(files, inputs, strict=True):
            file.write(text)
            file.seek(0)
        descriptors = [file.fileno() for file in files]
        # The lifeline is never written to. It closes when this process dies, and the sandbox then ends.
        lifeline_reader, lifeline_writer = os.pipe()
        stack.callback(os.close, lifeline_reader)
        stack.callback(os.close, lifeline_writer)
        process = subprocess.Popen(
            [*command, *map(str, descriptors)],
            stdin=lifeline_reader,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={},
            pass_fds=descriptors,
            start_new_session=True,
            errors="replace",
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=_CANCEL_POLL_SECONDS)
            if cancelled and cancelled.is_set():
                raise InterruptedError("the sandbox was cancelled")
        process.kill()
        return process.communicate()


def _longest_attempt_seconds(limits: Limits) -> float:
    return WALL_TIME_FACTOR * max(limits.timeout_seconds, 1) + _EXTRA_SECONDS
