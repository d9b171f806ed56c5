import pytest

from nemo_rl.nn import recurrent
from nemo_rl.nn.kernels.table import PLAIN
from tests.support import tiny
from tests.support.batches import random_batch, strangers, supervised
from tests.support.recurrent import OPERATORS, operator_error

BATCHES = {
    "nested": supervised(tiny.nested(prompt=70, reply=140)[0]),  # runs of several chunks
    "nothing shared": strangers(1, 65, 2, 64, 1),
    "one long and many short": strangers(90, *[1] * 30),
    **{f"random {seed}": random_batch(seed) for seed in range(3)},
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_on_a_forest_equals_its_definition_on_each_sequence(name, batch):
    assert operator_error(name, BATCHES[batch], PLAIN) < 1e-5


def test_mamba_in_blocks_of_channels_changes_nothing(monkeypatch):
    monkeypatch.setattr(recurrent, "MAMBA_STATES", 400)
    assert operator_error("mamba", BATCHES["random 0"], PLAIN) < 1e-5
