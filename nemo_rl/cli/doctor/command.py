"""The `nemo-rl doctor` command: one line for each thing that a run needs of this machine, with a remedy if it fails.

It checks the GPU driver, shared memory and the kernels in this process. Then smoke_test.py trains a tiny model on real
workers, and refits a generator with it, that is, sends it the new weights.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Literal, Self

import torch

from nemo_rl.base.streams import say
from nemo_rl.cli.doctor.smoke_test import run_smoke_test, save_tiny_model
from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.nn import flash
from nemo_rl.nn.attention import attention_fault
from nemo_rl.nn.device import driver_fault
from nemo_rl.nn.kernels import check, table
from nemo_rl.nn.kernels.native import library, products
from nemo_rl.runtime.ray import shared_memory

_ENFORCE_EAGER = "policy.generation.vllm_cfg.enforce_eager=true"
_NEEDS_GPU = "it needs a GPU"
_PLAIN_ON_CPU = "a CPU has no kernel for it, and runs plain torch"
_CPU = torch.device("cpu")
_EARLIER_FAILURE = "an earlier check failed"
_REFIT_WORKS = "after a step, the generator has the policy's logprobs"


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    subject: str
    verdict: Literal["ok", "FAILED", "skipped"]
    text: str

    @classmethod
    def of(cls, subject: str, fault: str | None, success: str, remedy: str = "") -> Self:
        """A failure whose text is `fault` and `remedy`, or if there is no fault, a pass whose text is `success`."""
        if fault:
            return cls(subject, "FAILED", f"{fault.rstrip('.')}. {remedy}".rstrip())
        return cls(subject, "ok", success)


def run() -> None:
    """Print each finding as soon as it is known. Raises UserError at the end if any check has failed."""
    os.environ["RAY_ADDRESS"] = "local"  # this machine is checked, and never a cluster
    failures = 0
    for finding in findings():
        say(f"{finding.verdict:8}{finding.subject}: {finding.text}")
        if finding.verdict == "FAILED":
            failures += 1
    if failures:
        raise UserError(f"{failures} of the checks failed.")


def findings() -> Iterator[Finding]:
    """Run all the checks, one after another."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    yield _check_driver(gpus)
    fault = shared_memory.fault(shared_memory.size(), shared_memory.default_store())
    yield Finding.of("shared memory", fault, "enough for Ray's object store")
    yield from check_fused_kernels(gpus)
    yield from check_recurrent_kernels(gpus)
    yield check_attention(gpus)
    if not gpus:
        yield check_native_product()
    with tempfile.TemporaryDirectory() as model_folder:
        save_tiny_model(model_folder)
        yield from _check_workers(model_folder, gpus)


def _check_driver(gpus: int) -> Finding:
    if fault := driver_fault():
        return Finding.of("driver", fault, success="")
    if not gpus:
        return Finding("driver", "skipped", "no GPU is visible. In Docker, pass --gpus all")
    return Finding("driver", "ok", f"{gpus} of {torch.cuda.get_device_name()}, with CUDA {torch.version.cuda}")


def check_fused_kernels(gpus: int) -> Iterator[Finding]:
    """Compare each fused kernel of a transformer's layers and head with its counterpart in plain torch."""
    for name in check.ARGUMENTS:
        yield _check_kernel(name, gpus)


def check_recurrent_kernels(gpus: int) -> Iterator[Finding]:
    """Compare each fused kernel of the recurrent layers with its counterpart in plain torch."""
    for name in check.RECURRENT_ARGUMENTS:
        yield _check_kernel(name, gpus)


def _check_kernel(name: str, gpus: int) -> Finding:
    if not gpus:
        if getattr(table.native_kernels(), name) is getattr(table.PLAIN, name):
            return Finding(f"kernel {name}", "skipped", _PLAIN_ON_CPU)
        return _native_finding(f"kernel {name}", table.fused_faults(_CPU, torch.float32)[name])
    device = torch.device("cuda", 0)
    if name in check.ARGUMENTS:
        fault = table.fused_faults(device, torch.bfloat16)[name]
    else:
        fault = table.recurrent_fault(name, device, torch.bfloat16)
    remedy = "Triton needs gcc and Python's headers. Until then, runs use plain torch."
    return Finding.of(f"kernel {name}", fault, "equals plain torch", remedy)


def check_attention(gpus: int) -> Finding:
    """Switch to the newest FlashAttention that works, as a worker does, and compare it with plain torch.

    Without GPUs, compare the CPU's native attention instead.
    """
    if not gpus:
        return _native_finding("attention", attention_fault(_CPU, head_dim=64, native=True))
    device = torch.device("cuda", 0)
    fault = flash.use_newest(device, partial(attention_fault, device)) or attention_fault(device, sinks=True)
    remedy = "Reinstall or remove any flash-attn package, or set policy.precision=float32."
    return Finding.of("attention", fault, f"FlashAttention {flash.version()} equals plain torch", remedy)


