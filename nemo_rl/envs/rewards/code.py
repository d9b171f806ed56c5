"""The reward `code`: 1 if the completion's last Python block passes the row's tests in a sandbox, and otherwise 0."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from nemo_rl.base.failure import Failure
from nemo_rl.envs.rewards.code_blocks import last_python_block
from nemo_rl.envs.rewards.code_syntax import UnusableTests
from nemo_rl.envs.rewards.code_tests import TestPlan, plan_tests
from nemo_rl.envs.rewards.config import CodeConfig
from nemo_rl.envs.rewards.functions import Outcome
from nemo_rl.envs.rewards.process import REMOTE_ATTEMPTS, REMOTE_EXTRA_SECONDS, Place, RemoteObject
from nemo_rl.envs.rewards.threads import BoundedThreads, finished
from nemo_rl.envs.sandbox.inside.tester import PASSED
from nemo_rl.envs.sandbox.run import Limits, run_in_sandbox
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call, storable

DETAIL = "code_result"  # the key of a sample's details that has the reason for its reward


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
            return [finished(_unusable(str(error))) for _ in call.texts]
        verdict_on = partial(self._verdict, plan=plan, seed=call.seed, limits=self._limits)
        verdict_on_nothing = cache(partial(verdict_on, ""))  # the group's completions share it
        return [
            self._threads.submit(partial(self._score, call.opened + text, verdict_on, verdict_on_nothing))
            for text in call.texts
        ]

    def close(self) -> None:
        self._closed.set()
        self._end_idle_hosts()

    def _end_idle_hosts(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_hosts.pop().end()

    def _check_sandbox(self) -> None:
        plan = plan_tests({"tests": "assert one() == 1"}, "tests")
        verdict = self._verdict("def one(): return 1", plan, seed=0, limits=Limits(memory_mb=self._limits.memory_mb))
        if verdict != PASSED:
            raise UserError(f"In the sandbox, a correct program {verdict}. Check the limits in env.code.")

    def _score(
        self, completion: str, verdict_on: Callable[[str], str], verdict_on_nothing: Callable[[], str]
    ) -> Outcome:
        if self._closed.is_set():
            raise InterruptedError("the rewards are closed")
        program = last_python_block(completion)
        if program is None:
            return Outcome(0.0, {DETAIL: "failed: the reply has no Python block"})
        verdict = verdict_on(program)
        if verdict == PASSED and verdict_on_nothing() == PASSED:
            return _unusable(f"has tests in {self._tests_key!r} that an empty program passes. Correct them")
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
        for _ in range(REMOTE_ATTEMPTS):
            try:
                host = self._idle_hosts.popleft()
            except IndexError:
                host = place(_SandboxHost)
            try:
                report = host.call(limits.longest_seconds + REMOTE_EXTRA_SECONDS, "run", program, limits, tests)
            except ConnectionError:
                host.end()
                self._end_idle_hosts()  # they may be on the lost node too
                continue
            self._idle_hosts.append(host)
            if self._closed.is_set() or isinstance(report, UserError):
                self.close()
            if isinstance(report, UserError):
                raise UserError(f"On another node: {report}")
            return report
        raise UserError(f"env.reward=code lost its node {REMOTE_ATTEMPTS} times in a row. Check the cluster.")


def _unusable(reason: str) -> Outcome:
    return Outcome(Failure(f"got a row that {reason}", "unusable tests"))


class _SandboxHost:
    """Runs sandboxes on another node."""

    def run(self, program: str, limits: Limits, tests: dict[str, Any]) -> dict[str, Any] | UserError:
        try:
            return run_in_sandbox(program, limits, tests=tests)
        except UserError as error:
            return error
