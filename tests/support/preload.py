"""Ranks and scripts are forked from one process that has imported this, and with it all that is slow to import."""

from contextlib import suppress
from importlib import import_module

from tests.support import heap

heap.prepare_process()
for name in (
    "tests.support.ranks",
    "nemo_rl.cli",
    "nemo_rl.run.launch",
    "nemo_rl.generation.transformers_engine",
    "peft.tuners",
    "transformers.models.llama.modeling_llama",
):
    import_module(name)
with suppress(ImportError):
    import_module("nemo_rl.compat.megatron_import").import_megatron()
    import_module("nemo_rl.policy.megatron.worker")
    import_module("megatron.core.models.mimo.model.base")  # which its optimizer imports on first use
