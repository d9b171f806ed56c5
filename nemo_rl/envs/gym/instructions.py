"""What the model is told about a game. It comes from the docstring of the game's class.

Gymnasium's own games, and most others, have Markdown docstrings with headings such as `## Action Space`.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import gymnasium

_HEADING = re.compile(r"^ *#{2,3} +(.+)$", re.MULTILINE)
# A line such as "- 0: Move left", or the first two cells of a table's row.
_LISTED_ACTION = re.compile(r"^ *[-*|]? *`?(-?\d{1,9})`? *[:|] *([^|\n]+)", re.MULTILINE)
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()]*\)|</?a\b[^<>]*>")
_NOT_FOR_A_PLAYER = re.compile(r'href="#\w*ref|```|!\[|\bassets\b|^See `')  # citations, code, pictures and credits
_SENTENCE_END = re.compile(r"(?<=\.)(?=\s)")
_ABOUT_INFO = re.compile(r"`info\b")  # which the model never sees
# In characters. Each part of the docstring is cut at a paragraph's end, if it has one in time.
_MAX_INTRODUCTION = 3000
_MAX_DESCRIPTION = 500
_MAX_SECTION = 1200
# Gymnasium's docstrings do not say what the signs in its text renderings mean.
_LEGENDS = {
    "FrozenLakeEnv": "S is the start, F is safe ice, H is a hole and G is the goal. You are at the brackets.",
    "CliffWalkingEnv": "You are at x. T is the goal, C is the cliff and o is safe ground.",
    "TaxiEnv": (
        "The taxi is on yellow, or on green once it has the passenger. The waiting passenger is blue, and the "
        "destination is magenta. The taxi can cross : but not |."
    ),
}


class Manual:
    """The documentation of a game."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._env = env
        classes = [kind for kind in type(env.unwrapped).__mro__ if issubclass(kind, gymnasium.Env)][:-1]
        self._class = next((kind for kind in classes if kind.__doc__), None)
        docstring = inspect.cleandoc(self._class.__doc__ or "") if self._class else ""
        self._introduction, *rest = _HEADING.split(docstring)
        self._sections = {title.strip().lower(): text for title, text in zip(rest[::2], rest[1::2], strict=True)}
        # The docstring knows nothing of a wrapper that has changed a space.
        for title, space in (("action space", "action_space"), ("observation space", "observation_space")):
            if getattr(env, space, None) != getattr(env.unwrapped, space, None):
                self._sections.pop(title, None)

    @property
    def exists(self) -> bool:
        return self._class is not None

    @property
    def action_names(self) -> dict[int, str]:
        """The names of a discrete space's actions, as far as the docstring lists them."""
        text = self._sections.get("action space", "") if self._sections else self._introduction
        listed = _LISTED_ACTION.findall(text)
        names = {int(number): name.strip() for number, name in listed}
        return names if len(names) == len(listed) else {}  # a number that is listed twice is in two different lists

    def description(self, settings: Mapping[str, Any], shows_observation: bool, shows_text_rendering: bool) -> str:
        """Describe the game, its actions and its rewards. `settings` are the arguments that it was made with."""
        sections = self._sections
        introduction = _shortened(self._introduction, _MAX_INTRODUCTION)
        details = _shortened(sections.get("description", ""), _MAX_DESCRIPTION if introduction else _MAX_SECTION)
        # Switches, such as is_slippery, change what the docstring says. Other settings might give the solution away.
        switches = ", ".join(f"{name}={value}" for name, value in settings.items() if isinstance(value, bool))
        observation = sections.get("observation space", "") if shows_observation else ""
        legend = _LEGENDS.get(self._class.__name__, "") if self._class and shows_text_rendering else ""
        titled = {
            "Settings": switches,
            "Observations": legend or _shortened(observation, _MAX_SECTION),
            "Rewards": _shortened(sections.get("rewards") or sections.get("reward", ""), _MAX_SECTION),
            "Actions": self.action_meanings if "action space" in sections else "",  # or else the introduction has them
        }
        parts = [introduction, details, *(f"{title}:\n{text}" for title, text in titled.items() if text)]
        return "\n\n".join(["You are playing a game, one action at a time.", *filter(None, parts)])

    @property
    def action_meanings(self) -> str:
        """What the actions do, as far as the docstring says."""
        section, space = self._sections.get("action space", ""), self._env.action_space
        names = self.action_names
        if isinstance(space, gymnasium.spaces.Discrete) and len(names) == space.n:
            return "\n".join(f"{number}: {name}" for number, name in names.items())
        return _shortened(section, _MAX_SECTION)


def _shortened(text: str, max_characters: int) -> str:
    """The first paragraphs that a player needs, without links and without the padding of tables."""
    kept: list[str] = []
    for paragraph in re.split(r"\n\s*\n", text.strip("\n")):
        sentences = _SENTENCE_END.split(inspect.cleandoc("\n" + paragraph))
        paragraph = "".join(sentence for sentence in sentences if not _ABOUT_INFO.search(sentence)).strip()
        if not paragraph or _NOT_FOR_A_PLAYER.search(paragraph):
            continue
        paragraph = _LINK.sub(lambda link: link[1] or "", paragraph)
        if paragraph.startswith("|"):
            paragraph = re.sub(r"([ -])\1+", r"\1", paragraph)
        if kept and sum(map(len, kept)) + len(paragraph) > max_characters:
            break
        kept.append(paragraph[:_MAX_INTRODUCTION])
    return "\n\n".join(kept)
