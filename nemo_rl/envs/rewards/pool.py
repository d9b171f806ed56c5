"""`Rewards` scores a group of completions with the functions of `env.reward`, and adds up their weighted values.

By default the calls go to a pool of reward processes, each call with a time limit. With the local runtime they run in
this process instead. The built-in `code` and `judge` only wait for a sandbox or a server, under limits of their own, so
they always run on threads of this process.
"""

import asyncio
import math
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from nemo_rl.base import checksums
from nemo_rl.base.failure import TIMED_OUT, Failure
from nemo_rl.base.streams import warn
from nemo_rl.chat.image_views import images_as_text
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.names import CODE, JUDGE, is_model, short_name
from nemo_rl.envs.reward_values import weighted_turns
from nemo_rl.envs.rewards.functions import Outcome
from nemo_rl.envs.rewards.in_process import CallQueue, InProcessRewards
from nemo_rl.envs.rewards.process import Place, RemoteRewardProcess, RewardProcess
from nemo_rl.envs.rewards.threads import BoundedThreads
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import MAX_REWARD, NO_FUNCTION_APPLIES, Call, LeftOut, Score
from nemo_rl.runtime.user_code import SourceSnapshot, object_digest, pickled

MAX_DEFAULT_WORKERS = 8  # the most reward processes, unless `env.num_workers` is set
TIMEOUTS_BEFORE_A_CHECK = 3  # after this many time-outs in a row, a function is tested with a harmless call
_SEED_STRIDE = 1 << 20  # between the seeds of two functions. `Call.only` adds a completion's index to the seed


class _ThreadedReward(Protocol):
    """`CodeReward` or `JudgeReward`."""

    def submit(self, call: Call) -> list[Future[Outcome]]: ...


