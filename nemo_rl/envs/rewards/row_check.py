"""Refusing, before training, a row that the reward `code` or `judge` could not score."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.names import CODE, JUDGE
from nemo_rl.envs.rewards.judge_prompt import JudgePrompt
from nemo_rl.errors import UserError


@dataclass(frozen=True)
class RowCheck:
    """A callable for the data's converter. It can be pickled, and its repr has all that its result depends on."""

    tests_key: str | None
    judge_prompt: JudgePrompt | None

    @classmethod
    def of(cls, env: EnvConfig) -> Self | None:
        """Return the check for these rewards, or None if they need none. Raises UserError for a bad judge's prompt."""
        tests_key = env.code.tests_key if CODE in env.functions else None
        judge_prompt = JudgePrompt.of(env.judge) if JUDGE in env.functions else None
        if judge_prompt and not judge_prompt.row_fields:
            judge_prompt = None
        return cls(tests_key, judge_prompt) if tests_key or judge_prompt else None

    def __call__(self, origin: str, columns: Mapping[str, Any], answer: str | None) -> None:
        """Raise UserError if the row at `origin` cannot be scored."""
        if self.tests_key:
            from nemo_rl.envs.rewards.code_syntax import UnusableTests
            from nemo_rl.envs.rewards.code_tests import plan_tests

            try:
                plan_tests(columns, self.tests_key)
            except UnusableTests as error:
                raise UserError(f"{origin} {error}, or remove the row.") from None
        if self.judge_prompt and (name := self.judge_prompt.missing_field(columns, answer)):
            raise UserError(
                f"{origin} has no value for {{{name}}} in env.judge.prompt; its columns are {', '.join(columns)}. "
                f"Fill the row, correct the placeholder, or write {{{{{name}}}}} for the text {{{name}}}."
            )
