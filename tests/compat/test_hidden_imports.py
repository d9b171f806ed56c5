import inspect
import sys
from importlib import import_module

import pytest
from transformers.quantizers import quantizer_torchao

from nemo_rl.compat.hidden_imports import hide, reveal


def test_a_hidden_package_cannot_be_imported_until_it_is_revealed(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    hide("colorsys")
    with pytest.raises(ImportError):
        import_module("colorsys")
    reveal("colorsys")
    module = import_module("colorsys")
    hide("colorsys")
    assert import_module("colorsys") is module


def test_transformers_still_imports_torchao_whenever_it_is_installed():
    assert "\nif is_torchao_available():\n    from torchao" in inspect.getsource(quantizer_torchao)
