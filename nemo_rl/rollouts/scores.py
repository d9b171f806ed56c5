"""What goes to a reward function, and what comes back."""

import asyncio
import json
import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any, Self

from nemo_rl.base.secrets import redacted
from nemo_rl.envs.config import short_name
from nemo_rl.errors import first_line

MAX_REWARD = 1e30  # so that weighted sums of them fit float32
MAX_STORED_CHARACTERS = 10_000
_NONE_APPLIES = "no function applies"  # a kind of failure
_CALLERS = (f"{Path(__file__).parents[1]}/", f"{Path(asyncio.__file__).parent}/", "<frozen importlib")


@dataclass(frozen=True)
class Call:
    """Some completions of one prompt."""

    prompt: str | list[dict[str, Any]]
    answer: str | None
    columns: Mapping[str, Any]
    texts: Sequence[str]
    tokens: Sequence[Sequence[int]]
    seed: int = 0
    opened: str = ""  # the tag with which the prompt has opened the reasoning
    trainer_state: Mapping[str, Any] = field(default_factory=dict)
    # For episodes of several turns: each one's own prompt, and the messages after it. `texts` are the last turns.
    dialogues: Sequence[tuple[str | list[dict[str, Any]], list[dict[str, Any]]]] = ()
    cut_off: Sequence[bool] = ()  # for each text, whether a length limit has ended it

    def only(self, index: int) -> Self:
        one = slice(index, index + 1)
        return replace(
            self,
            texts=self.texts[one],
            tokens=self.tokens[one],
            dialogues=self.dialogues[one],
            cut_off=self.cut_off[one],
            seed=self.seed + index,
        )

    def emptied(self) -> Self:
        """With one completion, which has no text."""
        dialogues = [(prompt, [{"role": "assistant", "content": ""}]) for prompt, _ in self.dialogues[:1]]
        return replace(self, texts=[""], tokens=[self.tokens[0][-1:]], dialogues=dialogues, cut_off=())


@dataclass(frozen=True)
class Failure:
    cause: str
    kind: str  # the same for failures that differ only in their values
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Its kind is its type and the line that raised it. The frames that called the function are left out."""
        trace = traceback.TracebackException.from_exception(error)
        trace.stack[:] = dropwhile(lambda frame: frame.filename.startswith(_CALLERS), list(trace.stack))
        line = f" at {trace.stack[-1].filename}:{trace.stack[-1].lineno}" if trace.stack else ""
        text = redacted("".join(trace.format()))[-MAX_STORED_CHARACTERS:]
        return cls(f"raised {redacted(first_line(error)):.300}", type(error).__name__ + line, text)


@dataclass(frozen=True)
class Outcome:
    """What one function made of one completion."""

    value: float | Failure | None
    details: Mapping[str, Any] = field(default_factory=dict)  # from `log_extra`
    metrics: Mapping[str, float] = field(default_factory=dict)  # from `log_metric`


@dataclass(frozen=True)
class Score:
    """What all functions made of one completion."""

    # NaN leaves the completion out of training. After a failure it is at most 0; see rollouts/floors.py.
    reward: float = math.nan
    parts: Mapping[str, float | None] = field(default_factory=dict)  # by function, before its weight
    failures: Sequence[Failure] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)

    @property
    def first_part(self) -> float:
        """The first function's value, which accuracy is the mean of. A failure counts as 0, and None as NaN."""
        if self.failures and not math.isnan(self.reward):
            return 0.0
        value = next(iter(self.parts.values()), None)
        return math.nan if value is None else value

    @property
    def no_function_applies(self) -> bool:
        return any(failure.kind == _NONE_APPLIES for failure in self.failures)


def combine(outcomes: Mapping[str, Sequence[Outcome]], weights: Mapping[str, float]) -> list[Score]:
    """The score of each completion of a group, from each function's outcomes for the group.

    A function that gives the whole group None does not apply to its prompt. Any other None leaves its completion out.
    """
    applying = [name for name, group in outcomes.items() if any(outcome.value is not None for outcome in group)]
    first_logger: dict[str, str] = {}  # by the name that something is logged under
    for name, group in outcomes.items():
        first_logger = {key: name for outcome in group for key in (*outcome.details, *outcome.metrics)} | first_logger

    def logged_key(name: str, key: str) -> str:
        return key if first_logger[key] == name else f"{short_name(name)}/{key}"

    scores = []
    for members in zip(*outcomes.values(), strict=True):
        values = {name: outcome.value for name, outcome in zip(outcomes, members, strict=True)}
        if applying:
            reward, failures = _weighted_sum({name: values[name] for name in applying}, weights)
        else:
            reward, failures = math.nan, [Failure(f"env.reward={','.join(outcomes)} returned None", _NONE_APPLIES)]
        parts = {short_name(name): value if isinstance(value, float) else None for name, value in values.items()}
        details, metrics = dict[str, Any](), dict[str, float]()
        for name, outcome in zip(outcomes, members, strict=True):
            details |= {logged_key(name, key): value for key, value in outcome.details.items()}
            metrics |= {logged_key(name, key): value for key, value in outcome.metrics.items()}
        scores.append(Score(reward, parts, failures, details, metrics))
    return scores


def _weighted_sum(
    values: Mapping[str, float | Failure | None], weights: Mapping[str, float]
) -> tuple[float, list[Failure]]:
    """One completion's reward and failures."""
    total, failures = 0.0, []
    for name, value in values.items():
        if isinstance(value, float):
            total += weights[name] * value
        else:
            failure = value or Failure("returned None", "None")
            failures.append(Failure(f"env.reward={name} {failure.cause}", f"{name} {failure.kind}", failure.traceback))
    if any(isinstance(value, Failure) for value in values.values()):
        return 0.0, failures
    if failures:
        return math.nan, failures
    if abs(total) > MAX_REWARD:
        return 0.0, [Failure(f"env.reward_weights make the reward {total:g}", "weights")]
    return total, []


def storable(value: Any) -> Any:
    """The value as strict JSON holds it. A long one becomes the start of its text."""
    value = redacted(value)  # before it is cut, which could leave half a secret
    text = json.dumps(
        value, ensure_ascii=False, skipkeys=True, default=lambda own: getattr(own, "tolist", own.__str__)()
    )
    if len(text) > MAX_STORED_CHARACTERS:
        return f"{value if isinstance(value, str) else text:.{MAX_STORED_CHARACTERS}}…"
    return json.loads(text, parse_constant=lambda _: None)
