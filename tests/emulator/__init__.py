"""A replacement for CuPy that runs the real CUDA source on the CPU.

It is stricter than CuPy: a kernel argument of the wrong size is an error. It shows logic, but not
speed, memory ordering, or the behaviour of CuPy and the driver.
"""

import functools
import gc
import sys
import threading
import weakref
from collections import Counter, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from emulator.building import COMPILER, build_kernels, run_kernel
from gpusearch.backends.cuda import compiler, trial

__all__ = ["COMPILER", "Cupy", "install_cupy", "skip_trials"]

_NOT_READY, _LAUNCH_FAILURE = 600, 719
_SHARED_KILOBYTES = {60: 48, 70: 96, 75: 64, 80: 163, 90: 227, 100: 227}  # Others have 99.


def install_cupy(monkeypatch, cupy):
    """Replace CuPy and NVRTC. The emulator's "cubin" is the source text."""
    # The real CuPy loads cupyx on first access, which Hypothesis causes; it would get the emulator.
    monkeypatch.delitem(sys.modules, "cupyx", raising=False)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(compiler, "compile_cubin", lambda source, _: (source.text.encode(), ""))


def skip_trials(monkeypatch):
    """Let every kernel pass untested, at rates that rank tensor cores and batch kernels first."""

    def return_fixed_results(device, kernels, matcher):
        rates = {"popcount": 1e7, "wide": 3e8, "wgmma-batch": 4e8}
        default_rates = {"single": 1e8, "batch": 2e8}
        return [trial.TrialResult(rates.get(k.name, default_rates[k.spec.job])) for k in kernels]

    monkeypatch.setattr(trial, "run_isolated_trials", return_fixed_results)


class OutOfMemoryError(MemoryError):
    pass


class CudaError(RuntimeError):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Stream:
    """Copies to and from pinned memory happen as late as possible: when they are waited for."""

    def __init__(self, cupy, device, *, non_blocking=True):
        assert non_blocking, "a blocking stream would wait for the default stream"
        self._cupy, self.device = cupy, device
        self._copies, self._lock, self.enqueued_count = deque(), threading.Lock(), 0

    def __enter__(self):
        assert self._cupy.device is self.device, "the stream belongs to another device"
        self._cupy.local.stream = self

    def __exit__(self, *_):
        del self._cupy.local.stream

    def enqueue_copy(self, target, source):
        with self._lock:
            self._copies.append((target, source))
            self.enqueued_count += 1

    def finish_copies(self, count):
        with self._lock:
            while self.enqueued_count - len(self._copies) < count:
                np.copyto(*self._copies.popleft())

    def finish_uploads(self):
        """Before a kernel runs. Downloads hold a snapshot of their source, so they stay pending."""
        with self._lock:
            for index, (target, source) in enumerate(list(self._copies)):
                if _is_pinned(source):
                    np.copyto(target, source)
                    self._copies[index] = np.empty(0), np.empty(0)


class Event:
    def __init__(self, cupy, *, disable_timing):
        self._cupy, self.ptr = cupy, self

    def record(self):
        self._stream = self._cupy.stream
        self._count = self._stream.enqueued_count

    def get_status(self):
        self._cupy.calls["wait"] += 1
        if self._stream.device.is_hung:
            return _NOT_READY
        self._stream.finish_copies(self._count)
        return _LAUNCH_FAILURE if self._stream.device.fault else 0

    def synchronize(self):
        self._stream.device.check_context()


class PinnedMemory(bytearray):
    pass


class DeviceArray:
    """Not a NumPy array, so that host code cannot access it by mistake."""

    def __init__(self, cupy, device, memory):
        self._cupy, self.device, self.memory, self.size = cupy, device, memory, memory.size

    @property
    def data(self):
        return SimpleNamespace(ptr=self.memory.ctypes.data, memset_async=self._fill_bytes)

    def set(self, array):
        self._check_copy(array, "upload")
        self._cupy.stream.enqueue_copy(self.memory, array)

    def get(self, *, out, blocking):
        assert not blocking, "a blocking copy has no timeout"
        self._check_copy(out, "download")
        self._cupy.stream.enqueue_copy(out, self.memory.copy())

    def __getitem__(self, index):
        assert isinstance(index, slice)
        return DeviceArray(self._cupy, self.device, self.memory[index])

    def _fill_bytes(self, value, byte_count):
        self.memory[:byte_count] = value

    def _check_copy(self, array, call_name):
        assert _is_pinned(array), "an asynchronous copy needs pinned memory"
        assert self.device is self._cupy.device, "the current stream belongs to another device"
        assert (array.dtype, array.shape) == (self.memory.dtype, self.memory.shape)
        self._cupy.calls[call_name] += 1


class RawModule:
    def __init__(self, cupy, *, path):
        self._cupy, self._library = cupy, build_kernels(cupy.edit_source(Path(path).read_text()))

    def get_function(self, name):
        self._cupy.device.require_free_bytes(self._cupy.module_bytes)
        return RawKernel(self._cupy, self._library, name)


