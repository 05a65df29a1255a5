"""Running processes for the command to look at, in a DEVPOOL_DIR of the test's own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from command import BUILD, devpool, environment

PUPPET = BUILD / "tests/service/puppet"


class Puppet:
    def __init__(self, prefix, program, device, variables, **how):
        self.process = subprocess.Popen(
            [*prefix, program, device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment(**variables),
            **how,
        )
        self.pid = self.process.pid
        assert self.process.stdout.readline() == b"0\n"

    def ask(self, line):
        self.process.stdin.write(line.encode(errors="surrogateescape") + b"\n")
        self.process.stdin.flush()
        return int(self.process.stdout.readline())

    def do(self, *lines):
        assert [self.ask(line) for line in lines] == [0] * len(lines)
        return self

    def finish(self):
        """Lets it exit, and gives its log."""
        log = self.process.communicate()[1].decode()
        assert self.process.returncode == 0, log
        return log

    def kill(self):
        self.process.kill()
        self.process.wait()


class Host:
    def __init__(self, directory: Path):
        self.directory = directory
        self.puppets = []

    def start(self, device="sim:0", prefix=(), program=PUPPET, how=None, **variables):
        if not PUPPET.exists():
            pytest.skip("`make check` builds the program that this test watches")
        variables = {"DEVPOOL_DIR": str(self.directory), "DEVPOOL_RUNTIME": "sim"} | variables
        self.puppets.append(Puppet(prefix, program, device, variables, **(how or {})))
        return self.puppets[-1]

    def publish(self, **stats):
        """A process that only publishes these statistics."""
        script = Path(__file__).with_name("publisher.py")
        return self.start(json.dumps(stats), [sys.executable], script)

    def run(self, *args, status=0, **variables):
        return devpool(*args, status=status, DEVPOOL_DIR=str(self.directory), **variables)

    def pool(self, puppet):
        return self.run("stats", puppet.pid, "--json").json["processes"][0]["pools"][0]


@pytest.fixture
def host(tmp_path):
    made = Host(tmp_path / "shm")
    made.directory.mkdir()
    yield made
    for puppet in made.puppets:
        puppet.kill()
