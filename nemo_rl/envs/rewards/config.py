"""The settings of the built-in rewards `code` and `judge`: the sections `env.code` and `env.judge`."""

from nemo_rl.base.section import Section


class CodeConfig(Section):
    """The `env.code` section."""


class JudgeConfig(Section):
    """The `env.judge` section."""

    base_url: str | None = None
    """The address of the judge's OpenAI-style endpoint."""

    model: str | None = None
    """The name of the judge at that endpoint."""

    prompt: str | None = None
    """What the judge is asked."""

    @property
    def missing_keys(self) -> list[str]:
        """The keys that are unset, although the reward `judge` needs them."""
        return [key for key in ("base_url", "model") if getattr(self, key) is None]