def check_native_product() -> Finding:
    """Compare the matrix product with which the transformers engine decodes on a CPU with plain torch."""
    return _native_finding("matrix product", products.fault())


def _native_finding(subject: str, fault: str | None) -> Finding:
    if why_not := library.fault():  # a machine without a compiler is slower, and not broken
        return Finding(subject, "skipped", why_not)
    remedy = "Runs notice this too, and use plain torch, which is slower."
    return Finding.of(subject, fault, "the CPU's C kernel equals plain torch in float32", remedy)


def _check_workers(model_folder: str, gpus: int) -> Iterator[Finding]:
    """Run the smoke test with one refit transport. If it passes, run it with each other transport, and with LoRA."""
    why_no_vllm = _why_vllm_cannot_run(gpus)

    def smoke_test(transport: str, with_lora: bool = False) -> dict[str, str | None]:
        """Run the smoke test with this refit transport, and return the fault of each stage.

        All else is as in a default run, so vLLM compiles, and keeps its CUDA graphs through sleep and refit.
        """
        vllm_cfg = {} if why_no_vllm else {"refit_transport": transport}
        config = GenerationConfig.model_validate({"vllm_cfg": vllm_cfg, "colocated": {"enabled": transport != "nccl"}})
        return run_smoke_test(model_folder, gpus, config, with_lora)

    first_transport = "gloo" if gpus else "ipc"
    fault_by_stage = smoke_test(first_transport)
    yield from _findings_by_stage(fault_by_stage, first_transport, gpus, why_no_vllm)

    def check_variant(
        subject: str, transport: str, why_skipped: str | None, remedy: str, lora: bool = False
    ) -> Finding:
        if why_skipped or any(fault_by_stage.values()):
            return Finding(subject, "skipped", why_skipped or _EARLIER_FAILURE)
        first_fault = next(filter(None, smoke_test(transport, lora).values()), None)
        return Finding.of(subject, first_fault, _REFIT_WORKS, remedy)

    remedy = "Set policy.generation.vllm_cfg.refit_transport=gloo."
    if gpus:
        yield check_variant("refit by ipc", "ipc", why_no_vllm, remedy)
    why_no_nccl = why_no_vllm or ("it needs two GPUs" if gpus < 2 else None)
    yield check_variant("refit by nccl", "nccl", why_no_nccl, remedy)
    remedy = "With LoRA, set policy.generation.vllm_kwargs.enable_lora=false."
    yield check_variant("vLLM's LoRA", first_transport, why_no_vllm, remedy, lora=True)


def _findings_by_stage(
    fault_by_stage: dict[str, str | None], transport: str, gpus: int, why_no_vllm: str | None
) -> Iterator[Finding]:
    """A finding for each stage of one smoke test. A stage that the test did not reach is not in `fault_by_stage`."""

    def finding(stage: str, subject: str, success: str, remedy: str = "", why_skipped: str | None = None) -> Finding:
        if why_skipped or stage not in fault_by_stage:
            return Finding(subject, "skipped", why_skipped or _EARLIER_FAILURE)
        return Finding.of(subject, fault_by_stage[stage], success, remedy)

    yield finding("start", subject="workers", success="Ray starts the policy and the generator")
    yield finding(
        "collective",
        subject="NCCL",
        success=f"a sum over {gpus} ranks is right",
        remedy="Run again with NCCL_DEBUG=INFO. On some machines NCCL_P2P_DISABLE=1 helps.",
        why_skipped=None if gpus else _NEEDS_GPU,
    )
    refit_remedy = "Check the loopback interface, and the versions in uv.lock."
    if not why_no_vllm:
        refit_remedy += f" Or set {_ENFORCE_EAGER}."
    yield finding("refit", subject=f"refit by {transport}", success=_REFIT_WORKS, remedy=refit_remedy)
    yield finding(
        "sleep",
        subject="vLLM's sleep and wake",
        success="it frees its memory, and generates again",
        remedy=f"Set {_ENFORCE_EAGER}, or policy.generation.colocated.enabled=false.",
        why_skipped=why_no_vllm,
    )


def _why_vllm_cannot_run(gpus: int) -> str | None:
    if not gpus:
        return _NEEDS_GPU
    if find_spec("vllm") is None:
        return 'it needs vLLM: pip install ".[vllm]"'
    return None
