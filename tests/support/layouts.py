"""Parallel layouts by short names, such as "megatron tp2 sp dp2"."""

import json
from math import lcm


def parse(layout, per_rank=None, **settings):
    """The number of ranks, and the policy's settings."""
    worker, *words = layout.split()
    tp, cp, pp, vp, ep, dp = (
        next((int(w[2:]) for w in words if w[:2] == axis), 1) for axis in ("tp", "cp", "pp", "vp", "ep", "dp")
    )
    etp = next((int(word[3:]) for word in words if word[:3] == "etp"), None)
    common = {
        "context_parallel_size": cp,
        "sequence_parallel": "sp" in words,
        "activation_checkpointing": "recompute" in words,
    }
    if worker == "megatron":
        sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
        sizes["virtual_pipeline_model_parallel_size"] = vp if vp > 1 else None
        sizes["expert_tensor_parallel_size"] = etp
        backend = {"megatron_cfg": {"enabled": True, **common, **sizes, **settings.pop("megatron_cfg", {})}}
    else:
        sizes = {"tensor_parallel_size": tp, "expert_parallel_size": ep}
        backend = {
            "dtensor_cfg": {"cpu_offload": "offload" in words, **common, **sizes, **settings.pop("dtensor_cfg", {})}
        }
    packing = {
        "scheduler": "dynamic_cp" if "dynamic" in words else "dp_balanced",
        "max_seqlen_per_dp_cp_rank": per_rank,
    }
    ranks = pp * dp * lcm(tp * cp, (etp or tp) * ep)
    return ranks, {**backend, "fp8": "fp8" in words, "sequence_packing": packing} | settings


def as_overrides(settings, prefix="policy"):
    """The same settings as the command line takes them."""
    overrides = []
    for key, value in settings.items():
        is_section = isinstance(value, dict)
        overrides += as_overrides(value, f"{prefix}.{key}") if is_section else [f"{prefix}.{key}={json.dumps(value)}"]
    return overrides
