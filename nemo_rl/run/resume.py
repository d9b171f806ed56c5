"""Deciding whether a job starts afresh or goes on from a checkpoint, and refusing one that belongs to another job."""

import json
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from nemo_rl.base import checksums
from nemo_rl.base.secrets import may_stand_for, redacted, with_known_secrets
from nemo_rl.base.section import FROM_PYTHON, dotted, key_prefixes
from nemo_rl.base.streams import warn
from nemo_rl.chat.model_files import GENERATION_CONFIG, model_file
from nemo_rl.checkpoint.config import ALLOW_CHANGES, KEYS_FOR_DATA, LOOP_KEYS_FOR_DATA, REWARD_KEYS, TUNABLE
from nemo_rl.checkpoint.folder import CHECKPOINTS, MODEL_FILES, Checkpoint, is_accounted_for, latest_checkpoint
from nemo_rl.checkpoint.migrations import migrated_config, settings_to_keep
from nemo_rl.checkpoint.saver import Identity
from nemo_rl.config.validation import validate
from nemo_rl.data.mixture import MixedSet, MixtureState
from nemo_rl.data.prepare import ALLOW_OVERLAP, PreparedSet
from nemo_rl.data.schedule import Schedule
from nemo_rl.data.sets import training_sets
from nemo_rl.envs.config import KEYS_THAT_CHANGE_NO_SCORE
from nemo_rl.errors import UserError, first_line
from nemo_rl.policy.config import MegatronConfig
from nemo_rl.run.job import Job
from nemo_rl.run.set_settings import digest_of_values
from nemo_rl.tracking.folder import check_can_be_folder, earlier_config, saved_steps

_MEGATRON_KEYS_THAT_SHAPE_UPDATES = {"moe_aux_loss_coeff", "freeze_moe_router"}
# Keys that change where and how fast a run goes, how long, or what it records, but not its updates.
_MAY_CHANGE = (
    *("logger", "cluster", "checkpointing", "dry_run", "data.validation", "data.cache_dir"),
    *("data.encoding", "data.fetch_image_urls"),  # the rows themselves are compared
)
# The keys of a training set that only say how its rows are obtained. The rows themselves are compared.
_SET_KEYS_THAT_MAY_CHANGE = ("data_path", "encoding", "processor", "image_key")
# The same, within the section of each model and within the algorithm's section.
_MODEL_KEYS_THAT_MAY_CHANGE = (
    *("sequence_packing", "dynamic_batching", "train_micro_batch_size", "dtensor_cfg"),
    *(f"megatron_cfg.{key}" for key in MegatronConfig.model_fields.keys() - _MEGATRON_KEYS_THAT_SHAPE_UPDATES),
    *("precision", "fp8", "compile", "fused_kernels"),
    *(f"generation.{key}" for key in ("backend", "batch_size", "colocated", "vllm_cfg", "vllm_kwargs")),
)
_LOOP_KEYS_THAT_MAY_CHANGE = (
    *("max_num_steps", "max_num_epochs"),
    *("val_period", "val_at_start", "val_at_end", "max_val_samples", "num_val_generations_per_prompt"),
)
_REMEDY = "To start a new run, give another logger.log_dir and checkpointing.checkpoint_dir."


def checkpoint_folder(job: Job, run_folder: Path) -> Path:
    """The folder that holds the job's `step_N` folders."""
    return Path(job.checkpointing.checkpoint_dir or run_folder / CHECKPOINTS).expanduser().absolute()


def with_stored_settings[J: Job](job: J) -> J:
    """When resuming, give unset keys the stored run's values, where a later release has changed their defaults."""
    checkpoint, logged_config = _stored_run(job, report=lambda message: None)
    stored = checkpoint.record.config if checkpoint else logged_config
    return _filled_in(job, settings_to_keep(stored)) if stored and job.algorithm in stored else job


