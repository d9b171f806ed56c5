"""`nemo-rl doctor`: one line for each thing that a run needs of this machine, with the remedy if it fails."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch

from nemo_rl.base.streams import say
from nemo_rl.cli.doctor.smoke_test import run_smoke_test, save_tiny_model
from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.nn import flash
from nemo_rl.nn.attention import attention_fault
from nemo_rl.nn.device import driver_fault
from nemo_rl.nn.kernels import check, table
from nemo_rl.runtime.ray import shared_memory

_TRANSPORT_KEY = "policy.generation.vllm_cfg.refit_transport"
_EAGER = "policy.generation.vllm_cfg.enforce_eager=true"


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: str  # "ok", "FAILED" or "skipped"
    text: str

    @classmethod
    def of(cls, subject: str, fault: str | None, success: str, remedy: str = "") -> "Finding":
        if fault:
            return cls(subject, "FAILED", f"{fault.rstrip('.')}. {remedy}".rstrip())
        return cls(subject, "ok", success)


def run() -> None:
    os.environ["RAY_ADDRESS"] = "local"
    failures = 0
    for finding in findings():
        say(f"{finding.verdict:8}{finding.subject}: {finding.text}")
        failures += finding.verdict == "FAILED"
    if failures:
        raise UserError(f"{failures} of the checks failed.")


def findings() -> Iterator[Finding]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (fault := driver_fault()) or gpus:
        found = f"{gpus} of {gpus and torch.cuda.get_device_name()}, with CUDA {torch.version.cuda}"
        yield Finding.of("driver", fault, found)
    else:
        yield Finding("driver", "skipped", "no GPU is visible. In Docker, pass --gpus all")
    fault = shared_memory.fault(shared_memory.size(), shared_memory.default_store())
    yield Finding.of("shared memory", fault, "enough for Ray's object store")
    yield from _kernels(gpus)
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        yield from _workers(folder, gpus)


def _kernels(gpus: int) -> Iterator[Finding]:
    device, dtype = (torch.device("cuda", 0), torch.bfloat16) if gpus else (torch.device("cpu"), torch.float32)
    remedy = "Triton needs gcc and Python's headers. Until then, runs use plain torch."
    for name in check.ARGUMENTS | check.RECURRENT_ARGUMENTS:
        if gpus:
            faults = table.fused_faults(device, dtype)
            fault = faults[name] if name in faults else table.recurrent_fault(name, device, dtype)
            yield Finding.of(f"kernel {name}", fault, "equals plain torch", remedy)
        else:
            yield Finding(f"kernel {name}", "skipped", "a CPU runs plain torch")
    if not gpus:
        yield Finding("attention", "skipped", "a CPU runs plain torch")
        return
    fault = flash.use_newest(device, partial(attention_fault, device)) or attention_fault(device, sinks=True)
    remedy = "Reinstall or remove any flash-attn package, or set policy.precision=float32."
    yield Finding.of("attention", fault, f"FlashAttention {flash.version()} equals plain torch", remedy)


def _workers(folder: str, gpus: int) -> Iterator[Finding]:
    has_vllm = gpus > 0 and find_spec("vllm") is not None
    lacking = None if has_vllm else 'it needs vLLM: pip install ".[vllm]"' if gpus else "it needs a GPU"

    def rehearsal(transport: str, with_lora: bool = False) -> dict[str, str | None]:
        """All else is as in a default run, so vLLM compiles, and keeps its CUDA graphs through sleep and refit."""
        vllm_cfg = {"refit_transport": transport} if has_vllm else {}
        config = GenerationConfig.model_validate({"vllm_cfg": vllm_cfg, "colocated": {"enabled": transport != "nccl"}})
        return run_smoke_test(folder, gpus, config, with_lora)

    faults = rehearsal(first := "gloo" if gpus else "ipc")

    def stage(subject: str, name: str, success: str, remedy: str = "", skipped: str | None = None) -> Finding:
        if skipped or name not in faults:
            return Finding(subject, "skipped", skipped or "an earlier check failed")
        return Finding.of(subject, faults[name], success, remedy)

    agrees = "after a step, the generator has the policy's logprobs"
    yield stage("workers", "start", "Ray starts the policy and the generator")
    remedy = "Run again with NCCL_DEBUG=INFO. On some machines NCCL_P2P_DISABLE=1 helps."
    yield stage("NCCL", "collective", f"a sum over {gpus} ranks is right", remedy, None if gpus else lacking)
    remedy = "Check the loopback interface, and the versions in uv.lock."
    yield stage(f"refit by {first}", "refit", agrees, f"{remedy} Or set {_EAGER}." if has_vllm else remedy)
    remedy = f"Set {_EAGER}, or policy.generation.colocated.enabled=false."
    yield stage("vLLM's sleep and wake", "sleep", "it frees its memory, and generates again", remedy, lacking)
    others = {"ipc": lacking} if gpus else {}
    others["nccl"] = lacking or (None if gpus > 1 else "it needs two GPUs")
    for transport, skipped in others.items():
        if skipped or any(faults.values()):
            yield Finding(f"refit by {transport}", "skipped", skipped or "an earlier check failed")
        else:
            fault = next(filter(None, rehearsal(transport).values()), None)
            yield Finding.of(f"refit by {transport}", fault, agrees, f"Set {_TRANSPORT_KEY}=gloo.")
    if lacking or any(faults.values()):
        yield Finding("vLLM's LoRA", "skipped", lacking or "an earlier check failed")
    else:
        fault = next(filter(None, rehearsal(first, with_lora=True).values()), None)
        remedy = "With LoRA, set policy.generation.vllm_kwargs.enable_lora=false."
        yield Finding.of("vLLM's LoRA", fault, agrees, remedy)
