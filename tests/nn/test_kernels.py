"""The fused kernels, under Triton's interpreter and through its compiler."""

from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest
import torch

from nemo_rl.cli.estimate.meter import kernel_traffic
from nemo_rl.nn import head
from nemo_rl.nn.kernels import check, plain, table
from nemo_rl.policy.backends import build_worker
from nemo_rl.runtime.local import LocalGroup
from tests.support import oracle, tiny, triton_on_cpu
from tests.support.batches import supervised
from tests.support.layouts import parse
from tests.support.recurrent import OPERATORS, operator_error
from tests.support.training import PADDED, Case, config, packed

CPU = torch.device("cpu")
needs_triton = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")


@pytest.fixture(scope="module")
def interpreted():
    with triton_on_cpu.process(triton_on_cpu.interpret) as process:
        yield lambda *call: process.submit(*call).result()


@pytest.fixture(scope="module")
def compiled():
    with triton_on_cpu.process(triton_on_cpu.compile_for_sm_90) as process:
        yield lambda *call: process.submit(*call).result()


def fault_and_traffic(name):
    triton_on_cpu.launches.clear()
    with patch.dict(check.TOLERANCE, {torch.float32: 2e-6}):
        fault = check.operator_fault(name, getattr(table.fused_kernels(), name), CPU, torch.float32)
    return fault, [(kernel_traffic(kernel, given), real) for kernel, given, *real in triton_on_cpu.launches]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("name", check.ARGUMENTS)
def test_a_fused_kernel_equals_its_twin_and_moves_the_bytes_that_are_counted(interpreted, name):
    fault, launches = interpreted(fault_and_traffic, name)
    assert fault is None
    assert len(launches) == (0 if name == "add_product" else 2)
    for counted, real in launches:  # RoPE reads only one half of its tables
        assert all(own <= count <= 1.1 * own for count, own in zip(counted, real, strict=True)), (counted, real)


def assembly(name):
    triton_on_cpu.launches.clear()
    check._results(getattr(table.fused_kernels(), name), check.ARGUMENTS[name], CPU, torch.bfloat16)
    return [(".target sm_90" in asm["ptx"], asm["cubin"][:4]) for _, asm in triton_on_cpu.launches]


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
    counted = np.sum([kernel_traffic(kernel, given) for kernel, given, *_ in triton_on_cpu.launches])
    share = counted / np.sum([launch[2:] for launch in triton_on_cpu.launches])
    return fault, operator_error(operator, supervised(tiny.nested(reply=70)[0][:5]), with_all_fused()), share


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(("name", "operator"), list(zip(check.RECURRENT_ARGUMENTS, OPERATORS, strict=True)))
def test_a_fused_recurrence_equals_its_definition_on_a_forest(interpreted, name, operator):
    fault, error, counted_share = interpreted(recurrent_errors, name, operator)
    assert fault is None and error < 1e-5 and 1 <= counted_share < 1.3


def recurrent_assembly(name):
    triton_on_cpu.launches.clear()
    check._results(table.recurrent_kernel(name), check.RECURRENT_ARGUMENTS[name], CPU, torch.bfloat16)
    return {(".target sm_90" in asm["ptx"], asm["cubin"][:4]) for _, asm in triton_on_cpu.launches}


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("name", check.RECURRENT_ARGUMENTS)
def test_a_fused_recurrence_compiles_for_sm_90(compiled, name):
    assert compiled(recurrent_assembly, name) == {(True, b"\x7fELF")}


def log_softmax_errors(temperature, with_entropy, margin):
    """On a strided part of the logits, in which the first row's label leads by `margin`."""
    torch.manual_seed(0)
    whole, rows, labels = torch.randn(3, 20_000), torch.tensor([0, 2, 2, 2]), torch.tensor([9000, 1, 1, 16_500])
    whole[0, 9000] += margin
    own, exact = whole.clone().requires_grad_(), whole.double().requires_grad_()
    actual = table.fused_kernels().log_softmax(own.clone()[:, :17_000], rows, labels, temperature, with_entropy)
    softmax = torch.distributions.Categorical(logits=(values := exact[:, :17_000] / temperature))
    expected = softmax.logits[rows, labels], values.logsumexp(-1), softmax.entropy() * with_entropy
    directions = [torch.randn_like(output) for output in actual]
    torch.autograd.backward(actual, directions)
    torch.autograd.backward(expected, [direction.double() for direction in directions])
    return oracle.error(torch.cat(actual).detach(), torch.cat(expected).detach()), oracle.error(own.grad, exact.grad)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("settings", [(1.0, False, 0), (0.5, True, 8), (1.0, True, 200)])
def test_the_fused_log_softmax_matches_float64(interpreted, settings):
    assert max(interpreted(log_softmax_errors, *settings)) < 1e-5


class Alone(LocalGroup):
    def apply(self, function):
        return [function(self.worker)]


def kernels_of_an_exact_pass(folder, layout, mode):
    settings = config(folder, **parse(layout)[1] | mode)
    module = f"nemo_rl.policy.{layout.split()[0]}.worker"
    if settings.megatron_cfg.enabled:
        build_worker(settings)  # which imports Megatron
    triton_on_cpu.launches.clear()
    with (
        patch(f"{module}.choose_kernels", lambda *_: table.fused_kernels()),
        patch.object(head, "LOGITS_PER_FUSED_CHUNK", 8 * len(tiny.VOCABULARY)),
    ):
        Case.of(folder, *tiny.conversations()).check(Alone(build_worker(settings)), settings)
    return " ".join({launch[0] for launch in triton_on_cpu.launches})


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
    launched = interpreted(kernels_of_an_exact_pass, model_folder(architecture), layout, mode)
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
