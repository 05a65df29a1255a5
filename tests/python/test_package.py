"""Statistics, limits, tags, snapshots and sites."""

import ctypes
import json
import pickle
import shutil
import threading

import devpool
import pytest
from devpool import _blocks, _native
from processes import BUILD, MIB, ROOT, command, python, run, script

pytestmark = pytest.mark.usefixtures("clean")


@pytest.mark.parametrize("device", ["cpu", "pinned", "sim:0", "sim:1"])
def test_statistics_follow_blocks_and_trim_gives_them_back(device):
    pool = _blocks.pool(device)
    first, second = pool.allocate(8 * MIB), pool.allocate(MIB)
    pool.free(first)
    stats = devpool.stats(device)
    assert (stats.live_bytes, stats.peak_live_bytes, stats.live_blocks) == (MIB, 9 * MIB, 1)
    assert devpool.get_limit(device).held_bytes == stats.reserved_bytes >= 9 * MIB
    devpool.reset_peaks(device)
    assert devpool.stats(device).peak_live_bytes == MIB
    pool.free(second)
    devpool.trim(device, keep="1G")
    assert devpool.stats(device).reserved_bytes == stats.reserved_bytes
    devpool.trim(device)
    assert devpool.stats(device).reserved_bytes == 0


@pytest.mark.parametrize(
    ("size", "scope", "expected"),
    [
        ("8M", "sim:0", 8 * MIB),
        (" 0.5 GiB\r\n", "SIM:1", 512 * MIB),
        (4096, "cpu", 4096),
        ("25%", "sim", 256 * MIB),
        ("50%", "sim:all", 1536 * MIB),
        ("none", "host", 0),
    ],
)
def test_limits_are_read_as_people_write_them(size, scope, expected):
    devpool.set_limit(size, scope)
    assert devpool.get_limit(scope).limit_bytes == expected
    devpool.set_limit(None, scope)


@pytest.mark.parametrize(
    ("size", "kind", "cause"),
    [
        (-1, ValueError, "negative"),
        (2**64, ValueError, "too large"),
        ("1,5G", ValueError, "comma"),
        ("8\0G", ValueError, "null"),
        ("150%", ValueError, "100%"),
        (0.5, TypeError, "'50%'"),
        (True, TypeError, "integer"),
    ],
)
def test_a_bad_size_changes_nothing(size, kind, cause):
    devpool.set_limit("1M")
    with pytest.raises(kind, match=cause):
        devpool.set_limit(size)
    assert devpool.get_limit().limit_bytes == MIB


def test_a_limit_binds_each_card_and_the_program_goes_on():
    devpool.set_limit("2%")
    assert [devpool.stats(f"sim:{n}").limit_bytes // MIB for n in (0, 1)] == [20, 40]
    pool = _blocks.card_pool(0)
    with pytest.raises(MemoryError, match="limit") as caught:
        pool.allocate(21 * MIB)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), devpool.OutOfMemoryError)
    pool.free(pool.allocate(20 * MIB))


def test_errors_name_their_cause():
    with pytest.raises(devpool.NoDeviceError, match="tpu"):
        devpool.stats("tpu")
    with pytest.raises(TypeError, match="gpu:0"):
        devpool.stats(0)
    with pytest.raises(devpool.BadPointerError):
        _blocks.pool("cpu").free(4096)
    with pytest.raises(devpool.Error, match="No such file"):
        devpool.snapshot("/missing/folder/file")
    source = "import devpool; devpool.stats()"
    assert (
        "ConfigError: DEVPOOL_GPU_LIMIT" in python("-c", source, status=1, DEVPOOL_GPU_LIMIT="x")[1]
    )
    assert "NoDeviceError" in python("-c", source, status=1, CUDA_VISIBLE_DEVICES="")[1]


def test_tags_nest_belong_to_a_thread_and_end_on_errors(tmp_path):
    pool, blocks = _blocks.pool("sim:0"), []
    with devpool.tag("outer"):
        with pytest.raises(KeyError), devpool.tag('<é "inner">'):
            blocks.append(pool.allocate(1024))
            raise KeyError
        blocks.append(pool.allocate(2048))
        thread = threading.Thread(target=lambda: blocks.append(pool.allocate(512)))
        thread.start()
        thread.join()
    blocks.append(pool.allocate(512))
    held = {tag: stats.live_bytes for tag, stats in devpool.tag_stats().items()}
    assert held == {"outer": 2048, '<é "inner">': 1024}
    devpool.snapshot(tmp_path / "now.json")
    assert "outer" in command("leaks", tmp_path / "now.json")[0]
    for block in blocks:
        pool.free(block)
    with pytest.raises(ValueError, match="127 bytes"), devpool.tag("x" * 128):
        pass


