"""Keeping garbage collections short in a process that many tests share.

Workers, vLLM and the simulated GPU call `gc.collect` several times at each start. With torch, transformers and vLLM
imported, one search of the whole heap takes longer than the rest of a tiny model's start.
"""

import gc

from nemo_rl.compat.hidden_imports import hide_unneeded

_freeze = gc.freeze


def prepare_process():
    """Call this before importing transformers."""
    hide_unneeded()
    gc.set_threshold(100_000)  # a search after every 700 new objects would take a quarter of the imports' time


def freeze_survivors():
    """Free the garbage, and leave all other objects out of later searches.

    Call it between tests, when mostly modules and caches are alive: a frozen reference cycle is never freed.
    """
    gc.collect()
    _freeze()


def ignore_other_freezes():
    """From now on, only `freeze_survivors` changes which objects are frozen.

    vLLM freezes the heap when an engine starts, and unfreezes all of it, modules included, when the engine ends.
    """
    gc.freeze = gc.unfreeze = lambda: None
