"""Regions, sleep, offload and overflow, on the simulated card."""

import ctypes
import threading

import devpool
import pytest
from devpool import _blocks
from devpool._native import check, library
from processes import MIB, ROOT, python

pytestmark = pytest.mark.usefixtures("clean")


@pytest.fixture(autouse=True)
def without_adapters(monkeypatch):
    """Another file's tests may have left those of a mocked framework."""
    monkeypatch.setattr(devpool._sleep, "before_sleep", [])


@pytest.fixture
def block(clean, new_stream):
    """block(mib, byte) gives a function that tells whether the block still holds that byte."""
    pool, stream, addresses = _blocks.pool("sim:0"), new_stream(), []

    def make(mib, byte=1):
        address, size = pool.allocate(mib * MIB), mib * MIB
        addresses.append(address)
        stream.fill(address, byte, size)

        def is_intact():
            found = ctypes.create_string_buffer(size)
            source = ctypes.c_void_p(address)
            check(library.devpool_copy(found, source, ctypes.c_size_t(size), 2, stream.queue))
            check(library.devpool_queue_wait(stream.queue))
            return found.raw == bytes([byte]) * size

        return is_intact

    yield make
    for address in addresses:
        pool.free(address)
    devpool.wake()


def in_mib(stats, *names):
    return [getattr(stats, f"{name}_bytes") / MIB for name in names]


def test_a_region_sleeps_alone_and_wakes_with_its_bytes(block):
    blocks = []
    for byte in (1, 2):
        for name in ("weights", "cache"):
            with devpool.region(name):
                blocks.append(block(4, byte))
    outside = block(2, 9)
    asleep = devpool.sleep("weights")
    assert asleep == devpool.region_stats("weights")
    assert in_mib(asleep, "live", "reserved", "asleep", "host_copy", "copied") == [8, 0, 8, 8, 8]
    assert in_mib(devpool.stats(), "live", "asleep", "host_copy") == [18, 8, 8]
    assert devpool.get_limit().held_bytes == devpool.stats().reserved_bytes
    assert outside() and blocks[1]() and blocks[3]()
    assert in_mib(devpool.wake("weights"), "reserved", "asleep") == [8, 0]
    assert all(is_intact() for is_intact in blocks)


def test_with_no_name_everything_sleeps(block):
    with devpool.region("weights"):
        inside = block(4)
    outside = block(6, 2)
    assert in_mib(devpool.sleep(), "reserved", "asleep") == [0, 10]
    assert in_mib(devpool.sleep(), "reserved", "asleep") == [0, 10]
    assert devpool.wake().asleep_bytes == 0 and inside() and outside()


def test_what_is_discarded_or_unchanged_is_not_copied(block):
    with devpool.region("weights"):
        weights = block(4)
    with devpool.region("cache"):
        block(4)
    assert in_mib(devpool.sleep("cache", discard=True), "asleep", "host_copy") == [4, 0]
    for copied in (4, 0):
        assert devpool.sleep("weights", unchanged=True).copied_bytes == copied * MIB
        assert devpool.wake("weights").host_copy_bytes == 4 * MIB and weights()
    devpool.trim()
    assert devpool.region_stats("weights").host_copy_bytes == 0
    with pytest.raises(devpool.InvalidError, match="both"):
        devpool.sleep("weights", discard=True, unchanged=True)


