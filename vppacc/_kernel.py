"""`vpp.Kernel`: one CUDA C++ source for every device, and loading those that we ship."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import operator
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from vppacc._backends.interface import Backend, Dim3, Launcher, current_stream
from vppacc._errors import CompileError, UsageError

Extent: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

# The limits of a GPU hold everywhere, so that a launch that passes on the host passes there too.
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 227 << 10


class Kernel:
    """A CUDA C++ `__global__` function that runs on every device.

    It is compiled for each device at its first launch there: by NVRTC for a GPU, and by the host's
    C++ compiler for `cpu` and `emu`. Call the object to launch it. It can be pickled.

    On `emu`, NVRTC compiles it too if it is installed, and what that refuses is a `CompileError`.

    Args:
        source: The CUDA C++ text.
        name: The function's name, or a template instance such as `"scale<float>"`.
        options: Options for NVRTC. Those that change what the source means, such as `-D` and
            `-I`, also reach the host's compiler.

    Example:
        >>> source = "__global__ void count(int* out) { out[threadIdx.x] = threadIdx.x; }"
        >>> out = np.zeros(4, np.int32)
        >>> vpp.Kernel(source, "count")(1, 4, (out,))
        >>> out.tolist()
        [0, 1, 2, 3]
    """

    def __init__(self, source: str, name: str, *, options: Iterable[str] = ()) -> None:
        if isinstance(options, str):
            raise TypeError(f"options is one string. Pass a sequence, such as ({options!r},).")
        self._source = source
        self._name = name
        self._options = tuple(options)
        if not all(isinstance(text, str) for text in (source, name, *self._options)):
            raise TypeError("a kernel's source, name and options are text. Pass each as a str.")
        self._launchers: dict[Backend | None, Launcher] = {}
        self._compiling = threading.Lock()

    @property
    def source(self) -> str:
        """The CUDA C++ text."""
        return self._source

    @property
    def name(self) -> str:
        """The name of the function or template instance."""
        return self._name

    @property
    def options(self) -> tuple[str, ...]:
        """The compiler's options."""
        return self._options

    def compile(self) -> None:
        """Compile now instead of at the first launch, for the device that a launch here would use.

        Raises:
            CompileError: The source does not compile, or there is no compiler.
        """
        stream = current_stream()
        self._launcher(None if stream is None else stream._backend)

    def __call__(
        self, grid: Extent, block: Extent, args: Sequence[Any], shared_mem: int = 0
    ) -> None:
        """Launch the kernel.

        Inside an accelerator's `kernel`, or a `with stream:` block, it runs on that device and
        stream. Anywhere else it runs on the host, over NumPy arrays.

        Args:
            grid: The number of blocks, as an integer or up to three. An empty grid does nothing.
            block: The number of threads in a block, in the same form. At most 1,024 in all.
            args: One value for each parameter. A pointer takes `None` or a contiguous array:
                CuPy's on a GPU, else NumPy's. A scalar takes a Python or NumPy number.
            shared_mem: The bytes of dynamic shared memory for each block.

        Raises:
            CompileError: The source does not compile.
            TypeError: The arguments do not match the parameters in number or type.
            UsageError: A GPU's array was passed to a launch on the host.
            ValueError: A size is over a GPU's limits, a number does not fit its parameter, or an
                array is strided, misaligned, or read-only where the kernel may write.
        """
        try:
            grid, block, shared_mem = _known_configuration(grid, block, shared_mem)  # type: ignore[arg-type]
        except TypeError:  # a list cannot be a key of the cache; a real mistake is raised again
            grid, block, shared_mem = _configuration(grid, block, shared_mem)
        if type(args) is not tuple:
            args = _as_tuple(args)
        if 0 in grid:
            return
        stream = current_stream()
        if stream is None:
            _refuse_gpu_arrays(args)
        backend = None if stream is None else stream._backend
        launch = self._launchers.get(backend) or self._launcher(backend)
        launch(grid, block, args, shared_mem)

    def _launcher(self, backend: Backend | None) -> Launcher:
        with self._compiling:
            if backend not in self._launchers:
                build = _compile_for_host if backend is None else backend.compile
                self._launchers[backend] = build(self._source, self._name, self._options)
            return self._launchers[backend]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), options=self._options), (self._source, self._name)

    def __repr__(self) -> str:
        return f"<Kernel {self._name}>"


_shipped: dict[tuple[str, str, str], Kernel] = {}


