"""Accepting a run or a checkpoint wherever a model is named.

transformers and vLLM read only Hugging Face folders, so a checkpoint is converted to one, exactly as a float32 export
would. copies.py says where such a copy is stored. docs/reference/models.md has the rules as users see them.
"""

import errno
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nemo_rl.base.streams import say, warn
from nemo_rl.base.user_cache import user_cache_folder
from nemo_rl.checkpoint import copies
from nemo_rl.checkpoint.copies import CONVERTED, STARTING, CachedCopy
from nemo_rl.checkpoint.export import export_checkpoint
from nemo_rl.checkpoint.folder import (
    CHECKPOINTS,
    MODELS,
    SET_ASIDE,
    Checkpoint,
    find_checkpoint,
    holds_training,
    list_checkpoints,
    sync_to_disk,
)
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained

_CHOICES = "choices.json"  # in `starting_models`: by "key=value" of the config, the name of the copy that it stood for
_WITHOUT_WEIGHTS = "-files"  # ends the name of a copy that has only the config and the tokenizer
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class ModelFinder:
    """Turns the names of one job's or session's models into what transformers loads.

    The folders that it returns exist for at least as long as it does. After `keep_in`, they last as long as the job's
    checkpoints, and the job gets the same weights when it resumes, whatever has become of the runs that it named.

    Args:
        with_weights: False if only configs and tokenizers will be read, as in a dry run. No weights are then converted.
        resumed: The checkpoint that the job resumes from, if any.
        spare_folder: A folder that the job's nodes share. The copy of a read-only checkpoint is cached there, and by
            default in the user's cache.
        report: Gets a line about each checkpoint that is used.
    """

    def __init__(
        self,
        *,
        with_weights: bool = True,
        resumed: Checkpoint | None = None,
        spare_folder: Path | str | None = None,
        report: Callable[[str], None] = say,
    ) -> None:
        self._with_weights = with_weights
        self._spare_folder = Path(spare_folder or user_cache_folder()).expanduser().resolve()
        self._report = report
        self._resumes = resumed is not None
        self._checkpoints_folder: Path | None = (
            None  # the folder of the job's checkpoints, once the job may write there
        )
        # Both are by "key=value": the copies that the job keeps beside its checkpoints, and those found so far.
        self._kept = _choices_of(resumed) if resumed else {}
        self._found: dict[str, Path] = {}
        self._in_use: list[CachedCopy] = []

    def find(self, key: str, name: str, with_weights: bool | None = None) -> str:
        """Return the hub id or the absolute folder to load a model from.

        Args:
            key: The config key or the option that names the model.
            name: Its value: a hub id, a model's folder, a run's folder, a folder of checkpoints, or a checkpoint.
                If the run has trained a further model that is named like the key's section, it stands for that model.
            with_weights: Overrides the constructor's argument.

        Raises:
            UserError: The run has no checkpoint, the checkpoint is damaged, or its copy cannot be written.
        """
        setting = f"{key}={name}"
        if setting in self._found:
            return str(self._found[setting])
        path = Path(os.path.realpath(os.path.expanduser(name)))
        with_weights = self._with_weights if with_weights is None else with_weights
        if setting in self._kept:
            copy = self._chosen_earlier(setting, name, with_weights)
        elif copies.step_of(path) is not None and path.is_dir():  # as when a session's model names the policy's copy
            copy = path
            self._hold(copies.open_cached(path))
        elif holds_training(path):
            try:
                checkpoint = _of_section(find_checkpoint(name), key)
            except UserError as error:
                raise UserError(f"Cannot use {setting}. {error}") from error
            self._report(f"{setting} is step {checkpoint.record.step}, from {checkpoint.path}.")
            copy = self._convert(setting, name, checkpoint, with_weights)
        else:
            return pretrained.resolve_name(name)
        self._found[setting] = copy
        if self._checkpoints_folder:
            self._keep_all(self._checkpoints_folder)
        return str(copy)

    def forget(self, section: str) -> None:
        """Forget what was found for a model that could not be started, so that a new attempt looks again."""
        self._found = {setting: copy for setting, copy in self._found.items() if not setting.startswith(f"{section}.")}

    def keep_in(self, checkpoints: Path) -> None:
        """Keep the copies that have been found, and any later ones, in the job's own folder of checkpoints."""
        self._checkpoints_folder = checkpoints
        self._keep_all(checkpoints)

    def keeps(self, checkpoint: Path) -> bool:
        """Whether a checkpoint at this path lies with the job's own, whose starting models are kept already."""
        return self._checkpoints_folder is not None and checkpoint.resolve().is_relative_to(
            self._checkpoints_folder.resolve()
        )

    def lasting_name(self, name: str) -> str:
        """For a result of `find`, the name that checkpoints should record: that of the job's own copy, if any."""
        if self._checkpoints_folder and Path(name) in self._found.values():
            return str(self._checkpoints_folder.resolve() / STARTING / Path(name).name)
        return name

    def _chosen_earlier(self, setting: str, name: str, with_weights: bool) -> Path:
        """The copy that this job began with. If it has been deleted, it is made again from the same checkpoint."""
        copy = self._kept[setting]
        step = copies.step_of(copy)
        self._report(f"{setting} is step {step}, as when this run began.")
        if copy.is_dir():
            return copy
        candidates = []
        with suppress(UserError):
            latest = find_checkpoint(name)
            candidates = [latest, *list_checkpoints(latest.path.parent, lambda message: None)]
            candidates = [_of_section(candidate, setting) for candidate in candidates]
        for checkpoint in candidates:
            if copy.name.startswith(copies.copy_name(checkpoint)):
                return self._convert(setting, name, checkpoint, with_weights)
        raise UserError(
            f"This run began with step {step} of {setting}. That checkpoint is gone, and so is this run's copy of it, "
            f"{copy}. Put one of them back, or give another logger.log_dir."
        )

    def _convert(self, setting: str, name: str, checkpoint: Checkpoint, with_weights: bool) -> Path:
        copy_name = copies.copy_name(checkpoint)

        def write(folder: Path) -> None:
            if with_weights:
                self._report(f"Converting it to a Hugging Face model in {folder.parents[1]}.")
            export_checkpoint(checkpoint, folder, run=name, with_weights=with_weights, warn=warn)

        try:
            if with_weights:
                return self._cached(checkpoint, copy_name, write)
            scratch = tempfile.mkdtemp(prefix="nemo_rl_model_")
            weakref.finalize(self, _remove_scratch, scratch, os.getpid())
            write(Path(scratch, copy_name + _WITHOUT_WEIGHTS))
            return Path(scratch, copy_name + _WITHOUT_WEIGHTS)
        except (OSError, UserError) as error:
            raise _conversion_error(setting, checkpoint, error) from error

    def _cached(self, checkpoint: Checkpoint, copy_name: str, write: Callable[[Path], None]) -> Path:
        beside, spare = (folder / CONVERTED / copy_name for folder in (checkpoint.home, self._spare_folder))
        cached = copies.open_cached(beside) or copies.open_cached(spare)
        if cached is None:
            try:
                cached = copies.add_to_cache(beside, write)
            except OSError as error:
                if error.errno not in _READ_ONLY:
                    raise
                cached = copies.add_to_cache(spare, write)
        self._hold(cached)
        return cached.path

    def _hold(self, cached: CachedCopy | None) -> None:
        if cached:
            self._in_use.append(cached)

    def _keep_all(self, home: Path) -> None:
        stored = {} if self._resumes else _read_choices(home)
        if not (self._found or stored):
            return
        try:
            self._kept |= {setting: copies.keep(copy, home) for setting, copy in self._found.items()}
            _write_choices(home, self._kept)
        except OSError as error:
            raise UserError(
                f"Cannot keep a copy of the starting model in {home / STARTING} ({first_line(error)}). Make room, or "
                "set checkpointing.checkpoint_dir."
            ) from error
        # A start that saved nothing leaves copies that nothing needs.
        if not (home / SET_ASIDE).exists():
            for copy in set(stored.values()) - set(self._kept.values()):
                copies.delete(copy)


