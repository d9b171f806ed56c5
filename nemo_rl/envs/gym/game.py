"""Making, resetting and stepping the Gymnasium environment of `env.gym`, in the episode's process."""

import inspect
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from nemo_rl.base.failure import Failure
from nemo_rl.base.seeding import seed_global_generators
from nemo_rl.envs.content import Content, ContentReader, WrongResult, without_marks
from nemo_rl.envs.gym import observations
from nemo_rl.envs.gym.actions import ActionFormat, UnreadableAction, action_format
from nemo_rl.envs.gym.instructions import Manual
from nemo_rl.envs.gym.rules import Move, Rules
from nemo_rl.envs.reward_values import UnusableReward, read_reward
from nemo_rl.errors import UserError

# The random play that looks for the game's lowest reward ends at whichever of these limits comes first.
TRIAL_STEPS = 300
TRIAL_SECONDS = 10
_OTHER_SEEDS = range(1, 7)  # whose first observations are compared with that of seed 0
_RENDER_MODES = ("ansi", "rgb_array", None)
_TRIAL_READER = ContentReader(max_chars=100_000, takes_images=True)

type Env = gymnasium.Env[Any, Any]


@dataclass
class Game:
    """The game of one episode. Call `start`, then `act` for each action, and then `close`.

    Attributes:
        source: A registered id, or a class or function that makes the environment.
        settings: The value of `env.gym_kwargs`.
    """

    source: str | Callable[..., Any]
    settings: Mapping[str, Any]
    _table: "_Table | None" = None

    def __post_init__(self) -> None:
        # Import the game's module once, so that no episode has to. If that fails, `describe` says why.
        with suppress(Exception):
            if isinstance(self.source, str):
                load_env_creator(str(gymnasium.spec(self.source).entry_point))

    def describe(self) -> Rules:
        """Try the game out. Raises UserError if it cannot be played."""
        try:
            return self._find_rules()
        except UserError:
            raise
        except WrongResult as error:
            raise UserError(f"env.gym {error}.") from None
        except gymnasium.error.Error as error:  # an unknown id or a missing package, of which the message says enough
            raise UserError(f"env.gym cannot be made. {error}") from None
        except Exception as error:
            failure = Failure.of(error)
            raise UserError(
                f"env.gym {failure.cause}, before any episode. Check env.gym_kwargs.\n{failure.traceback}".rstrip()
            ) from None

    def start(self, rules: Rules, seed: int, options: dict[str, Any] | None, reader: ContentReader) -> Content:
        """Make and reset the environment. Return the first observation."""
        with warnings.catch_warnings(action="ignore"):  # `describe` has shown them once
            env = self._make(rules.render_mode, seed)
            self._table = _Table(env, _action_format_of(env), rules.render_mode, rules.usual_colour)
            return self._table.shown(_reset(env, seed, options), reader)

    def act(self, text: str, reader: ContentReader) -> Move:
        """Take the action in the text of a turn, if it can be read."""
        table = self._table
        assert table is not None
        try:
            action = table.actions.read(text)
        except UnreadableAction as error:
            return Move.unreadable(str(error), table.actions.instruction)
        observation, reward, terminated, truncated = _step(table.env, action)
        reply = Content("") if terminated or truncated else table.shown(observation, reader)
        return Move(reply, reward, terminated, truncated)

    def close(self) -> None:
        if self._table:
            self._table.env.close()

    def _find_rules(self) -> Rules:
        render_mode = self._choose_render_mode()
        with closing(self._make(render_mode, seed=0)) as env:
            actions = _action_format_of(env)
            observation = _reset(env, seed=0)
            colours = observations.colours_in(_text_rendering(env)) if render_mode == "ansi" else set()
            usual_colour = min(colours) if len(colours) == 1 else ""
            first = _Table(env, actions, render_mode, usual_colour).shown(observation, _TRIAL_READER)
            manual = Manual(env)
            description = manual.description(
                self.settings, shows_observation=render_mode is None, shows_text_rendering=render_mode == "ansi"
            )
            action_meanings = manual.action_meanings
            found_warnings = tuple(_warnings(env, manual))
            lowest_reward = _lowest_reward(env)

        def first_observation(seed: int) -> Content:
            with warnings.catch_warnings(action="ignore"), closing(self._make(render_mode, seed)) as env:
                return _Table(env, actions, render_mode, usual_colour).shown(_reset(env, seed), _TRIAL_READER)

        about_colours = ""
        if usual_colour:
            about_colours = f"Brackets mark what is drawn {usual_colour}. "
        elif colours:
            about_colours = "The last lines say what is coloured. Rows and columns count every character, from 1. "
        return Rules(
            description=without_marks(description),
            action_meanings=without_marks(action_meanings),
            about_colours=about_colours,
            instruction=actions.instruction,
            render_mode=render_mode,
            usual_colour=usual_colour,
            first_observation=first.text,
            shows_images=bool(first.images),
            is_repeatable=first_observation(0) == first,
            start_varies=any(first_observation(seed) != first for seed in _OTHER_SEEDS),
            lowest_reward=lowest_reward,
            warnings=found_warnings,
        )

    def _choose_render_mode(self) -> str | None:
        """The user's choice, if any. Otherwise "ansi" if the game has that mode, unless its observations are text."""
        if "render_mode" in self.settings:
            render_mode: str | None = self.settings["render_mode"]
            if render_mode not in _RENDER_MODES:
                raise UserError(
                    f"env.gym_kwargs.render_mode={render_mode} cannot be shown to a model. Choose ansi, rgb_array, or "
                    "null for the observations themselves."
                )
            return render_mode
        with closing(self._make(None, seed=0)) as env:
            if env.render_mode in ("ansi", "rgb_array"):  # a factory has chosen it
                return env.render_mode
            if "ansi" not in env.metadata.get("render_modes", ()) or isinstance(_reset(env, seed=0), str):
                return None
            return "ansi"

    def _make(self, render_mode: str | None, seed: int) -> Env:
        seed_global_generators(seed)
        settings = deepcopy(dict(self.settings))
        if not isinstance(self.source, str):
            return _call_factory(self.source, settings, render_mode, seed)
        if render_mode:
            settings["render_mode"] = render_mode
        # Its checker refuses or warns of much that does no harm here, such as text outside the observation space.
        return gymnasium.make(self.source, disable_env_checker=settings.pop("disable_env_checker", True), **settings)


