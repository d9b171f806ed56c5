"""Rewriting a message's `policy.` keys as `teacher.` keys, for callers that do not use `PolicyConfig.section` yet."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.errors import UserError
from nemo_rl.policy.config import TeacherConfig as TeacherConfig


def teachers_keys(message: str) -> str:
    """The code that a teacher shares with the policy names the policy's keys."""
    return re.sub(rf"policy\.(?={'|'.join(TeacherConfig.model_fields)})", "teacher.", message)


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.args = (teachers_keys(str(error)),)
        raise
