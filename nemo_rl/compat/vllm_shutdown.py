"""Ending vLLM 0.35 in a process that lives on. Only the local runtime needs this: a Ray actor ends with its engine.

This module does not import vLLM.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from nemo_rl.compat.patching import replaced

PARALLEL_STATE = "vllm.distributed.parallel_state"


@contextmanager
def keeping_default_process_group() -> Iterator[None]:
    """Inside the block, only torch's subgroups can be destroyed.

    When a vLLM engine is shut down or garbage collected, it destroys the default process group, even if it did not
    make it. The models in the same process still need that group.
    """
    destroy = dist.destroy_process_group

    def destroy_unless_default(group: dist.ProcessGroup | None = None) -> None:
        if group is not None:
            destroy(group)

    with replaced(dist, "destroy_process_group", destroy_unless_default):
        yield


def release_process_groups() -> None:
    """Make vLLM drop the subgroups that it keeps in global variables. Call it before the default group is destroyed.

    An engine that failed to start leaves them behind, and the next engine would use them after they are destroyed.
    """
    parallel_state = sys.modules.get(PARALLEL_STATE)
    if parallel_state is not None:
        with keeping_default_process_group():
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
