"""Composing a config with Hydra.

Later layers win: the defaults of the config classes, the algorithm's file in configs/, a recipe, the user's file or
dict, and the overrides of the command line.
"""

import io
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count, product
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from nemo_rl.base.secrets import with_secrets
from nemo_rl.base.section import as_yaml, dotted
from nemo_rl.checkpoint.migrations import migrated_config
from nemo_rl.config.limits import MAX_DEPTH, check_aliases, check_interpolations
from nemo_rl.config.set_lists import SetLists, name_sets
from nemo_rl.config.validation import RootConfig, keys, validate
from nemo_rl.data.sets import TRAIN, VALIDATION
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.folder import is_stored_config

# A config as Python programs give it: a dict of sections or dotted keys, a YAML file's path, or a list of "key=value".
type ConfigArgument = Mapping[str, Any] | str | os.PathLike[str] | Sequence[str] | None

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_WITHOUT_A_FILE = "without_a_file"  # Hydra's primary config for a kind that has no file in configs/
# Keys that every whole config of NVIDIA's NeMo RL has, and that we lack.
_NEMO_RL_KEYS = {
    *("policy.dtensor_cfg.enabled", "policy.make_sequence_length_divisible_by", "policy.logprob_batch_size"),
    *("policy.offload_optimizer_for_logprob", "logger.monitor_gpus", "logger.mlflow_enabled", "data.num_workers"),
}
_MAX_VALUES = 20_000  # in a config dict, where shared parts can expand hugely, as YAML aliases can
_SET_NAME = re.compile(r"(?<=^data\.train\.)[^.]+\.|(?<=^data\.validation\.)[^.]+\.")  # in data.train.NAME.key
_NUMERAL = re.compile(r"(?<=[=\[,])\s*([-+.\d][\w.+-]*)\s*(?=[,\]]|\Z)")


def compose[C: RootConfig](
    kind: type[C],
    overrides: Sequence[str] = (),
    config: str | Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] = {},
) -> C:
    """Layer a user's settings over the defaults of `kind`, and validate the result.

    Args:
        overrides: The command line's `key=value` items.
        config: The path of the user's YAML file, or a dict in its place.
        fixed: Values by dotted key, which are set last. `data.train` and `data.validation` may have a dict that gives
            keys to sets by their names, as `name_sets` describes.
    """
    if isinstance(config, Mapping) and (recipe := config.get("recipe")):
        overrides = [f"recipe={recipe if isinstance(recipe, str) else list(recipe)}", *overrides]
    defaults = validate(kind, {}).model_dump()
    text_keys = set(keys(kind, only_text=True))
    store = ConfigStore.instance()
    store.store("class_defaults", defaults)
    user_file = _read(config, defaults, text_keys) if config else OmegaConf.create()
    parsed = [_parse(override, text_keys) for override in overrides if override != "recipe=null"]
    for override in parsed:
        _check_has_effect(override, kind)
    set_lists = SetLists(user_file, parsed)
    store.store("user_file", user_file)
    store.store(_WITHOUT_A_FILE, {"defaults": ["class_defaults", "user_file", "_self_"]})
    arguments = [_for_hydra(override) for override in set_lists.other_overrides]
    with (
        _as_user_error("The config does not compose"),
        _apart_from_the_callers_hydra(),
        hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"),
    ):
        composed = hydra.compose(kind.defaults_file or _WITHOUT_A_FILE, arguments)
        set_lists.put_back(composed)
        for key, value in fixed.items():
            _set_fixed(composed, key, value)
        check_interpolations(OmegaConf.to_container(composed))
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return validate(kind, with_secrets(values))


def compose_argument[C: RootConfig](kind: type[C], config: ConfigArgument, fixed: Mapping[str, Any] = {}) -> C:
    """As `compose`, for the `config` argument of `nemo_rl.train`, `nemo_rl.evaluate` and `nemo_rl.connect`."""
    if isinstance(config, str) and "=" in config and not os.path.exists(config):
        raise UserError(f'There is no config file {config}. Give overrides as a list: ["key=value", ...].')
    if isinstance(config, os.PathLike):
        return compose(kind, config=os.fspath(config), fixed=fixed)
    if config is None or isinstance(config, str | Mapping):
        return compose(kind, config=config, fixed=fixed)
    if isinstance(config, list | tuple) and all(isinstance(override, str) for override in config):
        return compose(kind, overrides=config, fixed=fixed)
    raise UserError(f'config takes a dict, a YAML file\'s path or a list of "key=value", not {config!r:.80}.')


def named_sections(config: ConfigArgument, overrides: Sequence[str] = ()) -> set[str]:
    """The top-level sections in which a user's file, dict or overrides set any key. It refuses nothing."""
    names = set()
    if isinstance(config, list | tuple):
        overrides = [*config, *overrides]
    elif isinstance(config, str | os.PathLike | Mapping):
        with suppress(UserError):  # `compose` reports it
            names = set(map(str, _read(os.fspath(config) if isinstance(config, os.PathLike) else config, {}, ())))
    return names | {re.split(r"[.=]", str(override).lstrip("+"))[0] for override in overrides}


