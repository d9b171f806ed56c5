"""These fail when fla-core or transformers changes what `compat/fla_settings.py` relies on."""

import os
import runpy
from importlib.metadata import distributions

import pytest
from transformers.integrations import hub_kernels

from nemo_rl.compat import fla_settings


def test_fla_has_a_small_index_cache_until_we_enlarge_it(monkeypatch):
    fla = next(iter(distributions(name="fla-core")), None)
    if fla is None:
        pytest.skip("needs fla-core")
    settings_file = str(fla.locate_file("fla/utils/env.py"))  # importing the whole package would take seconds
    monkeypatch.setattr(os, "environ", {})
    assert runpy.run_path(settings_file)["FLA_TENSOR_CACHE_SIZE"] == 4
    fla_settings.enlarge_fla_index_cache()
    assert runpy.run_path(settings_file)["FLA_TENSOR_CACHE_SIZE"] == 256


def test_the_logger_that_we_silence_is_the_one_of_transformers_kernel_wrappers():
    assert hub_kernels.logger.name == fla_settings.MISSING_KERNELS_LOGGER
