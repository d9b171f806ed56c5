"""The GPU models that `nemo-rl estimate --gpu` offers. The argument parser reads this, so it imports no torch."""

from dataclasses import dataclass

GIB = 2**30
# The GPU memory that each process takes besides its tensors: CUDA's context, and the buffers of cuBLAS and NCCL. This
# is assumed, not measured.
PROCESS_OVERHEAD = 2 * GIB


@dataclass(frozen=True)
class Gpu:
    """A model of GPU."""

    name: str
    gib: float  # its memory as the driver reports it, which is less than the advertised size
    capability: tuple[int, int]  # CUDA's compute capability

    @property
    def memory(self) -> int:
        """The GPU's memory, in bytes."""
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