def finder_for_evaluation(log_dir: str | None, dry_run: bool, report: Callable[[str], None] = say) -> ModelFinder:
    """An evaluation may have the stored config of the run in `log_dir`, whose names then mean what they did there."""
    trained = None
    with suppress(UserError):
        trained = find_checkpoint(log_dir) if log_dir else None
    return ModelFinder(with_weights=not dry_run, resumed=trained, spare_folder=log_dir or "results", report=report)


def check_is_not_own_run(model_name: str, log_dir: str | None, checkpoint_dir: str | None) -> None:
    """Refuse a job that starts from the run that it would write, or from one of that run's checkpoints."""
    path = Path(model_name).expanduser().resolve()
    output_folders = {"logger.log_dir": log_dir, "checkpointing.checkpoint_dir": checkpoint_dir}
    for key, name in output_folders.items():
        folder = Path(name).expanduser().resolve() if name else None
        if folder is None or (path / "config.json").exists():
            continue
        checkpoints = folder / CHECKPOINTS if key == "logger.log_dir" else folder
        if path in (folder, checkpoints) or path.parent == checkpoints:
            raise UserError(
                f"policy.model_name={model_name} names this run's own {key}={name}. For a new stage, give another "
                f"{key}. To resume the run, repeat the command that began it."
            )