def _call_factory(factory: Callable[..., Any], settings: dict[str, Any], render_mode: str | None, seed: int) -> Env:
    """Call a class or function. Apply `render_mode` and `max_episode_steps` even if it has no such parameters."""
    parameters = inspect.signature(factory).parameters
    offered = {"seed": seed, "render_mode": render_mode}
    arguments = {name: value for name, value in offered.items() if value is not None and name in parameters} | settings
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in {"render_mode", "max_episode_steps"} - parameters.keys():
            arguments.pop(name, None)
    env = factory(**arguments)
    if not isinstance(env, gymnasium.Env):
        raise WrongResult(f"made a {type(env).__name__}, and must make a gymnasium.Env")
    if render_mode and env.render_mode != render_mode:
        env.unwrapped.render_mode = render_mode
    max_steps = settings.get("max_episode_steps")
    if max_steps not in (None, -1) and "max_episode_steps" not in parameters:  # -1 is no limit to gymnasium.make too
        env = gymnasium.wrappers.TimeLimit(env, settings["max_episode_steps"])
    return env


@dataclass(frozen=True)
class _Table:
    """An environment, with the way in which the model sees it and acts in it."""

    env: Env
    actions: ActionFormat
    render_mode: str | None
    usual_colour: str

    def shown(self, observation: Any, reader: ContentReader) -> Content:
        """What the model is shown of the present state."""
        if self.render_mode == "ansi":
            parts = [observations.without_escapes(_text_rendering(self.env), self.usual_colour)]
        elif self.render_mode == "rgb_array":
            frame = self.env.render()
            if frame is None:
                raise WrongResult("returned None from render, and not a frame")
            parts = [observations.picture(frame)]
        else:
            parts = observations.observation_parts(observation)
        content = reader.of_message("".join(parts) if all(isinstance(part, str) for part in parts) else parts)
        # Some chat templates refuse an empty message.
        return content if content and content.text.strip() else Content("(nothing)")


