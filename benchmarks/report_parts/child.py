"""The process that runs one part. `runner.run_part` starts it, and kills it once it has the final findings.

So a part need not close its session. It had better not: after a CUDA error, closing may hang and hide that error.
"""

import faulthandler
import logging
import os
import pkgutil
import resource
import sys
import tempfile
import time
import traceback
from collections.abc import Callable

from nemo_rl.base.interpreter import heavy_imports
from nemo_rl.compat.hidden_imports import hide_unneeded
from nemo_rl.errors import first_line
from nemo_rl.runtime.children import init_child_process
from report_parts.section import Section, Skipped

STACK_DUMP_SECONDS = 1  # how long before its deadline a part writes down where it is


def send_output_to(path: str) -> None:
    """Write all output to a file, also that of compiled code. A crash then adds its Python stack."""
    with open(path, "a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    logging.basicConfig(format="%(levelname)s from %(name)s: %(message)s")
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # writing a core file of many GB would use up the time


def load(function: str) -> Callable[..., None]:
    """Import a part. Every import of another package happens in here, so that the report says if one is missing."""
    from nemo_rl.runtime.config import ClusterConfig
    from nemo_rl.runtime.start import tune_process

    tune_process(ClusterConfig(runtime="local"))  # before torch is imported
    hide_unneeded()
    with heavy_imports():
        return pkgutil.resolve_name(function)


def main() -> None:
    parent = init_child_process()
    send_output_to(parent.arguments[0])
    part, context, deadline = parent.receive()
    faulthandler.dump_traceback_later(max(deadline - time.monotonic() - STACK_DUMP_SECONDS, 0.01))
    tempfile.tempdir = str(context.folder)  # a killed process cannot remove its temporary files

    section = Section(parent.send)
    try:
        load(part.function)(section, context, *part.arguments)
    except Skipped as reason:
        section.findings.why_skipped = str(reason)
    except Exception as error:
        traceback.print_exc()
        section.fail(first_line(error))
    section.findings.is_final = True
    parent.send(section.findings)


if __name__ == "__main__":
    main()
