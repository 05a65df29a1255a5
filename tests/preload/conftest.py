"""Each test has a DEVPOOL_DIR of its own, and none of the caller's variables."""

import os

import pytest
from shimmed import Talker


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DEVPOOL_", "CUDA_DEVICE_MEMORY_LIMIT")):
            monkeypatch.delenv(name)
    (tmp_path / "shm").mkdir()
    monkeypatch.setenv("DEVPOOL_DIR", str(tmp_path / "shm"))
    monkeypatch.setenv("TSAN_OPTIONS", os.environ.get("TSAN_OPTIONS", "") + " atexit_sleep_ms=0")


@pytest.fixture
def start():
    talkers = []

    def start_one(*command, **variables):
        talkers.append(Talker(*command, **variables))
        return talkers[-1]

    yield start_one
    for talker in talkers:
        talker.process.kill()
        talker.process.communicate()
