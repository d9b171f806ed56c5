"""Every migration of stored configs and checkpoint records. None applies to what a user writes or types."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from nemo_rl.base.section import FROM_PYTHON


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
    return config


def migrated_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `checkpoint.json`, as `Record` takes them."""
    record = dict(stored) | {"config": migrated_config(stored["config"])}
    # Release 946bc7c had digests of code alone. Those of Python objects were of their source, and cannot be compared.
    if "reward_code" in record:
        code = record.pop("reward_code")
        record["digests"] = {name: digest for name, digest in code.items() if not name.startswith(FROM_PYTHON)}
    return record
