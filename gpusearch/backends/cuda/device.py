"""One NVIDIA GPU, through CuPy: its properties, launches, transfers and errors."""

import gc
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from gpusearch.backends.cuda import compiler
from gpusearch.backends.cuda.kernels import Source
from gpusearch.errors import DeviceError, DeviceTimeoutError, NoGpuError, NoRoomError

# A launch is sized for a tenth of a second, but may queue behind other threads and processes.
TIMEOUT_SECONDS = 60.0
# On Linux even the shortest sleep takes 50 microseconds, so short waits do not sleep.
_SPIN_SECONDS = 0.005
_yield_processor = getattr(os, "sched_yield", partial(time.sleep, 0))

# Values of cudaError_t. The driver API has the same value for the first.
_OUT_OF_MEMORY, _INSUFFICIENT_DRIVER, _NO_DEVICE, _NOT_READY = 2, 35, 100, 600
_DEFAULT_SHARED_BYTES = 48 << 10
_MIN_CUDA_13_CAPABILITY = 75
_MAX_POOLED_BYTES = 3 << 27  # More than the windows of a search, less than a budget's reserve.
_INSTALL_ADVICE = "install the extra for your driver: pip install '.[cuda12]' or '.[cuda13]'"
_CUDA_12_ADVICE = "uninstall cupy-cuda13x and install the extra cuda12: pip install '.[cuda12]'"

# Keyed by CuPy module and device index.
_devices_with_context: set[tuple[Any, int]] = set()
_functions: dict[tuple[Any, int, Source, str], Any] = {}


def count_devices() -> int:
    """Return the number of visible GPUs, which is at least 1, or raise `DeviceError`."""
    cupy = _import_cupy()
    with _translate_driver_errors():
        return max(cupy.cuda.runtime.getDeviceCount(), 1)


