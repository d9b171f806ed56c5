"""Deciding whether a job starts afresh or goes on from a checkpoint, and refusing one that belongs to another job."""

import json
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from nemo_rl.base import checksums
from nemo_rl.base.secrets import redacted
from nemo_rl.base.section import FROM_PYTHON, dotted
from nemo_rl.base.streams import warn
from nemo_rl.chat.model_files import GENERATION_CONFIG, model_file
from nemo_rl.checkpoint.config import ALLOW_CHANGES, REWARD_KEYS, TUNABLE
from nemo_rl.checkpoint.folder import CHECKPOINTS, MODEL_FILES, Checkpoint, is_accounted_for, latest_checkpoint
from nemo_rl.checkpoint.migrations import migrated_config, settings_to_keep
from nemo_rl.checkpoint.saver import Identity
from nemo_rl.config.validation import validate
from nemo_rl.data.cache import Summary
from nemo_rl.errors import UserError, first_line
from nemo_rl.policy.config import MegatronConfig
from nemo_rl.run.job import Job
from nemo_rl.tracking.folder import check_can_be_folder, earlier_config, saved_steps

_MEGATRON_KEYS_THAT_SHAPE_UPDATES = {"moe_aux_loss_coeff", "freeze_moe_router"}
# Keys that change where and how fast a run goes, how long, or what it records, but not its updates.
_MAY_CHANGE = (
    *("logger", "cluster", "checkpointing", "dry_run", "data.validation", "data.cache_dir"),
    *("data.train.data_path", "data.encoding"),  # the rows themselves are compared
    *("env.num_workers", "env.timeout_seconds", "env.episode_timeout_seconds", "env.max_concurrent_episodes"),
    *("env.on_other_nodes", "env.endpoint_host", "env.endpoint_port", "env.pass_variables"),
)
# The same, within the section of each model and within the algorithm's section.
_MODEL_KEYS_THAT_MAY_CHANGE = (
    *("sequence_packing", "dynamic_batching", "train_micro_batch_size", "dtensor_cfg"),
    *(f"megatron_cfg.{key}" for key in MegatronConfig.model_fields.keys() - _MEGATRON_KEYS_THAT_SHAPE_UPDATES),
    *("precision", "fp8", "compile", "fused_kernels"),
    *(f"generation.{key}" for key in ("backend", "batch_size", "colocated", "vllm_cfg", "vllm_kwargs")),
)
_LOOP_KEYS_THAT_MAY_CHANGE = (
    *("max_num_steps", "max_num_epochs"),
    *("val_period", "val_at_start", "val_at_end", "max_val_samples"),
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


def check_has_rows_left(job: Job, checkpoint: Checkpoint, rows: int) -> None:
    """Refuse to resume a run that has already used more epochs than `max_num_epochs`.

    Dynamic sampling uses up more rows than its steps train on, perhaps more than a lowered limit now allows.
    """
    record, loop = checkpoint.record, job.loop
    epochs = loop.max_num_epochs or (None if loop.max_num_steps else 1)
    if epochs and record.data_position > max(epochs * rows, record.step * job.rows_per_step):
        used = -(-record.data_position // rows)
        raise UserError(
            f"Cannot resume {checkpoint.path}: it has sampled prompts from {used} epochs, which is more than "
            f"{job.algorithm}.max_num_epochs={epochs}. Raise that key to go on."
        )


def check_same_data(job: Job, checkpoint: Checkpoint, identity: Identity, rows: Summary) -> None:
    """Refuse to resume with another tokenizer, chat template or training rows."""
    if checkpoint.record.tokenizer != identity.tokenizer:
        raise UserError(
            f"Cannot resume {checkpoint.path}: the files behind policy.tokenizer.name or .chat_template have changed. "
            f"The run's own are in its {MODEL_FILES} folder. {_REMEDY}"
        )
    if checkpoint.record.data_digest not in (rows.digest, rows.ordered_digest):
        key = "data_path" if job.data.train.data_path else "dataset_name"
        raise UserError(
            f"Cannot resume {checkpoint.path}: data.train.{key}={job.data.train.name} has other rows than that run "
            f"trained on. {_REMEDY}"
        )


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
    # A key that is newer than the run gets the value that stands for the run's behaviour, or else its default.
    earlier_job = _filled_in(validate(type(job), migrated_config(stored)), settings_to_keep(stored))
    before = dict(dotted(redacted(earlier_job.resolved())))
    now = dict(dotted(redacted(job.resolved())))
    free_prefixes = tuple(f"{key}." for key in _keys_that_may_change(job))
    changed = [
        key for key in before | now if before.get(key) != now.get(key) and not f"{key}.".startswith(free_prefixes)
    ]
    if not changed:
        return earlier_job

    differences = "; ".join(f"{key} is {now.get(key)!r} but was {before.get(key)!r}" for key in changed)
    advice = ""
    if str(before).count(FROM_PYTHON) > str(now).count(FROM_PYTHON):
        advice = " The run had objects from Python. Pass them again."
    elif set(changed) <= set(REWARD_KEYS):
        advice = f" {ALLOW_CHANGES}"
    raise UserError(f"Cannot resume {where}: {differences}.{advice} {_REMEDY}")


def _keys_that_may_change(job: Job) -> list[str]:
    """The keys and sections in which a resumed job may differ from its checkpoint."""
    return [
        *_MAY_CHANGE,
        *(f"{section}.{key}" for section in job.models for key in _MODEL_KEYS_THAT_MAY_CHANGE),
        *(f"{job.algorithm}.{key}" for key in _LOOP_KEYS_THAT_MAY_CHANGE),
        *TUNABLE,
        *(REWARD_KEYS if job.checkpointing.allow_changes else ()),
    ]
