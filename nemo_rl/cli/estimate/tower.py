"""The vision tower's part in the simulation of a rank. This runs inside `simulated_gpu`.

A tower cannot run on the simulated GPU, because it reads the values of an image's masks and grid. So it first runs on
the host, on a real image and on weights without values, where the meter measures its activations. `SimulatedImages`
then allocates that much on the GPU, at the points of a pass where `PassImages` would.
"""

from collections.abc import Iterator

import PIL.Image
import torch
from torch import Tensor

from nemo_rl.base.image import Image
from nemo_rl.cli.estimate.processes import TowerReport
from nemo_rl.compat.simulated_gpu.meter import Meter
from nemo_rl.nn.vision_tower import VisionTower
from nemo_rl.packing.images import plan_images
from nemo_rl.policy.vision import ImageShare
from nemo_rl.policy.worker import PolicyWorker


def load_and_measure(worker: PolicyWorker, size: tuple[int, int], with_reference: bool, meter: Meter) -> TowerReport:
    """Have the worker load its copies of the tower, and measure what one image of this size takes."""
    before_loading = meter.device.live
    [no_work] = plan_images([[]], cached_on={})
    with worker.vision.ending_pass():
        worker.encode_images(ImageShare(no_work, []), reference=with_reference, training=False)
    copies = meter.device.live - before_loading

    processor = worker.vision.tower().processor
    image = processor.image_input(Image.from_pil(PIL.Image.new("RGB", size, "grey"), "The estimate"), "The estimate")
    host = meter.host
    peak_so_far = host.peak
    tower = VisionTower(processor, torch.device("cpu"), worker.dtype)
    at_rest = host.peak = host.live
    flops_before = meter.counts.flops
    with torch.no_grad():
        tower.encode(image)
    forward_peak = host.peak - at_rest
    flops = meter.counts.flops - flops_before

    kept = 0
    if worker.config.train_vision_tower:
        for parameter in tower.parameters.values():
            parameter.requires_grad_(True)
        features = tower.encode(image)
        kept = host.live - at_rest
        features.backward(torch.empty_like(features))
    peak = host.peak - at_rest
    host.peak = peak_so_far  # a real rank has none of this on the host

    parameters = sum(parameter.numel() for parameter in tower.parameters.values())
    return TowerReport(
        image_size=size,
        image_tokens=image.placeholders,
        parameters=parameters,
        weights=parameters * worker.dtype.itemsize,
        copies=copies,
        features_per_token=tower.width * worker.dtype.itemsize,
        forward_peak=forward_peak,
        kept=kept,
        peak=peak,
        flops=flops,
    )


class SimulatedImages:
    """Stands in for `PassImages`, in a pass that has so many images that all tokens are placeholders.

    Args:
        worker: The worker, which has loaded its tower.
        report: What one image takes.
        tokens: The number of tokens that the rank has of each microbatch.
    """

    def __init__(self, worker: PolicyWorker, report: TowerReport, tokens: int) -> None:
        self._tower = worker.vision.tower()
        self._report = report
        self._held = []
        if activation_bytes := worker.vision.activation_bytes(training=True):
            self._held.append(self._allocate(activation_bytes + report.kept))  # the last image goes beyond the limit
        elif not worker.config.train_vision_tower:
            self._allocate(report.peak)
        self._features = self._allocate(tokens * report.features_per_token)

    def backward(self, counts_gradient: bool) -> Iterator[tuple[str, Tensor]]:
        """Allocate the float32 totals of the tower's gradients, and what one image's backward takes besides."""
        parameters = self._tower.parameters
        totals = {name: torch.empty_like(parameter, dtype=torch.float32) for name, parameter in parameters.items()}
        self._allocate(self._report.peak - (self._report.kept if self._held else 0))
        self._held.clear()
        yield from totals.items()

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._tower.device)