class Rewards:
    """The reward functions of a job. Call `close` when done.

    Args:
        config: The `env` section, which names the functions and their weights.
        columns: The names of the data's columns, which the functions may take as arguments.
        objects: The functions that were given as Python objects, by their names in `env.reward`.
        models: The folder to load a reward model from, by its name in `env.reward`, where the name may be a run's.
        place: If given, it starts the reward processes on other nodes.
        in_process: Call the functions in this process, one at a time and without a time limit. Quitting a debugger
            inside one then makes `score` raise `bdb.BdbQuit`.
        on_waiting_thread: With `in_process`, the caller promises to wait for scores only through `wait_for_any`. The
            functions then run on the caller's thread. Otherwise they run on a background thread.
        beside: Another open `Rewards` of the same job. `wait_for_any` of either then serves both, and the limits on
            concurrent requests to a judge and on concurrent sandboxes hold for both together. `on_waiting_thread` is
            taken from it.

    Raises:
        UserError: A function cannot be imported or copied, or needs an argument that the data does not have.
            Or `code` has no working sandbox, or the prompt of `judge` cannot be used.
    """

    def __init__(
        self,
        config: EnvConfig,
        columns: Sequence[str],
        objects: Mapping[str, Callable[..., Any]] = {},
        place: Place | None = None,
        in_process: bool = False,
        on_waiting_thread: bool = False,
        beside: "Rewards | None" = None,
        models: Mapping[str, str] = {},
    ) -> None:
        self._config = config
        self._queue: CallQueue = beside._queue if beside else CallQueue(on_waiting_thread)
        self._threads: dict[str, BoundedThreads] = beside._threads if beside else {}
        self._threaded: dict[str, _ThreadedReward] = {}
        self._digests = {name: object_digest(function) for name, function in objects.items()}
        self._warnings = _Warnings()
        self._backend: InProcessRewards | _ProcessPool
        with ExitStack() as stack:
            self._start_code_and_judge(columns, place, stack)
            folder = tempfile.TemporaryDirectory(prefix="nemo_rl_rewards_", ignore_cleanup_errors=True)
            self._snapshot = SourceSnapshot(stack.enter_context(folder))
            if in_process:
                self._backend = InProcessRewards(self._snapshot, self._queue)
            else:
                self._backend = _ProcessPool(config, self._snapshot, place, self._warnings)
            stack.callback(self._backend.close)
            sources = {name: models.get(name, name) for name in config.functions if name not in self._threaded}
            if sources:
                self._backend.load(sources, objects, list(columns))
            self._digests |= {name: _model_digest(sources[name]) for name in config.functions if is_model(name)}
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def code(self) -> dict[str, str]:
        """Return digests of reward models, functions given as objects, a judge's prompt, and the imported modules."""
        return self._digests | self._snapshot.digests()

    async def score(self, group: Call) -> list[Score]:
        """Score the completions of one prompt. A function's failure is recorded in the scores, and is not raised.

        Raises UserError if a function breaks the calling convention, or always hangs, if the sandbox no longer
        starts, or if the judge stays down.
        """
        names = self._config.functions
        if not names:
            return [Score()] * len(group.texts)
        calls = [
            self._outcomes(name, replace(group, seed=group.seed + index * _SEED_STRIDE))
            for index, name in enumerate(names)
        ]
        outcomes = dict(zip(names, await asyncio.gather(*calls), strict=True))
        return _combine(outcomes, self._config.weights)

    def wait_for_any(self, futures: Collection[Future[Any]], timeout_seconds: float | None = None) -> None:
        """Block until one of `futures` is done, or the time is up. The futures belong to tasks that call `score`."""
        self._queue.wait_for_any(futures, timeout_seconds)

    def _start_code_and_judge(self, columns: Sequence[str], place: Place | None, stack: ExitStack) -> None:
        """Start those of the two that are in use. They are imported only then, because `openai` is slow to load."""
        config = self._config
        if CODE in config.functions:
            from nemo_rl.envs.rewards.code import CodeReward

            threads = self._shared_threads(CODE, config.num_workers or _default_workers())
            self._threaded[CODE] = stack.enter_context(closing(CodeReward(config.code, threads, place)))
        if JUDGE in config.functions:
            from nemo_rl.envs.rewards.judge import JudgeReward

            threads = self._shared_threads(str(config.judge.base_url).rstrip("/"), config.judge.max_concurrent_requests)
            judge = self._threaded[JUDGE] = stack.enter_context(closing(JudgeReward(config.judge, columns, threads)))
            self._digests |= judge.digests()

    def _shared_threads(self, resource: str, limit: int) -> BoundedThreads:
        """Return the job's threads for the sandboxes or for one endpoint. The lowest limit that is asked for holds."""
        threads = self._threads.setdefault(resource, BoundedThreads(limit))
        threads.limit = min(threads.limit, limit)
        return threads

    async def _outcomes(self, name: str, call: Call) -> list[Outcome]:
        """Call one function.

        If it fails, retry each completion alone, so that a bad completion cannot cost the others their reward.
        """
        if name in self._threaded:
            return await asyncio.gather(*map(asyncio.wrap_future, self._threaded[name].submit(call)))
        if is_model(name) and call.images:
            message = f"env.reward={name} is a reward model, which reads only text. It is not shown the images."
            self._warnings.warn_once(name, "images", message)
            call = _without_images(call)
        answer = await asyncio.wrap_future(self._backend.submit(name, call))
        if not isinstance(answer, Failure):
            return answer
        if len(call.texts) == 1:
            return [Outcome(answer)]
        retries = [self._outcomes(name, call.only(index)) for index in range(len(call.texts))]
        outcomes = [outcome for (outcome,) in await asyncio.gather(*retries)]
        if not any(isinstance(outcome.value, Failure) for outcome in outcomes):
            # No stored sample will show the group's failure, so warn of it.
            message = f"env.reward={name} {answer.cause} for a group, but scored each of its completions alone."
            self._warnings.warn_once(name, answer.kind, f"{message} ({answer.kind})")
        return outcomes


