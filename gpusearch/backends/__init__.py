"""Devices that count bits. Each is imported only when it is asked for."""

from gpusearch.backends.contract import Backend
from gpusearch.errors import InputError


def open_backend(device: str, *, threads: int) -> Backend:
    """Return the backend of "cpu", "gpu" or "reference", or raise `DeviceError`."""
    if device == "cpu":
        from gpusearch.backends.cpu import CpuBackend

        return CpuBackend(threads)
    if device == "gpu":
        from gpusearch.backends.cuda import CudaBackend

        return CudaBackend()
    if device == "reference":
        from gpusearch.backends.reference import ReferenceBackend

        return ReferenceBackend()
    raise InputError(f"device must be auto, cpu, gpu or reference, not {device!r}")
