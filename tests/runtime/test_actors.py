"""Placement and faults on a real Ray cluster of two nodes, each with four logical GPUs. The workers are plain dicts."""

import asyncio
import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray

from nemo_rl.base.worker_process import report_progress
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.errors import UserError, WorkerLost
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.rollouts.scores import Call
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.ray import cluster
from nemo_rl.runtime.ray import group as actor_group
from nemo_rl.runtime.ray.remote_actor import RemoteActor
from nemo_rl.runtime.start import open_runtime, plan_cluster
from tests.support.cluster import joined, two_nodes

pytestmark = pytest.mark.slow

MAKE = partial(eval, "dict(thread=__import__('threading').get_ident())", {})
WORKER = SimpleNamespace(make=MAKE, memory_advice="Lower the budget.")
ENGINE = EngineSpec(MAKE, "")


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with two_nodes(folder, "--gpus=4") as nodes, joined(nodes), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", "secret")
        patch.setattr(cluster, "on_this_machine", lambda _: False)  # so that process groups are given ports
        yield


@contextmanager
def running_policy(layout, config, worker=WORKER):
    with open_runtime(config, layout) as runtime:
        policy = runtime.start_model("policy", worker)
        policy.wait_until_built()
        yield policy


def everywhere(group, function):
    return group.gather({rank: group.submit(rank, function, rank) for rank in range(group.size)}, "a test")


def place(size=2, **generation):
    """For each rank of both groups: its node, its GPU, the GPUs that it sees, and its process group's rendezvous."""

    def placed(worker, *_):
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert os.environ["HF_TOKEN"] == "secret"  # which the cluster was started without
        assert worker["thread"] == threading.get_ident()  # CUDA's current device belongs to a thread
        node = ray.get_runtime_context().get_node_id()
        gpu = node, visible[int(os.environ["LOCAL_RANK"])]
        team = os.environ["MASTER_PORT"], os.environ["WORLD_SIZE"]
        return SimpleNamespace(node=node, gpu=gpu, visible=visible, team=team)

    config = ClusterConfig(num_nodes=2)
    settings = GenerationConfig(vllm_cfg={"tensor_parallel_size": size}, **generation)
    with open_runtime(config, plan_cluster(config, generation=settings)) as runtime:
        policy = runtime.start_model("policy", WORKER)
        engines = runtime.start_engines("policy", ENGINE)
        policy.wait_until_built()
        engines.wait_until_built()
        return everywhere(policy, placed), everywhere(engines, placed)


def check_replicas(engines):
    for first, second in zip(engines[::2], engines[1::2], strict=True):
        assert (first.node, first.team, first.visible) == (second.node, second.team, [first.gpu[1], second.gpu[1]])
    assert len({engine.team for engine in engines}) == len(engines) // 2


def test_colocated_each_rank_shares_a_gpu_of_its_own_with_the_generators_rank_of_that_number():
    policy, engines = place()
    assert [rank.gpu for rank in policy] == [engine.gpu for engine in engines]
    assert len({rank.gpu for rank in policy}) == 8 and len({rank.team for rank in policy}) == 1
    assert [rank.node for rank in policy] == [policy[0].node] * 4 + [policy[-1].node] * 4
    check_replicas(engines)


@pytest.mark.parametrize(("resources", "nodes"), [({}, 2), ({"num_nodes": 1}, 1)])
def test_a_separate_generator_has_gpus_of_its_own(resources, nodes):
    policy, engines = place(colocated={"enabled": False, "resources": resources})
    assert len({rank.gpu for rank in policy + engines}) == 8 and len(policy) == len(engines)
    assert len({rank.node for rank in policy}) == len({engine.node for engine in engines}) == nodes
    check_replicas(engines)


def test_a_replica_spans_nodes_as_one_process_group_on_the_policys_gpus():
    policy, engines = place(size=8)
    assert [rank.gpu for rank in policy] == [engine.gpu for engine in engines]
    assert len({engine.node for engine in engines}) == 2
    assert [size for _, size in {engine.team for engine in engines}] == ["8"]