def recipes(kind: type[RootConfig]) -> list[str]:
    """The names of the recipes for an algorithm.

    A recipe is for the algorithm whose section it has. One without such a section is for both GRPO and PPO.
    """
    names = []
    for path in sorted((CONFIG_DIR / "recipe").glob("*.yaml")):
        algorithms = yaml.safe_load(path.read_bytes()).keys() & {"grpo", "ppo", "sft"} or {"grpo", "ppo"}
        if kind.defaults_file in algorithms:
            names.append(path.stem)
    return names


def expand_sweep(kind: type[RootConfig], overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of a `--multirun`."""
    text_keys = set(keys(kind, only_text=True))
    choices_by_key = []
    for text in overrides:
        override = _parse(text, text_keys)
        if not override.is_sweep_override():
            choices_by_key.append([str(override.input_line)])
        elif override.is_discrete_sweep() and override.value_type is not ValueType.GLOB_CHOICE_SWEEP:
            key = override.get_key_element()
            choices_by_key.append([f"{key}={value}" for value in override.sweep_string_iterator()])
        else:
            raise UserError(f"Cannot sweep over {override.input_line}. List the values, or use range().")
    if not all(choices_by_key):
        raise UserError("The sweep has no jobs. Give each key at least one value.")
    return [list(job) for job in product(*choices_by_key)]


def nested(config: Mapping[str, Any]) -> dict[str, Any]:
    """Plain values in nested sections, from a dict that may have dotted keys, paths, tuples or NumPy's numbers."""
    values_seen = count()

    def plain(value: Any, path: tuple[Any, ...] = ()) -> Any:
        if len(path) > MAX_DEPTH or next(values_seen) > _MAX_VALUES:
            raise UserError(f"The config's {path[0]} contains itself, or is far too large. Pass rows as data=.")
        is_server = any(str(key).endswith("mcp_servers") for key in path)
        if is_server and not isinstance(value, Mapping | Sequence | os.PathLike | int | float | None):
            raise UserError(
                f"mcp_servers takes commands and URLs, not {value!r:.80}. Each episode starts its own server, so put "
                'yours in a file that calls its run(), and give "python server.py".'
            )
        if callable(value):
            raise UserError(
                f"The config holds {value!r:.80}. Pass a reward as reward=, a loss as loss=, an advantage function as "
                "advantage=, and a callback as on_step=."
            )
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Mapping):
            return {key: plain(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [plain(inner, (*path, index)) for index, inner in enumerate(value)]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    root: dict[str, Any] = {}
    # Sorted, so that a section comes before the dotted keys that add to it.
    for key, value in sorted(plain(config).items(), key=lambda pair: str(pair[0])):
        *section_names, last_name = str(key).split(".")
        section = root
        for name in section_names:
            section = section.setdefault(name, {})
            if not isinstance(section, dict):
                raise UserError(f"The config sets {key}, but also gives {name} a value that is no section.")
        section[last_name] = value
    root.pop("recipe", None)  # `compose` has made it an override
    return root


def _parse(text: str, text_keys: Collection[str]) -> Override:
    """Parse one override. The values of `text_keys` stay as they were typed: a name such as 1e5 is no number."""
    key, equals, value = text.partition("=")
    key_without_set = _SET_NAME.sub("", key.lstrip("+"))
    if (key.lstrip("+") in text_keys or key_without_set in text_keys) and not set(value) & set("({'\"\\="):
        text = _NUMERAL.sub(r"'\1'", text)
    attempts = [text]
    if equals and not set(value) & set(",[]{}'\"\\"):  # Hydra's grammar takes `~`, accents and `?` only in quotes
        attempts.append(f"{key}='{value}'")
    for attempt in attempts:
        with suppress(HydraException):
            return OverridesParser.create().parse_overrides([attempt])[0]
    raise UserError(
        f"Cannot read the override {text}. Write key=value, and put a value with commas, brackets or "
        "other punctuation in quotes that reach the program: \"key='a, b'\"."
    )


def _set_fixed(composed: DictConfig, key: str, value: Any) -> None:
    section = key.rpartition(".")[0]
    if key in (TRAIN, VALIDATION):
        name_sets(composed, key, value)
    elif section in (TRAIN, VALIDATION) and OmegaConf.is_list(OmegaConf.select(composed, section)):
        raise UserError(
            f'{section} is a list of sets, so pass the rows as a dict by the sets\' names: {{"math": rows}}.'
        )
    else:
        OmegaConf.update(composed, key, _escaped(value), merge=False, force_add=True)


def _escaped(value: Any) -> Any:
    """Copy a plain value, so that OmegaConf reads no `${` in its texts as an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _check_has_effect(override: Override, kind: type[RootConfig]) -> None:
    """Refuse the forms of an override that would have no effect."""
    text, key = str(override.input_line), override.key_or_group
    if override.is_sweep_override():
        raise UserError(f"{text} lists several values. Add --multirun, or quote them: \"{key}='a, b'\".")
    if override.is_hydra_override():
        raise UserError(f"{key} would be ignored: Hydra only composes. The run's folder is logger.log_dir.")
    if key == "recipe" and not override.is_delete():
        chosen, known = override.value(), recipes(kind)
        if any(name not in known for name in (chosen if isinstance(chosen, list) else [chosen])):
            raise UserError(f"{text} is no recipe for {kind.title}. Choose from: {', '.join(known) or 'none yet'}.")


def _for_hydra(override: Override) -> str:
    """The text to give Hydra for an override."""
    text = str(override.input_line)
    if override.is_delete():
        return text
    if override.key_or_group == "recipe":
        return text.lstrip("+")
    return "++" + text.lstrip("+")  # Hydra then takes any key, so that validation can name the nearest valid one


def _read(config: str | Mapping[str, Any], defaults: dict[str, Any], text_keys: Collection[str]) -> DictConfig:
    """The user's layer, from the path of a YAML file or from a dict."""
    name = f"--config {config}" if isinstance(config, str) else "the config"
    if isinstance(config, str) and os.path.isdir(config):
        raise UserError(f"{config} is a folder. Give a YAML file. To start from a run's model, set policy.model_name.")
    with _as_user_error(f"Cannot read {name}"):
        text = Path(config).expanduser().read_bytes() if isinstance(config, str) else as_yaml([nested(config)])
        check_aliases(text, name)
        tree = _TextKeepingLoader(text, text_keys).get_single_node()
        values = OmegaConf.load(io.StringIO(yaml.serialize(tree) if tree else ""))
    if not isinstance(values, DictConfig):
        raise UserError(f"{name} must be a YAML mapping of sections, such as policy: and data:.")
    if isinstance(config, str) and _is_nemo_rl_recipe(OmegaConf.to_container(values)):
        about_defaults = ", and cannot have the key defaults" if "defaults" in values else ""
        raise UserError(
            f"{name} looks like a recipe of NVIDIA's NeMo RL. Convert it: nemo-rl import {config} --out FILE. A file "
            f"of ours has only the keys that it changes{about_defaults}."
        )
    for key in ("defaults", "recipe", "hydra"):
        if key in values:
            raise UserError(
                f"{name} cannot have the key {key}. It is layered over the defaults, and a "
                "recipe is chosen on the command line."
            )
    _drop_empty_sections(values, defaults)
    if isinstance(config, str) and is_stored_config(Path(config).expanduser()):
        return OmegaConf.create(migrated_config(cast(dict[str, Any], OmegaConf.to_container(values))))
    return values


def _is_nemo_rl_recipe(values: Any) -> bool:
    given = dict(dotted(values))
    inherits_from_files = ".yaml" in str(given.get("defaults"))
    return inherits_from_files or len(given.keys() & _NEMO_RL_KEYS) > 1


class _TextKeepingLoader(yaml.SafeLoader):
    """Marks as text the values that OmegaConf would otherwise read as a number or an interpolation."""

    def __init__(self, stream: str | bytes, text_keys: Collection[str]) -> None:
        super().__init__(stream)
        self._text_keys = text_keys
        self._path: tuple[str, ...] = ()  # the parts of the dotted key that is being read

    def compose_node(self, parent: Any, index: Any) -> Any:
        outer_path = self._path
        event = self.peek_event()
        if isinstance(index, yaml.Node):  # the node is the value of this key, and not an item of a list
            self._path = (*outer_path, str(index.value))
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.ScalarEvent) and isinstance(node, yaml.ScalarNode):
            if event.tag == self.DEFAULT_SCALAR_TAG:  # the file says !!str, so `${` is escaped
                node.value = _escaped(node.value)
                node.style = '"'
            elif ".".join(self._path) in self._text_keys and not node.tag.endswith((":null", ":bool")):
                node.tag = self.DEFAULT_SCALAR_TAG
                node.style = '"'
        self._path = outer_path
        return node


def _drop_empty_sections(values: DictConfig, defaults: dict[str, Any]) -> None:
    """Delete null sections, which is how YAML reads a section whose keys are all commented out."""
    for key, value in values.items_ex(resolve=False):
        default = defaults.get(str(key))
        if isinstance(default, dict) and value is None:
            del values[key]
        elif isinstance(default, dict) and isinstance(value, DictConfig):
            _drop_empty_sections(value, default)


@contextmanager
def _apart_from_the_callers_hydra() -> Iterator[None]:
    """Clear Hydra's global state inside the block, and restore it afterwards.

    A script that calls `nemo_rl.train` may be a Hydra app, and Hydra has one state for the whole process.
    """
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra


@contextmanager
def _as_user_error(what: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeError) as error:
        cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
        is_in_server = isinstance(error, InterpolationKeyError) and "mcp_servers" in str(error.full_key)
        advice = ". For an environment variable, write $NAME without braces." if is_in_server else ""
        raise UserError(f"{what}: {' '.join(str(error).split())}{cause}{advice}") from error
