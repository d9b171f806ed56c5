"""The ranks that tests share: they idle for free, outlive the shell, die with pytest, and start again after a death."""

import multiprocessing
import os
import signal
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest
import torch.distributed as dist

from tests.support.ranks import RankDied, Ranks
from tests.support.training import config
from tests.support.waiting import is_running, until


def pid(worker):
    return os.getpid()


def is_built(worker):
    return worker is not None


def exit_on_rank_one(worker):
    if dist.get_rank() == 1:
        os._exit(7)
    dist.barrier()


def are_stopped(processes):
    return all(process.status() == psutil.STATUS_STOPPED for process in processes)


def shell(pipe, folder):
    """Starts a job with idle ranks in a process group of its own, as a shell with job control does, and ends."""
    os.setsid()
    done, idle = os.pipe()
    if os.fork():
        os.close(idle)
        os.read(done, 1)
        return
    try:
        os.setpgid(0, 0)
        ranks = Ranks(2, folder)
        with patch("multiprocessing.get_context", return_value=multiprocessing.get_context("fork")):  # for speed
            pids = ranks.apply(pid)
        until(lambda: are_stopped(map(psutil.Process, pids)))
        pipe.send([os.getpid(), *pids])
        os.write(idle, b".")
        pipe.recv()
        pipe.send(ranks.apply(pid))
        pipe.recv()
    finally:
        os._exit(0)


@pytest.fixture
def background_job(tmp_path):
    """A pipe to a job whose shell has ended, the job's process, and its ranks."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("forkserver").Process(target=shell, args=(theirs, tmp_path))
    process.start()
    theirs.close()
    job, *ranks = map(psutil.Process, ours.recv())
    process.join()
    yield ours, job, ranks
    for process in (job, *ranks):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_idle_ranks_stay_stopped_and_alive_when_the_shell_of_a_background_job_ends(background_job):
    pipe, _, ranks = background_job
    assert are_stopped(ranks)
    pipe.send("call them again")
    assert pipe.recv() == [rank.pid for rank in ranks]


@pytest.mark.skipif(not psutil.LINUX, reason="needs F_SETSIG")
def test_idle_ranks_end_with_a_killed_test_run(background_job):
    _, job, ranks = background_job
    job.kill()
    until(lambda: not any(map(is_running, ranks)), seconds=30)


def test_a_death_in_a_call_fails_that_call_with_its_exit_code_and_the_next_finds_a_worker(two_ranks, model_folder):
    two_ranks.build(config(model_folder()))
    with pytest.raises(RankDied, match="Rank 1 died with exit code 7"):
        two_ranks.apply(exit_on_rank_one)
    assert two_ranks.apply(is_built) == [True, True]


def test_a_death_while_idle_fails_the_next_call_only(two_ranks):
    os.kill(two_ranks.apply(pid)[0], signal.SIGKILL)
    with pytest.raises(RankDied, match="Rank 0 died with exit code -9"):
        two_ranks.apply(pid)
    assert len(two_ranks.apply(pid)) == 2


def test_a_death_between_tests_is_a_warning(two_ranks, model_folder):
    os.kill(two_ranks.apply(pid)[1], signal.SIGKILL)
    with pytest.warns(UserWarning, match="Rank 1 died with exit code -9"):
        two_ranks.build(config(model_folder()))
    assert two_ranks.apply(is_built) == [True, True]
