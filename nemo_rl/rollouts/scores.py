"""The input and the result of scoring a group of completions. `envs/rewards/` turns a `Call` into `Score`s."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nemo_rl.base.failure import Failure
from nemo_rl.base.image import Image
from nemo_rl.base.secrets import redacted
from nemo_rl.chat.image_views import find_images

MAX_REWARD = 1e30  # so that weighted sums of rewards fit float32
MAX_STORED_CHARACTERS = 10_000
NO_FUNCTION_APPLIES = "no function applies"  # a value of `Failure.kind`

type Prompt = str | list[dict[str, Any]]  # text, or chat messages


class LeftOut(Failure):
    """A failure that the policy cannot have caused. Its completion is left out, instead of getting a low reward."""


@dataclass(frozen=True)
class Call:
    """The completions of one prompt, with everything that a reward function may ask for."""

    prompt: Prompt
    answer: str | None  # the gold answer
    columns: Mapping[str, Any]  # the prompt's row of the data
    texts: Sequence[str]  # one for each completion; of an episode with several turns, the last turn
    tokens: Sequence[Sequence[int]]  # each completion's sampled token ids
    seed: int = 0
    opened: str = ""  # the tag, such as <think>, if the prompt ends inside a reasoning block
    trainer_state: Mapping[str, Any] = field(default_factory=dict)
    # For episodes with several turns: each episode's prompt, and all messages after the prompt.
    dialogues: Sequence[tuple[Prompt, list[dict[str, Any]]]] = ()
    cut_off: Sequence[bool] = ()  # for each text, whether a length limit has ended it
    prompt_images: Sequence[Sequence[Image]] = ()  # for each completion. A prompt that is plain text cannot hold them
    # For each dialogue, which of its messages are the model's turns. Without it, every assistant message is one.
    turn_positions: Sequence[Sequence[int]] = ()
    is_made_up: bool = False  # whether a dry run has written the completions, each as a single turn

    @property
    def images(self) -> list[Image]:
        """The images in the row, the prompt and the dialogues."""
        return find_images([self.columns, self.prompt, self.dialogues])

    def model_turns(self, index: int) -> list[dict[str, Any]]:
        """The model's message in each turn of the completion at `index`."""
        if not self.dialogues:
            return [{"role": "assistant", "content": self.texts[index]}]
        _, messages = self.dialogues[index]
        if self.turn_positions:
            return [messages[position] for position in self.turn_positions[index]]
        return [message for message in messages if message["role"] == "assistant"]

    def only(self, index: int) -> Self:
        """Return the call for the completion at `index` alone."""
        selected = slice(index, index + 1)
        return replace(
            self,
            texts=self.texts[selected],
            tokens=self.tokens[selected],
            dialogues=self.dialogues[selected],
            cut_off=self.cut_off[selected],
            prompt_images=self.prompt_images[selected],
            turn_positions=self.turn_positions[selected],
            seed=self.seed + index,
        )

    def with_empty_completion(self) -> Self:
        """Return a call for the same prompt, with a single completion that has no text."""
        dialogues = [(prompt, [{"role": "assistant", "content": ""}]) for prompt, _ in self.dialogues[:1]]
        return replace(
            self, texts=[""], tokens=[self.tokens[0][-1:]], dialogues=dialogues, cut_off=(), turn_positions=()
        )


@dataclass(frozen=True)
class Score:
    """One completion's reward, combined from all reward functions."""

    # NaN leaves the completion out of training. After a failure it is 0, or lower if the group has a lower reward.
    reward: float = math.nan
    parts: Mapping[str, float | None] = field(default_factory=dict)  # each function's unweighted value, by name
    failures: Sequence[Failure] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # what the functions gave `log_extra`
    metrics: Mapping[str, float] = field(default_factory=dict)  # from `log_metric`, and from dicts with a reward
    weights: Mapping[str, float] = field(default_factory=dict)  # of the parts whose weight in `reward` is not 1
    # The part of `reward` that was given turn by turn, weighted, in the order of the turns. Empty if none was.
    turn_rewards: Sequence[float] = ()
    turn_parts: Mapping[str, Sequence[float]] = field(default_factory=dict)  # the parts that came as lists, unweighted

    @property
    def first_part(self) -> float:
        """The first function's value, whose mean is the accuracy. A failure counts as 0, and None as NaN."""
        if self.failures and not math.isnan(self.reward):
            return 0.0
        value = next(iter(self.parts.values()), None)
        return math.nan if value is None else value

    @property
    def is_left_out_unscored(self) -> bool:
        """Whether the first function's value is missing through no fault of the policy, as when a judge fails."""
        return math.isnan(self.first_part) and any(isinstance(failure, LeftOut) for failure in self.failures)

    @property
    def no_function_applies(self) -> bool:
        """Whether every reward function returned None for this prompt."""
        return any(failure.kind == NO_FUNCTION_APPLIES for failure in self.failures)


def storable(value: Any) -> Any:
    """Convert a user's value to strict JSON data, with secrets redacted. A long value becomes the start of its text."""
    value = redacted(value)  # before it is cut, which could leave half a secret
    text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=_to_json_data)
    if len(text) > MAX_STORED_CHARACTERS:
        whole = value if isinstance(value, str) else text
        return f"{whole[:MAX_STORED_CHARACTERS]}…"
    return json.loads(text, parse_constant=lambda _: None)  # NaN and infinities become null


def _to_json_data(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
