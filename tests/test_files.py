"""What a killed writer leaves is cleared, and nothing else."""

import errno
import fcntl
import subprocess
import sys

from gn_plugins.files import replacing, staging, write_json

WRITER = """
import sys
from pathlib import Path
from gn_plugins.files import replacing
with replacing(Path(sys.argv[1])) as file:
    file.write(b"whole")
    print(flush=True)
    input()
"""


def writer(path):
    command = [sys.executable, "-c", WRITER, path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def test_only_a_dead_writers_files_are_cleared(tmp_path):
    (tmp_path / ".users.partial").touch()
    with writer(tmp_path / "live") as live, writer(tmp_path / "dead") as dead:
        dead.kill()
        dead.wait()
        assert len(list(tmp_path.glob(".gn_plugins.*"))) == 2
        with staging(tmp_path / "folder") as folder:
            folder.mkdir()
            write_json(tmp_path / "inner", 1)
        live.communicate(b"\n")
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {".users.partial", "folder", "inner", "live"}
    assert (tmp_path / "live").read_bytes() == b"whole"


def test_a_file_system_without_locks_is_written_to(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with replacing(tmp_path / "outer") as file:
        file.write(b"whole")
        write_json(tmp_path / "inner", 1)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "outer": b"whole",
        "inner": b"1\n",
    }
