import re
from importlib.util import find_spec

import pytest

from nemo_rl.errors import UserError
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.nn.image_processor import ImageProcessor
from nemo_rl.nn.pretrained import load_config
from nemo_rl.nn.sampling import Sampling
from tests.support import quantised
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
        (
            False,
            {"backend": "vllm", "vllm_cfg": {"refit_transport": "nccl"}, "colocated": {"enabled": False}},
            "needs GPUs",
        ),
    ],
)
def test_settings_that_the_engine_would_ignore_or_choke_on_are_refused(choose, gpus, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        choose(gpus, **keys)


@pytest.mark.parametrize(
    ("gpus", "colocated", "transport", "share"),
    [(False, True, "ipc", 0.75), (False, False, "gloo", 0.9), (True, True, "ipc", 0.75), (True, False, "nccl", 0.9)],
)
def test_the_transport_and_vllms_memory_follow_the_placement_unless_they_are_set(
    choose, gpus, colocated, transport, share
):
    keys = {"backend": "vllm", "colocated": {"enabled": colocated}}
    assert (choose(gpus, **keys).transport, GenerationConfig(**keys).memory_share) == (transport, share)
    keys["vllm_cfg"] = {"refit_transport": "gloo", "gpu_memory_utilization": 0.5}
    assert (choose(gpus, **keys).transport, GenerationConfig(**keys).memory_share) == ("gloo", 0.5)


def test_vllm_may_take_all_of_a_gpu_only_if_the_policy_is_not_on_it():
    unset = {"gpu_memory_utilization": None}
    assert GenerationConfig(vllm_cfg=unset, colocated={"enabled": False}).memory_share is None
    with pytest.raises(ValueError, match=re.escape("null needs colocated.enabled=false")):
        GenerationConfig(vllm_cfg=unset)


@pytest.mark.parametrize("share", [None, 1])
@pytest.mark.parametrize("transport", ["auto", "nccl"])
def test_vllm_must_leave_room_for_nccls_buckets(choose, share, transport):
    def separate(transport):
        vllm_cfg = {"gpu_memory_utilization": share, "refit_transport": transport}
        return choose(True, vllm_cfg=vllm_cfg, colocated={"enabled": False})

    with pytest.raises(UserError, match=r"gpu_memory_utilization=.*no room.*Set it to auto"):
        separate(transport)
    assert separate("gloo").transport == "gloo"


def vllm_for(folder, with_experts=False, **keys):
    return engine_spec(GenerationConfig(**keys), True, folder, load_config(folder), "auto", stops(), 9, with_experts)


def test_tensor_parallelism_must_suit_the_key_heads_of_every_layer(model_folder):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "num_global_key_value_heads": 2}
    folder = model_folder("gemma4_text", attention_k_eq_v=True, **heads)
    with pytest.raises(UserError, match=r"2 or 3 key heads\. These do: 1, 6\."):
        vllm_for(folder, vllm_cfg={"tensor_parallel_size": 2})


@pytest.mark.parametrize("setting", [{"enable_prefix_caching": False}, {"decode_context_parallel_size": 2}])
def test_router_replay_is_refused_where_vllm_would_not_record_its_experts(model_folder, setting):
    vllm_for(model_folder("qwen3_moe"), vllm_kwargs=setting)
    with pytest.raises(UserError, match="cannot say which experts"):
        vllm_for(model_folder("qwen3_moe"), with_experts=True, vllm_kwargs=setting)


def test_how_vllm_loads_a_quantised_model_cannot_be_changed(model_folder, tmp_path):
    folder, plain = quantised.save_pair(model_folder("qwen3"), tmp_path, "fp8")
    vllm_for(plain, vllm_kwargs={"load_format": "safetensors"})
    with pytest.raises(UserError, match="load_format is needed"):
        vllm_for(folder, vllm_kwargs={"load_format": "safetensors"})


def vllm_for_images(folder, expects_images=True, **keys):
    model = load_config(folder)
    images = {"image_processor": ImageProcessor(folder, model), "expects_images": expects_images}
    return engine_spec(GenerationConfig(**keys), True, folder, model, "auto", stops(), 9, **images)


@pytest.mark.parametrize(
    ("expects_images", "vllm_kwargs", "takes_images"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"language_model_only": True}, False),
        (False, {"language_model_only": False}, True),
    ],
)
def test_vllm_starts_for_text_alone_unless_images_may_come(vision_folder, expects_images, vllm_kwargs, takes_images):
    spec = vllm_for_images(vision_folder(), expects_images, vllm_kwargs=vllm_kwargs)
    assert (spec.make.keywords["image_processor"] is not None) == takes_images


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"vllm_kwargs": {"mm_processor_kwargs": {"max_pixels": 9}}}, "Set policy.processor_kwargs"),
        ({"vllm_kwargs": {"limit_mm_per_prompt": {"image": 1}}}, "may have any number of images"),
        (
            {"vllm_cfg": {"gpu_memory_utilization": None, "refit_transport": "gloo"}, "colocated": {"enabled": False}},
            "no room on the GPU for the vision tower",
        ),
    ],
)
def test_settings_that_do_not_suit_a_tower_beside_vllm_are_refused(vision_folder, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        vllm_for_images(vision_folder(), **keys)


def test_only_vllm_limits_the_temperature_of_a_request(choose):
    choose(False).check_sampling(Sampling(5))
    for temperature in (0, 0.01, 2):
        choose(True).check_sampling(Sampling(temperature))
    for temperature in (0.001, 2.5):
        with pytest.raises(UserError, match=r"from 0\.01 to 2"):
            choose(True).check_sampling(Sampling(temperature))


def test_messages_name_the_keys_of_the_models_section(model_folder, tmp_path):
    def spec(name, on_gpus, **keys):
        model = load_config(model_folder())
        return engine_spec(GenerationConfig(**keys), on_gpus, name, model, "auto", stops(), 9, section="critic")

    with pytest.raises(UserError, match=r"critic\.generation\.vllm_kwargs\.dtype .* Set critic\.precision"):
        spec(model_folder(), True, vllm_kwargs={"dtype": "half"})
    with pytest.raises(UserError, match=r"Cannot open critic\.model_name="):
        spec(str(tmp_path), False).make()
