from contextlib import ExitStack

import pytest

import nemo_rl
from tests.support import local
from tests.support.layouts import parse

RATE = 0.1


@pytest.fixture
def connect(model_folder, processes):
    """Opens a session with plain SGD: on the local runtime, or in a layout on the test ranks."""
    with ExitStack() as stack:

        def connect(layout="local", folder=None, budget=24, **policy):
            settings = {"model_name": folder or model_folder(), "precision": "float32", "max_grad_norm": None}
            settings["optimizer"] = {"name": "SGD", "kwargs": {"lr": RATE}}
            size, layout_settings = parse(
                layout.replace("local", "dtensor").replace("dtensor megatron", "megatron"), budget
            )
            cluster = {"runtime": "local"}
            if not layout.startswith("local"):
                cluster = {"cpu_workers": size}
                stack.enter_context(local.Runtime(policy=processes(size)).installed())
            config = {"policy": settings | layout_settings | policy, "cluster": cluster | {"gpus_per_node": 0}}
            return stack.enter_context(nemo_rl.connect(config))

        yield connect
