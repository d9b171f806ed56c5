"""Training a Bradley-Terry reward model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nemo_rl.algorithms.pairs import PairTraining
from nemo_rl.algorithms.preference import PairLoss
from nemo_rl.config import RMJob
from nemo_rl.data.examples import Example
from nemo_rl.nn.outputs import SCORE
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.inputs import load_pairs
from nemo_rl.run.launch import Launch
from nemo_rl.run.run import Session
from nemo_rl.run.validation import validation_rows


def run(job: RMJob, caller: PythonInputs) -> Path | None:
    launch = Launch(job, caller)
    job = launch.job
    pairs = load_pairs(job, launch.model, caller.rows)
    return launch.train(pairs, partial(train, validation_rows(job, pairs.validation)))


def train(validation: Sequence[Example], session: Session) -> None:
    training = PairTraining(PairLoss(), SCORE[0])
    for _ in session.steps(partial(training.validate, session, validation)):
        session.finish_step(training.step(session))
