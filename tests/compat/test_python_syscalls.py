import os
import select
import subprocess
import sys

import pytest

from nemo_rl.compat.python_syscalls import memfd_create, pidfd_open

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_a_memory_file_holds_its_text_and_is_not_inherited():
    with open(memfd_create("notes"), "w+") as file:
        file.write("text")
        file.seek(0)
        assert file.read() == "text"
        assert not os.get_inheritable(file.fileno())


def test_a_pidfd_becomes_readable_when_its_process_ends_and_a_missing_process_raises():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        descriptor = pidfd_open(process.pid)
        assert select.select([descriptor], [], [], 0)[0] == []
    assert select.select([descriptor], [], [], 0)[0] == [descriptor]
    os.close(descriptor)
    with pytest.raises(ProcessLookupError):
        pidfd_open(process.pid)