def _action_format_of(env: Env) -> ActionFormat:
    if not isinstance(getattr(env, "action_space", None), gymnasium.Space):
        raise UserError("env.gym has no action_space. For a game of text, set it to a gymnasium.spaces.Text.")
    return action_format(env.action_space, Manual(env).action_names)


def _warnings(env: Env, manual: Manual) -> Iterator[str]:
    """What the game's author has probably overlooked."""
    if not manual.exists:
        yield (
            "has no docstring, so the model is not told its aim or what its actions mean. Give the game's class a "
            "docstring, or give each row a prompt."
        )
    space = env.action_space
    if isinstance(space, gymnasium.spaces.Text) and space.character_set == gymnasium.spaces.Text(1).character_set:
        yield (
            "takes only letters and digits as an action, so a turn with a space or a full stop cannot be read. To "
            "allow these, give its Text space a charset, such as string.printable."
        )


def _text_rendering(env: Env) -> str:
    rendering: Any = env.render()
    text = rendering.getvalue() if hasattr(rendering, "getvalue") else rendering  # Gymnasium allows a StringIO
    if not isinstance(text, str):
        raise WrongResult(
            f"returned {text!r:.80} from render, and not text. To show the observations themselves, set "
            "env.gym_kwargs.render_mode=null"
        )
    return text


def _reset(env: Env, seed: int, options: dict[str, Any] | None = None) -> Any:
    try:
        result: Any = env.reset(seed=seed, options=options) if options else env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword argument" not in str(error):
            raise
        raise WrongResult(
            f"cannot be reset ({error}). Define reset(self, *, seed=None, options=None), and have it return "
            "(observation, info)"
        ) from None
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise WrongResult(f"returned {result!r:.80} from reset, and not (observation, info)")
    return result[0]


def _step(env: Env, action: Any) -> tuple[Any, float, bool, bool]:
    result: Any = env.step(action)
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise WrongResult(
            f"returned {result!r:.80} from step, and not (observation, reward, terminated, truncated, info)"
        )
    observation, reward, terminated, truncated, _ = result
    value = read_reward(reward, " as the reward of a step")
    if value.turns is not None:
        raise UnusableReward(f"returned {reward!r:.80} as the reward of a step, and not one number", "no number")
    return observation, value.total, bool(terminated), bool(truncated)


def _lowest_reward(env: Env) -> float:
    """Play at random, and return the lowest reward of a step, or 0 if that is lower. `env` has just been reset."""
    env.action_space.seed(0)
    deadline = time.monotonic() + TRIAL_SECONDS
    rewards = []
    failure = None
    for number in range(1, TRIAL_STEPS + 1):
        try:
            _, reward, terminated, truncated = _step(env, env.action_space.sample())
            rewards.append(reward)
        except WrongResult:
            raise
        except Exception as error:  # a game may well refuse a random action
            failure = error.failure if isinstance(error, UnusableReward) else Failure.of(error)
            terminated = truncated = True
        if time.monotonic() > deadline:
            break
        if terminated or truncated:
            _reset(env, seed=number)
    if failure and not rewards and not isinstance(env.action_space, gymnasium.spaces.Text):
        raise UserError(
            f"env.gym failed at every random action. It {failure.cause}. If it refuses illegal actions, have "
            f"step return a low reward for them instead.\n{failure.traceback}".rstrip()
        )
    return min([0.0, *rewards])
