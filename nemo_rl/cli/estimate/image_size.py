"""Deciding whether a job has images, and the size of image for which its vision tower is counted."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from nemo_rl.base.image import MAX_PIXELS, ImageInput
from nemo_rl.checkpoint.model_finder import ModelFinder
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.examples import Example
from nemo_rl.data.problems import Problem
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.image_processor import takes_images
from nemo_rl.run.job import Job
from nemo_rl.run.rollout_job import RolloutJob
from nemo_rl.run.rows import load_rows, sets_in_use

DEFAULT_SIZE = (1024, 1024)
ROWS_SEARCHED = 10_000  # of each set


@dataclass(frozen=True)
class ImageSize:
    """The width and height of the image to count, or None to count no image. `note` tells the user why."""

    pixels: tuple[int, int] | None = None
    note: str | None = None


def choose_image_size(job: Job, finder: ModelFinder, given: str | None) -> ImageSize:
    """Take the `given` value of --image-size, or else the largest image of the data, if an estimate reads the data."""
    if not takes_images(pretrained.load_config(job.policy.model_name)):
        if given:
            raise UserError(f"--image-size would be ignored, because {job.policy.model_name} takes no images.")
        return ImageSize()
    if given:
        return _counted(_parse(given), "as --image-size says")

    datasets = sets_in_use(job)
    hub_sets = [source.location for source in job.data.train_sources if not source.data_path]
    if isinstance(job, RolloutJob) and job.has_episodes:
        unknown = "episodes are not run for an estimate"
    elif hub_sets:
        unknown = f"{hub_sets[0]} is not read for an estimate"
    else:
        try:
            largest = max(_images_in_data(job, finder), key=lambda image: image.patches, default=None)
        except UserError as error:  # with a limit on the length, an estimate does not need the data to be here
            unknown = f"the data cannot be read ({first_line(error)})"
        else:
            return _counted(largest.image.size, "the largest found in the data") if largest else ImageSize()

    names_image_column = any(dataset.source.image_key for dataset in datasets)
    trains_tower = any(model.train_vision_tower for model in job.models.values())
    if trains_tower or job.policy.processor_kwargs or names_image_column:
        return _counted(DEFAULT_SIZE, f"as {unknown}. --image-size sets another size")
    return ImageSize(note=f"No image is counted, as {unknown}. If the job has images, give --image-size.")


def _counted(pixels: tuple[int, int], reason: str) -> ImageSize:
    width, height = pixels
    return ImageSize(pixels, f"The vision tower is counted for images of {width} by {height} pixels, {reason}.")


def _parse(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal() and 0 < int(width) * int(height) <= MAX_PIXELS):
        raise UserError(
            f"--image-size={text} must be a width and a height, as in 1024x768, of 1 to {MAX_PIXELS:,} pixels."
        )
    return int(width), int(height)


def _images_in_data(job: Job, finder: ModelFinder) -> Iterator[ImageInput]:
    for prepared in load_rows(job, ModelInfo.open(job.policy, finder)).sets:
        if prepared.summary.with_images:
            for row in islice(prepared.rows, ROWS_SEARCHED):
                if isinstance(row, Problem):
                    yield from row.images
                elif isinstance(row, Example):
                    yield from chain(*row.images)
