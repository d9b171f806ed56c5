"""The parts that compare the device's kernels with plain torch. The checks are those of `nemo-rl doctor`."""

from collections.abc import Iterable

from nemo_rl.cli.doctor import command as doctor
from nemo_rl.nn import flash
from report_parts.hardware import required_device
from report_parts.section import Context, Section


def check_kernels(section: Section, context: Context) -> None:
    required_device(context)
    if context.on_gpu:
        _start_table(section, "bfloat16")
        _add_rows(section, doctor.check_fused_kernels(gpus=1))
        _add_rows(section, [doctor.check_attention(gpus=1)])
        section.summarise(f"The fused kernels and FlashAttention {flash.version()} equal plain torch")
    else:
        section.paragraph("A CPU runs C kernels only in float32. The other parts run in bfloat16, and do not use them.")
        _start_table(section, "float32")
        _add_rows(section, doctor.check_fused_kernels(gpus=0))
        _add_rows(section, [doctor.check_attention(gpus=0), doctor.check_native_product()])
        section.summarise("The CPU's C kernels equal plain torch, in float32")


def check_recurrent(section: Section, context: Context) -> None:
    required_device(context)
    _start_table(section, "bfloat16")
    _add_rows(section, doctor.check_recurrent_kernels(gpus=1))
    section.summarise("They equal plain torch")


def _start_table(section: Section, dtype: str) -> None:
    section.paragraph(f"Each kernel's values and gradients are compared with plain torch, in {dtype}.")
    section.table("Kernel", "Result", "Details")


def _add_rows(section: Section, findings: Iterable[doctor.Finding]) -> None:
    for finding in findings:
        section.row(finding.subject, finding.verdict, finding.text)
        if finding.verdict == "FAILED":
            section.fail(f"{finding.subject}: {finding.text}")
