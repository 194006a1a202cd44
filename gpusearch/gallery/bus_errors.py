"""Surviving the truncation of a mapped file, which `cp` does to each file that it overwrites.

Reading a mapped page beyond the end of its file raises SIGBUS. The handler here replaces that
mapping with zeros and records the fault, so the read continues, and its caller must discard the
result. A Python handler cannot do this, because it runs only after the faulting instruction.
"""

import ctypes
import mmap
import platform
import signal
import sys
import weakref
from functools import cache
from typing import Any

import numpy as np

_MAX_MAPPING_COUNT = 1 << 16  # Above Linux's default vm.max_map_count.
_START, _STOP, _HAS_FAULTED = range(3)
# The values and structure layouts below are Linux's on these architectures.
_SUPPORTED_MACHINES = "x86_64", "aarch64"
_MAP_FIXED, _SA_SIGINFO = 0x10, 4
_SI_ADDR_INDEX = 2  # Of siginfo_t as 64-bit words.

# The handler reads these arrays by address. Index 0 stands for every unregistered mapping.
_mappings = np.zeros((_MAX_MAPPING_COUNT, 3), np.int64)
_fault_count = np.zeros(1, np.int64)
_free_indices = list(range(_MAX_MAPPING_COUNT - 1, 0, -1))


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_previous_action = _SignalAction()


def register_mapping(mapping: mmap.mmap) -> int:
    """Have the handler cover `mapping` for its lifetime. Return the index for `has_faulted`."""
    try:
        index = _free_indices.pop()
    except IndexError:
        return 0
    start = np.frombuffer(mapping, np.uint8).ctypes.data
    _mappings[index] = start, start + len(mapping), False
    weakref.finalize(mapping, _unregister_mapping, index)
    return index


def _unregister_mapping(index: int) -> None:
    _mappings[index, _STOP] = 0
    _free_indices.append(index)


def has_faulted(mapping_index: int) -> bool:
    """Whether the mapping now reads as zeros. This makes no system call."""
    return bool(_mappings[mapping_index, _HAS_FAULTED])


def get_fault_count() -> int:
    """If this number changed during a computation, the computation may have read zeros."""
    return int(_fault_count[0])


@cache
def install_handler() -> Any:
    """Handle SIGBUS for the rest of the process's life. The cache keeps the handler allocated."""
    if sys.platform != "linux" or platform.machine() not in _SUPPORTED_MACHINES:
        return None
    libc = ctypes.CDLL(None)
    handler = _compile_handler(libc)
    action = _SignalAction(handler=handler.address, flags=_SA_SIGINFO)
    libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_previous_action))
    return handler


def _compile_handler(libc: ctypes.CDLL) -> Any:
    """Return a C function that makes system calls, but neither allocates nor takes a lock."""
    import numba
    from numba import types

    word, integer = ctypes.c_int64, ctypes.c_int
    map_memory = ctypes.CFUNCTYPE(word, word, word, integer, integer, integer, word)(("mmap", libc))
    set_action = ctypes.CFUNCTYPE(integer, integer, word, word)(("sigaction", libc))
    raise_signal = ctypes.CFUNCTYPE(integer, integer)(("raise", libc))
    protection, flags = mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    mappings_address, count_address = _mappings.ctypes.data, _fault_count.ctypes.data
    previous_action_address = ctypes.addressof(_previous_action)
    word_pointer = types.CPointer(types.int64)

    @numba.extending.intrinsic
    def cast_to_pointer(typing_context: Any, address: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(word_pointer))

        return word_pointer(types.int64), generate_code

    @numba.cfunc(types.void(types.intc, word_pointer, types.voidptr))
    def handle_bus_error(signal_number: int, signal_info: Any, context: Any) -> None:
        mappings = numba.carray(cast_to_pointer(mappings_address), (_MAX_MAPPING_COUNT, 3))
        for index in range(_MAX_MAPPING_COUNT):
            start, stop = mappings[index, _START], mappings[index, _STOP]
            if start <= signal_info[_SI_ADDR_INDEX] < stop:
                # The fault is recorded first, because other threads read zeros after the mmap.
                mappings[index, _HAS_FAULTED] = True
                cast_to_pointer(count_address)[0] += 1
                if map_memory(start, stop - start, protection, flags, -1, 0) == start:
                    return
        # Any other SIGBUS gets the action that it would have had without this handler.
        set_action(signal_number, previous_action_address, 0)
        raise_signal(signal_number)

    return handle_bus_error