class _Warnings:
    """Prints one warning for each function and kind of failure. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._printed: set[tuple[str, str]] = set()

    def warn_once(self, name: str, kind: str, message: str) -> None:
        with self._lock:
            if (name, kind) not in self._printed:
                self._printed.add((name, kind))
                warn(message)


class _ProcessPool:
    """A pool of threads, each of which drives one reward process. A process starts only when there is work for it."""

    def __init__(self, config: EnvConfig, snapshot: SourceSnapshot, place: Place | None, warnings: _Warnings) -> None:
        self._timeout_seconds = config.timeout_seconds
        self._snapshot = snapshot
        self._place = place
        self._warnings = warnings
        self._payloads: dict[str, bytes | str] = {}
        self._columns: Sequence[str] = ()

        has_model = any(map(is_model, config.functions))  # every process would load a copy of it
        default_workers = 1 if has_model else _default_workers()
        self._threads = ThreadPoolExecutor(config.num_workers or default_workers)
        self._processes: dict[int, RewardProcess | RemoteRewardProcess] = {}  # by thread id
        self._lock = threading.Lock()
        self._is_closed = False

        # By function name:
        self._timeouts_in_a_row = Counter[str]()
        self._last_answered: dict[str, Call] = {}
        self._hang_messages: dict[str, str] = {}  # for the functions that were found to hang on everything

    def load(self, names: Mapping[str, str], objects: Mapping[str, Callable[..., Any]], columns: Sequence[str]) -> None:
        """Start the first process, so that a mistake in a function is raised now."""
        self._columns = columns
        self._payloads = dict(names)
        for name in names:
            if name in objects:
                self._payloads[name] = pickled(f"The reward {short_name(name)}", [objects[name]], copy_imports=False)
        if self._place:  # a process on this node fills the snapshot, which the other nodes are then sent
            reader = RewardProcess(self._snapshot)
            try:
                reader.load(self._payloads, columns)
            finally:
                reader.end()
        self._threads.submit(self._thread_process).result()

    def submit(self, name: str, call: Call) -> Future[list[Outcome] | Failure]:
        """Queue a call of one function."""
        return self._threads.submit(self._call, name, call)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._processes.values():
                process.end()
        self._threads.shutdown(cancel_futures=True)

    def _call(self, name: str, call: Call) -> list[Outcome] | Failure:
        if name in self._hang_messages:
            raise UserError(self._hang_messages[name])
        answer = self._thread_process().call(name, call, self._timeout_seconds)
        if _is_timeout(answer):
            self._after_timeout(name, call)
        else:
            self._last_answered[name] = call.only(0)
            self._timeouts_in_a_row[name] = 0
        return answer

    def _after_timeout(self, name: str, call: Call) -> None:
        """Warn of a time-out, and find out whether the function hangs always or only on some completions.

        After several time-outs in a row, the function gets a harmless call. Raises UserError if it hangs on that too.
        """
        limit = f"env.timeout_seconds={self._timeout_seconds:g}"
        self._warnings.warn_once(name, TIMED_OUT, f"env.reward={name} did not return within {limit}.")
        with self._lock:
            self._timeouts_in_a_row[name] += 1
            if self._timeouts_in_a_row[name] != TIMEOUTS_BEFORE_A_CHECK:
                return
        harmless_call = self._last_answered.get(name) or call.with_empty_completion()
        answer = self._thread_process().call(name, harmless_call, self._timeout_seconds)
        self._timeouts_in_a_row[name] = 0
        if _is_timeout(answer):
            tried = "a completion that it had scored before" if name in self._last_answered else "an empty completion"
            self._hang_messages[name] = (
                f"env.reward={name} hangs: it did not return within {limit} in "
                f"{TIMEOUTS_BEFORE_A_CHECK} calls in a row, nor for {tried}. Check it, or raise that key."
            )
            raise UserError(self._hang_messages[name])

    def _thread_process(self) -> RewardProcess | RemoteRewardProcess:
        """Return the current thread's process. Start a new one if it has none, or if that has died."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the rewards are closed")
            process = self._processes.get(threading.get_ident())
            if process and process.alive:
                return process
            process = RemoteRewardProcess(self._place, self._snapshot) if self._place else RewardProcess(self._snapshot)
            self._processes[threading.get_ident()] = process
        try:
            process.load(self._payloads, self._columns)
        except BaseException:
            process.end()
            raise
        return process


