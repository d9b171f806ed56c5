"""Requests to a judge, with retries, and telling an outage of the judge from a fault of one request.

When a request fails, the question is whether the judge answers others. If no other reply has come meanwhile, a control
request finds out: one that the judge has answered before.
"""

import base64
import os
import random
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import openai

from nemo_rl.base.image import Image
from nemo_rl.base.secrets import redacted, register_secret
from nemo_rl.base.streams import warn
from nemo_rl.envs.rewards.config import JudgeConfig
from nemo_rl.errors import UserError, first_line

FIRST_PAUSE_SECONDS = 0.5  # before a retry. It doubles each time
LONGEST_PAUSE_SECONDS = 8
_LONGEST_RETRY_AFTER_SECONDS = 60

_REJECTIONS = (400, 413, 422)  # the statuses that blame a request's content
_WRONG_SETTINGS = (401, 403, 404, 405, *_REJECTIONS)
# The values of `finish_reason` with which a server says that it broke off a reply for reasons of its own.
_BROKEN_OFF = ("abort", "aborted", "cancelled", "error", "timeout", "insufficient_system_resource")


class RequestFailed(Exception):
    """One request got no whole reply. `JudgeClient.ask` raises it only if the judge answers others."""

    def __init__(self, cause: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.status = status
        self.retry_after = retry_after


class Rejected(RequestFailed):
    """The server blames the request's content, so waiting would not help."""


class CutOff(Rejected):
    """The judge ran out of tokens. The reply of a reasoning judge is then often empty."""


class JudgeClient:
    """Asks the judge. Any thread may use it.

    Args:
        config: The `env.judge` section.
        control_message: A harmless message, for as long as the judge has answered none.

    Raises:
        UserError: The variable that should have the key is not set.
    """

    def __init__(self, config: JudgeConfig, control_message: str) -> None:
        self._config = config
        self._control_message = control_message
        self._key = _api_key(config)
        self._headers = _headers(config, self._key)
        is_on_this_machine = urlsplit(str(config.base_url)).hostname in ("localhost", "127.0.0.1", "::1")
        self._client = openai.OpenAI(
            base_url=config.base_url,
            api_key=self._key or "EMPTY",
            timeout=config.timeout_seconds,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False) if is_on_this_machine else None,  # no HTTP_PROXY
        )
        self._lock = threading.Lock()
        self.longest_answered = 0  # of the messages, in characters
        self._replies = 0
        self._down_since: float | None = None
        self._stopped = threading.Event()
        self._stop_error: Exception = InterruptedError("the rewards are closed")

    def close(self) -> None:
        self._stopped.set()
        self._client.close()

    def ask(self, message: str, images: Mapping[str, Image] = {}) -> str:
        """Return the judge's reply. It waits through an outage. `images` are by their labels in the message.

        Raises:
            RequestFailed: The judge answers others, but rejects this message or keeps failing on it.
            UserError: The judge has answered nothing for `max_outage_seconds`, or the settings are wrong.
        """
        failures_while_up = 0  # only these count against the message
        pause = FIRST_PAUSE_SECONDS
        while True:
            try:
                return self._request(message, images)
            except RequestFailed as failure:
                if self._is_up_after(failure, pause):
                    failures_while_up += 1
                else:
                    failures_while_up = 0
                # Even a rejection is retried once, because it may have come at the end of an outage.
                max_retries = 1 if isinstance(failure, Rejected) else self._config.max_retries
                if failures_while_up > max_retries:
                    raise
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _is_up_after(self, failure: RequestFailed, pause: float) -> bool:
        """Wait until a failed request may be retried, and return whether the judge answers other requests."""
        replies_before = self._replies
        # A rejection needs no pause, unless the judge turns out to reject everything.
        if isinstance(failure, Rejected) and self._answers_control():
            return True
        # The jitter keeps the threads from retrying together. It must not draw on the seeded generator.
        self._stopped.wait(max(pause * random.SystemRandom().uniform(0.5, 1), failure.retry_after))
        if isinstance(failure, Rejected):
            return False
        return self._replies > replies_before or self._answers_control()

    def _answers_control(self) -> bool:
        """Send the control request. If the judge has been down for too long, stop all requests."""
        try:
            self._request(self._control_message)
        except RequestFailed as failure:
            self._note_outage(failure)
            return False
        return True

    def _note_outage(self, failure: RequestFailed) -> None:
        config = self._config
        judge = f"The judge {config.model} at {config.base_url}"
        with self._lock:
            is_new = self._down_since is None
            self._down_since = self._down_since or time.monotonic()
            if not self._replies and failure.status in _WRONG_SETTINGS:
                self._stop_error = UserError(
                    f"{judge} refuses every request ({failure}). Check env.judge.base_url, which often ends in /v1, "
                    "env.judge.model, and env.judge.api_key_variable, which names the variable that has the key."
                )
            elif not self._replies and isinstance(failure, CutOff):
                self._stop_error = UserError(
                    f"{judge} runs out of tokens even for a short question ({failure}). Raise its limit, such as "
                    "max_tokens in env.judge.extra_body, or have it reason less."
                )
            elif time.monotonic() - self._down_since >= config.max_outage_seconds:
                self._stop_error = UserError(
                    f"{judge} has not answered for env.judge.max_outage_seconds={config.max_outage_seconds:g} "
                    f"({failure}). No completion was scored for that. When the judge is back, run the same command "
                    "again: a training run resumes from its last saved step."
                )
            else:
                if is_new and not self._stopped.is_set():
                    warn(f"{judge} does not answer ({failure}). Retrying for up to {config.max_outage_seconds:g} s.")
                return
            self._stopped.set()
        raise self._stop_error

    def _request(self, message: str, images: Mapping[str, Image] = {}) -> str:
        if self._stopped.is_set():
            raise self._stop_error
        config = self._config
        try:
            response = self._client.chat.completions.create(
                model=str(config.model),
                messages=[{"role": "user", "content": _content(message, images)}],
                temperature=openai.omit if config.temperature is None else config.temperature,
                extra_body=config.extra_body,
                extra_headers=self._headers,
            )
        except openai.APIStatusError as error:
            cause = f"HTTP {error.status_code}: {_printable(error.response.text)}"
            kind = Rejected if error.status_code in _REJECTIONS else RequestFailed
            raise kind(cause, error.status_code, _retry_after(error.response.headers)) from None
        except (openai.OpenAIError, ValueError) as error:  # the latter for a body that is not JSON
            raise RequestFailed(_printable(first_line(error))) from None
        reply = _whole_reply(response)
        with self._lock:
            self._replies += 1
            self.longest_answered = max(self.longest_answered, len(message))
            self._down_since = None
            if self._replies == 1 or len(message) < len(self._control_message):
                self._control_message = message
        return reply


