"""Every migration of stored configs, checkpoint records and episodes. None applies to what a user writes or types."""

from collections.abc import Mapping
from copy import deepcopy
from itertools import groupby
from typing import Any

from nemo_rl.base.section import FROM_PYTHON, dotted

# Setting one of these keys to true turns off a check of the data.
_DATA_CHECKS = (
    "data.allow_validation_overlap",
    "data.allow_unused_columns",
    "data.allow_suspect_rows",
    "data.keep_tool_text",
)
_ONCE_HAD_OTHER_DEFAULTS = (
    *("policy.max_total_sequence_length", "policy.scheduler.name", "data.overlong", "data.unrendered_reasoning"),
    *_DATA_CHECKS,
)
_DEFAULTS_BY_TASK = ("value.optimizer.kwargs.lr", "value.scheduler.name")  # a resumed run may have other data


def migrated_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.yaml` of a run or the config of a checkpoint, in today's keys and values."""
    config = deepcopy(dict(stored))
    generation = config.get("policy", {}).get("generation", {})
    vllm = generation.get("vllm_cfg", {})
    # Release 9a27119 wrote these two values into every config, whatever its backend.
    if vllm.get("refit_transport") == "object_store":
        uses_vllm = generation.get("backend") == "vllm"
        vllm["refit_transport"] = "gloo" if uses_vllm else "auto"
        if vllm.get("gpu_memory_utilization") == 0.75 and not uses_vllm:
            vllm["gpu_memory_utilization"] = "auto"
    # These keys had no effect on sampling, and now follow from `policy.lora`.
    for key in ("max_lora_rank", "lora_target_modules", "lora_dtype"):
        generation.get("vllm_kwargs", {}).pop(key, None)
    return config


def settings_to_keep(stored: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, the values that a resumed run takes for the keys that its command leaves unset.

    Only keys whose defaults depend on the release or on the data are included. With the stored values, repeating the
    command that began a run resumes it with the same rows and the same learning rate.
    """
    values = dict(dotted(stored))
    if "data.allow_validation_overlap" not in values:  # release 946bc7c or earlier, which had none of these checks
        samples = "generation" in stored.get("policy", {})
        values |= dict.fromkeys(_DATA_CHECKS, True)
        values |= {"data.overlong": "truncate"} if samples else {"data.unrendered_reasoning": "drop"}
    return {key: values[key] for key in (*_ONCE_HAD_OTHER_DEFAULTS, *_DEFAULTS_BY_TASK) if values.get(key) is not None}


def migrated_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `checkpoint.json`, as `Record` takes them."""
    record = dict(stored) | {"config": migrated_config(stored["config"])}
    # Up to release 946bc7c, the importance-sampling correction was false by default. The default is null now, and
    # going from the old default to the new must not count as a change of the config.
    loss_fn = record["config"].get("loss_fn", {})
    if "digests" not in record and loss_fn.get("use_importance_sampling_correction") is False:
        loss_fn["use_importance_sampling_correction"] = None
    # Release 946bc7c had digests of code alone. It hashed a function that was passed as a Python object by its
    # source, so such a digest cannot be compared with today's, and is dropped.
    if "reward_code" in record:
        code = record.pop("reward_code")
        record["digests"] = {name: digest for name, digest in code.items() if not name.startswith(FROM_PYTHON)}
    return record


def migrated_episode(stored: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an episode in a checkpoint's `buffer.json`. Its branches name entries of `arrays`."""
    episode = dict(stored)
    if "turn_lengths" not in episode:  # before rewards per turn. Each run of sampled tokens is a turn
        masks = [arrays[branch["sampled"]].tolist() for branch in episode["branches"]]
        episode["turn_lengths"] = [len(list(run)) for mask in masks for is_sampled, run in groupby(mask) if is_sampled]
    return episode
