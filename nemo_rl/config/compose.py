"""Composing a job's config with Hydra.

Later layers win: the defaults of the config classes, the algorithm's file in configs/, a recipe, the
user's file, and the command line.
"""

import io
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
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
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.base.config_limits import MAX_DEPTH, check_aliases, check_interpolations
from nemo_rl.base.secrets import with_secrets
from nemo_rl.base.section import as_yaml, dotted
from nemo_rl.checkpoint.migrations import migrated_config
from nemo_rl.config import ALGORITHMS, Job, keys, validate
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.folder import is_stored_config

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# Their values stay as they were typed: a name such as 2024_12_01 or 1e5 is no number.
_TEXT_KEYS = {key for kind in ALGORITHMS.values() for key in keys(kind, only_text=True)}
_NEMO_RL_KEYS = {
    *("policy.dtensor_cfg.enabled", "policy.make_sequence_length_divisible_by", "policy.logprob_batch_size"),
    *("policy.offload_optimizer_for_logprob", "logger.monitor_gpus", "logger.mlflow_enabled", "data.num_workers"),
}
_MAX_VALUES = 20_000  # in a dict, whose parts may be shared as those of a YAML file with aliases are
_NUMERAL = re.compile(r"(?<=[=\[,])\s*([-+.\d][\w.+-]*)\s*(?=[,\]]|\Z)")


def compose[J: Job](
    kind: type[J],
    overrides: Sequence[str] = (),
    config: str | Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] = {},
) -> J:
    """`config` is the user's file, or a dict in its place. The dotted keys of `fixed` are set last."""
    if isinstance(config, Mapping) and (recipe := config.get("recipe")):
        overrides = [f"recipe={recipe if isinstance(recipe, str) else list(recipe)}", *overrides]
    store, defaults = ConfigStore.instance(), kind.model_validate({}).model_dump()
    store.store("class_defaults", defaults)
    store.store("user_file", _read(config, defaults) if config else {})
    arguments = [_for_hydra(_parse(override), kind) for override in overrides if override != "recipe=null"]
    with (
        _as_user_error("The config does not compose"),
        _apart_from_the_callers_hydra(),
        hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"),
    ):
        composed = hydra.compose(kind.algorithm, arguments)
        for key, value in fixed.items():
            OmegaConf.update(composed, key, value, merge=False, force_add=True)
        check_interpolations(OmegaConf.to_container(composed))
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return validate(kind, with_secrets(values))


def recipes(kind: type[Job]) -> list[str]:
    """A recipe is for the algorithm whose section it has, and else for GRPO."""
    found = {path.stem: yaml.safe_load(path.read_bytes()) for path in sorted((CONFIG_DIR / "recipe").glob("*.yaml"))}
    return [name for name, own in found.items() if min(ALGORITHMS.keys() & own, default="grpo") == kind.algorithm]


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of a `--multirun`."""
    choices = []
    for override in map(_parse, overrides):
        if not override.is_sweep_override():
            choices.append([str(override.input_line)])
        elif override.is_discrete_sweep() and override.value_type is not ValueType.GLOB_CHOICE_SWEEP:
            choices.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        else:
            raise UserError(f"Cannot sweep over {override.input_line}. List the values, or use range().")
    if not all(choices):
        raise UserError("The sweep has no jobs. Give each key at least one value.")
    return [list(job) for job in product(*choices)]


def as_one_sweep(jobs: Sequence[Job], sweep: Sequence[Sequence[str]]) -> list[Job]:
    """Job n gets the subfolder n, the sweep's folder as its W&B group, and its own overrides as its name there."""
    new_folder = f"results/{time.strftime('%Y-%m-%d_%H-%M-%S')}_sweep_{os.getpid()}"
    group, placed = Path(jobs[0].logger.log_dir or new_folder).absolute().name, []
    for number, (job, overrides) in enumerate(zip(jobs, sweep, strict=True)):
        values = job.model_dump()
        logger, saving = values["logger"], values["checkpointing"]
        logger["log_dir"] = str(Path(logger["log_dir"] or new_folder, str(number)))
        saving["checkpoint_dir"] = saving["checkpoint_dir"] and str(Path(saving["checkpoint_dir"], str(number)))
        own = " ".join(override for override in overrides if any(override not in other for other in sweep))
        logger["wandb"] |= {"group": job.logger.wandb.group or group, "name": job.logger.wandb.name or own or None}
        placed.append(validate(type(job), values))
    return placed


def _parse(text: str) -> Override:
    """Hydra's grammar has no place for `~`, accents or `?` outside quotes, so a plain value is given some."""
    key, equals, value = text.partition("=")
    plain = equals and not set(value) & set(",[]{}'\"\\")
    if key.lstrip("+") in _TEXT_KEYS and not set(value) & set("({'\"\\="):
        text = _NUMERAL.sub(r"'\1'", text)
    for attempt in [text, f"{key}='{value}'"] if plain else [text]:
        with suppress(HydraException):
            return OverridesParser.create().parse_overrides([attempt])[0]
    raise UserError(
        f"Cannot read the override {text}. Write key=value, and put a value with commas, brackets or "
        "other punctuation in quotes that reach the program: \"key='a, b'\"."
    )


