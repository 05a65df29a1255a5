"""What the tests that need PyTorch share. They run on a card, or on the stand-in for CUDA."""

import ctypes
import gc
import os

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


def empty(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


def filled(mib, value):
    """By a copy, which the stand-in makes too."""
    return torch.full((int(mib * MIB),), value, dtype=torch.uint8).cuda()


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def stall():
    """Holds the current stream up for a tenth of a second or more."""
    torch.cuda._sleep(300_000_000)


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
