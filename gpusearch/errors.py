"""Failures that a user can act on. A message names the cause and, if there is one, the remedy."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple


class GpusearchError(Exception):
    """The base of every error that is not a bug in gpusearch."""


class InputError(GpusearchError, ValueError):
    """A file, array or option cannot be used as given."""


class GalleryError(GpusearchError):
    """A gallery cannot be created, opened or changed."""


class CorruptGalleryError(GalleryError):
    """A file of the gallery is missing or damaged."""


class DeviceError(GpusearchError):
    """The device that was asked for cannot search."""


class NoGpuError(DeviceError):
    """The machine has no NVIDIA GPU, as opposed to one that cannot be used."""


class DeviceTimeoutError(DeviceError):
    """A GPU has not finished its work in time, and is not used again."""


class NoRoomError(DeviceError):
    """The card with this number has run out of memory."""

    def __init__(self, message: str, card: int = 0) -> None:
        super().__init__(message)
        self.card = card


class ClusterError(GpusearchError):
    """A cluster cannot be reached, or has lost a part of the gallery for good."""


class Rejection(NamedTuple):
    """One input that cannot be used: a path or template id, and why."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class RejectedError(InputError):
    """Some inputs are at fault, so none was taken. `rejections` lists them all."""

    def __init__(self, rejections: Sequence[Rejection]) -> None:
        super().__init__(rejections)
        self.rejections = tuple(rejections)

    def __str__(self) -> str:
        return "\n".join(map(str, self.rejections))


def whole_number(name: str, value: object, *, least: int) -> int:
    """Return `value` as an int, or refuse it under the name that the caller knows it by."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)