def _for_hydra(override: Override, kind: type[Job]) -> str:
    text, key = str(override.input_line), override.key_or_group
    if override.is_sweep_override():
        raise UserError(f"{text} lists several values. Add --multirun, or quote them: \"{key}='a, b'\".")
    if override.is_hydra_override():
        raise UserError(f"{key} would be ignored: Hydra only composes. The run's folder is logger.log_dir.")
    if override.is_delete():
        return text
    if key == "recipe":
        chosen, known = override.value(), recipes(kind)
        if any(name not in known for name in (chosen if isinstance(chosen, list) else [chosen])):
            raise UserError(f"{text} is no recipe for {kind.title}. Choose from: {', '.join(known) or 'none yet'}.")
        return text.lstrip("+")
    # Let Hydra take any key, so that validation can name the nearest valid one.
    return "++" + text.lstrip("+")


def _read(config: str | Mapping[str, Any], defaults: dict[str, Any]) -> DictConfig:
    name = f"--config {config}" if isinstance(config, str) else "the config"
    if isinstance(config, str) and os.path.isdir(config):
        raise UserError(f"{config} is a folder. Give a YAML file; for a run's model, see nemo-rl export.")
    with _as_user_error(f"Cannot read {name}"):
        text = Path(config).expanduser().read_bytes() if isinstance(config, str) else as_yaml([nested(config)])
        check_aliases(text, name)
        tree = yaml.compose(text, _TextKeeper)
        values = OmegaConf.load(io.StringIO(yaml.serialize(tree) if tree else ""))
    if not isinstance(values, DictConfig):
        raise UserError(f"{name} must be a YAML mapping of sections, such as policy: and data:.")
    if isinstance(config, str) and _is_nemo_rls(OmegaConf.to_container(values)):
        raise UserError(
            f"{name} looks like a recipe of NVIDIA's NeMo RL. Convert it: nemo-rl import {config} --out FILE. A file "
            f"of ours has only the keys that it changes{', and cannot have the key defaults' * ('defaults' in values)}."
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


def _is_nemo_rls(values: Any) -> bool:
    """It names other files in `defaults`, or has keys that every whole config of theirs has."""
    given = dict(dotted(values))
    return ".yaml" in str(given.get("defaults")) or len(given.keys() & _NEMO_RL_KEYS) > 1


def nested(config: Mapping[str, Any]) -> dict[str, Any]:
    """Plain values in sections, from a dict that may have dotted keys, paths, tuples or NumPy's numbers."""
    counter = count()

    def plain(value: Any, path: tuple[Any, ...] = ()) -> Any:
        if len(path) > MAX_DEPTH or next(counter) > _MAX_VALUES:
            raise UserError(f"The config's {path[0]} contains itself, or is far too large. Pass rows as data=.")
        if callable(value):
            raise UserError(f"The config holds {value!r:.80}. Pass a reward as reward=, and a callback as on_step=.")
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Mapping):
            return {key: plain(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [plain(item, (*path, index)) for index, item in enumerate(value)]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    nested: dict[str, Any] = {}
    for key, value in sorted(plain(config).items(), key=lambda item: str(item[0])):  # a section comes before its keys
        *sections, last = str(key).split(".")
        section = nested
        for name in sections:
            if not isinstance(section := section.setdefault(name, {}), dict):
                raise UserError(f"The config sets {key}, but also gives {name} a value that is no section.")
        section[last] = value
    return {key: value for key, value in nested.items() if key != "recipe"}


class _TextKeeper(yaml.SafeLoader):
    """Marks as text what OmegaConf would otherwise read as a number or an interpolation."""

    _key: tuple[str, ...] = ()

    def compose_node(self, parent: Any, index: Any) -> Any:
        outer, event = self._key, self.peek_event()
        self._key = (*outer, str(index.value)) if isinstance(index, yaml.Node) else outer
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.ScalarEvent) and isinstance(node, yaml.ScalarNode):
            if event.tag == self.DEFAULT_SCALAR_TAG:
                node.value, node.style = re.sub(r"(\\*)\$\{", r"\1\1\\${", node.value), '"'
            elif ".".join(self._key) in _TEXT_KEYS and not node.tag.endswith((":null", ":bool")):
                node.tag, node.style = self.DEFAULT_SCALAR_TAG, '"'
        self._key = outer
        return node


def _drop_empty_sections(values: DictConfig, defaults: dict[str, Any]) -> None:
    """YAML reads a section whose keys are all commented out as null."""
    for key, value in values.items_ex(resolve=False):
        if isinstance(default := defaults.get(str(key)), dict):
            if value is None:
                del values[key]
            elif isinstance(value, DictConfig):
                _drop_empty_sections(value, default)


@contextmanager
def _apart_from_the_callers_hydra() -> Iterator[None]:
    """A script that calls `nemo_rl.train` may be a Hydra app, and Hydra has one state for the whole process."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs


@contextmanager
def _as_user_error(what: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeError) as error:
        cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
        raise UserError(f"{what}: {' '.join(str(error).split())}{cause}") from error
