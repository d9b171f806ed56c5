"""The process of one simulated rank. It reads a `Setup` from the connection that it is given, and answers."""

import logging
import os
import sys
import warnings
from multiprocessing.connection import Connection

from nemo_rl.base.imports import heavy_imports, hide_unneeded
from nemo_rl.errors import UserError, first_line


def main() -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", LOCAL_RANK="0", OMP_NUM_THREADS="1", TRITON_INTERPRET="0")
    warnings.simplefilter("ignore")
    logging.disable()
    hide_unneeded()
    with heavy_imports():
        from nemo_rl.cli.estimate.device import simulated_gpu
        from nemo_rl.cli.estimate.rank import run_rank

    connection = Connection(int(sys.argv[1]))
    setup = connection.recv()
    try:
        with simulated_gpu(setup.gpu, setup.rank, setup.ranks) as meter:
            connection.send(run_rank(setup, meter))
    except UserError as error:
        connection.send(error)
    except Exception as error:  # such as a model whose shapes depend on its values
        cause = first_line(error.__cause__ or error)
        connection.send(UserError(f"This job cannot be simulated ({cause}). To learn its needs, run a step of it."))


main()
