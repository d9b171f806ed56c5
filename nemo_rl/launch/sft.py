"""`nemo-rl sft`."""

from nemo_rl.algorithms.sft import SFT
from nemo_rl.config import SFTJob
from nemo_rl.distributed.placement import start_workers
from nemo_rl.launch.inputs import capped, load_examples
from nemo_rl.launch.training import StartWorkers, Training


def run(job: SFTJob, start: StartWorkers = start_workers) -> None:
    training = Training(job)
    examples = capped(load_examples(job, training.model), job)
    if (schedule := training.schedule(examples)) is None:
        return
    with training.start(schedule, len(schedule) - training.done, start=start) as started:
        SFT(job.sft, started.policy, examples.validation, started.saver).train(schedule, training.done)
