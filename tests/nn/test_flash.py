"""Which version of FlashAttention torch is switched to. The packages are stand-ins, as they need a GPU."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention as registry

from nemo_rl.compat import torch_varlen
from nemo_rl.nn import attention, flash
from tests.support.attention import documented_flash_kernel

CPU = torch.device("cpu")
DISTRIBUTIONS = {"FA2": "flash_attn-2.8.3", "FA3": "flash_attn_3-3.0.0", "FA4": "flash_attn_4-4.0.0"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns a function that pretends to a GPU of a major compute capability, and to installed packages."""

    def make(major, *installed):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
        for name in installed:
            folder = tmp_path / f"{DISTRIBUTIONS[name]}.dist-info"
            folder.mkdir()
            (folder / "METADATA").touch()
        monkeypatch.syspath_prepend(tmp_path)
        for name in ("FA3", "FA4"):
            handle = SimpleNamespace(remove=lambda: None)
            monkeypatch.setitem(registry._registry._FLASH_ATTENTION_IMPLS, name, lambda handle=handle: handle)

    yield make
    registry.restore_flash_attention_impl(False)


@pytest.mark.parametrize(
    ("major", "installed", "version"),
    [
        (9, ["FA3", "FA4"], 3),
        (9, ["FA4"], 4),
        (10, ["FA3", "FA4"], 4),
        (10, ["FA3"], 2),
        (8, ["FA3"], 2),
        (9, ["FA2"], 2),
    ],
)
def test_the_newest_version_that_suits_the_gpu_is_used(machine, major, installed, version):
    machine(major, *installed)
    assert flash.use_newest(CPU, lambda: None) is None
    assert flash.version() == version


def test_a_version_that_fails_its_check_is_reported_and_not_used(machine):
    machine(9, "FA3")
    assert flash.use_newest(CPU, lambda: "it differs") == "FlashAttention 3 fails (it differs)"
    assert flash.version() == 2


@pytest.mark.parametrize("is_right", [True, False])
def test_the_check_passes_the_documented_kernel_and_finds_one_that_ignores_the_window(monkeypatch, is_right):
    def varlen_attn(query, key, value, *bounds, scale, window_size, **_):
        if not is_right:
            window_size = torch_varlen.CAUSAL
        output = documented_flash_kernel(query.float(), key.float(), value.float(), bounds, scale, window_size)
        return output.to(query.dtype), None

    monkeypatch.setattr(torch_varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(flash, "package_kernel", lambda: None)
    assert (attention.attention_fault(CPU) is None) == is_right


def test_the_check_runs_at_the_models_head_size_if_flash_attention_would(monkeypatch):
    def varlen_attn(query, *_, **__):
        raise AssertionError(f"no kernel for {query.shape[-1]}")

    monkeypatch.setattr(torch_varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(flash, "package_kernel", lambda: None)
    assert "no kernel for 192" in attention.attention_fault(CPU, 192)
    assert attention.attention_fault(CPU, 512) is None
