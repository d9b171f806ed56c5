"""The settings of the built-in rewards `code` and `judge`: the sections `env.code` and `env.judge`."""

from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nemo_rl.base.section import Section

# The keys of `env.judge` that say how to reach the judge, and do not change a score. A resumed run may change them.
JUDGE_CONNECTION_KEYS = (
    *("base_url", "api_key_variable", "max_concurrent_requests"),
    *("timeout_seconds", "max_retries", "max_outage_seconds"),
)


class CodeConfig(Section):
    """The `env.code` section."""

    tests_key: str = Field("tests", min_length=1)
    """The column that has a row's tests: a text of assertions, or a list of such texts."""

    timeout_seconds: float = Field(10, ge=0.001)
    """How long, in seconds, one program and its tests may compute or sleep. Time in which they wait for a busy core
    does not count. `env.timeout_seconds` does not apply to this reward.
    """

    memory_mb: int = Field(1024, ge=64)
    """The most memory, in MB, of all of a program's processes together, and the most address space of each."""

    max_processes: NonNegativeInt = 32
    """How many further processes a program may start, in all."""

    files_mb: PositiveInt = 64
    """The size, in MB, of the only folder that a program can write to. The folder is kept in memory."""

    max_output_bytes: NonNegativeInt = 1_000_000
    """How much a program may print."""


class JudgeConfig(Section):
    """The `env.judge` section."""

    base_url: str | None = None
    """The address of the judge's OpenAI-style endpoint, such as `http://localhost:8000/v1`. The reward `judge` needs
    it.
    """

    model: str | None = Field(None, min_length=1)
    """The name of the judge at that endpoint. The reward `judge` needs it."""

    prompt: str | None = Field(None, min_length=1)
    """What the judge is asked: a text with `{completion}` in it, or the path of a file with such a text. It may also
    have `{prompt}`, `{answer}` and any column's name in braces. Null means a prompt that asks how correct and helpful
    the completion is, and shows the row's answer if it has one.
    """

    send_images: bool = True
    """Whether the judge is sent the images of the prompt and of the episode. Set it to false for a judge that reads
    only text, which then sees a note such as `[image 1]` in each image's place.
    """

    min_score: float = 0
    """The judge's lowest score, which becomes the reward 0."""

    max_score: float = 1
    """The judge's highest score, which becomes the reward 1."""

    temperature: NonNegativeFloat | None = 0
    """The judge's sampling temperature. With null, none is sent, as some reasoning models require."""

    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields of each request, such as `max_tokens` or `reasoning_effort`."""

    api_key_variable: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The name of the environment variable that has the endpoint's key. With null, no key is sent, except that
    `https://api.openai.com` gets `OPENAI_API_KEY`.
    """

    max_concurrent_requests: PositiveInt = 16
    """The most requests that the whole job has open at the endpoint. If sets that share it differ, the lowest holds."""

    timeout_seconds: PositiveFloat = 120
    """How long, in seconds, to wait for one reply. `env.timeout_seconds` does not apply to this reward."""

    max_retries: NonNegativeInt = 4
    """How often a request is repeated if it fails while the judge answers others. Its completion is then left out."""

    max_outage_seconds: NonNegativeFloat = 120
    """How long, in seconds, to keep trying while the judge answers nothing. The run then saves and stops."""

    @property
    def missing_keys(self) -> list[str]:
        """The keys that are unset, although the reward `judge` needs them."""
        return [key for key in ("base_url", "model") if getattr(self, key) is None]

    @property
    def is_at_openai(self) -> bool:
        address = urlsplit(str(self.base_url))
        return (address.scheme, address.hostname) == ("https", "api.openai.com")

    @property
    def key_variable(self) -> str | None:
        """The environment variable whose value is sent as the key, if any is."""
        return self.api_key_variable or ("OPENAI_API_KEY" if self.is_at_openai else None)

    @field_validator("base_url")
    @classmethod
    def _check_address(cls, base_url: str | None) -> str | None:
        if base_url is not None:
            parts = urlsplit(base_url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("give an address such as http://localhost:8000/v1")
            if "@" in parts.netloc or parts.query:
                raise ValueError("the address is stored with the run, so give a key through api_key_variable instead")
            if parts.path.rstrip("/").endswith("/chat/completions"):
                raise ValueError("leave out /chat/completions, which is added to the address")
        return base_url

    @field_validator("extra_body")
    @classmethod
    def _check_extra_body(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(fields.keys() & {"model", "messages", "stream", "api_key"}):
            raise ValueError(f"{taken[0]} cannot be set here")
        return fields

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_score >= self.max_score:
            raise ValueError("min_score must be below max_score")
        return self
