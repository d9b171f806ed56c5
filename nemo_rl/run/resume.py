"""Deciding whether a job starts afresh or goes on from a checkpoint."""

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
from nemo_rl.chat.processor import model_file
from nemo_rl.chat.turn_ends import GENERATION_CONFIG
from nemo_rl.checkpoint.config import ALLOW_CHANGES, REWARD_KEYS, TUNABLE
from nemo_rl.checkpoint.folder import CHECKPOINTS, MODEL_FILES, Checkpoint, is_accounted_for, latest_checkpoint
from nemo_rl.checkpoint.migrations import migrated_config, settings_to_keep
from nemo_rl.checkpoint.saver import Identity
from nemo_rl.config import ALGORITHMS, Job, validate
from nemo_rl.data.prepare import Summary
from nemo_rl.errors import UserError, first_line
from nemo_rl.policy.config import MegatronConfig
from nemo_rl.policy.roles import TeacherConfig
from nemo_rl.tracking.folder import check_can_be_folder, earlier_config, saved_steps

_SHAPE_UPDATES = {"moe_aux_loss_coeff", "freeze_moe_router"}
# Keys that change where and how fast a run goes, how long, or what it records, but not its updates.
_MAY_CHANGE = (
    *("logger", "cluster", "checkpointing", "dry_run", "data.validation", "data.cache_dir"),
    *("data.train.data_path", "data.encoding"),  # the rows themselves are compared
    *("policy.sequence_packing", "policy.dynamic_batching", "policy.train_micro_batch_size", "policy.dtensor_cfg"),
    *(f"policy.megatron_cfg.{key}" for key in MegatronConfig.model_fields.keys() - _SHAPE_UPDATES),
    *(f"teacher.{key}" for key in TeacherConfig.model_fields if key != "model_name"),
    *("policy.precision", "policy.fp8", "policy.compile", "policy.fused_kernels"),
    *("env.num_workers", "env.timeout_seconds", "env.episode_timeout_seconds", "env.max_concurrent_episodes"),
    *("env.on_other_nodes", "env.endpoint_host", "env.endpoint_port", "env.pass_variables"),
    *(f"policy.generation.{key}" for key in ("backend", "batch_size", "colocated", "vllm_cfg", "vllm_kwargs")),
    *(
        f"{loop}.{key}"
        for loop in ALGORITHMS
        for key in ("max_num_steps", "max_num_epochs", "val_period", "val_at_start", "val_at_end", "max_val_samples")
    ),
)
_REMEDY = "To start a new run, give another logger.log_dir and checkpointing.checkpoint_dir."


def checkpoint_folder(job: Job, run_folder: Path) -> Path:
    return Path(job.checkpointing.checkpoint_dir or run_folder / CHECKPOINTS).expanduser().absolute()


def with_stored_settings[J: Job](job: J) -> J:
    """The job as it goes on from the run in its folders, if they hold one."""
    found, logged = _stored_run(job, lambda _: None)
    stored = found.record.config if found else logged
    return _filled_in(job, settings_to_keep(stored)) if stored and job.algorithm in stored else job


def find_resumable(job: Job, report: Callable[[str], None] = warn) -> Checkpoint | None:
    """The latest checkpoint of this job's folders. Refuses folders that belong to another job. Writes nothing."""
    log_dir, checkpoint_dir = job.logger.log_dir, job.checkpointing.checkpoint_dir
    folder = checkpoint_folder(job, Path(log_dir or "").expanduser())
    found, logged = _stored_run(job, report)
    if found:
        _check_agrees(job, found.record.config, found.path)
    if logged is not None:
        earlier = _check_agrees(job, logged, log_dir).checkpointing
        # With no checkpoint, only a run that ended before its first is started over.
        if not found and not earlier.enabled:
            raise UserError(f"logger.log_dir={log_dir} holds a run that saved no checkpoints. Give another folder.")
        if not found and earlier.checkpoint_dir != checkpoint_dir:
            raise UserError(
                f"The run in {log_dir} has checkpointing.checkpoint_dir={earlier.checkpoint_dir or 'null'}, and no "
                f"checkpoint is where this one looks. Set that key to resume. {_REMEDY}"
            )
        saved = [] if found else saved_steps(Path(str(log_dir)).expanduser())
        if saved and not is_accounted_for(folder, saved):
            raise UserError(
                f"The run in {log_dir} saved step {saved[-1]}, but {folder} has no checkpoint. Put it back to resume. "
                f"To start over, delete {log_dir} or give another logger.log_dir."
            )
    return found


def model_file_digests(section: str, model_name: str) -> dict[str, str]:
    """Of the files that decide what a model computes from its weights, and where its turns end."""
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
    """Dynamic sampling uses up more rows than its steps train on, perhaps more than a lowered limit now allows."""
    record, loop = checkpoint.record, job.loop
    epochs = loop.max_num_epochs or (None if loop.max_num_steps else 1)
    if epochs and record.data_position > max(epochs * rows, record.step * job.rows_per_step):
        used = -(-record.data_position // rows)
        raise UserError(
            f"Cannot resume {checkpoint.path}: it has sampled prompts from {used} epochs, which is more than "
            f"{job.algorithm}.max_num_epochs={epochs}. Raise that key to go on."
        )


def check_same_data(job: Job, checkpoint: Checkpoint, identity: Identity, rows: Summary) -> None:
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
    """With the values of `settings`, by dotted key, where the job has null."""
    values = job.model_dump()
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = reduce(operator.getitem, sections, values)
        if section[name] is None:
            section[name] = value
    return validate(type(job), values)


def _check_agrees(job: Job, stored: Mapping[str, Any], where: object) -> Job:
    if job.algorithm not in stored:
        raise UserError(f"Cannot resume {where}: it is not a run of {job.title}. {_REMEDY}")
    # A key that is newer than the run gets the value that stands for the run's behaviour, or else its default.
    earlier = _filled_in(validate(type(job), migrated_config(stored)), settings_to_keep(stored))
    then, now = dict(dotted(redacted(earlier.resolved()))), dict(dotted(redacted(job.resolved())))
    free = (*_MAY_CHANGE, *TUNABLE, *(REWARD_KEYS if job.checkpointing.allow_changes else ()))
    differences = {
        key: f"{key} is {now.get(key)!r} but was {then.get(key)!r}"
        for key in then | now
        if then.get(key) != now.get(key) and not any(f"{key}.".startswith(f"{prefix}.") for prefix in free)
    }
    if differences:
        lacks_objects = str(then).count(FROM_PYTHON) > str(now).count(FROM_PYTHON)
        lost = " The run had objects from Python. Pass them again." * lacks_objects
        allow = f" {ALLOW_CHANGES}" if differences.keys() <= set(REWARD_KEYS) and not lacks_objects else ""
        raise UserError(f"Cannot resume {where}: {'; '.join(differences.values())}.{lost}{allow} {_REMEDY}")
    return earlier
