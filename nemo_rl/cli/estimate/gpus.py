"""The GPUs that can be simulated."""

from dataclasses import dataclass

GIB = 2**30
CONTEXT = 2 * GIB  # of each process on a GPU: CUDA's context, and the buffers of cuBLAS and NCCL; assumed, not measured


@dataclass(frozen=True)
class Gpu:
    name: str
    gib: float  # as the driver reports it, which is less than the name says
    capability: tuple[int, int]

    @property
    def memory(self) -> int:
        return int(self.gib * GIB)


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100-40gb", 39.4, (8, 0)),
        Gpu("a100", 79.1, (8, 0)),
        Gpu("l4", 22.0, (8, 9)),
        Gpu("rtx4090", 23.5, (8, 9)),
        Gpu("l40s", 44.4, (8, 9)),
        Gpu("h100", 79.1, (9, 0)),
        Gpu("h200", 139.7, (9, 0)),
        Gpu("b200", 178.3, (10, 0)),
    )
}