class Device:
    """All other methods need `activate` or `activate_upload_stream`, unless they say otherwise."""

    def __init__(self, index: int) -> None:
        self.cupy, self.index = _import_cupy(), index
        with _translate_driver_errors():
            # These calls create no context, so they also succeed on a GPU whose memory is full.
            properties = self.cupy.cuda.runtime.getDeviceProperties(index)
            cuda_major, cuda_minor = divmod(self.cupy.cuda.runtime.driverGetVersion() // 10, 100)
        self.driver_version = f"CUDA {cuda_major}.{cuda_minor}"
        with suppress(OSError):  # Only Linux names the driver's own release.
            self.driver_version += f" ({Path('/sys/module/nvidia/version').read_text().strip()})"
        self.model = properties["name"].decode()
        self.name = f"gpu ({self.model})"
        self.capability = 10 * properties["major"] + properties["minor"]
        self.multiprocessor_count = properties["multiProcessorCount"]
        self.max_shared_bytes = properties["sharedMemPerBlockOptin"]
        self.memory_bytes = properties["totalGlobalMem"]
        self.nvrtc_version = self._get_nvrtc_version()
        self.timeout_seconds = TIMEOUT_SECONDS
        self._timeout_message: str | None = None
        # The targets of unfinished copies must not return to CuPy's pool of pinned memory.
        self._download_buffers: dict[int, Any] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the thread's current device, and translate CUDA errors to `DeviceError`.

        `with cupy.cuda.Device` would end by activating device 0 in a thread that had chosen none.
        That creates a context there, and fails if that device is full or reserved.
        """
        if self._timeout_message:
            raise DeviceTimeoutError(self._timeout_message)
        runtime = self.cupy.cuda.runtime
        try:
            previous_index = runtime.getDevice()
            runtime.setDevice(self.index)
            _devices_with_context.add((self.cupy, self.index))
            try:
                yield
            finally:
                has_context = previous_index or (self.cupy, 0) in _devices_with_context
                if previous_index != self.index and has_context:
                    runtime.setDevice(previous_index)
        except (self.cupy.cuda.memory.OutOfMemoryError, RuntimeError, OSError) as error:
            raise self._translate_error(error) from error

    @contextmanager
    def activate_upload_stream(self) -> Iterator[None]:
        """Copies in this context overlap with scans, which run on the default stream.

        CuPy pools memory by stream, so an allocation here is never one that a queued scan uses.
        """
        with self.activate(), self._upload_stream:
            # The pool would keep compacted shards beside their larger successors.
            pool = self.cupy.get_default_memory_pool()
            if pool.free_bytes() > _MAX_POOLED_BYTES:
                pool.free_all_blocks()
            yield

    def get_free_bytes(self) -> int:
        """Needs no `activate`."""
        with self.activate():
            free_bytes, _ = self.cupy.cuda.runtime.memGetInfo()
            return free_bytes + self.cupy.get_default_memory_pool().free_bytes()

    def compile_source(self, source: Source) -> Path:
        """Return the path of the cubin. Needs no `activate`."""
        return compiler.get_cubin_path(source, self.capability, self.nvrtc_version)

    def load_function(self, source: Source, name: str) -> Any:
        key = self.cupy, self.index, source, name
        if key not in _functions:
            module = self.cupy.RawModule(path=str(self.compile_source(source)))
            function = module.get_function(name)
            if self.max_shared_bytes > _DEFAULT_SHARED_BYTES:
                function.max_dynamic_shared_size_bytes = self.max_shared_bytes
            _functions[key] = function
        return _functions[key]

    def upload_bytes(self, data: bytes | np.ndarray) -> Any:
        """Enqueue a small copy. CuPy stages `data` in pinned memory, so it may change at once."""
        return self.cupy.asarray(np.frombuffer(data, np.uint8))

    def allocate_pinned(self, byte_count: int) -> np.ndarray:
        return np.frombuffer(self.cupy.cuda.alloc_pinned_memory(byte_count), np.uint8, byte_count)

    def submit_download(self, source: Any) -> Callable[[], np.ndarray]:
        """Enqueue the copy of a uint8 array. The returned function waits for the pinned result."""
        target = self.allocate_pinned(source.size)
        self._download_buffers[id(target)] = target
        source.get(out=target, blocking=False)
        event = self.record_event()

        def wait_for_download() -> np.ndarray:
            with self.activate():
                self.wait_for_event(event)
            return self._download_buffers.pop(id(target), target)

        return wait_for_download

    def record_event(self) -> Any:
        event = self.cupy.cuda.Event(disable_timing=True)
        event.record()
        return event

    def wait_for_event(self, event: Any) -> None:
        """Poll, because `Event.synchronize` has no timeout and ignores Ctrl-C."""
        start_time = time.monotonic()
        # `Event.done` does not distinguish a failed kernel from a running one.
        while status := self.cupy.cuda.runtime.eventQuery(event.ptr):
            if status != _NOT_READY:
                event.synchronize()  # Raises the error.
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds > self.timeout_seconds or self._timeout_message:
                self._timeout_message = (
                    f"the {self.name} did not finish a scan within {self.timeout_seconds:g} s; "
                    "check it with nvidia-smi and restart the process, or use --device cpu"
                )
                raise DeviceTimeoutError(self._timeout_message)
            if elapsed_seconds < _SPIN_SECONDS:
                _yield_processor()
            else:
                time.sleep(elapsed_seconds / 256)

    def close(self) -> None:
        """Release pooled memory. Needs no `activate`, and succeeds on a failed device."""
        with suppress(DeviceError), self.activate():
            self.wait_for_event(self.record_event())
            self._download_buffers.clear()
        self._release_pooled_memory()

    @cached_property
    def _upload_stream(self) -> Any:
        return self.cupy.cuda.Stream(non_blocking=True)

    def _get_nvrtc_version(self) -> tuple[int, int]:
        try:
            version = self.cupy.cuda.nvrtc.getVersion()
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"NVRTC cannot be loaded; {_INSTALL_ADVICE}") from error
        if self.capability < _MIN_CUDA_13_CAPABILITY and version >= (13, 0):
            raise DeviceError(
                f"CUDA {version[0]} does not support the {self.model} (compute capability "
                f"{self.capability / 10}); {_CUDA_12_ADVICE}"
            )
        return version

    def _translate_error(self, error: Exception) -> DeviceError:
        # Only the pool raises MemoryError. Contexts, modules and pinned memory report a status, and
        # cannot use released memory until the pool frees it.
        has_memory_status = getattr(error, "status", None) == _OUT_OF_MEMORY
        if has_memory_status:
            self._release_pooled_memory()
        if has_memory_status or isinstance(error, MemoryError):
            return NoRoomError(f"GPU {self.index} ({self.model}) is out of memory", self.index)
        cause = str(error).strip().partition("\n")[0]
        return DeviceError(f"the {self.name} failed ({cause}); use --device cpu")

    def _release_pooled_memory(self) -> None:
        gc.collect()  # An exception that crossed threads keeps its frames' arrays in a cycle.
        # Without a context there is no pool, and freeing memory would wait for a hung kernel.
        if (self.cupy, self.index) not in _devices_with_context or self._timeout_message:
            return
        with suppress(DeviceError), self.activate(), suppress(RuntimeError):
            self.cupy.get_default_memory_pool().free_all_blocks()
            self.cupy.get_default_pinned_memory_pool().free_all_blocks()


def _has_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


def _create_unavailable_error(message: str) -> DeviceError:
    """`message` advises how to use a GPU, so it is given only where the driver is installed."""
    if _has_driver():
        return DeviceError(message)
    return NoGpuError("this machine has no NVIDIA GPU with a driver; use --device cpu")


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else "cannot be loaded"
        message = f"this machine has an NVIDIA driver, but CuPy {state}; {_INSTALL_ADVICE}"
        raise _create_unavailable_error(message) from error
    except OSError as error:  # CuPy creates its cache directory on import.
        message = f"CuPy cannot start ({error}); set CUPY_CACHE_DIR to a writable directory"
        raise _create_unavailable_error(message) from error
    return cupy


@contextmanager
def _translate_driver_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        status, error_name = getattr(error, "status", None), str(error).partition(":")[0]
        if status == _NO_DEVICE:
            raise NoGpuError(
                "CUDA finds no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES"
            ) from error
        if status == _INSUFFICIENT_DRIVER:
            message = f"the NVIDIA driver is too old for this CuPy; update it, or {_CUDA_12_ADVICE}"
            raise _create_unavailable_error(message) from error
        raise DeviceError(f"CUDA cannot start ({error_name}); check nvidia-smi") from error
