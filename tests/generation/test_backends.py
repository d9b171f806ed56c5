import re
from importlib.util import find_spec

import pytest

from nemo_rl.errors import UserError
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.nn.pretrained import load_config
from tests.support.engines import stops

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")


@pytest.fixture
def choose(model_folder):
    folder = model_folder()
    return lambda gpus, **keys: engine_spec(
        GenerationConfig(**keys), gpus, folder, load_config(folder), "auto", stops(), 9
    )


def test_auto_means_vllm_where_there_is_a_gpu_and_then_it_takes_turns_unless_it_has_its_own(choose):
    assert [choose(gpus).stored_as is not None for gpus in (False, True)] == [False, True]
    assert [choose(True, colocated={"enabled": shared}).shares_gpus for shared in (False, True)] == [False, True]


@pytest.mark.parametrize(
    ("gpus", "keys", "message"),
    [
        (False, {"vllm_cfg": {"enforce_eager": True}}, "enforce_eager would be ignored"),
        (True, {"batch_size": 3}, "batch_size would be ignored"),
        (True, {"vllm_kwargs": {"max_num_seq": 3}}, "Did you mean policy.generation.vllm_kwargs.max_num_seqs?"),
        (True, {"vllm_kwargs": {"dtype": "half"}}, "Set policy.precision"),
        (True, {"vllm_kwargs": {"logprobs_mode": "raw_logits"}}, "cannot be set"),
        (True, {"vllm_cfg": {"tensor_parallel_size": 3}}, "These do: 1, 2, 4."),
        (True, {"temperature": 0.001}, "from 0.01 to 2"),
        (False, {"backend": "vllm", "vllm_cfg": {"refit_transport": "ipc"}}, "needs GPUs"),
    ],
)
def test_settings_that_the_engine_would_ignore_or_choke_on_are_refused(choose, gpus, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        choose(gpus, **keys)


@pytest.mark.parametrize(
    ("gpus", "colocated", "transport", "share"),
    [(False, True, "object_store", 0.75), (True, True, "ipc", 0.75), (True, False, "nccl", 0.9)],
)
def test_the_transport_and_vllms_memory_follow_the_placement_unless_they_are_set(
    choose, gpus, colocated, transport, share
):
    keys = {"backend": "vllm", "colocated": {"enabled": colocated}}
    assert (choose(gpus, **keys).transport, GenerationConfig(**keys).memory_share) == (transport, share)
    keys["vllm_cfg"] = {"refit_transport": "object_store", "gpu_memory_utilization": 0.5}
    assert (choose(gpus, **keys).transport, GenerationConfig(**keys).memory_share) == ("object_store", 0.5)


def test_vllm_may_take_all_of_a_gpu_only_if_the_policy_is_not_on_it():
    unset = {"gpu_memory_utilization": None}
    assert GenerationConfig(vllm_cfg=unset, colocated={"enabled": False}).memory_share is None
    with pytest.raises(ValueError, match=re.escape("null needs colocated.enabled=false")):
        GenerationConfig(vllm_cfg=unset)