def find_resumable(job: Job, report: Callable[[str], None] = warn) -> Checkpoint | None:
    """The latest checkpoint of this job's folders. Refuses folders that belong to another job. Writes nothing."""
    checkpoint, logged_config = _stored_run(job, report)
    if checkpoint:
        _check_agrees(job, checkpoint.record.config, checkpoint.path)
    if logged_config is not None:
        earlier_job = _check_agrees(job, logged_config, job.logger.log_dir)
        if not checkpoint:
            _check_may_start_over(job, earlier_job)
    return checkpoint


def model_file_digests(section: str, model_name: str) -> dict[str, str]:
    """Digests of the files that decide what a model computes from its weights, and where its turns end."""
    digests = {}
    for file in ("config.json", GENERATION_CONFIG):
        try:
            settings = dict(json.loads(model_file(model_name, file) or "{}"))
        except (ValueError, TypeError) as error:
            raise UserError(
                f"Cannot read {file} of {section}.model_name={model_name} ({first_line(error)}). Repair it."
            ) from error
        settings.pop("transformers_version", None)
        digests[f"the {section}'s {file}"] = checksums.of_bytes(json.dumps(settings, sort_keys=True).encode())[:16]
    return digests


def check_has_rows_left(job: Job, checkpoint: Checkpoint, schedule: Schedule[Any]) -> None:
    """Refuse to resume a run that has already used more epochs than `max_num_epochs`.

    Dynamic sampling uses up more rows than its steps train on, perhaps more than a lowered limit now allows.
    """
    record, epochs = checkpoint.record, schedule.epochs
    used = math.ceil(schedule.epochs_at(record.data_position))
    if epochs and used > epochs and record.data_position > record.step * job.rows_per_step:
        raise UserError(
            f"Cannot resume {checkpoint.path}: it has sampled prompts from {used} epochs, which is more than "
            f"{job.algorithm}.max_num_epochs={epochs}. Raise that key to go on."
        )


def check_same_tokenizer(checkpoint: Checkpoint, identity: Identity) -> None:
    """Refuse to resume with another tokenizer or chat template."""
    if checkpoint.record.tokenizer != identity.tokenizer:
        raise UserError(
            f"Cannot resume {checkpoint.path}: the files behind policy.tokenizer.name or .chat_template have changed. "
            f"The run's own are in its {MODEL_FILES} folder. {_REMEDY}"
        )


def stored_mixture(checkpoint: Checkpoint, sets: Sequence[PreparedSet[Any]]) -> MixtureState:
    """The mixture that a checkpoint was trained on. If it stores none, it had one set, which may be among `sets`."""
    if state := MixtureState.read(checkpoint.path):
        return state
    digest = checkpoint.record.data_digest
    for prepared in sets:
        if digest in (prepared.summary.digest, prepared.summary.ordered_digest):
            return MixtureState((MixedSet(None, len(prepared.rows), prepared.summary.digest),))
    return MixtureState((MixedSet(None, size=1, digest=digest),))  # its size is not known, and is not needed


def permitted_changes(job: Job, checkpoint: Checkpoint, sets: Sequence[PreparedSet[Any]]) -> dict[str, tuple[Any, Any]]:
    """The changes of keys and rows that need `allow_changes`, with the old and the new value by name.

    Raises:
        UserError: A training set has other rows, and the config does not allow changes.
    """
    changes = _differences(_stored_job(job, checkpoint.record.config), job, ignored=_keys_that_may_change(job))
    earlier_digests = {mixed.name: mixed.digest for mixed in stored_mixture(checkpoint, sets).sets}
    for prepared in sets:
        dataset, digest = prepared.dataset, prepared.summary.digest
        earlier_digest = earlier_digests.get(dataset.name, digest)
        if earlier_digest == digest:
            continue
        if not job.checkpointing.allow_changes:
            key = "data_path" if dataset.source.data_path else "dataset_name"
            hint = ""
            if prepared.summary.with_images:
                hint = f'If that run showed the model no images, set {dataset.section}.image_key="". '
            raise UserError(
                f"Cannot resume {checkpoint.path}: {dataset.section}.{key}={dataset.source.location} has other rows "
                f"than that run trained on. {hint}{ALLOW_CHANGES} {_REMEDY}"
            )
        changes[f"the content of {dataset.section}"] = (earlier_digest[:16], digest[:16])
    return changes