def test_a_group_takes_over_the_actors_that_were_preloaded_for_it_and_only_once():
    def preloaded(worker):
        return {"tabnanny", "wave"} & sys.modules.keys()

    with open_runtime(ClusterConfig(), ClusterLayout(False, (1,), (1,))) as runtime:
        runtime.preload_model("policy", ["tabnanny"])
        runtime.preload_engines("policy", ["wave"])
        groups = [runtime.start_engines("policy", ENGINE), *(runtime.start_model("policy", WORKER) for _ in range(2))]
        assert [group.apply(preloaded) for group in groups] == [[{"wave"}], [{"tabnanny"}], [set()]]


def test_models_and_their_engines_start_by_name_and_a_failed_start_leaves_the_runtime_usable():
    def process_name(worker):
        return psutil.Process().cmdline()[0]

    broken = SimpleNamespace(make=partial(int, "not a number"), memory_advice="")
    with open_runtime(ClusterConfig(), ClusterLayout(False, (1,), (1,))) as runtime:
        with pytest.raises(ValueError, match=r"Value/model rank 0 on node 0 .* failed in start"):
            runtime.start_model("value/model", broken).wait_until_built()
        critic = runtime.start_model("critic", WORKER, build=False)
        engines = runtime.start_engines("critic", ENGINE)
        assert critic.apply(lambda worker: worker) == [None]
        critic.build()
        for group, name, role in [(critic, "Critic", "critic"), (engines, "Critic generator", "generator")]:
            group.wait_until_built()
            assert group.apply(process_name)[0].startswith(f"ray::{name.title().replace(' ', '')}.")
            with pytest.raises(WorkerLost, match=f"^{name} rank 0") as lost:
                group.apply(lambda _: os._exit(1))
            assert lost.value.role == role
    critic.close()
    with pytest.raises(RuntimeError, match="the critic is closed"):
        critic.call("copy")


def test_a_share_is_stored_once_for_all_ranks_that_get_it(monkeypatch):
    stored = []
    put = ray.put
    shares = [{"share": 0}, {"share": 1}]
    monkeypatch.setattr(ray, "put", lambda value: stored.append(value) or put(value))
    with running_policy(ClusterLayout(False, (2, 2), (0, 0)), ClusterConfig()) as policy:
        policy.scatter("update", shares * 2)
        assert policy.call("get", "share") == [0, 1, 0, 1] and stored == shares


def test_a_deadline_runs_from_the_last_progress_of_any_rank():
    def work(_, __, rank):
        for _ in range(20):
            time.sleep(0.25)
            if rank == 1:
                report_progress()
        return rank

    with running_policy(ClusterLayout(False, (1, 1), (0, 0)), ClusterConfig(call_timeout_seconds=2)) as policy:
        assert everywhere(policy, work) == [0, 1]


def test_rewards_run_on_another_node_with_the_drivers_code_and_survive_a_crash_and_a_hang(tmp_path):
    (tmp_path / "helper.py").write_text("VALUE = 7\n")
    file = tmp_path / "judge.py"
    file.write_text(
        "import os, psutil, time, helper\n"
        "def score(completions, log_extra):\n"
        "    log_extra('node', [' '.join(psutil.Process().parents()[1].cmdline())] * len(completions))\n"
        "    return [eval(text) or helper.VALUE for text in completions]\n"
    )
    cluster.gpus_of_cluster_nodes()  # which joins the cluster
    config = EnvConfig(reward=f"{file}:score", num_workers=1, timeout_seconds=3, on_other_nodes=True)
    with closing(Rewards(config, [], place=RemoteActor)) as rewards:
        file.unlink()
        (tmp_path / "helper.py").unlink()
        calls = (Call("", None, {}, [text], [[1]]) for text in ("os._exit(1)", "time.sleep(99)", "0"))
        crashed, hung, sound = (asyncio.run(rewards.score(call))[0] for call in calls)
    assert "ended its process" in crashed.failures[0].cause and "within 3 s" in hung.failures[0].cause
    others = {node["NodeID"] for node in ray.nodes()} - {ray.get_runtime_context().get_node_id()}
    assert sound.reward == 7 and f"--node_id={others.pop()}" in sound.details["node"]  # Ray's process of that node


