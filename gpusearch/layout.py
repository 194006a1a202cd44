"""The geometry of a template, and how its bits are packed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpusearch.errors import InputError, whole_number
from gpusearch.labels import encode_texts

MAX_BITS = 1 << 20
MAX_AXES = 32
CHUNK_BYTES = 64  # Packed rows are padded to this, so that kernels load whole vectors.
UNKNOWN_ENCODER = "unknown"

# Where an encoder's own matcher sets a value, we follow it.
_MAX_SHIFTS = {"masek": 8, "open-iris": 15, "osiris": 10, "hdbif": 16, "hdbif-matlab": 16}
# Typical overlaps, as shares of the code.
_OVERLAPS = {"daugman": 911 / 2048, "hdbif": 20603 / 24576, "gpusearch-gabor-1": 9600 / 16384}
_EXPECTED_SHAPES = {
    **dict.fromkeys(["open-iris", "gpusearch-gabor-1"], (16, 256, 2, 2)),
    **dict.fromkeys(["hdbif", "hdbif-matlab"], (48, 512, 5)),
    **dict.fromkeys(["usit-lg", "usit-qsw"], (10, 512, 2)),
    "usit-cg": (4, 256, 2),
    "masek": (20, 240, 2),
    "osiris": (8, 512, 6),
}
_MAX_NON_ANGULAR_LENGTH = 64


def check_bits(bits: int) -> int:
    """Refuse a template by its size, which a reader knows before it has the bits."""
    if bits > MAX_BITS:
        raise InputError(f"a template of {bits:,} bits is past the limit of {MAX_BITS:,}")
    return bits


def describe_axis_error(layout: "Layout") -> str | None:
    """Return why the axes of `layout` are evidently not (rows, columns, ...), or None.

    Rotation shifts axis 1, so with any other order a rotated mate does not match. Every known
    encoder has more columns than entries on any other axis.
    """
    shape = layout.shape
    expected_shape = _EXPECTED_SHAPES.get(layout.encoder)
    if expected_shape and len(shape) < len(expected_shape):
        return f"{layout.encoder} templates have axes like {expected_shape}, got the shape {shape}"
    longest_axis = shape.index(max(shape))
    if shape[longest_axis] > max(layout.columns, _MAX_NON_ANGULAR_LENGTH):
        return (
            f"the axes of a template must be (rows, columns, ...), with columns round the iris, "
            f"but the shape {shape} has its longest axis at index {longest_axis}; transpose it"
        )
    return None


def check_axes(layout: "Layout") -> None:
    """Raise InputError for the wrong axes of a known encoder. Any other may have any shape."""
    error_message = describe_axis_error(layout)
    if error_message and layout.encoder in _EXPECTED_SHAPES:
        raise InputError(error_message)


@dataclass(frozen=True, init=False)
class Layout:
    """A template's shape, `(rows, columns, ...)`, and the encoder that made it.

    Columns go round the iris. `max_shift` is the rotation searched by default, in columns each
    way, and `reference_bits` the typical overlap of two masks.
    """

    shape: tuple[int, ...]
    encoder: str
    max_shift: int
    reference_bits: int

    def __init__(
        self,
        shape: Sequence[int],
        encoder: str | None = None,
        *,
        max_shift: int | None = None,
        reference_bits: int | None = None,
    ) -> None:
        sides = np.atleast_1d(shape).tolist()
        shape = tuple(whole_number("each side of a template", side, least=1) for side in sides)
        if not 2 <= len(shape) <= MAX_AXES:
            raise InputError(f"a template's shape is (rows, columns, ...), not {shape!s:.200}")
        bits = check_bits(math.prod(shape))
        encoder = str(encoder or UNKNOWN_ENCODER)
        encode_texts("an encoder's name", [encoder])
        if max_shift is None:
            max_shift = _MAX_SHIFTS.get(encoder, math.ceil(shape[1] * 15 / 256))
        if reference_bits is None:
            reference_bits = round(bits * _OVERLAPS.get(encoder, 2 / 3)) or 1
        vars(self).update(
            shape=shape,
            encoder=encoder,
            max_shift=whole_number("max_shift", max_shift, least=0),
            reference_bits=whole_number("reference_bits", reference_bits, least=1),
        )

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} ({self.encoder})"

    @property
    def is_synthetic(self) -> bool:
        return self.encoder.startswith("synthetic")

    @property
    def columns(self) -> int:
        return self.shape[1]

    @property
    def bits(self) -> int:
        return math.prod(self.shape)

    @property
    def min_bits(self) -> int:
        """The default for the fewest bits worth comparing: a tenth of the code."""
        return -(-self.bits // 10)

    @property
    def packed_bytes(self) -> int:
        """The length of a code as `numpy.packbits` leaves it."""
        return -(-self.bits // 8)

    @property
    def row_bytes(self) -> int:
        """The length of a packed code with its padding."""
        return -(-self.packed_bytes // CHUNK_BYTES) * CHUNK_BYTES

    def pack(self, bits: np.ndarray) -> np.ndarray:
        """Turn bool `(n, *shape)` into uint8 `(n, row_bytes)`: C order, high bit first."""
        return self.pad(np.packbits(bits.reshape(len(bits), self.bits), axis=1))

    def pad(self, packed: np.ndarray) -> np.ndarray:
        """Bring packed rows to `row_bytes`, with every bit past the code cleared."""
        if self.bits == 8 * self.row_bytes:
            return np.ascontiguousarray(packed)
        padded = np.zeros((len(packed), self.row_bytes), np.uint8)
        padded[:, : self.packed_bytes] = packed[:, : self.packed_bytes]
        padded[:, self.packed_bytes - 1] &= 0xFF << (-self.bits % 8) & 0xFF
        return padded

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """The inverse of `pack`."""
        bits = np.unpackbits(packed, axis=1, count=self.bits)
        return bits.view(bool).reshape(len(packed), *self.shape)

    def mismatch(self, other: "Layout") -> str | None:
        """Say why templates of `other` cannot be compared with ours, if they cannot."""
        if other.shape == self.shape and other.encoder == self.encoder:
            return None
        problem = f"its layout is {other}, not {self}"
        if other.shape == self.shape and other.encoder == UNKNOWN_ENCODER:
            return f"{problem}; if that encoder made it, say so with --encoder {self.encoder}"
        return f"{problem}; encode all eyes the same way, or keep a gallery for each encoder"

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, as files store them."""
        return vars(self) | {"shape": list(self.shape)}
