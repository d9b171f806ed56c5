"""The child process that `processes.simulate` starts for one rank. It receives a `Setup`, and sends back a `Report`."""

import logging
import os
import warnings

from nemo_rl.base.interpreter import heavy_imports
from nemo_rl.compat.hidden_imports import hide_unneeded
from nemo_rl.errors import UserError, first_line
from nemo_rl.runtime.children import init_child_process


def main() -> None:
    parent = init_child_process()
    # torch reads these variables when it is imported.
    os.environ.update(CUDA_VISIBLE_DEVICES="", LOCAL_RANK="0", OMP_NUM_THREADS="1", TRITON_INTERPRET="0")
    warnings.simplefilter("ignore")
    logging.disable()
    hide_unneeded()
    with heavy_imports():
        from nemo_rl.cli.estimate.rank import run_rank
        from nemo_rl.compat.simulated_gpu.device import simulated_gpu

    setup = parent.receive()
    try:
        with simulated_gpu(setup.gpu, setup.rank, setup.ranks) as meter:
            parent.send(run_rank(setup, meter))
    except UserError as error:
        parent.send(error)
    except Exception as error:  # such as a model whose shapes depend on its values
        cause = first_line(error.__cause__ or error)
        parent.send(UserError(f"This job cannot be simulated ({cause}). To learn its needs, run a step of it."))


main()