def _content(message: str, images: Mapping[str, Image]) -> Any:
    """The message alone, or a list of parts in which each image follows its label, and the message comes last."""
    parts: list[dict[str, Any]] = []
    for label, image in images.items():
        parts += [{"type": "text", "text": label}, {"type": "image_url", "image_url": {"url": _data_url(image)}}]
    return [*parts, {"type": "text", "text": message}] if parts else message


@lru_cache(maxsize=16)  # the completions of a group have the same images
def _data_url(image: Image) -> str:
    """The pixels that the policy saw. The file itself may be turned by its metadata, which may also tell a location."""
    return f"data:image/png;base64,{base64.b64encode(Image.from_pil(image.open(), 'An image').read()).decode()}"


def _whole_reply(response: Any) -> str:
    """Return the text of a response with status 200. Raises `RequestFailed` if it is unfinished or empty."""
    try:
        choice = response.choices[0]
        text = redacted((choice.message.content or choice.message.refusal or "").strip())
    except (AttributeError, IndexError, KeyError, TypeError):  # such as a proxy's error page
        raise RequestFailed(f"no chat completion: {_printable(str(response))}") from None
    if choice.finish_reason in ("length", "model_length"):
        raise CutOff(f"the reply was cut off at the judge's token limit: {text[-200:]!r}")
    if choice.finish_reason == "content_filter":
        raise Rejected("the server's content filter stopped the reply")
    if choice.finish_reason in _BROKEN_OFF:
        raise RequestFailed(f"the server broke off the reply, with finish_reason {choice.finish_reason}")
    if not text:
        raise RequestFailed("the reply is empty")
    return text


def _printable(text: str) -> str:
    return " ".join(redacted(text).split())[:300]


def _api_key(config: JudgeConfig) -> str | None:
    """Return the key, which is a secret from now on."""
    variable = config.key_variable
    if variable is None:
        return None
    register_secret(variable)
    key = os.environ.get(variable, "").strip()
    if not key:
        raise UserError(
            "The variable for the judge's key is not set. env.judge.api_key_variable takes the name of an environment "
            "variable, and not the key itself. For api.openai.com, its default is OPENAI_API_KEY."
        )
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The variable {variable} has characters that no key has. Set it to the judge's key alone.")
    return key


def _headers(config: JudgeConfig, key: str | None) -> dict[str, Any]:
    """Return the headers that undo what the client takes from OpenAI's variables, unless the judge is at OpenAI."""
    if config.is_at_openai:
        return {}
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
    omitted = [name for name in (*custom, "OpenAI-Organization", "OpenAI-Project") if name.lower() != "authorization"]
    return {**dict.fromkeys(filter(None, omitted), openai.omit), "Authorization": f"Bearer {key or 'EMPTY'}"}


def _retry_after(headers: Any) -> float:
    with suppress(ValueError):
        return min(_LONGEST_RETRY_AFTER_SECONDS, float(headers.get("retry-after", 0)))
    return 0
