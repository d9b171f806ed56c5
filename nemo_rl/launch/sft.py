"""`nemo-rl sft`."""

from nemo_rl.algorithms.sft import SFT
from nemo_rl.config import SFTJob
from nemo_rl.data.examples import Example
from nemo_rl.distributed.placement import start_workers
from nemo_rl.launch.inputs import capped, load_examples
from nemo_rl.launch.training import Started, StartWorkers, Training


def run(job: SFTJob, start: StartWorkers = start_workers) -> None:
    training = Training(job)
    examples = capped(load_examples(job, training.model), job)

    def loop(started: Started[Example]) -> None:
        SFT(job.sft, started.policy, examples.validation, started.saver).train(started.schedule, started.done)

    if (schedule := training.schedule(examples)) is not None:
        training.train(schedule, loop, start=start)
