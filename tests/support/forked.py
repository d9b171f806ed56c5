"""Running a Python command in a process of its own, without paying for the imports of torch and transformers.

The process is forked from a server that has imported tests/support/preload.py. Use `subprocess` for a test of what a
fresh interpreter imports, or of a setting that a library reads when it is imported.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import DEADLINE

multiprocessing.set_forkserver_preload(["tests.support.preload"])


def run(arguments, cwd=None, prepare=None, **variables):
    """Like `subprocess.run` of `python` with these arguments, capturing its output as text.

    Args:
        arguments: A script, `-m MODULE` or `-c CODE`, followed by its arguments.
        prepare: A picklable function that the new process calls first.
        variables: Further environment variables.
    """
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = multiprocessing.get_context("forkserver").Process(
            target=_main, args=(arguments, cwd or os.getcwd(), os.environ | variables, outputs, prepare)
        )
        process.start()
        try:
            process.join(DEADLINE)
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in outputs))


def succeed(arguments, cwd=None, **variables):
    """Like `run`, and checks that the exit status is 0."""
    done = run(arguments, cwd, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def _main(arguments, cwd, environment, outputs, prepare):
    gc.freeze()  # or each collection would copy the imported modules' pages
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    if prepare:
        prepare()

    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(arguments[1], vars(main))
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        script = Path(arguments[0]).absolute()
        sys.path.insert(0, str(script.parent))
        runpy.run_path(str(script), run_name="__main__")
