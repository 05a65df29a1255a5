"""What the tests that need PyTorch share. They run on a card, or on the stand-in for CUDA."""

import contextlib
import ctypes
import gc
import os
import subprocess
import threading
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import devpool.torch  # noqa: E402

if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)
devpool.torch.install()

MIB = 1 << 20
STAND_IN = "TEST_STAND_IN" in os.environ
needs_card = pytest.mark.skipif(STAND_IN, reason="the stand-in for CUDA runs no kernels")
cudart = ctypes.CDLL(None)
SCRIPTS = Path(__file__).parent / "scripts"
UNDER_RUN = (devpool._layout.COMMAND, "run", "--torch")


def empty(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


def filled(mib, value):
    """By a copy, which the stand-in makes too."""
    return torch.full((int(mib * MIB),), value, dtype=torch.uint8).cuda()


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def stall():
    """Holds the current stream up for a tenth of a second or more; the stand-in, until a wait."""
    if STAND_IN:
        cudart.stand_in_stall(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    else:
        torch.cuda._sleep(300_000_000)


@contextlib.contextmanager
def blocked(stream):
    """Holds a stream up until the block ends, and fails if the host waited for it meanwhile."""
    handle, flag = ctypes.c_void_p(stream.cuda_stream), torch.zeros(1, dtype=torch.int32)
    if STAND_IN:
        cudart.stand_in_stall(handle)
    else:
        flag, wait = flag.pin_memory(), ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        assert wait(handle, ctypes.c_void_p(flag.data_ptr()), 1, 0) == 0
    watchdog = threading.Timer(20, flag.fill_, [1])
    watchdog.start()
    try:
        yield
        assert not stream.query() and not flag.item()
    finally:
        watchdog.cancel()
        flag.fill_(1)
        stream.synchronize()


def stream_waits():
    """How often devpool has made a stream wait. The stand-in counts the adapter's waits too."""
    if STAND_IN:
        return ctypes.c_int.in_dll(cudart, "stand_in_stream_waits").value
    return devpool.stats("gpu:0").stream_waits


def overlap(tensor, start, size):
    return tensor.data_ptr() < start + size and start < tensor.data_ptr() + tensor.nbytes


def has_ipc_handle(tensor):
    handle = ctypes.create_string_buffer(64)
    status = cudart.cudaIpcGetMemHandle(handle, ctypes.c_void_p(tensor.data_ptr()))
    cudart.cudaGetLastError()
    return status == 0


def compiled(function, backend):
    torch._dynamo.reset()
    if backend == "inductor":
        return torch.compile(function, mode="reduce-overhead")
    return torch.compile(function, backend=backend)


def run(*command, status=0, **variables):
    """The last line that a program prints, or its errors if it is to fail."""
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | variables, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout.splitlines()[-1]


def expect_close(got, wanted):
    """Values are compared where kernels run."""
    assert got.shape == wanted.shape
    if not STAND_IN:
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def clean_up():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def cap(mib):
    """Leaves room for this much more."""
    clean_up()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + mib * MIB + 1) / total
    )


@pytest.fixture(autouse=True)
def fresh():
    clean_up()
    yield
    clean_up()
