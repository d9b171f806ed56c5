import pytest

from tests.support import simulation, triton_on_cpu


@pytest.fixture(scope="session")
def simulator():
    """A process for `simulation.on_simulated_gpu`. All cases share it, which is quicker than one process each."""
    with triton_on_cpu.process(simulation.prepare_process) as process:
        yield process
