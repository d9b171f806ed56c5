"""Every family in the manual's table is sampled with the logprobs that its trainer computes."""

import pytest

from nemo_rl.batch import Batch
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import tiny
from tests.support.engines import Asked, engine_for, sampled
from tests.support.families import FAMILIES
from tests.support.training import config


@pytest.mark.slow
@pytest.mark.parametrize("family", [family.model_type for family in FAMILIES])
def test_the_probability_error_is_under_a_thousandth(one_rank, model_folder, family):
    settings = config(model_folder(family), max_total_sequence_length=32)
    groups = [Asked(tiny.tokens(length, length), 2, 8, length) for length in (9, 3)]
    sequences, masks, generated = sampled(engine_for(settings.model_name), Sampling(), groups)
    trained = Policy(one_rank.build(settings), settings).logprobs(Batch.from_sequences(sequences, masks), Sampling())
    assert (trained - generated).abs().exp().max() < 1.001
