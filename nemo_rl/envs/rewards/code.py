"""The reward `code`: 1 if the completion's last Python block passes the row's tests in a sandbox, and otherwise 0."""

import re
import textwrap
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from nemo_rl.base.failure import Failure
from nemo_rl.chat.reasoning import reasoning_spans
from nemo_rl.envs.rewards.code_tests import TestPlan, UnusableTests, plan_tests
from nemo_rl.envs.rewards.config import CodeConfig
from nemo_rl.envs.rewards.functions import Outcome
from nemo_rl.envs.rewards.process import REMOTE_EXTRA_SECONDS, Place, RemoteObject
from nemo_rl.envs.rewards.threads import BoundedThreads, finished
from nemo_rl.envs.sandbox.inside.tester import PASSED
from nemo_rl.envs.sandbox.run import Limits, run_in_sandbox
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call, storable

DETAIL = "code_result"  # the key of a sample's details that has the reason for its reward

_PYTHON_TAGS = ("python", "python3", "py", "py3")
# A fence may open after other text on its line, but a sentence that only mentions one goes on after it.
_OPENING_FENCE = re.compile(r"(?<![`~])(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<tag>[\w+#.-]*+)(?:[ :]\w*+[=.]\S++)?\s*+$")
_FENCED = r"```(?s:.*?)```"
_REMOTE_ATTEMPTS = 3


class CodeReward:
    """Scores each completion in a sandbox of its own. Call `close` when done.

    Args:
        config: The `env.code` section.
        threads: Bounds how many sandboxes run at once.
        place: If given, the sandboxes run on other nodes.

    Raises:
        UserError: There is no working sandbox.
    """

    def __init__(self, config: CodeConfig, threads: BoundedThreads, place: Place | None = None) -> None:
        self._tests_key = config.tests_key
        self._limits = Limits(**config.model_dump(exclude={"tests_key"}))
        self._threads = threads
        self._place = place
        self._idle_hosts = deque[RemoteObject]()
        self._closed = threading.Event()
        self._check_sandbox()

    def submit(self, call: Call) -> list[Future[Outcome]]:
        """Start to score each completion. A future raises UserError if the sandbox no longer starts."""
        try:
            plan = plan_tests(call.columns, self._tests_key)
        except UnusableTests as error:
            return [finished(Outcome(Failure(f"got a row that {error}", "unusable tests"))) for _ in call.texts]
        return [self._threads.submit(partial(self._score, call.opened + text, plan, call.seed)) for text in call.texts]

    def close(self) -> None:
        self._closed.set()
        with suppress(IndexError):
            while True:
                self._idle_hosts.pop().end()

    def _check_sandbox(self) -> None:
        plan = plan_tests({"tests": "assert one() == 1"}, "tests")
        verdict = self._verdict("def one(): return 1", plan, seed=0, limits=Limits(memory_mb=self._limits.memory_mb))
        if verdict != PASSED:
            raise UserError(f"In the sandbox, a correct program {verdict}. Check the limits in env.code.")

    def _score(self, completion: str, plan: TestPlan, seed: int) -> Outcome:
        if self._closed.is_set():
            raise InterruptedError("the rewards are closed")
        program = last_python_block(completion)
        if program is None:
            verdict = "failed: the reply has no Python block"
        else:
            verdict = self._verdict(program, plan, seed, self._limits)
        return Outcome(float(verdict == PASSED), {DETAIL: storable(verdict)})

    def _verdict(self, program: str, plan: TestPlan, seed: int, limits: Limits) -> str:
        tests = {**asdict(plan), "seed": seed}
        if self._place:
            report = self._run_on_another_node(self._place, program, limits, tests)
        else:
            report = run_in_sandbox(program, limits, tests=tests, cancelled=self._closed)
        if report["exceeded"]:
            return f"failed: the program {limits.describe(report['exceeded'])}"
        return report["verdict"] or "failed: the tests were ended before they had a result"

    def _run_on_another_node(self, place: Place, program: str, limits: Limits, tests: dict[str, Any]) -> dict[str, Any]:
        for _ in range(_REMOTE_ATTEMPTS):
            try:
                host = self._idle_hosts.popleft()
            except IndexError:
                host = place(_SandboxHost)
            try:
                report = host.call(limits.longest_seconds + REMOTE_EXTRA_SECONDS, "run", program, limits, tests)
            except ConnectionError:
                host.end()
                continue
            self._idle_hosts.append(host)
            if self._closed.is_set() or isinstance(report, UserError):
                self.close()
            if isinstance(report, UserError):
                raise UserError(f"On another node: {report}")
            return report
        raise UserError(f"env.reward=code lost its node {_REMOTE_ATTEMPTS} times in a row. Check the cluster.")


class _SandboxHost:
    """Runs sandboxes on another node."""

    def run(self, program: str, limits: Limits, tests: dict[str, Any]) -> dict[str, Any] | UserError:
        try:
            return run_in_sandbox(program, limits, tests=tests)
        except UserError as error:
            return error


def last_python_block(completion: str) -> str | None:
    """Return the last block outside the reasoning that is marked as Python, or else the last one with no language.

    An unmarked block after a Python block usually shows its output. A block that is never closed ends with the text.
    """
    reply = completion.replace("\r\n", "\n")
    for start, end in reversed(reasoning_spans(reply, _FENCED)):  # a tag inside a block is part of the program
        reply = f"{reply[:start]}\n{reply[end:]}"

    blocks: list[tuple[str, list[str]]] = []
    fence = None
    for line in reply.split("\n"):
        if fence is None:
            if opening := _OPENING_FENCE.search(line):
                fence = opening["fence"]
                blocks.append((opening["tag"].lower(), []))
        elif line.lstrip().startswith(fence):
            fence = None
        elif line.rstrip().endswith(fence) and "#" not in line:
            blocks[-1][1].append(line.rstrip().rstrip(fence[0]))
            fence = None
        else:
            blocks[-1][1].append(line)

    programs = [(tag, textwrap.dedent("\n".join(lines))) for tag, lines in blocks if "".join(lines).strip()]
    marked = [program for tag, program in programs if tag in _PYTHON_TAGS]
    unmarked = [program for tag, program in programs if not tag]
    return next(reversed(marked or unmarked), None)
