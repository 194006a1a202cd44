"""Numeric arrays from MAT-files of level 5, which MATLAB's -v6 and -v7 write.

SciPy's reader trusts a file's type codes, and one wrong byte there kills the process.
"""

import math
import struct
import zlib
from collections.abc import Collection
from typing import BinaryIO

import numpy as np

from gpusearch.errors import InputError
from gpusearch.layout import check_bits

_PREAMBLE = 128
_HEAD = 1024  # Bytes that hold any variable's flags, shape and name.
_COMPRESSED = 15
_NUMERIC_CLASSES, _OPAQUE_CLASS, _COMPLEX_FLAG = range(6, 16), 17, 0x800
_TYPES = dict(zip((1, 2, 3, 4, 5, 6, 7, 9, 12, 13), "bBhHiIfdqQ", strict=True))


def load(file: BinaryIO, names: Collection[str]) -> dict[str, np.ndarray | None]:
    """Return all variables: those of `names` in their stored type, and the others as None."""
    file.seek(0)
    order = "<" if file.read(_PREAMBLE).endswith(b"IM") else ">"
    variables: dict[str, np.ndarray | None] = {}
    while tag := file.read(8):
        kind, size = struct.unpack(f"{order}II", tag)
        start, is_compressed = file.tell(), kind == _COMPRESSED
        head = _content(file, min(size, 2 * _HEAD), _HEAD, is_compressed)[0]
        _, flags, at = _element(head, 0, order)
        (flags_word,) = struct.unpack_from(f"{order}I", flags)
        if flags_word & 0xFF != _OPAQUE_CLASS:  # Those have no shape, and are never ours.
            _, sides, at = _element(head, at, order)
            _, spelled, at = _element(head, at, order)
            name = spelled.decode("latin-1")
            variables[name] = None
            if name in names:
                if flags_word & 0xFF not in _NUMERIC_CLASSES or flags_word & _COMPLEX_FLAG:
                    raise InputError(f"'{name}' is not a full matrix of real numbers")
                shape = np.frombuffer(sides, f"{order}u4").tolist()
                most = _HEAD + 8 * check_bits(math.prod(shape))
                file.seek(start)
                body, is_whole = _content(file, min(size, 2 * most), most, is_compressed)
                stored_as, data, _ = _element(body, at, order)
                if not is_whole or stored_as not in _TYPES:
                    raise ValueError(f"'{name}' is damaged")
                values = np.frombuffer(data, order + _TYPES[stored_as])
                variables[name] = values.reshape(shape, order="F")
        file.seek(start + size)
    return variables


def _content(file: BinaryIO, size: int, most: int, is_compressed: bool) -> tuple[bytes, bool]:
    """Up to `most` bytes of a variable, and whether they reach its end and so its checksum."""
    data = file.read(size)
    if not is_compressed:
        return data, True
    inflater = zlib.decompressobj()
    return inflater.decompress(data, most)[8:], inflater.eof


def _element(data: bytes, at: int, order: str) -> tuple[int, bytes, int]:
    """The type and the bytes of the element that starts here, and where the next one starts."""
    kind, size = struct.unpack_from(f"{order}II", data, at)
    if kind >> 16:  # Up to four bytes fit in the tag itself.
        return kind & 0xFFFF, data[at + 4 : at + 4 + (kind >> 16)], at + 8
    return kind, data[at + 8 : at + 8 + size], at + 8 + size + -size % 8
