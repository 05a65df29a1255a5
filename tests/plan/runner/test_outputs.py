"""What a runner shows to other programs: .npy dumps to NumPy, and ranges to a profiler."""

import os
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("BUILD_DIR") or Path(__file__).resolve().parents[3] / "build")
HERE = BUILD / "tests" / "plan" / "runner"
ZERO = "probe.run2.001._____zero___s"
ZEROED = f"{ZERO}.out0.path_of_layers_that_does_not_fit_in_a_file_name_zeroed_0.npy"
TYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "bf", "f4", "f8", "c8", "c16", "?"]


def probe(*arguments, status=0, **environment):
    result = subprocess.run(
        [HERE / "probe", *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode == 77:
        pytest.skip(result.stderr)
    assert result.returncode == status, result.stderr
    return result


@pytest.mark.parametrize("device", ["cpu", "pinned", "sim:0", "gpu:0"])
def test_numpy_reads_every_type_and_shape(device, tmp_path):
    np = pytest.importorskip("numpy")
    folder = tmp_path / "new" / "dumps"
    probe(device, folder)
    pattern = (np.arange(1_200_000) % 59).astype("u1")
    odd = [("f8", ()), ("i4", (2, 0, 3)), ("bf", (1, 1, 1, 1, 1, 1, 3, 200_000))]
    for index, (dtype, shape) in enumerate([(name, (2, 3)) for name in TYPES] + odd):
        array = np.load(folder / f"probe.run1.000.source.out{index}.t.npy")
        wanted = (
            (pattern.view("u2").astype("u4") << 16).view("f4")
            if dtype == "bf"
            else pattern.view(dtype)
        )
        assert (array.dtype, array.shape) == (wanted.dtype, shape)
        assert array.tobytes() == wanted[: array.size].tobytes()
    assert np.array_equal(np.load(folder / "probe.run2.000.source.parameters.npy"), pattern)
    assert np.load(folder / f"{ZERO}.in0.t.npy").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert np.load(folder / ZEROED, mmap_mode="r").tolist() == [[0, 0, 0], [0, 0, 0]]
    assert len(list(tmp_path.rglob("*"))) == 2 + 2 * (len(TYPES) + len(odd) + 3)


def test_one_node_is_dumped_under_a_tame_name(tmp_path):
    probe("sim:0", tmp_path, "../$(zero) %s")
    assert len(list(tmp_path.iterdir())) == 4
    header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (2, 3, )}"
    wanted = b"\x93NUMPY\x01\x00\x76\x00" + header.ljust(0x75) + b"\n" + bytes(6)
    assert (tmp_path / ZEROED).read_bytes() == wanted


def test_a_place_that_cannot_take_dumps_is_named(tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path / "file", tmp_path / "file" / "below"):
        assert f"{place}: Not a directory" in probe("cpu", place, status=1).stderr
    (tmp_path / ZEROED).mkdir()
    assert f"{ZEROED} cannot be written" in probe("cpu", tmp_path, status=1).stderr


def test_nodes_are_nvtx_ranges():
    profiler = HERE / ".libs" / "profiler.so"
    if b"InitializeInjectionNvtx2" not in profiler.read_bytes():
        pytest.skip("this build has no NVTX headers")
    ranges = ["push probe", "push source", "pop", "push ../$(zero) %s", "pop", "pop"]
    assert probe("sim:0", NVTX_INJECTION64_PATH=str(profiler)).stdout.splitlines() == 2 * ranges
    assert probe("sim:0").stdout == ""
