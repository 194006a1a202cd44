"""Keypoints of the strip, and the 20 bytes in which each is stored.

The strip has already undone scale and rotation, so SIFT needs neither: points are found at one
scale and described upright at one size.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from gpusearch.errors import InputError
from gpusearch.imaging.geometry import blur_polar, wrap
from gpusearch.imaging.strip import Strip

ENROLLED_KEYPOINTS = 100
DESCRIPTOR_LENGTH = 64
RECORD = np.dtype(
    [("strength", "u1"), ("row", "u1"), ("column", "<u2"), ("descriptor", "u1", (16,))]
)
KEYPOINT_BYTES = RECORD.itemsize

# In pixels of the strip. Coarse scales are the ones that a blurred probe still has.
DETECTION_BLUR = 2.8
DESCRIPTION_BLUR = 2.0
SIFT_SIZE = 5.5
SIFT_REACH = 32
STRENGTH_UNIT = 1 / 255

# The two-bit quantiser with the least squared error for a unit Gaussian (Lloyd and Max).
THRESHOLDS = (-0.9816, 0.0, 0.9816)
LEVELS = np.array([-1.510, -0.4528, 0.4528, 1.510], np.float32)
BIT_OFFSETS = np.array([0, 2, 4, 6], np.uint8)


@dataclass(frozen=True)
class Keypoints:
    """Points of the 64 x 512 strip. Each array has one entry, or row, per point."""

    rows: np.ndarray
    columns: np.ndarray
    strengths: np.ndarray
    descriptors: np.ndarray
    """float32 (points, 64), each of unit length: a dot product is a similarity."""


def find_keypoints(strip: Strip, *, count: int) -> Keypoints:
    """Return up to `count` extrema of a difference of Gaussians, the strongest first."""
    fine, coarse = (_blur(strip.texture, DETECTION_BLUR * ratio) for ratio in (1, 1.6))
    response = abs(fine - coarse)
    neighbours = cv2.dilate(wrap(response, 1), np.ones((3, 3), np.uint8))[:, 1:-1]
    extreme = (response == neighbours) & (response > STRENGTH_UNIT) & strip.usable
    # The blur reflects at the first and last rows, which makes false extrema there.
    extreme[[0, -1]] = False
    strongest = np.argsort(-response[extreme], kind="stable")[:count]
    rows, columns = np.argwhere(extreme)[strongest].T
    descriptors = _harmonics(_root_sift(strip, rows, columns))
    return Keypoints(rows, columns, response[rows, columns], descriptors)


def pack_keypoints(points: Keypoints, *, count: int = ENROLLED_KEYPOINTS) -> np.ndarray:
    """Return the first `count` points as uint8 (count, 20). Rows left over are all zero."""
    records = np.zeros(max(count, len(points.rows)), RECORD)
    used = records[: len(points.rows)]
    used["strength"] = np.clip(np.rint(points.strengths / STRENGTH_UNIT), 1, 255)
    used["row"], used["column"] = points.rows, points.columns
    levels = np.digitize(points.descriptors * np.sqrt(DESCRIPTOR_LENGTH), THRESHOLDS)
    used["descriptor"] = (levels.reshape(*used["descriptor"].shape, 4) << BIT_OFFSETS).sum(axis=-1)
    return records[:count].view(np.uint8).reshape(count, KEYPOINT_BYTES)


def unpack_keypoints(packed: np.ndarray) -> Keypoints:
    """Return the points in uint8 (..., 20), in order, leaving out the unused rows.

    Of many templates, `packed[..., 0].nonzero()` tells which one each point came from.
    """
    if packed.dtype != np.uint8 or packed.shape[-1:] != (KEYPOINT_BYTES,):
        raise InputError(
            f"keypoints must be uint8 (..., {KEYPOINT_BYTES}), not {packed.dtype} {packed.shape}"
        )
    records = np.ascontiguousarray(packed).reshape(-1).view(RECORD)
    used = records[records["strength"] > 0]
    levels = (used["descriptor"][..., None] >> BIT_OFFSETS) & 3
    return Keypoints(
        rows=used["row"].astype(np.intp),
        columns=used["column"].astype(np.intp),
        strengths=used["strength"] * np.float32(STRENGTH_UNIT),
        descriptors=_unit_length(LEVELS[levels].reshape(-1, DESCRIPTOR_LENGTH)),
    )


def _root_sift(strip: Strip, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return histograms of shape (point, 16 cells, 8 directions), up to a factor per point."""
    if len(rows) == 0:
        return np.zeros((0, 16, 8), np.float32)
    smooth = wrap(_blur(strip.texture, DESCRIPTION_BLUR), SIFT_REACH)
    picture = np.clip(128 + 45 * smooth, 0, 255).astype(np.uint8)
    points = [
        cv2.KeyPoint(x=column + SIFT_REACH, y=row, size=SIFT_SIZE, angle=0)
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True)
    ]
    _, histograms = cv2.SIFT.create().compute(picture, points)
    return np.sqrt(histograms).reshape(-1, 16, 8)


def _harmonics(histograms: np.ndarray) -> np.ndarray:
    """Halve a descriptor: keep the first two Fourier harmonics of each cell's directions.

    They say which way the cell slopes and which way its ridges lie. The rest is mostly noise.
    """
    spectra = np.fft.rfft(histograms, axis=-1)
    slopes, ridges = spectra[..., 1], spectra[..., 2]
    # Ridges run outwards in every iris, so only their variation from cell to cell identifies.
    ridges = ridges - ridges.mean(axis=1, keepdims=True)
    return _unit_length(np.hstack([slopes.real, slopes.imag, ridges.real, ridges.imag]))


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)


def _blur(texture: np.ndarray, sigma: float) -> np.ndarray:
    return blur_polar(texture, radial=sigma, angular=sigma)