def _of_section(checkpoint: Checkpoint, key: str) -> Checkpoint:
    """The further model of a job's checkpoint that has the name of the key's section, or else the checkpoint itself."""
    nested = checkpoint.path / MODELS / key.partition(".")[0]
    return Checkpoint.open(nested) if nested.is_dir() else checkpoint


def _conversion_error(setting: str, checkpoint: Checkpoint, error: Exception) -> UserError:
    if not checkpoint.path.exists():
        return UserError(f"{checkpoint.path} was deleted by its run while it was read for {setting}. Try again.")
    cause = error if isinstance(error, OSError) else error.__cause__
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, *_READ_ONLY):
        return UserError(
            f"Cannot convert {setting} to a model ({first_line(cause)}). That takes 4 bytes a parameter beside "
            f"{checkpoint.path}. Make room, or export it to another disk with nemo-rl export, and name the export."
        )
    reason = str(error) if isinstance(error, UserError) else f"{first_line(error)}."
    if "--base-model" in reason:
        reason += " That is an option of nemo-rl export, whose result you can name here."
    return UserError(f"Cannot use {setting}. {reason}")


def _choices_of(checkpoint: Checkpoint) -> dict[str, Path]:
    """The copies that a checkpoint's run has chosen, also if the checkpoint has been taken out of its folder."""
    policy = Path(copies.starting_model(checkpoint))
    if copies.step_of(policy) is None:
        return _read_choices(checkpoint.home)
    policy_setting = f"policy.model_name={checkpoint.record.config['policy']['model_name']}"
    return _read_choices(policy.parents[1]) | _read_choices(checkpoint.home) | {policy_setting: policy}


def _read_choices(home: Path) -> dict[str, Path]:
    folder = home.resolve() / STARTING
    try:
        names = json.loads((folder / _CHOICES).read_bytes())
        return {setting: folder / Path(name).name for setting, name in names.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read {folder / _CHOICES} ({first_line(error)}). Restore it, or delete it.") from error


def _write_choices(home: Path, choices: dict[str, Path]) -> None:
    temporary = home / STARTING / f".{_CHOICES}"
    temporary.write_text(json.dumps({setting: copy.name for setting, copy in choices.items()}, indent=2))
    sync_to_disk(temporary)
    temporary.replace(temporary.with_name(_CHOICES))


def _remove_scratch(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
