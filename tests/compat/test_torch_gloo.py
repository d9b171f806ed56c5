import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from nemo_rl.compat.torch_gloo import use_one_thread_per_group
from tests.support import forked
from tests.support.layouts import parse
from tests.support.training import config

TIMEOUT = timedelta(seconds=77)
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# With two threads and two idle cores, this usually crashes.
MANY_ALL_GATHERS = """
import torch
import torch.distributed as dist
from nemo_rl.nn.process_group import join_process_group

join_process_group(torch.device("cpu"))
inputs = torch.arange(200.0).split(1)
for _ in range(500):
    outputs = torch.zeros(200)
    pairs = zip(outputs.split(1), inputs)
    for work in [dist.group.WORLD.allgather_into_tensor_coalesced([output], [local]) for output, local in pairs]:
        work.wait()
    assert torch.equal(outputs, torch.arange(200.0))
"""


@pytest.fixture
def new_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    use_one_thread_per_group()
    return lambda *args, **kwargs: dist.ProcessGroupGloo(dist.HashStore(), 0, 1, *args, **kwargs)


def threads_of_each_group(worker):
    return [group._get_backend(torch.device("cpu")).options._threads for group in dist.distributed_c10d._world.pg_map]


@pytest.mark.slow
def test_collectives_that_end_together_do_not_corrupt_the_heap():
    forked.succeed(["-c", MANY_ALL_GATHERS])


@pytest.mark.parametrize("layout", ["dtensor tp2 dp2", "megatron tp2"])
def test_every_group_of_a_worker_has_one_thread(processes, model_folder, layout):
    size, settings = parse(layout)
    workers = processes(size).build(config(model_folder(), **settings))
    for threads in workers.apply(threads_of_each_group):
        assert len(threads) > 1  # subgroups are among them
        assert set(threads) == {1}


def test_a_group_keeps_its_timeout_however_it_is_passed(new_group):
    options = dist.ProcessGroupGloo._Options()
    options._timeout = TIMEOUT
    options._devices = [dist.ProcessGroupGloo.create_device(interface=LOOPBACK)]
    for group in (new_group(TIMEOUT), new_group(timeout=TIMEOUT), new_group(options), new_group(options=options)):
        assert group.options._timeout == TIMEOUT
        assert group.options._threads == 1


def test_a_group_uses_the_interfaces_that_the_environment_names(new_group, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", f"{LOOPBACK},{LOOPBACK},")
    assert len(new_group().options._devices) == 2

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    with pytest.raises(RuntimeError, match="missing0"):
        new_group()
