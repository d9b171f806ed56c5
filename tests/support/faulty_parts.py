"""Parts for `benchmarks/gpu_report.py` that go wrong in every way. They import no torch, so they start at once."""

import getpass
import logging
import os
import signal
import socket
import threading
import warnings
from pathlib import Path

from nemo_rl.base.streams import warn


def passes(section, context):
    section.paragraph(f"The figures so far: {dict(context.figures)}")


def raises(section, context):
    section.record("speed", 5)
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def finds_a_fault(section, context):
    section.fail("The kernel differs.")
    section.paragraph("It went on after the fault.")


def crashes(section, context):
    section.paragraph("Written before the crash.")
    os.kill(os.getpid(), signal.SIGSEGV)


def exits_quietly(section, context):
    os._exit(0)


def hangs(section, context):
    section.paragraph(f"Process {os.getpid()} is about to hang.")
    threading.Event().wait()


def is_interrupted(section, context, report):
    """Note what the report says by now, and then act as Ctrl-C does on the command."""
    Path(f"{report}.earlier").write_text(Path(report).read_text())
    os.kill(os.getppid(), signal.SIGINT)
    threading.Event().wait()


def warns(section, context):
    for _ in range(2):
        warn("our own fallback")
    logging.getLogger("library").warning("a logged fallback")
    warnings.warn("a fallback of Python's kind", stacklevel=1)


def gives_the_user_away(section, context):
    text = f"{getpass.getuser()}@{socket.gethostname()} reads {Path.home()}/data.txt with {os.environ['HF_TOKEN']}"
    section.table("Text")
    section.row(text)
    warn(text)
    raise RuntimeError(text)
