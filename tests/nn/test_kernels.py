"""The fused kernels, under Triton's interpreter and through its compiler."""

from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest
import torch

from nemo_rl.compat.simulated_gpu.meter import kernel_traffic
from nemo_rl.nn import head
from nemo_rl.nn.kernels import check, plain, table
from tests.support import oracle, tiny, triton_on_cpu
from tests.support.batches import supervised
from tests.support.layouts import parse
from tests.support.ranks import OneRank
from tests.support.recurrent import OPERATORS, operator_error
from tests.support.training import PADDED, Case, config, packed

CPU = torch.device("cpu")
needs_triton = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function in a process where Triton interprets its kernels."""
    with triton_on_cpu.process(triton_on_cpu.interpret) as process:
        yield lambda *call: process.submit(*call).result()


@pytest.fixture(scope="module")
def compiled():
    """Calls a function in a process where Triton compiles its kernels, and runs none."""
    with triton_on_cpu.process(triton_on_cpu.compile_for_sm_90) as process:
        yield lambda *call: process.submit(*call).result()


def fault_and_traffic(name):
    triton_on_cpu.launches.clear()
    with patch.dict(check.TOLERANCE, {torch.float32: 2e-6}):
        fault = check.operator_fault(name, getattr(table.fused_kernels(), name), CPU, torch.float32)
    traffic = [(kernel_traffic(launch.kernel, launch.arguments), launch.traffic) for launch in triton_on_cpu.launches]
    return fault, traffic


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("name", check.ARGUMENTS)
def test_a_fused_kernel_equals_its_reference_and_moves_the_bytes_that_are_counted(interpreted, name):
    fault, launches = interpreted(fault_and_traffic, name)
    assert fault is None
    assert len(launches) == (0 if name == "add_product" else 2)
    for counted, measured in launches:
        for counted_bytes, measured_bytes in zip(counted, measured, strict=True):
            assert measured_bytes <= counted_bytes <= 1.1 * measured_bytes  # RoPE reads only one half of its tables


def assembly(name):
    triton_on_cpu.assemblies.clear()
    check.outputs_and_gradients(getattr(table.fused_kernels(), name), check.ARGUMENTS[name], CPU, torch.bfloat16)
    return [(".target sm_90" in asm["ptx"], asm["cubin"][:4]) for asm in triton_on_cpu.assemblies]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in check.ARGUMENTS if name != "add_product"])
def test_forward_and_backward_compile_for_sm_90(compiled, name):
    assert compiled(assembly, name) == [(True, b"\x7fELF")] * 2


def with_all_fused():
    return replace(table.fused_kernels(), **{name: table.recurrent_kernel(name) for name in check.RECURRENT_ARGUMENTS})


def recurrent_errors(name, operator):
    triton_on_cpu.launches.clear()
    fault = table.recurrent_fault(name, CPU, torch.float32)
    counted_bytes = np.sum([kernel_traffic(launch.kernel, launch.arguments) for launch in triton_on_cpu.launches])
    measured_bytes = np.sum([launch.traffic for launch in triton_on_cpu.launches])
    sequences, _ = tiny.nested(reply=70)
    error = operator_error(operator, supervised(sequences[:5]), with_all_fused())
    return fault, error, counted_bytes / measured_bytes


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(("name", "operator"), list(zip(check.RECURRENT_ARGUMENTS, OPERATORS, strict=True)))
def test_a_fused_recurrence_equals_its_definition_on_a_forest(interpreted, name, operator):
    fault, error, counted_share = interpreted(recurrent_errors, name, operator)
    assert fault is None
    assert error < 1e-5
    assert 1 <= counted_share < 1.3


def recurrent_assembly(name):
    triton_on_cpu.assemblies.clear()
    check.outputs_and_gradients(table.recurrent_kernel(name), check.RECURRENT_ARGUMENTS[name], CPU, torch.bfloat16)
    return {(".target sm_90" in asm["ptx"], asm["cubin"][:4]) for asm in triton_on_cpu.assemblies}


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("name", check.RECURRENT_ARGUMENTS)
def test_a_fused_recurrence_compiles_for_sm_90(compiled, name):
    assert compiled(recurrent_assembly, name) == {(True, b"\x7fELF")}


def log_softmax_errors(temperature, with_entropy, margin):
    """The errors of the outputs and of the gradient, on strided logits whose first label leads by `margin`."""
    torch.manual_seed(0)
    rows = torch.tensor([0, 2, 2, 2])
    labels = torch.tensor([9000, 1, 1, 16_500])
    logits = torch.randn(3, 20_000)
    logits[0, 9000] += margin
    exact_logits = logits.double().requires_grad_()
    logits.requires_grad_()

    actual = table.fused_kernels().log_softmax(logits.clone()[:, :17_000], rows, labels, temperature, with_entropy)
    scaled_logits = exact_logits[:, :17_000] / temperature
    softmax = torch.distributions.Categorical(logits=scaled_logits)
    expected = softmax.logits[rows, labels], scaled_logits.logsumexp(-1), softmax.entropy() * with_entropy
    output_gradients = [torch.randn_like(output) for output in actual]
    torch.autograd.backward(actual, output_gradients)
    torch.autograd.backward(expected, [gradient.double() for gradient in output_gradients])
    return oracle.error(torch.cat(actual), torch.cat(expected)), oracle.error(logits.grad, exact_logits.grad)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("settings", [(1.0, False, 0), (0.5, True, 8), (1.0, True, 200)])
def test_the_fused_log_softmax_matches_float64(interpreted, settings):
    assert max(interpreted(log_softmax_errors, *settings)) < 1e-5


def kernels_of_an_exact_pass(folder, layout, mode):
    """Check a worker with the fused kernels against the oracle, and return the names of the kernels that it ran."""
    _, layout_settings = parse(layout)
    settings = config(folder, **layout_settings | mode)
    OneRank().build(settings)  # so that no module of the worker is first imported under the patch
    triton_on_cpu.launches.clear()
    with (
        patch.object(table, "native_kernels", table.fused_kernels),  # what `choose_kernels` takes on a CPU
        patch.object(head, "LOGITS_PER_CHUNK", 4 * len(tiny.VOCABULARY)),
    ):
        Case.of(folder, *tiny.conversations()).check(OneRank().build(settings), settings)
    return " ".join({launch.kernel for launch in triton_on_cpu.launches})


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "layout", "mode", "activation"),
    [
        ("qwen3", "dtensor recompute", packed(500), "swiglu_backward"),
        ("gemma2", "dtensor", PADDED, "geglu_tanh_backward"),
        ("qwen2", "megatron", packed(500), "gate_up_backward"),
        ("qwen3_moe", "megatron recompute", packed(500), "gate_up_backward"),
    ],
)
def test_a_worker_with_fused_kernels_matches_the_oracle(
    interpreted, model_folder, architecture, layout, mode, activation
):
    launched = interpreted(kernels_of_an_exact_pass, model_folder(architecture, num_hidden_layers=1), layout, mode)
    assert all(name in launched for name in (activation, "rms_norm_backward", "rope", "log_softmax_backward"))


def wrong_backward(gate, up):
    return plain.swiglu(gate, up.detach()) + 0 * up


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (plain.geglu, "it differs"),
        (wrong_backward, "it differs"),
        (lambda gate, up: gate * torch.nan * up, "relative nan"),
        (lambda gate, up: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_the_check_finds_a_wrong_value_a_wrong_gradient_and_a_failure(kernel, message):
    assert message in check.operator_fault("swiglu", kernel, CPU, torch.float32)
