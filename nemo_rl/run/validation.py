"""Which episodes a validation or an evaluation plays for each problem of a set, and what it keeps of them."""

import zlib
from collections.abc import Iterator, Sequence

from nemo_rl.data.prepare import PreparedSet
from nemo_rl.data.problems import Problem
from nemo_rl.data.sets import DataSet
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.group_images import for_reports, images_in
from nemo_rl.rollouts.runner import GroupRequest, group_seeds
from nemo_rl.run.rollout_job import RolloutJob
from nemo_rl.tracking.logger import RunLogger


def generations_of(job: RolloutJob, dataset: DataSet) -> int:
    """The number of completions for each problem of a validation set. 1 means that it is greedy."""
    stated: int | None = getattr(dataset.source, "num_generations_per_prompt", None)
    return stated or job.loop.num_val_generations_per_prompt


def validation_requests(job: RolloutJob, prepared: PreparedSet[Problem], sampling: Sampling) -> Iterator[GroupRequest]:
    """A greedy episode or a sampled group for each problem of a set, as the config says."""
    size = generations_of(job, prepared.dataset)
    if size == 1:
        return greedy_requests(prepared.rows, prepared.dataset.name)
    return sampled_requests(job, prepared, size, sampling)


def greedy_requests(problems: Sequence[Problem], set_name: str | None = None) -> Iterator[GroupRequest]:
    """One greedy episode for each problem. Its seed, from which an environment may draw a task, is always the same."""
    for problem, seed in zip(problems, _seeds((0, 0, 0), set_name, len(problems)), strict=True):
        yield GroupRequest(problem, seed, 1, Sampling(temperature=0))


def sampled_requests(
    job: RolloutJob, prepared: PreparedSet[Problem], size: int, sampling: Sampling
) -> Iterator[GroupRequest]:
    """A group for each problem. Every validation of a run uses the same seeds, which no training step has."""
    seeds = _seeds((job.loop.seed, 0, 1), prepared.dataset.name, len(prepared.rows))
    for problem, seed in zip(prepared.rows, seeds, strict=True):
        yield GroupRequest(problem, seed, size, sampling)


def keep_for_reports(logger: RunLogger, group: Group) -> Group:
    """Write the thumbnails of a finished group, and drop its images, so that memory does not grow with their number."""
    images = images_in(group)
    logger.store_thumbnails(images)
    return for_reports(group) if images else group


def _seeds(key: tuple[int, ...], set_name: str | None, count: int) -> list[int]:
    """Each set has its own seeds, so that its results do not depend on the other sets."""
    return group_seeds(key if set_name is None else (*key, 1 + zlib.crc32(set_name.encode())), count)
