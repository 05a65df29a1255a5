"""A machine of the test's own: its DEVPOOL_DIR, the stand-in driver, and the processes on it."""

import os
import subprocess

import pytest
from site_files import BUILD


class Process(subprocess.Popen):
    def ask(self, line):
        print(line, file=self.stdin, flush=True)
        return self.stdout.readline().strip()


class Site:
    def __init__(self, root):
        self.root, self.processes = root, []
        (root / "shm").mkdir()
        self.variables = {
            "PATH": f"{BUILD}:{os.environ['PATH']}",
            "DEVPOOL_DIR": str(root / "shm"),
            "LD_LIBRARY_PATH": str(BUILD / "tests/preload/.libs"),
        }

    def start(self, *command, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.processes.append(Process(command, env=self.variables | variables, **pipes))
        return self.processes[-1]

    def run(self, *command, status=0, stdin="", **variables):
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            text=True,
            env=self.variables | variables,
            timeout=120,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done


@pytest.fixture
def site(tmp_path):
    made = Site(tmp_path)
    yield made
    for process in made.processes:
        process.kill()
        process.wait()
