"""The reward `judge`: the score that a model behind an OpenAI-style endpoint gives a completion, from 0 to 1.

What the policy can cause, such as a text that the judge rejects, is a failure, and gets the lowest reward. What it
cannot cause leaves the completion out.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from nemo_rl.base import checksums
from nemo_rl.base.failure import Failure
from nemo_rl.chat.image_views import images_as_text, prompt_with_images
from nemo_rl.envs.rewards.config import JudgeConfig
from nemo_rl.envs.rewards.functions import Outcome
from nemo_rl.envs.rewards.judge_client import JudgeClient, Rejected, RequestFailed
from nemo_rl.envs.rewards.judge_prompt import JudgeMessage, JudgePrompt, conversation_text
from nemo_rl.envs.rewards.judge_reply import Unreadable, read_score
from nemo_rl.envs.rewards.threads import BoundedThreads, finished
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call, LeftOut, storable

DETAIL = "judge_reply"  # the key of a sample's details that has the judge's reply
_READ_ATTEMPTS = 2  # even at temperature 0, a server's replies vary

type _MessageFor = Callable[[str], JudgeMessage]  # makes a row's message for a completion


class JudgeReward:
    """Scores each completion with one request. Call `close` when done.

    Args:
        config: The `env.judge` section.
        columns: The names of the data's columns.
        threads: Bounds how many requests are open at once.

    Raises:
        UserError: The prompt or the key cannot be used.
    """

    def __init__(self, config: JudgeConfig, columns: Sequence[str], threads: BoundedThreads) -> None:
        if config.missing_keys:
            raise UserError(f"env.reward=judge needs env.judge.{' and env.judge.'.join(config.missing_keys)}.")
        self._config = config
        self._threads = threads
        self._prompt = JudgePrompt.of(config)
        self._prompt.check_columns(columns)
        control_message = self._prompt.fill("What is 1 + 1?", "2", dict.fromkeys(columns, ""), "2")
        self._client = JudgeClient(config, control_message)

    def digests(self) -> dict[str, str]:
        """Return a digest of the prompt's file, if it has one, so that a resumed run notices an edit."""
        if self._prompt.template == self._config.prompt:
            return {}
        return {str(self._config.prompt): checksums.of_bytes(str(self._prompt.template).encode())[:16]}

    def submit(self, call: Call) -> list[Future[Outcome]]:
        """Start to score each completion. A future raises UserError if the judge stays down."""
        if missing := self._prompt.missing_field(call.columns, call.answer):
            failure = LeftOut(f"got a row with no value for {{{missing}}} in env.judge.prompt", "missing value")
            return [finished(Outcome(failure)) for _ in call.texts]
        pairs: Sequence[tuple[Any, Any]] = call.dialogues
        if not pairs:
            pairs = [(call.prompt, call.opened + text) for text in call.texts]
        return [
            self._threads.submit(partial(self._score, call, prompt_with_images(prompt, images), completion))
            for (prompt, completion), images in zip(pairs, call.prompt_images or [()] * len(pairs), strict=True)
        ]

    def close(self) -> None:
        self._client.close()

    def _score(self, call: Call, prompt: Any, completion: Any) -> Outcome:
        message_for = partial(self._prompt.message, prompt, columns=call.columns, answer=call.answer)
        text_only = images_as_text(completion, lambda image: "")
        try:
            outcome = self._judge(message_for(completion), _quotable_text(text_only))
            if isinstance(outcome.value, Failure) and isinstance(self._judge(message_for(""), "").value, Failure):
                # The judge makes no sense whatever the completion is.
                return Outcome(LeftOut(outcome.value.cause, outcome.value.kind), outcome.details)
            return outcome
        except RequestFailed as failure:
            if self._is_due_to_completion(failure, conversation_text(text_only), message_for):
                return Outcome(Failure(f"could not judge the completion, which was rejected ({failure})", "rejected"))
            return Outcome(LeftOut(f"got no reply, so the completion is left out ({failure})", "no reply"))

    def _judge(self, message: JudgeMessage, completion: str) -> Outcome:
        lowest, highest = self._config.min_score, self._config.max_score
        for _ in range(_READ_ATTEMPTS):
            reply = self._ask(message)
            details = {DETAIL: storable(reply)}
            try:
                score = read_score(reply, completion, lowest, highest)
            except Unreadable as error:
                failure = Failure(f"got a reply that {error}: {reply[-200:]!r}", f"reply {error}")
            else:
                return Outcome((score - lowest) / (highest - lowest), details)
        return Outcome(failure, details)

    def _is_due_to_completion(self, failure: RequestFailed, completion: str, message_for: _MessageFor) -> bool:
        """Whether the policy is to blame. It is not if the row fails with an empty completion too."""
        is_rejected = isinstance(failure, Rejected) or self._is_too_long(failure, completion, message_for)
        return is_rejected and self._is_answered(message_for(""))

    def _is_too_long(self, failure: RequestFailed, completion: str, message_for: _MessageFor) -> bool:
        """Whether a status of 500 is due to the text's length, which some servers report in this way."""
        if failure.status != 500 or len(message_for(completion).text) <= self._client.longest_answered:
            return False
        # Written backwards, the completion is a different text of the same length.
        other_text = completion[::-1]
        return not self._is_answered(message_for(other_text))

    def _ask(self, message: JudgeMessage) -> str:
        return self._client.ask(message.text, message.images if self._config.send_images else {})

    def _is_answered(self, message: JudgeMessage) -> bool:
        try:
            self._ask(message)
        except RequestFailed:
            return False
        return True


def _quotable_text(completion: Any) -> str:
    """Return what the judge could quote. It may quote a message of an episode as JSON or as plain text."""
    if isinstance(completion, str):
        return completion
    return "\n".join([conversation_text(completion), *(str(message.get("content") or "") for message in completion)])
