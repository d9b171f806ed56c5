"""Pipeline transfers for Megatron-Core 0.21 that make the host wait for nothing.

If microbatches differ in length, Megatron's stages announce each tensor's shape, and the receiving host waits for the
GPU to read it. Every rank of ours has the whole plan of a pass, so it can know the shapes beforehand.

Call `import_megatron` before importing this module.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table


class KnownShapesCommunicator(P2PCommunicator):
    """The transfers of one pass. `rows` has the number of rows that this rank has of each microbatch."""

    def __init__(self, stages: dist.ProcessGroup, settings: Any, rows: Sequence[int]) -> None:
        super().__init__(stages, settings)
        chunks = settings.virtual_pipeline_model_parallel_size or 1
        # A stage takes microbatches in this order in both directions. `turn` counts its chunks in that direction.
        order = get_schedule_table(len(rows), chunks, settings.microbatch_group_size_per_vp_stage)

        def shapes(starts_here: bool) -> list[list[int]]:
            received = [microbatch for microbatch, turn in order if turn > 0 or not starts_here]
            return [[rows[microbatch], 1, settings.hidden_size] for microbatch in received]

        self._from_previous = iter(shapes(starts_here=stages.rank() == 0))
        self._from_next = iter(shapes(starts_here=stages.rank() == stages.size() - 1))

    def _communicate_shapes(self, _next: Any, _previous: Any, recv_prev: bool, recv_next: bool) -> tuple[Any, Any]:
        return next(self._from_previous) if recv_prev else None, next(self._from_next) if recv_next else None