class RawKernel:
    def __init__(self, cupy, library, name):
        self._cupy, self._library, self._name, self._device = cupy, library, name, cupy.device
        self.max_dynamic_shared_size_bytes = 48 << 10

    def __call__(self, grid, block, arguments, *, shared_mem):
        cupy, device = self._cupy, self._device
        assert device is cupy.device, "the function belongs to another device"
        if not shared_mem <= self.max_dynamic_shared_size_bytes <= cupy.max_shared_bytes:
            raise CudaError(1, "CUDA_ERROR_INVALID_VALUE: too much shared memory")
        device.check_context()
        cupy.calls[self._name] += 1
        if self._name == "scan":
            device.scan_count += 1
            cupy.on_scan(device)
        cupy.stream.finish_uploads()
        launch = self._library, self._name, *grid, *block, shared_mem, *arguments
        # As on a GPU, the fault surfaces later, and every call after it fails.
        device.fault = run_kernel(*launch, is_reversed=cupy.is_reversed)


class Device:
    """A GPU, and also its memory pool."""

    def __init__(self, cupy, index, memory_bytes):
        self._cupy, self.id, self.has_context = cupy, index, False
        self.memory_bytes = self.available_bytes = self.min_available_bytes = memory_bytes
        self.pooled_bytes = 0  # Available to this process, but not freed.
        self.scan_count, self.stream, self._lock = 0, Stream(cupy, self), threading.RLock()
        self.fault, self.is_hung = None, False

    def use(self):
        """Since CUDA 12, making a device current creates its context."""
        if not self.has_context:
            self.require_free_bytes(self._cupy.context_bytes)
        self.has_context, self._cupy.local.device = True, self

    def check_context(self):
        if self.fault:
            raise CudaError(_LAUNCH_FAILURE, f"cudaErrorLaunchFailure: {self.fault}")

    def require_free_bytes(self, byte_count):
        if byte_count and byte_count > self.mem_info[0]:
            raise CudaError(2, "cudaErrorMemoryAllocation: out of memory")

    @property
    def mem_info(self):
        return self.available_bytes - self.pooled_bytes, self.memory_bytes

    def allocate_array(self, memory):
        if memory.nbytes > self.available_bytes:
            gc.collect()  # As CuPy's pool does.
        with self._lock:
            if memory.nbytes > self.available_bytes:
                raise OutOfMemoryError
            self.available_bytes -= memory.nbytes
            self.pooled_bytes = max(self.pooled_bytes - memory.nbytes, 0)
            self.min_available_bytes = min(self.min_available_bytes, self.available_bytes)
        weakref.finalize(memory, self._release_bytes, memory.nbytes)

    def free_all_blocks(self):
        assert not self.is_hung, "cudaFree would never return"
        self.pooled_bytes = 0

    def total_bytes(self):
        return self.memory_bytes - self.available_bytes + self.pooled_bytes

    def free_bytes(self):
        return self.pooled_bytes

    def _release_bytes(self, byte_count):
        with self._lock:
            self.available_bytes += byte_count
            self.pooled_bytes += byte_count


class Cupy:
    """The module. `edit_source` changes the source before it is built, to inject a fault."""

    __version__ = "emulated"

    def __init__(
        self,
        capability,
        *,
        device_count=1,
        memory_bytes=1 << 40,
        is_reversed=False,
        edit_source=str,
    ):
        self.is_reversed, self.edit_source = is_reversed, edit_source
        self.on_scan = lambda device: None
        self.max_shared_bytes = _SHARED_KILOBYTES.get(capability, 99) << 10
        self.devices = [Device(self, index, memory_bytes) for index in range(device_count)]
        self.context_bytes = self.module_bytes = 0  # What must be free, outside the pool.
        self.properties = {
            "name": b"emulator",
            "major": capability // 10,
            "minor": capability % 10,
            "multiProcessorCount": 2,
            "sharedMemPerBlockOptin": self.max_shared_bytes,
            "totalGlobalMem": memory_bytes,
        }
        self.local, self.calls = threading.local(), Counter()  # Each thread has a current device.
        self.RawModule = functools.partial(RawModule, self)
        self.cuda = SimpleNamespace(
            Event=functools.partial(Event, self),
            Stream=lambda non_blocking: Stream(self, self.device, non_blocking=non_blocking),
            alloc_pinned_memory=PinnedMemory,
            set_allocator=lambda allocator: None,
            runtime=SimpleNamespace(
                driverGetVersion=lambda: 13000,
                eventQuery=Event.get_status,
                getDeviceCount=lambda: device_count,
                getDeviceProperties=lambda _: self.properties,
                getDevice=lambda: self.device.id,
                setDevice=lambda index: self.devices[index].use(),
                memGetInfo=lambda: self.device.mem_info,
            ),
            # The third element keeps emulated results apart from real ones in the cache.
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0, "emulated")),
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        )

    @property
    def device(self):
        return getattr(self.local, "device", self.devices[0])

    @property
    def stream(self):
        return getattr(self.local, "stream", self.device.stream)

    def empty(self, size, dtype):
        memory = np.zeros(size, dtype)
        self.device.allocate_array(memory)
        memory[: 1 << 16] = 0xA5
        return DeviceArray(self, self.device, memory)

    def zeros(self, size, dtype):
        array = self.empty(size, dtype)
        array.memory[...] = 0
        return array

    def asarray(self, host_array):
        self.calls["upload"] += 1
        array = self.empty(host_array.size, host_array.dtype)
        array.memory[...] = host_array
        return array

    def get_default_memory_pool(self):
        return self.device

    def get_default_pinned_memory_pool(self):
        return SimpleNamespace(free_all_blocks=lambda: None)


def _is_pinned(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, PinnedMemory)
