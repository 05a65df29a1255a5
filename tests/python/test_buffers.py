"""Dual buffers under NumPy, and under a DLPack consumer of the simulated card."""

import copy
import gc
import pickle
import random
import sys

import devpool
import pytest
from devpool import _dlpack
from devpool._native import capsules
from processes import MIB

np = pytest.importorskip("numpy")
pytestmark = pytest.mark.usefixtures("clean")
NEW_NUMPY = np.lib.NumpyVersion(np.__version__) >= "2.2.5"


def take(source, stream):
    """As a consumer does. The tensor is deleted with the result."""
    capsule = source.__dlpack__(stream=stream.ptr, max_version=(1, 1))
    address = capsules.dp_python_capsule_peek(capsule, True)
    capsules.dp_python_capsule_take(capsule, True)
    return _dlpack.Loan(address, True)


def copies(buffer):
    return buffer.stats().uploaded_bytes, buffer.stats().downloaded_bytes


@pytest.mark.parametrize("name", [name for name in _dlpack.TYPES if name != "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_numpy_shares_the_host_side(name, device):
    buffer = devpool.Buffer((2, 3), np.dtype(name), device)
    array = np.asarray(buffer)
    assert (array.shape, array.dtype, buffer.nbytes) == ((2, 3), np.dtype(name), array.nbytes)
    assert not array.any()
    array[1] = 1
    assert np.shares_memory(array, np.asarray(buffer))
    if name != "bool" or NEW_NUMPY:
        other = np.from_dlpack(buffer.on_host())
        assert np.shares_memory(array, other) and other.dtype == array.dtype
    assert not np.shares_memory(array, np.array(buffer))
    del buffer
    assert array.tolist() == [[0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("dtype", [float, np.float64, "f8", "double", "Float64", "torch.float64"])
def test_a_type_has_many_spellings(dtype):
    assert devpool.Buffer(1, dtype).dtype == "float64"


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_shapes_with_one_element_or_none(shape):
    buffer = devpool.Buffer(shape, float, "cpu")
    assert np.asarray(buffer).shape == np.from_dlpack(buffer).shape == shape
    assert devpool.from_dlpack(np.zeros(shape)).shape == shape


def test_only_stale_rows_are_copied(new_stream):
    buffer, stream = devpool.Buffer((1024, 1024), "uint8"), new_stream()
    with buffer.on_host() as side:
        array = np.asarray(side)
        array[:] = 1
    with buffer.on_device() as side:
        tensor = take(side, stream)
        stream.fill(tensor.data + 1024, 2, 1024)
    assert np.asarray(buffer.on_host(writable=False))[:3, 0].tolist() == [1, 2, 1]
    assert copies(buffer) == (MIB, MIB)
    with buffer[-2:].on_host() as side:
        np.asarray(side)[:] = 3
    take(buffer.on_device(writable=False), stream)
    assert copies(buffer) == (MIB + 2048, MIB)
    assert array[-3:, 0].tolist() == [1, 3, 3]


def test_a_consumer_may_destroy_its_stream(new_stream):
    buffer, stream = devpool.Buffer(MIB, "uint8"), new_stream()
    tensor = take(buffer, stream)
    stream.fill(tensor.data, 7, MIB)
    stream.destroy()
    assert (np.asarray(buffer) == 7).all()


def test_two_sides_cannot_both_be_written(new_stream):
    buffer, stream = devpool.Buffer(16, "uint8"), new_stream()
    array = np.asarray(buffer)
    with pytest.raises(BufferError, match=r"with buffer\.on_host"):
        take(buffer, stream)
    del array
    tensor = take(buffer, stream)
    array = np.asarray(buffer)
    assert not array.flags.writeable
    stream.fill(tensor.data, 5, 16)
    buffer.on_host().sync()
    assert (array == 5).all()


def test_random_writes_on_both_sides_match_a_model(new_stream):
    generator, streams = random.Random(1), [new_stream() for _ in range(3)]
    buffer, model = devpool.Buffer(256, "uint8"), np.zeros(256, "uint8")
    for byte in range(1, 250):
        start, stop = sorted(generator.sample(range(257), 2))
        part = buffer[start:stop]
        model[start:stop] = byte
        if generator.random() < 0.5:
            with part.on_host() as side:
                np.asarray(side)[:] = byte
        else:
            stream = generator.choice(streams)
            with part.on_device() as side:
                stream.fill(take(side, stream).data, byte, stop - start)
        if generator.random() < 0.3:
            assert (np.array(buffer) == model).all()


def test_idle_buffers_spill_but_lent_ones_stay(new_stream):
    devpool.set_limit("8M")
    stream, buffers = new_stream(), [devpool.Buffer(4 * MIB, "uint8") for _ in range(5)]
    kept = take(buffers[0], stream)
    for byte, buffer in enumerate(buffers):
        with buffer.on_device() as side:
            stream.fill(take(side, stream).data, byte, 4 * MIB)
    assert [buffer.stats().spills for buffer in buffers] == [0, 1, 1, 1, 0]
    assert [set(np.array(buffer)[:: MIB // 2]) for buffer in buffers] == [{n} for n in range(5)]
    del kept


def test_an_array_is_borrowed_and_given_back(new_stream):
    array, stream = np.arange(6, dtype="uint8").reshape(2, 3), new_stream()
    references = sys.getrefcount(array)
    buffer = devpool.from_dlpack(array, "sim:0")
    assert (buffer.shape, buffer.dtype, buffer.device) == ((2, 3), "uint8", "sim:0")
    with buffer.on_device() as side:
        stream.fill(take(side, stream).data, 9, 3)
    assert np.shares_memory(np.asarray(buffer), array)
    assert array.tolist() == [[9, 9, 9], [3, 4, 5]]
    with pytest.raises(devpool.UnsupportedError, match="contiguous"):
        devpool.from_dlpack(array[:, ::2])
    del buffer, side
    gc.collect()
    assert sys.getrefcount(array) == references


def test_a_device_tensor_is_borrowed():
    lender = devpool.Buffer(8, "int32", "sim:1")
    np.asarray(lender)[:] = range(8)
    borrower = devpool.from_dlpack(lender)
    assert (borrower.device, np.asarray(borrower).tolist()) == ("sim:1", list(range(8)))
    first, second = lender.on_device(False), borrower.on_device(False)
    assert first.__cuda_array_interface__ == second.__cuda_array_interface__
    assert devpool.stats("sim:1").live_blocks == 1


@pytest.mark.skipif(not NEW_NUMPY, reason="NumPy is older than DLPack 1.0")
def test_the_keywords_of_dlpack_1():
    buffer = devpool.Buffer(4, "int8")
    np.from_dlpack(buffer, device="cpu")[:] = 1
    np.from_dlpack(buffer.on_host(), copy=True)[:] = 2
    assert not np.from_dlpack(buffer.on_host(writable=False)).flags.writeable
    with buffer.on_host() as side:
        np.from_dlpack(side)[0] = 3
    assert np.asarray(buffer).tolist() == [3, 1, 1, 1]
    frozen = devpool.from_dlpack(np.frombuffer(b"abc", "uint8"))
    assert not np.asarray(frozen).flags.writeable
    with pytest.raises(devpool.Error, match="read-only"):
        np.asarray(frozen.on_host(writable=True))


def test_a_capsule_that_nobody_takes_ends_its_loan():
    buffer = devpool.Buffer(16, "uint8")
    with pytest.raises(ZeroDivisionError):
        print(buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 0)), 1 / 0)
    assert np.asarray(buffer).flags.writeable


def test_copies_are_deep():
    buffer = devpool.Buffer(4, "int8")
    np.asarray(buffer)[:] = 1
    for other in (buffer.copy(), copy.copy(buffer), copy.deepcopy(buffer)):
        np.asarray(other)[0] = 2
        assert np.asarray(other).tolist() == [2, 1, 1, 1]
    assert np.asarray(buffer).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda: devpool.Buffer((-2, -3)), ValueError, "negative"),
        (lambda: devpool.Buffer((2**32, 2**32)), ValueError, "2.63"),
        (lambda: devpool.Buffer(1.5), TypeError, "integer"),
        (lambda: devpool.Buffer(1, np.dtype(">f4")), devpool.UnsupportedError, "float32"),
        (lambda: devpool.Buffer(1, device="tpu"), devpool.NoDeviceError, "tpu"),
        (lambda: devpool.Buffer(2**40).__dlpack__(), MemoryError, "sim:0"),
        (lambda: devpool.Buffer(1, device="cpu").on_device(), devpool.Error, "no device side"),
        (lambda: devpool.Buffer(4)[::2], TypeError, "start:stop"),
        (lambda: devpool.Buffer(4).__dlpack__(stream=-2), ValueError, "stream"),
        (lambda: devpool.Buffer(4).__dlpack__(dl_device=(2, 5)), BufferError, "not on"),
        (lambda: devpool.Buffer(4).on_host(False).__dlpack__(), BufferError, "read-only"),
        (lambda: np.asarray(devpool.Buffer(4, "bfloat16")), devpool.Error, "DLPack"),
        (lambda: np.asarray(devpool.Buffer(4).on_device()), TypeError, "on_host"),
        (lambda: pickle.dumps(devpool.Buffer(4)), TypeError, "numpy.array"),
        (lambda: devpool.from_dlpack([1]), TypeError, "__dlpack__"),
    ],
)
def test_mistakes_name_their_cause(call, kind, cause):
    with pytest.raises(kind, match=cause):
        call()