def test_the_innermost_region_wins_in_its_own_thread(block):
    with devpool.region("outer"):
        with pytest.raises(KeyError), devpool.region("inner"):
            block(2)
            raise KeyError
        with devpool.region(None):
            block(4)
        thread = threading.Thread(target=block, args=[8])
        thread.start()
        thread.join()
        block(16)
    live = [devpool.region_stats(name).live_bytes // MIB for name in ("inner", "outer", None)]
    assert live == [2, 16, 30]
    assert devpool.tag_stats()["outer"].live_bytes == 16 * MIB


def test_a_sleeping_region_takes_frees_but_no_allocations(block):
    pool = _blocks.pool("sim:0")
    with devpool.region("weights"):
        address = pool.allocate(4 * MIB)
        devpool.sleep("weights")
        with pytest.raises(devpool.BusyError, match='"weights" is asleep'):
            block(1)
    pool.free(address)
    assert in_mib(devpool.wake("weights"), "live", "reserved", "asleep") == [0, 0, 0]


def test_without_room_nothing_moves(block):
    with devpool.region("weights"):
        weights = block(8)
    devpool.set_limit("4M", "pinned")
    with pytest.raises(devpool.OutOfMemoryError, match="on the host"):
        devpool.sleep("weights")
    assert weights()
    devpool.set_limit(None, "pinned")
    devpool.sleep("weights")
    devpool.set_limit("4M")
    with pytest.raises(devpool.OutOfMemoryError, match="cannot wake"):
        devpool.wake("weights")
    devpool.set_limit("8M")
    assert devpool.wake("weights").reserved_bytes == 8 * MIB and weights()


def test_an_offloaded_region_stays_usable_and_takes_later_blocks(block):
    with devpool.region("state"):
        first = block(4)
        assert in_mib(devpool.offload("state"), "reserved", "host") == [0, 4]
        second = block(4, 2)
    assert in_mib(devpool.region_stats("state"), "reserved", "live") == [0, 8]
    assert devpool.stats().host_bytes >= 8 * MIB and first() and second()
    assert in_mib(devpool.wake("state"), "reserved", "host") == [8, 0]
    assert first() and second()


def test_overflow_takes_what_would_be_refused_until_a_wake(block, capfd):
    devpool.set_limit("8M")
    with devpool.overflow("16M"):
        blocks = [block(8, byte) for byte in (1, 2, 3)]
        with pytest.raises(devpool.OutOfMemoryError):
            block(2)
    assert in_mib(devpool.stats(), "reserved", "overflow", "peak_overflow") == [8, 16, 16]
    devpool.set_limit(None)
    assert devpool.wake().host_bytes == 0 and all(is_intact() for is_intact in blocks)
    assert capfd.readouterr().err.count("overflow into host memory") == 1


def overflow_size():
    size = ctypes.c_size_t()
    check(library.devpool_overflow_set(0, size))
    check(library.devpool_overflow_set(size.value, None))
    return size.value


def test_overflow_lasts_as_a_call_and_is_undone_as_a_block():
    devpool.overflow("1G")
    with devpool.overflow(MIB):
        with pytest.raises(KeyError), devpool.overflow(0):
            assert overflow_size() == 0
            raise KeyError
        assert overflow_size() == MIB
    assert overflow_size() == 1024 * MIB
    devpool.overflow(None)
    assert overflow_size() == 0


def test_a_share_of_overflow_means_what_it_does_in_the_variable():
    program = "import devpool, test_sleep; print(test_sleep.overflow_size())"
    here = ROOT / "tests/python"
    out, _ = python("-c", program, cwd=here, DEVPOOL_OVERFLOW="25%", DEVPOOL_RUNTIME="sim")
    with devpool.overflow("25%"):
        assert overflow_size() == pytest.approx(int(out), abs=2 * MIB) and int(out) > 0


@pytest.mark.parametrize(
    ("size", "error"),
    [
        (-1, ValueError),
        (1 << 64, ValueError),
        ("lots", ValueError),
        (1.5, TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_size_leaves_overflow_as_it_was(size, error):
    with devpool.overflow(MIB):
        with pytest.raises(error, match="size"):
            devpool.overflow(size)
        assert overflow_size() == MIB


@pytest.mark.parametrize(
    ("name", "error"),
    [("", ValueError), ("x" * 500, ValueError), ("a\0b", ValueError), (7, TypeError)],
)
def test_a_bad_name_opens_no_region(name, error):
    with pytest.raises(error), devpool.region(name):
        pytest.fail("the block ran")
    assert library.devpool_region_pop() == devpool.InvalidError.status


@pytest.mark.parametrize("call", ["sleep", "offload", "wake", "region_stats"])
def test_only_a_regions_name_is_taken(call):
    with devpool.tag("plain"):
        pass
    for name, cause in [
        ("unheard of", 'no region "unheard of"'),
        ("plain", "plain tag"),
        ("", "no region"),
    ]:
        with pytest.raises(devpool.InvalidError, match=cause):
            getattr(devpool, call)(name)
    with pytest.raises(TypeError, match="name"):
        getattr(devpool, call)(7)