def test_more_gpus_than_the_cluster_can_give_is_an_error_with_both_numbers():
    with pytest.raises(UserError, match="gpus_per_node=5, but only 4 GPUs are available"):
        plan_cluster(ClusterConfig(gpus_per_node=5))
    with (
        pytest.raises(UserError, match=r"needs 12 GPUs .* only \d GPUs and \d CPUs are available"),
        running_policy(ClusterLayout(True, (4, 4, 4), (0, 0, 0)), ClusterConfig(reservation_timeout_seconds=1)),
    ):
        pass


def test_a_checkpoint_folder_that_a_node_does_not_share_is_refused_at_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the workers' working folder is another, so they see other files under this path
    with (
        pytest.raises(UserError, match="does not see the driver's /proc/self/cwd"),
        open_runtime(ClusterConfig(), ClusterLayout(False, (1, 1), (0, 0))) as runtime,
    ):
        runtime.check_shared_folder(Path("/proc/self/cwd"), runtime.start_model("policy", WORKER, build=False))


def test_a_failure_names_rank_node_and_first_cause(tmp_path, monkeypatch):
    hold = tmp_path / "hold"  # ranks wait for as long as it exists

    def wait_for_release(*_):
        while hold.exists():
            time.sleep(0.01)

    def others_wait(culprit):
        return lambda _, __, rank: culprit() if rank == 2 else wait_for_release()

    def stuck_here():
        while hold.exists():
            time.sleep(0.01)

    def out_of_memory():
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def connection_breaks(_, __, rank):
        if rank == 2:
            os._exit(1)
        while os.path.exists(f"/proc/{pids[2]}/fd/0"):
            time.sleep(0.01)
        raise RuntimeError("Connection closed by peer")

    def release():
        """Let every rank end its call. Each takes a new call only after that."""
        hold.unlink()
        ray.get([policy.submit(rank, lambda *_: None, rank) for rank in range(policy.size)], timeout=60)

    def fails(function, kind, message):
        hold.touch()
        with pytest.raises(kind, match=rf"Policy rank 2 on node 1 \(127\.0\.0\.1\) {message}"):
            everywhere(policy, function)

    monkeypatch.setattr(actor_group, "ANSWER_SECONDS", 2)
    with running_policy(ClusterLayout(False, (2, 2), (0, 0)), ClusterConfig(call_timeout_seconds=1.5)) as policy:
        pids = everywhere(policy, lambda *_: os.getpid())
        fails(others_wait(lambda: 1 / 0), ZeroDivisionError, "failed in a test: ZeroDivisionError")
        release()
        fails(others_wait(out_of_memory), UserError, "ran out of memory in a test .*2.00 GiB.* Lower the budget.")
        release()
        fails(others_wait(stuck_here), WorkerLost, r"stalled in a test: .*timeout_seconds=1.5, it is in stuck_here")
        release()
        os.kill(pids[2], signal.SIGSTOP)
        fails(wait_for_release, WorkerLost, "stalled in a test: .* does not answer")
        os.kill(pids[2], signal.SIGCONT)
        release()
        fails(connection_breaks, WorkerLost, "died in a test")


@pytest.mark.parametrize(
    ("make", "seconds", "message"), [("os._exit(1)", 300, "died in start"), ("time.sleep(99)", 3, "stalled in start")]
)
def test_a_worker_that_is_lost_as_it_starts_is_named(make, seconds, message):
    worker = SimpleNamespace(make=partial(exec, f"import os, time; {make}", {}), memory_advice="")
    with (
        pytest.raises(WorkerLost, match=f"Policy rank 0 on node 0 .* {message}"),
        running_policy(ClusterLayout(False, (1,), (0,)), ClusterConfig(start_timeout_seconds=seconds), worker),
    ):
        pass


def test_whoever_picks_a_process_groups_port_holds_it():
    def is_taken(*_):
        with socket.socket() as other:
            other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                other.bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
            except OSError:
                return True
        return False

    config = ClusterConfig(num_nodes=2, gpus_per_node=1, call_timeout_seconds=1e300)
    with running_policy(plan_cluster(config), config) as policy:
        assert everywhere(policy, is_taken) == [True, True]
