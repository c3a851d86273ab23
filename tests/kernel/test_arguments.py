"""A wrong launch is an error on every device, never garbage."""

import enum
import pickle

import numpy as np
import pytest

import vppacc as vpp

SOURCE = """
struct Pair { short a; double b; };
namespace demo {
template <class T, int Scale>
__global__ void echo(double* out, const T* in, int i, unsigned long long u, float f, bool b,
                     Pair pair, const uint4* __restrict__ wide) {
  double seen[] = {in ? Scale * in[0] : -1.0, double(i), double(u), f, double(b),
                   pair.a + pair.b, OFFSET};
  for (int k = 0; k < 7; k++) out[k] = seen[k];
}
}
"""
ECHO = vpp.Kernel(
    SOURCE, "demo::echo<unsigned int, 2>", options=["-DOFFSET=7", "--use_fast_math", "-lineinfo"]
)
PAIR = np.array((1, 0.5), np.dtype([("a", "i2"), ("b", "f8")], align=True))[()]


def launch(xp, grid=1, block=1, shared_mem=0, **changes):
    args = {"out": xp.array(np.zeros(7)), "source": xp.array(np.uint32([21])), "i": -3}
    args |= {"u": 2**63, "f": 0.25, "b": True, "pair": PAIR, "wide": None} | changes
    ECHO(grid, block, tuple(args.values()), shared_mem)
    return args["out"].tolist()


def test_python_scalars_take_their_parameters_types(bench):
    assert launch(bench.xp) == [42, -3, 2**63, 0.25, 1, 1.5, 7]
    assert launch(bench.xp, i=True, f=3, b=False)[1:5] == [1, 2**63, 3, 0]
    assert launch(bench.xp, i=enum.IntEnum("Mode", "A B").B, f=-np.inf)[1:4] == [2, 2**63, -np.inf]


def test_numpy_scalars_and_null_pointers(bench):
    out = launch(bench.xp, source=None, i=np.int32(4), u=np.int64(5), f=np.float32(6), b=np.True_)
    assert out[:5] == [-1, 4, 5, 6, 1]


@pytest.mark.parametrize("items", [np.int32([5]), np.uint8([5, 0, 0, 0]), np.uint32([[5, 6]])])
def test_an_integer_pointer_takes_bytes_or_items_of_its_size(bench, items):
    assert launch(bench.xp, source=bench.xp.array(items))[0] == 10


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"i": np.int64(1)}, TypeError, r"args\[2\] .* numpy.int64, .* int32"),
        ({"i": np.float32(1)}, TypeError, "numpy.float32"),
        ({"i": 1.0}, TypeError, "Python float"),
        ({"i": None}, TypeError, "NoneType"),
        ({"i": np.zeros(1, np.int32)}, TypeError, "ndarray"),
        ({"i": 2**31}, ValueError, "does not fit"),
        ({"i": np.uint32(2**31)}, ValueError, "does not fit"),
        ({"u": -1}, ValueError, "does not fit"),
        ({"f": np.float64(1)}, TypeError, "numpy.float64"),
        ({"f": np.int32(1)}, TypeError, "numpy.int32"),
        ({"f": 1e39}, ValueError, "does not fit"),
        ({"b": 1}, TypeError, "Python int"),
        ({"pair": np.float64(1)}, TypeError, "struct of 16 bytes"),
        ({"source": 4096}, TypeError, "pointer"),
        ({"source": [1]}, TypeError, "pointer"),
        ({"extra": 1}, TypeError, "takes 8 arguments, but args holds 9"),
        ({"block": 0}, ValueError, "block"),
        ({"block": (32, 33)}, ValueError, "1024 threads"),
        ({"grid": -1}, ValueError, "grid"),
        ({"grid": (1, 65536)}, ValueError, "grid"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "three"),
        ({"grid": 1.5}, TypeError, "integer"),
        ({"shared_mem": 1 << 20}, ValueError, "shared_mem"),
    ],
)
def test_wrong_values(bench, changes, error, message):
    with pytest.raises(error, match=message):
        launch(bench.xp, **changes)


def test_wrong_arrays(bench):
    xp = bench.xp
    words = xp.empty((4, 4), np.uint32)
    for strided in (words[:, 0], words.T, words[::-1]):
        with pytest.raises(ValueError, match="strided"):
            launch(xp, source=strided)
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        launch(xp, wide=words.ravel()[1:])
    with pytest.raises(TypeError, match="array of int64, but its parameter points to uint32"):
        launch(xp, source=xp.empty(1, np.int64))
    with pytest.raises(TypeError, match="array of int64, but its parameter points to float64"):
        launch(xp, out=xp.empty(7, np.int64))
    with pytest.raises(TypeError, match="takes 8 arguments, but args holds 1"):
        ECHO(1, 1, (words,))
    with pytest.raises(TypeError, match="Pass a tuple"):
        ECHO(1, 1, words)


def test_a_read_only_array_needs_a_const_pointer():
    assert launch(np, source=np.frombuffer(bytes([4, 0, 0, 0]), np.uint32))[0] == 8
    with pytest.raises(ValueError, match="read-only"):
        launch(np, out=np.frombuffer(bytes(56)))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_host_array_is_refused_on_a_gpu(bench):
    with pytest.raises(TypeError, match=r"numpy\.ndarray, .* cupy\.ndarray"):
        launch(bench.xp, source=np.uint32([1]))


def test_a_gpu_array_is_refused_outside_a_job():
    cupy = pytest.importorskip("cupy")
    with pytest.raises(vpp.UsageError, match="outside"):
        launch(np, source=cupy.empty(1, np.uint32))


@pytest.mark.parametrize("grid", [0, (0,), (4, 0), [1, 1, np.int64(0)]])
def test_an_empty_grid_does_nothing(bench, grid):
    assert launch(bench.xp, grid=grid) == [0] * 7


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)], indirect=True
)
def test_shared_memory_beyond_48_kib_needs_no_opting_in(bench):
    assert launch(bench.xp, shared_mem=60 << 10)[0] == 42


def test_a_kernel_can_be_pickled_once_compiled():
    ECHO.compile()
    copy = pickle.loads(pickle.dumps(ECHO))
    assert (copy.source, copy.name, copy.options) == (SOURCE, ECHO.name, ECHO.options)


def test_options_are_a_sequence_of_strings():
    with pytest.raises(TypeError, match="sequence"):
        vpp.Kernel(SOURCE, "echo", options="-DOFFSET=7")
    with pytest.raises(TypeError, match="str"):
        vpp.Kernel(SOURCE.encode(), "echo")