def _without_images(call: Call) -> Call:
    prompt, dialogues = images_as_text((call.prompt, call.dialogues), lambda image: "")
    return replace(call, prompt=prompt, dialogues=dialogues, columns={})


def _default_workers() -> int:
    return min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)


def _is_timeout(answer: list[Outcome] | Failure) -> bool:
    return isinstance(answer, Failure) and answer.kind == TIMED_OUT


def _combine(outcomes: Mapping[str, Sequence[Outcome]], weights: Mapping[str, float]) -> list[Score]:
    """Combine each function's outcomes for a group into one score per completion.

    A function that gives the whole group None does not apply to the prompt. Any other None leaves its completion
    out of training.
    """
    applying = [name for name, group in outcomes.items() if any(outcome.value is not None for outcome in group)]

    # Where several functions log under one key, the first keeps the key, and the others use FUNCTION/KEY.
    key_owners: dict[str, str] = {}
    for name, group in outcomes.items():
        for outcome in group:
            for key in (*outcome.details, *outcome.metrics):
                key_owners.setdefault(key, name)

    def logged_key(name: str, key: str) -> str:
        return key if key_owners[key] == name else f"{short_name(name)}/{key}"

    unequal_weights = {short_name(name): weight for name, weight in weights.items() if weight != 1}
    scores = []
    for completion_outcomes in zip(*outcomes.values(), strict=True):
        by_function = dict(zip(outcomes, completion_outcomes, strict=True))
        if applying:
            score = _weighted_sum({name: by_function[name] for name in applying}, weights)
        else:
            score = Score(failures=[Failure(f"env.reward={','.join(outcomes)} returned None", NO_FUNCTION_APPLIES)])
        turn_parts = {short_name(name): outcome.turns for name, outcome in by_function.items() if outcome.turns}
        parts: dict[str, float | None] = {}
        details: dict[str, Any] = {}
        metrics: dict[str, float] = {}
        for name, outcome in by_function.items():
            parts[short_name(name)] = outcome.value if isinstance(outcome.value, float) else None
            details |= {logged_key(name, key): value for key, value in outcome.details.items()}
            metrics |= {logged_key(name, key): value for key, value in outcome.metrics.items()}
        scores.append(
            replace(
                score, parts=parts, turn_parts=turn_parts, weights=unequal_weights, details=details, metrics=metrics
            )
        )
    return scores


def _weighted_sum(outcomes: Mapping[str, Outcome], weights: Mapping[str, float]) -> Score:
    """Return a score with one completion's reward, the rewards of its turns, and its failures.

    The reward is 0 if a function failed. Otherwise it is NaN if one gave None or left the completion out.
    """
    values = {name: outcome.value for name, outcome in outcomes.items()}
    total = 0.0
    failures = []
    for name, value in values.items():
        if isinstance(value, float):
            total += weights[name] * value
        else:
            failure = value or Failure("returned None", "None")
            failures.append(replace(failure, cause=f"env.reward={name} {failure.cause}", kind=f"{name} {failure.kind}"))
    if any(isinstance(value, Failure) and not isinstance(value, LeftOut) for value in values.values()):
        return Score(0.0, failures=failures)
    if failures:
        return Score(math.nan, failures=failures)
    turn_rewards = weighted_turns([(weights[name], outcome.turns) for name, outcome in outcomes.items()])
    largest = max((total, *turn_rewards), key=abs)
    if abs(largest) > MAX_REWARD:
        return Score(0.0, failures=[Failure(f"env.reward_weights make the reward {largest:g}", "weights")])
    return Score(total, failures=[], turn_rewards=turn_rewards)


def _model_digest(name: str) -> str:
    """Return a digest of a loaded reward model: of its folder's files, or else its commit on the hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        snapshot_folder = Path(str(try_to_load_from_cache(name, "config.json"))).parent
        return snapshot_folder.name[:16]  # the hub's cache names this folder after the commit
    files = [path.name for path in folder.iterdir() if path.is_file() and path.suffix != ".md" and path.name[0] != "."]
    file_checksums = sorted(checksums.of_files(folder, files).items())
    return checksums.of_bytes(repr(file_checksums).encode())[:16]