def check_hold_outs(job: Job, checkpoint: Checkpoint, sets: Sequence[PreparedSet[Any]]) -> None:
    """Refuse to hold out other rows of a source that the run has trained on.

    Which rows are held out depends on their number, so a few more rows would move trained ones into validation.
    """
    if job.data.allow_validation_overlap:
        return
    stored = stored_mixture(checkpoint, sets).sets
    earlier_digests = {mixed.held_out_digest for mixed in stored}
    earlier_rows = [fingerprint for mixed in stored for fingerprint in mixed.sample]
    for prepared in sets:
        split, key = prepared.split, f"{prepared.dataset.section}.split_validation_size"
        if not (split and split.held_out) or split.held_out_digest() in earlier_digests:
            continue
        if not earlier_rows:  # a checkpoint of release 946bc7c or earlier
            warn(f"If the rows or {key} have changed, it may now hold out rows that the run has trained on.")
        elif split.has_any_of(earlier_rows):
            raise UserError(
                f"Cannot resume {checkpoint.path}: {key} would now hold out other rows than before, which the run may "
                "have trained on. Leave that set as it was, and add new rows as a set of their own. Or set the key "
                f"to 0, and name other rows in data.validation. {ALLOW_OVERLAP}"
            )


def data_settings_digest(job: Job) -> str:
    """A digest of the training sets' weights, prompts, limits and environments."""
    values = _within(_training_values(job), _data_keys(job))
    free_values = _within(values, _keys_that_may_change(job))
    return digest_of_values({key: value for key, value in values.items() if key not in free_values})


def _stored_run(job: Job, report: Callable[[str], None]) -> tuple[Checkpoint | None, dict[str, Any] | None]:
    """The latest checkpoint in the job's folders, and the config in its log folder."""
    log_dir, checkpoint_dir = job.logger.log_dir, job.checkpointing.checkpoint_dir
    if checkpoint_dir:
        check_can_be_folder(checkpoint_dir, "checkpointing.checkpoint_dir")
    logged = earlier_config(log_dir) if log_dir else None
    folder = checkpoint_folder(job, Path(log_dir or "").expanduser())
    return latest_checkpoint(folder, report) if log_dir or checkpoint_dir else None, logged


def _filled_in[J: Job](job: J, settings: Mapping[str, Any]) -> J:
    """A copy of the job with the values of `settings`, by dotted key, where the job has null."""
    values = job.model_dump()
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = reduce(operator.getitem, sections, values)
        if section[name] is None:
            section[name] = value
    return validate(type(job), values)


def _check_may_start_over(job: Job, earlier_job: Job) -> None:
    """Refuse a log folder that has a run but no checkpoint, unless that run ended before its first save."""
    log_dir = str(job.logger.log_dir)
    earlier = earlier_job.checkpointing
    if not earlier.enabled:
        raise UserError(f"logger.log_dir={log_dir} holds a run that saved no checkpoints. Give another folder.")
    if earlier.checkpoint_dir != job.checkpointing.checkpoint_dir:
        raise UserError(
            f"The run in {log_dir} has checkpointing.checkpoint_dir={earlier.checkpoint_dir or 'null'}, and no "
            f"checkpoint is where this one looks. Set that key to resume. {_REMEDY}"
        )
    folder = checkpoint_folder(job, Path(log_dir).expanduser())
    steps = saved_steps(Path(log_dir).expanduser())
    if steps and not is_accounted_for(folder, steps):
        raise UserError(
            f"The run in {log_dir} saved step {steps[-1]}, but {folder} has no checkpoint. Put it back to resume. "
            f"To start over, delete {log_dir} or give another logger.log_dir."
        )


