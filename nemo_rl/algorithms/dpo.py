"""Direct preference optimization."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nemo_rl.algorithms.config import DPOConfig
from nemo_rl.algorithms.pairs import PairTraining
from nemo_rl.algorithms.preference import PairLoss
from nemo_rl.algorithms.reference import KeptReference
from nemo_rl.config import DPOJob
from nemo_rl.data.examples import Example
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.inputs import load_pairs
from nemo_rl.run.launch import Launch
from nemo_rl.run.run import Session
from nemo_rl.run.validation import validation_rows


def run(job: DPOJob, caller: PythonInputs) -> Path | None:
    launch, reference = Launch(job, caller), KeptReference()
    job = launch.job
    pairs = load_pairs(job, launch.model, caller.rows)
    validation = validation_rows(job, pairs.validation)
    loop = partial(train, job.dpo, reference, validation)
    return launch.train(pairs, loop, at_start=partial(reference.prepare, validation))


def train(config: DPOConfig, reference: KeptReference, validation: Sequence[Example], session: Session) -> None:
    training = PairTraining(pair_loss(config), "logprobs", partial(reference.batch_of, session.policy))
    for _ in session.steps(partial(training.validate, session, validation)):
        session.finish_step(training.step(session), write_more=reference.write)


def pair_loss(config: DPOConfig) -> PairLoss:
    preference = config.reference_policy_kl_penalty, config.loss_type == "ipo", config.averages
    return PairLoss(*preference, config.preference_loss_weight, config.sft_loss_weight, config.sft_average_log_probs)
