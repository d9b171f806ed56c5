import gc
import os
import signal
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# Tests reach no network, whatever machine they run on. Libraries read these when they are imported.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", WANDB_MODE="offline")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models lose time to more
os.environ.pop("RAY_ADDRESS", None)
os.environ["RAY_AUTH_TOKEN"] = "for-tests-only"  # a process reads it once, and some join several clusters
# Where writing bytecode is turned off, each process that a test starts would compile torch anew.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(Path(__file__).parents[1] / ".bytecode_cache")
    sys.dont_write_bytecode = False
# When ranks outnumber cores, gloo's network thread wakes up, preempts the thread whose lock it needs, and spins for a
# whole time slice. Under Linux's batch policy, which all child processes inherit, a waking thread preempts no other.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import hypothesis
import pytest

from nemo_rl.compat.hidden_imports import hide_unneeded

hide_unneeded()
# Searching for garbage after every 700 new objects would take a quarter of the imports' time, and slow the tests too.
gc.set_threshold(100_000)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, and some tests send it
# The same examples in every run, and no limit that depends on the machine's speed.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")

# The fixtures import tests.support when they run. pytest-xdist's main process reads this file too, and must not spend
# seconds on importing torch before it starts the others.


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite runs in one process for each core, unless -n says otherwise. Most tests keep one core busy."""
    options = config.option
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if not hasattr(config, "workerinput") and not options.file_or_dir and getattr(options, "numprocesses", 0) is None:
        options.numprocesses, options.dist, options.loadscopereorder = cores, "loadfile", False


def pytest_collection_modifyitems(items):
    # These long files would start last, and leave the other processes idle.
    items.sort(key=lambda item: item.path.name not in ("test_end_to_end.py", "test_gpu_report.py"))


def pytest_collection_finish():
    gc.freeze()  # so that collections skip the imported modules


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _shorter_collections():
    from tests.support import heap

    heap.freeze_survivors()  # what the earlier files have imported and cached


@pytest.fixture(scope="module", autouse=True)
def _quicker_hydra(request):
    from tests.support import hydra_cache

    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "config":
            patch.setattr("hydra.compose", hydra_cache.compose)
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of a tiny model, by architecture."""
    from tests.support import tiny

    @cache
    def make(architecture="llama", **settings):
        return tiny.save_model(tmp_path_factory.mktemp(architecture), architecture, **settings)

    return make


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    """The folder of a tiny image-text model with its processor, by family."""
    from tests.support import vision

    return cache(lambda family="llava": vision.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tool_folder(tmp_path_factory):
    """The folder of the model that calls tools, by chat template."""
    from tests.support import tool_model

    return cache(
        lambda template=tool_model.KEEPS_HISTORY: tool_model.save_model(tmp_path_factory.mktemp("t"), template)
    )


@pytest.fixture(scope="session")
def image_tool_folder(tmp_path_factory):
    """The folder of the model that calls tools and reads images."""
    from tests.support import tool_model

    return tool_model.save_image_model(tmp_path_factory.mktemp("t"))


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    """Ranks in processes of their own, by their number. All tests share them."""
    from tests.support.ranks import Ranks

    started = {}
    yield lambda size: started.setdefault(size, Ranks(size, tmp_path_factory.mktemp("ranks")))
    for ranks in started.values():
        ranks.close()


@pytest.fixture(scope="session")
def two_ranks(processes):
    return processes(2)


@pytest.fixture(scope="session")
def in_vllm(tmp_path_factory):
    """Calls a function in a process where vLLM can start. All tests share it, because importing vLLM is slow."""
    from tests.support import vllm

    if not find_spec("vllm"):
        pytest.skip("needs the vllm extra")
    with vllm.replica(1, tmp_path_factory.mktemp("vllm")) as call:
        yield lambda *arguments: (call(*arguments), call(vllm.clean_up))


@pytest.fixture
def one_rank():
    from tests.support.ranks import OneRank

    return OneRank()


@pytest.fixture(params=["one_rank", "two_ranks"])
def ranks(request):
    return request.getfixturevalue(request.param)