def kernel_beside(module: str, file: str, name: str) -> Kernel:
    """The kernel `name` in a source file that lies beside the module with this `__file__`.

    Every caller gets the same object, or each compute unit would compile one of its own.
    """
    if kernel := _shipped.get(key := (module, file, name)):
        return kernel
    source = _with_headers(os.path.join(os.path.dirname(module), file), set())
    return _shipped.setdefault(key, Kernel(source, name, options=["--std=c++17"]))


class HostCode:
    """A C++ file that lies beside the module with this `__file__`, for the host alone.

    It is compiled at its first use, which raises `CompileError` if there is no compiler.

    Args:
        links: The names of Python's extension modules whose symbols it uses.
    """

    def __init__(self, module: str, file: str, links: Sequence[str] = ()) -> None:
        self._path = os.path.join(os.path.dirname(module), file)
        self._links = links
        self._library: ctypes.CDLL | None = None

    def address_of(self, name: str) -> int:
        return ctypes.cast(self._function(name), ctypes.c_void_p).value or 0

    def call(self, name: str, *args: Any) -> int:
        """Call a function, without the GIL. It takes pointers and `i64`s, and returns an `i64`."""
        words = (arg.ctypes.data if isinstance(arg, np.ndarray) else int(arg) for arg in args)
        return int(self._function(name)(*map(ctypes.c_int64, words)))

    def compile(self) -> ctypes.CDLL:
        if self._library is None:  # two threads at once only do the same work twice
            from vppacc._simt.build import load_library  # keeps `import vppacc` quick

            source = {os.path.basename(self._path): _with_headers(self._path, set())}
            # A symbol may be in a library that an extension needs, which the linker does not see.
            links = ["-Wl,--no-as-needed", *map(_path_of_extension, self._links)]
            self._library = load_library(source, ["-fvisibility=default"], links)
        return self._library

    def _function(self, name: str) -> Any:
        function = getattr(self.compile(), name)
        function.restype = ctypes.c_int64
        return function


def _path_of_extension(name: str) -> str:
    if not (spec := importlib.util.find_spec(name)) or not spec.origin:
        raise CompileError(f"There is no module {name} to link with. Install its package's wheel.")
    return spec.origin


def _with_headers(path: str, seen: set[str]) -> str:
    """Each header in quotes is written out, so that no cache depends on where we are installed."""
    if (path := os.path.normpath(path)) in seen:
        return ""
    seen.add(path)
    with open(path, encoding="utf-8") as lines:
        return "".join(
            _with_headers(os.path.join(os.path.dirname(path), line.split('"')[1]), seen)
            if line.startswith('#include "')
            else line
            for line in lines
        )


def _compile_for_host(source: str, name: str, options: Sequence[str]) -> Launcher:
    from vppacc._simt import compile_kernel  # keeps `import vppacc` quick

    return compile_kernel(source, name, options)


def _configuration(grid: Extent, block: Extent, shared_mem: int) -> tuple[Dim3, Dim3, int]:
    grid = _dim3("grid", grid, 0, _MAX_GRID)
    block = _dim3("block", block, 1, _MAX_BLOCK)
    if block[0] * block[1] * block[2] > _MAX_THREADS:
        raise ValueError(
            f"block {block} has over {_MAX_THREADS} threads. Use more, smaller blocks."
        )
    shared_mem = operator.index(shared_mem)
    if not 0 <= shared_mem <= _MAX_SHARED_BYTES:
        raise ValueError(f"shared_mem is {shared_mem}. Ask for 0 to {_MAX_SHARED_BYTES} bytes.")
    return grid, block, shared_mem


_known_configuration = functools.lru_cache(maxsize=1024, typed=True)(_configuration)


def _dim3(what: str, extent: Any, lowest: int, highest: Dim3) -> Dim3:
    try:
        given = extent if isinstance(extent, tuple | list) else (extent,)
        sizes = [operator.index(size) for size in given]
    except TypeError:
        raise TypeError(f"{what} is {extent!r}. Pass an integer, or a tuple of them.") from None
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{what} is {extent!r}. Pass one, two or three sizes.")
    x, y, z = *sizes, *[1] * (3 - len(sizes))
    if min(sizes) < lowest or x > highest[0] or y > highest[1] or z > highest[2]:
        raise ValueError(f"{what} is {extent!r}. Keep its sizes from {lowest} to {highest}.")
    return x, y, z


def _as_tuple(args: Sequence[Any]) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}. Pass a tuple, as in (array,).")
    return tuple(args)


def _refuse_gpu_arrays(args: tuple[Any, ...]) -> None:
    for arg in args:
        if hasattr(arg, "__cuda_array_interface__"):
            raise UsageError(
                "a Kernel was given a GPU array outside an accelerator's `kernel`, where it runs "
                "on the host. Launch it from `kernel`, or pass NumPy arrays."
            )
