"""Mehrotra's keypoint matchers, SIFT and F-SIFT. Both score two eyes by counting paired points."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import hypot
from typing import NamedTuple

import cv2
import numpy as np

from gpusearch.errors import InputError
from gpusearch.imaging.annulus import REACH, Annulus, annular_iris
from gpusearch.imaging.geometry import remap

MOST_KEYPOINTS = 200
LEAST_RESPONSE = 0.02

# Lowe's test: the nearest descriptor must be this much nearer than the next.
NEAREST_RATIO = 0.8

BLOCK = 48
# Phase is mostly noise beyond this many cycles per block.
BAND = 8
# Cycles per block, (down, across). The other half of the band holds only their conjugates.
FREQUENCIES = np.array(
    [
        pair
        for pair in product(range(-BAND, BAND + 1), repeat=2)
        if pair > (0, 0) and hypot(*pair) <= BAND
    ]
)
LEAST_PEAK = 0.58
# The peak is sought within two pixels, since a true pair is already nearly aligned.
PEAK_OFFSETS = np.array(list(product(range(-2, 3), repeat=2)))
PHASE_RAMPS = np.exp(2j * np.pi * PEAK_OFFSETS @ FREQUENCIES.T / BLOCK).astype(np.complex64)


@dataclass(frozen=True)
class KeypointMatch:
    """How many keypoints two eyes had, and how many of them paired. More pairs is closer."""

    pairs: int
    keypoints_a: int
    keypoints_b: int
    threshold: int
    """The matcher's default: the fewest pairs that make a match."""

    @property
    def is_match(self) -> bool:
        return self.pairs >= self.threshold


def describe_sift(annulus: Annulus) -> np.ndarray:
    """Return float32 (keypoints, 128) SIFT descriptors."""
    points = _detect(annulus)
    if not points:
        return np.zeros((0, 128), np.float32)
    return cv2.SIFT.create().compute(annulus.pixels, points)[1]


def pair_sift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return (pairs, 2) row numbers of descriptors that are each other's distinct nearest."""
    if min(len(a), len(b)) < 2:
        return np.zeros((0, 2), np.intp)
    squared = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
    runner_up = np.minimum(
        np.partition(squared, 1, axis=1)[:, 1:2], np.partition(squared, 1, axis=0)[1:2]
    )
    return np.argwhere(squared < NEAREST_RATIO**2 * runner_up)


def describe_fsift(annulus: Annulus) -> np.ndarray:
    """Return complex64 (keypoints, frequencies): the Fourier phase of a block round each point."""
    # SIFT repeats a point for each of its orientations, which are not used here.
    centres = np.unique([complex(*point.pt) for point in _detect(annulus)])
    if len(centres) == 0:
        return np.zeros((0, len(FREQUENCIES)), np.complex64)
    # Phase-only correlation forgives a shift but not a turn, so each block faces outwards.
    outwards = np.exp(1j * np.angle(centres - REACH * (1 + 1j)))
    steps = np.arange(BLOCK) - (BLOCK - 1) / 2
    points = centres[:, None] + outwards[:, None] * (steps + 1j * steps[:, None]).ravel()
    blocks = remap(annulus.pixels.astype(np.float32), points)
    blocks = (blocks - blocks.mean(axis=1, keepdims=True)).reshape(-1, BLOCK, BLOCK)
    down, across = FREQUENCIES.T
    spectra = np.fft.fft2(blocks * np.outer(np.hanning(BLOCK), np.hanning(BLOCK)))[:, down, across]
    return np.exp(1j * np.angle(spectra)).astype(np.complex64, order="C")


def pair_fsift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return (pairs, 2) row numbers: the highest correlation first, and no point twice."""
    peaks = _correlation_peaks(a, b)
    pairs = []
    while peaks.max(initial=0) >= LEAST_PEAK:
        row, column = np.unravel_index(peaks.argmax(), peaks.shape)
        pairs.append((row, column))
        peaks[row] = peaks[:, column] = 0
    return np.array(pairs, np.intp).reshape(-1, 2)


class Matcher(NamedTuple):
    describe: Callable[[Annulus], np.ndarray]
    pair: Callable[[np.ndarray, np.ndarray], np.ndarray]
    threshold: int


MATCHERS = {
    "sift": Matcher(describe_sift, pair_sift, threshold=10),
    "fsift": Matcher(describe_fsift, pair_fsift, threshold=18),
}


def match_keypoints(
    image_a: np.ndarray, image_b: np.ndarray, *, matcher: str = "sift"
) -> KeypointMatch:
    """Compare two uint8 grey eye images by "sift" or "fsift", or raise NoIrisError."""
    if matcher not in MATCHERS:
        raise InputError(f"unknown keypoint matcher {matcher!r}; choose {' or '.join(MATCHERS)}")
    describe, pair, threshold = MATCHERS[matcher]
    a, b = describe(annular_iris(image_a)), describe(annular_iris(image_b))
    return KeypointMatch(len(pair(a, b)), len(a), len(b), threshold)


def _detect(annulus: Annulus) -> list[cv2.KeyPoint]:
    detector = cv2.SIFT.create(contrastThreshold=LEAST_RESPONSE)
    points = detector.detect(annulus.pixels, annulus.sectors.view(np.uint8))
    return sorted(points, key=lambda point: (-point.response, point.pt, point.angle))[
        :MOST_KEYPOINTS
    ]


def _correlation_peaks(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the phase-only correlation's peak for every pair of blocks: 1 if they are the same.

    Only a few values of each inverse transform are wanted, so they are one matrix product.
    """
    shifted = a * PHASE_RAMPS[:, None]
    return (shifted.view(np.float32) @ b.view(np.float32).T).max(axis=0) / a.shape[1]
