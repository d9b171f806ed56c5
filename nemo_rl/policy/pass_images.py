"""The images of one pass on one rank: encoding them, exchanging their features, and the tower's backward pass.

The tower runs outside the microbatches, and outside FSDP. So an image is encoded once however many microbatches and
ranks read it, and a rank without images issues the same collectives as the others.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base.image import ImageInput
from nemo_rl.base.worker_process import report_progress
from nemo_rl.batch import Batch
from nemo_rl.nn.feature_cache import FeatureCache
from nemo_rl.nn.vision_tower import VisionTower
from nemo_rl.packing.images import ImageWork
from nemo_rl.packing.layout import Layout


class PassImages:
    """The features that this rank's microbatches read. All ranks make one together.

    Args:
        tower: Encodes this rank's share of the images.
        work: That share, and what to send and receive.
        cache: Has the features of earlier passes, and gets those of this one.
        activation_bytes: With a number, the features collect gradients for `backward`. The tower's activations are then
            kept until they take that many bytes, and those of further images are computed again in `backward`.
    """

    def __init__(
        self, tower: VisionTower, work: ImageWork, cache: FeatureCache, activation_bytes: int | None = None
    ) -> None:
        self.tower = tower
        self._work = work
        self._features: dict[ImageInput, Tensor] = {}  # on the host
        self._with_graph: dict[ImageInput, Tensor] = {}
        self._free_bytes = activation_bytes or 0
        for image in work.encodes:
            report_progress()
            if self._free_bytes > 0:
                self._with_graph[image] = self._encode_with_graph(image)
                self._features[image] = self._with_graph[image].detach().cpu()
            else:
                with torch.no_grad():
                    self._features[image] = cache.encode(tower, image).values
        self._features |= dict(self._exchange(self._features, work.sends, work.receives, tower.dtype))
        if activation_bytes is not None:  # gradients add up over the microbatches in float32
            self._features = {image: rows.float().detach().requires_grad_() for image, rows in self._features.items()}

    def features(self, batch: Batch, layout: Layout) -> tuple[Tensor, Tensor]:
        """Return which tokens of a layout are placeholders, and a row of features for each, on the tower's device."""
        feature_rows = layout.gather(batch.feature_rows, padding=-1)
        is_placeholder = feature_rows >= 0
        by_image = [self._features[image].to(self.tower.device) for image in batch.distinct_images]
        features = torch.cat(by_image)[feature_rows[is_placeholder].to(self.tower.device)]
        return is_placeholder.to(self.tower.device), features.to(self.tower.dtype)

    def positions(self, batch: Batch, layout: Layout) -> Tensor | None:
        """[axes, *layout.tokens.shape]: the tokens' 3-D positions, on the host. None if the model has plain ones."""
        if not self.tower.has_3d_positions:
            return None
        sequences = batch.tokens.split(batch.offsets.diff().tolist())
        by_sequence = [
            self.tower.positions(tokens.numpy(), images) for tokens, images in zip(sequences, batch.images, strict=True)
        ]
        return layout.gather(torch.cat(by_sequence, 1).T, padding=0).movedim(-1, 0)

    def backward(self, counts_gradient: bool) -> Iterator[tuple[str, Tensor]]:
        """Take the features' gradients through the tower. Yields each weight's gradient, summed over all ranks.

        Ranks that compute the same tokens, as under tensor parallelism, have the same gradients. Only one of them may
        give `counts_gradient`.
        """
        gradients = {
            image: rows.grad if counts_gradient and rows.grad is not None else torch.zeros_like(rows)
            for image, rows in self._features.items()
        }
        for image, gradient in self._exchange(gradients, self._work.receives, self._work.sends, torch.float32):
            gradients[image] += gradient

        parameters = self.tower.parameters
        totals = {name: torch.zeros_like(parameter, dtype=torch.float32) for name, parameter in parameters.items()}
        for image in self._work.encodes:  # those with a graph come first, which frees its memory
            report_progress()
            features = self._with_graph.pop(image) if image in self._with_graph else self._encode_with_graph(image)
            features.backward(gradients[image].to(features))
            for name, parameter in parameters.items():
                if parameter.grad is not None:
                    totals[name] += parameter.grad
                    parameter.grad = None
        for name, total in totals.items():
            if dist.get_world_size() > 1:
                dist.all_reduce(total)
            yield name, total

    def _encode_with_graph(self, image: ImageInput) -> Tensor:
        counted = {parameter.untyped_storage().data_ptr() for parameter in self.tower.parameters.values()}
        for parameter in self.tower.parameters.values():
            parameter.requires_grad_(True)
            parameter.grad = None  # an interrupted pass may have left one

        def count_bytes(saved: Tensor) -> Tensor:
            storage = saved.untyped_storage()
            if storage.data_ptr() not in counted:
                counted.add(storage.data_ptr())
                self._free_bytes -= storage.nbytes()
            return saved.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count_bytes, lambda saved: saved):
            return self.tower.encode(image)

    def _exchange(
        self,
        values: dict[ImageInput, Tensor],
        outgoing: Sequence[Sequence[ImageInput]],
        incoming: Sequence[Sequence[ImageInput]],
        dtype: torch.dtype,
    ) -> list[tuple[ImageInput, Tensor]]:
        """Send each rank the `values` of its `outgoing` images, and return what arrives for the `incoming` ones."""
        if not self._work.has_transfers:
            return []
        no_rows = torch.empty(0, self.tower.width, dtype=dtype)
        sent = torch.cat([no_rows, *(values[image] for image in chain(*outgoing))]).to(self.tower.device)
        sent_rows = [sum(image.placeholders for image in images) for images in outgoing]
        received_rows = [sum(image.placeholders for image in images) for images in incoming]
        received = sent.new_empty(sum(received_rows), self.tower.width)
        dist.all_to_all_single(received, sent, received_rows, sent_rows)
        images = list(chain(*incoming))
        return list(zip(images, received.cpu().split([image.placeholders for image in images]), strict=True))