def _check_agrees(job: Job, stored: Mapping[str, Any], where: object) -> Job:
    """Refuse a job that would train differently from the `stored` config. Returns that config as a job."""
    if job.algorithm not in stored:
        raise UserError(f"Cannot resume {where}: it is not a run of {job.title}. {_REMEDY}")
    earlier_job = _stored_job(job, stored)
    free_keys = _keys_that_may_change(job)
    keys_with_permission = [*REWARD_KEYS, *_data_keys(job)]
    refused = _differences(earlier_job, job, ignored=[*free_keys, *keys_with_permission])
    changes = refused if job.checkpointing.allow_changes else _differences(earlier_job, job, ignored=free_keys)
    if not changes:
        return earlier_job

    differences = "; ".join(f"{key} is {now!r} but was {before!r}" for key, (before, now) in changes.items())
    advice = ""
    if str(earlier_job.model_dump()).count(FROM_PYTHON) > str(job.model_dump()).count(FROM_PYTHON):
        advice = " The run had objects from Python. Pass them again."
    elif not refused:
        advice = f" {ALLOW_CHANGES}"
    raise UserError(f"Cannot resume {where}: {differences}.{advice} {_REMEDY}")


def _stored_job(job: Job, stored: Mapping[str, Any]) -> Job:
    """A stored config as a job. A key that is newer than the run gets the value that stands for the run's behaviour."""
    return _filled_in(validate(type(job), migrated_config(with_known_secrets(stored))), settings_to_keep(stored))


def _differences(earlier_job: Job, job: Job, ignored: Sequence[str]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that differs, except within the `ignored` keys and sections."""
    before, now = _training_values(earlier_job), _training_values(job)
    # `data.train` shows which sets have come or gone, so their keys are left out.
    ignored = [*ignored, *(f"data.train.{name}" for name in set(before["data.train"]) ^ set(now["data.train"]))]
    pairs = {key: (before.get(key), now.get(key)) for key in before | now}
    changes = {key: pair for key, pair in pairs.items() if not may_stand_for(*pair)}
    ignored_changes = _within(changes, ignored)
    return {key: values for key, values in changes.items() if key not in ignored_changes}


def _within(values: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """The entries whose dotted key is one of `keys`, or lies in one of these sections."""
    wanted = set(keys)
    return {key: value for key, value in values.items() if not wanted.isdisjoint(key_prefixes(key))}


def _data_keys(job: Job) -> list[str]:
    return [*KEYS_FOR_DATA, *(f"{job.algorithm}.{key}" for key in LOOP_KEYS_FOR_DATA)]


def _training_values(job: Job) -> dict[str, Any]:
    """The job's values by dotted key. `data.train` has the names of a list's sets, whose keys stand under the names."""
    without_validation = job.data.model_copy(update={"validation": []})  # which may decide what a null resolves to
    values = redacted(job.model_copy(update={"data": without_validation}).resolved())
    entries = values["data"].pop("train")
    is_list = isinstance(entries, list)
    flat = dict(dotted(values))
    flat["data.train"] = sorted(entry["name"] for entry in entries) if is_list else []
    for entry in entries if is_list else [entries]:
        prefix = f"data.train.{entry['name']}." if is_list else "data.train."
        flat |= dotted({key: value for key, value in entry.items() if key not in _SET_KEYS_THAT_MAY_CHANGE}, prefix)
    return flat


def _keys_that_may_change(job: Job) -> list[str]:
    """The keys and sections in which a resumed job may always differ from its checkpoint."""
    env_sections = ["env", *(f"{dataset.section}.env" for dataset in training_sets(job.data))]
    return [
        *_MAY_CHANGE,
        *(f"{section}.{key}" for section in env_sections for key in KEYS_THAT_CHANGE_NO_SCORE),
        *(f"{section}.{key}" for section in job.models for key in _MODEL_KEYS_THAT_MAY_CHANGE),
        *(f"{job.algorithm}.{key}" for key in _LOOP_KEYS_THAT_MAY_CHANGE),
        *TUNABLE,
    ]
