"""`nemo_rl.run_python`. tests/envs/rewards/test_code.py has the limits, through the reward."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nemo_rl
from tests.support.jobs import ROOT
from tests.support.sandbox import needs_sandbox, sandbox_processes
from tests.support.waiting import is_running, until


@needs_sandbox
def test_a_script_has_its_input_its_output_and_the_installed_packages():
    result = nemo_rl.run_python("import yaml\nprint(__name__, yaml.safe_load(input()))\n1 / 0", stdin="[é]")
    assert (result.stdout, result.exit_code, result.ok) == ("__main__ ['é']\n", 1, False)
    assert "ZeroDivisionError" in result.stderr and "ZeroDivisionError" in str(result)


@needs_sandbox
def test_a_script_that_is_stopped_keeps_what_it_printed():
    result = nemo_rl.run_python("print('first')\nfor _ in range(10**4): print('x' * 99)", max_output_bytes=1000)
    assert result.stdout.startswith("first\n") and len(result.stdout) == 1000
    assert not result.ok and result.exceeded in str(result)


@needs_sandbox
def test_a_script_sees_none_of_the_users_files_or_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "of-the-user")
    paths = [str(path) for path in (tmp_path, ROOT / "pyproject.toml", Path.home(), "/etc/passwd")]
    code = f"""
import glob, os
print([path for path in {paths} if os.path.exists(path)], os.listdir())
for path in glob.glob("/proc/*/environ"):
    try: print("of-the-user" in open(path).read() or "", end="")
    except OSError: pass
print([path for path in ("/", "/dev", "/usr/lib", "/python/lib", "/packages/0") if os.access(path, os.W_OK)])
"""
    assert str(nemo_rl.run_python(code)) == "[] ['main.py']\n[]"


@needs_sandbox
def test_a_sandbox_ends_when_its_caller_is_killed_and_the_caller_needs_no_torch():
    program = "import os, time\nos.fork() or os.setsid()\ntime.sleep(60)"
    code = "import sys; sys.modules['torch'] = sys.modules['pydantic'] = None\n"
    code += f"import nemo_rl; nemo_rl.run_python({program!r}, timeout_seconds=60)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as caller:
        try:
            until(lambda: len(sandbox_processes(psutil.Process(caller.pid))) == 4, seconds=30)
            processes = sandbox_processes(psutil.Process(caller.pid))
        finally:
            caller.kill()
    until(lambda: not any(map(is_running, processes)), seconds=30)


def test_without_a_working_sandbox_nothing_runs_and_the_error_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(nemo_rl.UserError, match="install bubblewrap"):
        nemo_rl.run_python("print(1)")
    if sys.platform == "linux":
        monkeypatch.setattr("nemo_rl.envs.sandbox.run._PAUSES_BEFORE_ATTEMPTS", (0, 0))
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a namespace' >&2\nexit 1")
        os.chmod(tmp_path / "bwrap", 0o755)
        with pytest.raises(nemo_rl.UserError, match=r"No permissions.*Docker.*AppArmor"):
            nemo_rl.run_python("print(1)")


@pytest.mark.parametrize("limit", [{"timeout_seconds": 0}, {"memory_mb": 1}, {"files_mb": 0}, {"max_processes": "3"}])
def test_a_limit_that_makes_no_sense_is_refused(limit):
    with pytest.raises(nemo_rl.UserError, match=next(iter(limit))):
        nemo_rl.run_python("", **limit)
