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

from nemo_rl.errors import first_line
from nemo_rl.rewards.config import short_name

MAX_REWARD = 1e30  # so that weighted sums of them fit float32
MAX_STORED_CHARACTERS = 10_000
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
        text = "".join(trace.format())[-MAX_STORED_CHARACTERS:]
        return cls(f"raised {first_line(error):.300}", type(error).__name__ + line, text)


@dataclass(frozen=True)
class Outcome:
    """What one function made of one completion."""

    value: float | Failure | None
    details: Mapping[str, Any] = field(default_factory=dict)  # from `log_extra`
    metrics: Mapping[str, float] = field(default_factory=dict)  # from `log_metric`


@dataclass(frozen=True)
class Score:
    """What all functions made of one completion."""

    reward: float = math.nan  # NaN if scoring failed
    parts: Mapping[str, float | None] = field(default_factory=dict)  # by function, before its weight
    failures: Sequence[Failure] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)


def combine(outcomes: Mapping[str, Sequence[Outcome]], weights: Mapping[str, float]) -> list[Score]:
    """A function that gives a whole group None does not apply to its prompt. Any other None is a failure."""
    applying = [name for name, own in outcomes.items() if any(outcome.value is not None for outcome in own)]
    scores, first = [], dict[str, str]()
    for name, own in outcomes.items():
        first = {key: name for outcome in own for key in (*outcome.details, *outcome.metrics)} | first

    def own_key(name: str, key: str) -> str:
        return key if first[key] == name else f"{short_name(name)}/{key}"

    for members in zip(*outcomes.values(), strict=True):
        values = {name: outcome.value for name, outcome in zip(outcomes, members, strict=True)}
        numbers = {name: value for name, value in values.items() if isinstance(value, float)}
        failures = [
            Failure(f"env.reward={name} {failure.cause}", f"{name} {failure.kind}", failure.traceback)
            for name in applying or outcomes
            if name not in numbers and isinstance(failure := values[name] or Failure("returned None", "None"), Failure)
        ]
        reward = math.nan if failures else sum(weights[name] * value for name, value in numbers.items())
        if abs(reward) > MAX_REWARD:
            reward, failures = math.nan, [Failure(f"env.reward_weights make the reward {reward:g}", "weights")]
        parts = {short_name(name): numbers.get(name) for name in outcomes}
        details, metrics = dict[str, Any](), dict[str, float]()
        for name, outcome in zip(outcomes, members, strict=True):
            details |= {own_key(name, key): value for key, value in outcome.details.items()}
            metrics |= {own_key(name, key): value for key, value in outcome.metrics.items()}
        scores.append(Score(reward, parts, failures, details, metrics))
    return scores


def storable(value: Any) -> Any:
    """The value as strict JSON holds it. A long one becomes the start of its text."""
    text = json.dumps(
        value, ensure_ascii=False, skipkeys=True, default=lambda own: getattr(own, "tolist", own.__str__)()
    )
    if len(text) > MAX_STORED_CHARACTERS:
        return f"{value if isinstance(value, str) else text:.{MAX_STORED_CHARACTERS}}…"
    return json.loads(text, parse_constant=lambda _: None)