def test_structs_match_the_headers(tmp_path):
    structs = {
        "devpool_pool_stats": _native.PoolStats,
        "devpool_tag_stats": _native.TagStats,
        "devpool_limit_info": _native.LimitInfo,
        "devpool_device_info": _native.DeviceInfo,
        "devpool_buffer_options": _native.BufferOptions,
        "devpool_buffer_info": _native.BufferInfo,
    }
    source = "#include <devpool/devpool.h>\n"
    for name, struct in structs.items():
        source += f'_Static_assert(sizeof({name}) >= {ctypes.sizeof(struct)}, "");\n'
        for field, _ in struct._fields_:
            offset = getattr(struct, field).offset
            source += f'_Static_assert(offsetof({name}, {field}) == {offset}, "");\n'
    run("cc", "-fsyntax-only", "-I", devpool.get_include(), "-xc", "-", stdin=source.encode())


def test_a_library_that_is_loaded_already_is_used(tmp_path):
    other = shutil.copy(BUILD / ".libs/libdevpool.so.0", tmp_path)
    source = """
        import devpool
        paths = {line.split()[-1] for line in open("/proc/self/maps") if "libdevpool" in line}
        print(devpool.get_library(), *paths)
    """
    assert script(source, LD_PRELOAD=other).split() == [other, other]
    assert "scripts/build" in python("-c", "import devpool", status=1, BUILD_DIR=tmp_path)[1]


SITES = """\
import ctypes, sys, devpool
from devpool import _blocks
def inner():
    return _blocks.pool("cpu").allocate(512)
def outer():
    return inner()
outer()
def deep(n):
    return deep(n - 1) if n else _blocks.pool("cpu").allocate(1024)
deep(500)
# A thread that Python has never run on.
libc, thread, block = ctypes.CDLL(None), ctypes.c_ulong(), ctypes.c_void_p()
libc.pthread_create(ctypes.byref(thread), None, ctypes.CDLL(sys.argv[2]).work, None)
ctypes.PyDLL(None).pthread_join(thread, None)
devpool.snapshot(sys.argv[1])
"""
NATIVE_THREAD = b"""
#include <devpool/malloc.h>
void *work(void *block) { devpool_malloc(&block, 2048); return 0; }
"""


def test_sites_are_python_lines_and_native_threads_never_want_the_gil(tmp_path):
    program, worker = tmp_path / "trainé.py", tmp_path / "worker.so"
    program.write_text(SITES)
    flags = ["-shared", "-fPIC", "-I", ROOT / "include", "-o", worker, devpool.get_library()]
    run("cc", "-Wl,--no-as-needed", *flags, "-xc", "-", stdin=NATIVE_THREAD)
    python(program, tmp_path / "s.json", worker, DEVPOOL_STACKS=8, DEVPOOL_RUNTIME="sim")
    snapshot = json.loads((tmp_path / "s.json").read_text())
    frames = {
        block["requested"]: [f.get("text") for f in snapshot["sites"][block["site"]]["frames"]]
        for pool in snapshot["pools"]
        for block in pool["blocks"]
    }
    assert frames[512] == [
        f"{n} ({program}:{i})" for n, i in (("inner", 4), ("outer", 6), ("<module>", 7))
    ]
    assert frames[1024] == [f"deep ({program}:9)"] * 8
    assert set(frames[2048]) == {None}
    assert "trainé.py:4" in command("leaks", tmp_path / "s.json")[0]


def test_exit_and_fork_with_threads_allocating_are_quiet():
    source = """
        import atexit, os, threading, warnings
        atexit.register(lambda: pool.free(pool.allocate(512)))
        import devpool
        from devpool import _blocks
        warnings.simplefilter("ignore", DeprecationWarning)
        pool, started = _blocks.pool("cpu"), threading.Event()
        def churn():
            while True:
                pool.free(pool.allocate(512))
                started.set()
        for _ in range(3):
            threading.Thread(target=churn, daemon=True).start()
        started.wait()
        buffer = devpool.Buffer(100)
        capsule = buffer.__dlpack__()
        if not os.fork():
            raise SystemExit
        print(os.wait()[1])
    """
    for _ in range(5):
        assert script(source, DEVPOOL_STACKS="on") == "0\n"


def test_the_module_is_the_command_and_leaves_no_trace_of_python():
    assert python("-m", "devpool", "--version")[0] == f"devpool {devpool.__version__}\n"
    assert "unknown command" in python("-m", "devpool", "nonsense", status=2)[1]
    look = ("run", "--", "sh", "-c", "echo ${LC_CTYPE-unset}; grep SigIgn /proc/self/status")
    plain = {"LC_ALL": None, "LC_CTYPE": None, "LANG": "C"}
    assert python("-m", "devpool", *look, **plain) == command(*look, **plain)
