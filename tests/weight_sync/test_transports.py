import pytest

from tests.support.layouts import parse
from tests.support.refit import Recorder, check_refit, refit
from tests.support.training import config


@pytest.mark.parametrize("transport", ["ipc", "gloo"])
@pytest.mark.parametrize("layout", ["dtensor dp2", "megatron pp2"])
def test_an_engine_that_goes_away_leaves_the_policy_able_to_refit_another(two_ranks, model_folder, layout, transport):
    two_ranks.build(config(model_folder(), **parse(layout)[1]))
    assert not refit(two_ranks, transport, Recorder(buckets=2))
    check_refit(two_ranks, transport, model_folder())
