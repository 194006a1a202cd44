"""Keypoints of the iris code itself, for galleries that have no images.

A patch is half the rings by an eighth of a turn, with bits as +1 and -1, and 0 where masked. The
signs of its leading principal components are its word, and those of the next 32 its signature. A
template files its steadiest patches; a probe looks up all of its own.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpusearch.compiled import compiled
from gpusearch.indexes.contract import Arrays, Corpus, Shortlist, StoredIndex, expect
from gpusearch.indexes.inverted import InvertedLists, build_lists
from gpusearch.indexes.lists import ANGLES, Features
from gpusearch.templates import Templates

_RINGS, _PLANES = 16, 8  # More rings are averaged, and more bits in a cell are left out.
_HARMONICS = 32  # Cycles a turn. Finer detail does not survive from one capture to the next.
_SAMPLES, _WIDTH = 2 * _HARMONICS, 8  # Samples in a turn, and in a patch.
_BANDS = 5  # Overlapping.
_SIGNATURE_BITS = 32
_ENROLLED = 128  # Patches of each template.
_SLACK = 2  # Angles by which a patch may move between captures.
_LEAST_STRENGTH = 0.35  # A weaker patch is mostly masked.
_FEWEST_PATCHES = 100  # Of a probe's 1,280.


@dataclass
class PatchIndex(StoredIndex):
    kind = "patches"
    columns = "codes", "masks"

    words: int = 8  # Looked up for each of the probe's patches.
    radius: int = 10  # Signature bits that may differ.

    def compute(self, corpus: Corpus) -> Arrays:
        word_bits = min(max(round(0.75 * math.log2(len(corpus))), 8), 16)
        filters = _train(corpus.sample(512), word_bits + _SIGNATURE_BITS)

        def describe(batch: Templates) -> tuple[np.ndarray, Features]:
            # A few at a time, so that their components stay in the cache.
            parts = [_steadiest(_components(part, filters)) for part in batch.batches(8)]
            counts, *fields = map(np.concatenate, zip(*parts, strict=True))
            return counts, Features(*fields)

        lists = build_lists(corpus, describe, _BANDS << word_bits, np.uint32)
        return {"filters": filters, **lists}

    def attach(self, arrays: Arrays, corpus: Corpus) -> None:
        self._filters = expect(arrays, "filters", np.complex64, _HARMONICS, None, None)
        word_bits = self._filters.shape[2] - _SIGNATURE_BITS
        self._lists = InvertedLists(arrays, _BANDS << word_bits, np.uint32, corpus, slack=_SLACK)
        self._flips = _likeliest_flips(min(self.words, 50), word_bits)

    def shortlist(self, probe: Templates, size: int) -> Shortlist | None:
        return self.shortlists(probe, size)[0]

    def shortlists(self, probes: Templates, size: int) -> list[Shortlist | None]:
        asked, weigh = [*map(self._lookups, probes)], partial(_weights, self.radius)
        return self._lists.shortlists(asked, self.radius, weigh, size)

    def _lookups(self, probe: Templates) -> Features | None:
        lookups = Features(*_lookups(_components(probe, self._filters)[0], self._flips))
        return None if len(lookups.words) < _FEWEST_PATCHES else lookups


def _weights(radius: int, matches: np.ndarray) -> np.ndarray:
    return np.sqrt(radius + 1.0 - matches["distance"])


def _spectra(templates: Templates) -> np.ndarray:
    """Each band's low harmonics: complex (harmonics, templates, bands, rings and planes)."""
    shape = len(templates), *templates.layout.shape[:2], -1
    code, mask = (bits.reshape(shape)[..., :_PLANES].view(np.int8) for bits in templates.unpack())
    signs = (mask - 2 * (code & mask)).swapaxes(2, 3).astype(np.float32, order="C")
    if (rings := signs.shape[1]) > _RINGS:
        signs = np.add.reduceat(signs, np.arange(_RINGS) * rings // _RINGS, axis=1)
    columns = signs.shape[3]
    spectra = np.zeros((*signs.shape[:3], _HARMONICS), np.complex64)
    spectra[..., : columns // 2 + 1] = np.fft.rfft(signs, norm="forward")[..., :_HARMONICS]
    height = -(-signs.shape[1] // 2)
    tops = np.linspace(0, signs.shape[1] - height, _BANDS).round().astype(int)
    bands = np.moveaxis(spectra, 3, 0)[:, :, tops[:, None] + np.arange(height)]
    return bands.reshape(_HARMONICS, len(templates), _BANDS, -1)


def _train(templates: Templates, count: int) -> np.ndarray:
    """The leading components, whitened, as filters: (harmonics, rings and planes, count)."""
    spectra = np.concatenate([_spectra(batch) for batch in templates.batches(32)], axis=1)
    bands = np.fft.irfft(np.moveaxis(spectra, 0, 3), _SAMPLES, norm="forward")
    taps = (np.arange(0, _SAMPLES, 3)[:, None] + np.arange(_WIDTH)) % _SAMPLES
    patches = bands[..., taps].swapaxes(2, 3).reshape(-1, bands.shape[2] * _WIDTH)
    variances, axes = np.linalg.eigh(patches.T @ patches / len(patches))
    leading = -1 - np.arange(count) % len(variances)  # A tiny layout has to repeat some.
    whitened = axes[:, leading] / np.sqrt(np.maximum(variances[leading], 1e-6))
    filters = np.fft.rfft(whitened.reshape(-1, _WIDTH, count), _SAMPLES, axis=1)[:, :_HARMONICS]
    return np.ascontiguousarray(filters.conj().swapaxes(0, 1), np.complex64)


def _components(templates: Templates, filters: np.ndarray) -> np.ndarray:
    """Every patch's components: (templates, bands, components, angles)."""
    products = _spectra(templates).reshape(_HARMONICS, len(templates) * _BANDS, -1) @ filters
    harmonics = np.ascontiguousarray(products.reshape(_HARMONICS, -1).T).view(np.float32)
    return (harmonics @ _WAVES).reshape(len(templates), _BANDS, -1, ANGLES)


# The inverse Fourier transform of each real and imaginary part. With so few, a product is faster.
_WAVES = np.fft.irfft(
    np.eye(2 * _HARMONICS, dtype=np.float32).view(np.complex64), ANGLES, norm="forward"
)


def _likeliest_flips(count: int, word_bits: int) -> np.ndarray:
    """Sets of a word's weakest bits, as masks over their ranks, the likeliest to be wrong first."""
    ranks = np.arange(min(word_bits, 8))
    masks = np.arange(1 << len(ranks))
    costs = (masks[:, None] >> ranks & 1) @ (ranks + 1.5)
    return masks[costs.argsort(kind="stable")[:count]]


@compiled
def _describe(band: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A band's word, signature and strength at each angle. Strong components keep their signs."""
    word_bits = len(band) - _SIGNATURE_BITS
    signs, strengths = np.zeros(ANGLES, np.int64), np.zeros(ANGLES, np.float32)
    for bit in range(len(band)):
        for angle in range(ANGLES):
            signs[angle] |= np.int64(band[bit, angle] > 0) << bit
    for bit in range(word_bits):
        for angle in range(ANGLES):
            size = abs(band[bit, angle])
            strengths[angle] += size / (size + np.float32(0.4))
    return signs & (1 << word_bits) - 1, signs >> word_bits, strengths / np.float32(word_bits)


@compiled
def _steadiest(components: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """How many patches each template files, and their `Features`: the strongest local peaks."""
    word_bits = components.shape[2] - _SIGNATURE_BITS
    counts, total = np.zeros(len(components), np.int64), 0
    filed = np.empty((3, len(components) * _ENROLLED), np.int64)
    peaks, scores = np.empty((3, _BANDS * ANGLES), np.int64), np.empty(_BANDS * ANGLES, np.float32)
    for template in range(len(components)):
        count = 0
        for band in range(_BANDS):
            words, signatures, strengths = _describe(components[template, band])
            for angle in range(ANGLES):
                here = strengths[angle]
                if (
                    max(strengths[angle - 1], _LEAST_STRENGTH)
                    < here
                    >= strengths[(angle + 1) % ANGLES]
                ):
                    peaks[0, count] = band << word_bits | words[angle]
                    peaks[1, count], peaks[2, count], scores[count] = angle, signatures[angle], here
                    count += 1
        for peak in np.argsort(-scores[:count])[:_ENROLLED]:
            for field in range(3):
                filed[field, total] = peaks[field, peak]
            total += 1
        counts[template] = min(count, _ENROLLED)
    return counts, filed[0, :total], filed[1, :total], filed[2, :total].astype(np.uint32)


@compiled
def _lookups(
    components: np.ndarray, flips: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `Features` of a probe's patches, each under its own word and the next likeliest."""
    word_bits = components.shape[1] - _SIGNATURE_BITS
    most, count = _BANDS * ANGLES, 0
    tried = np.empty((most, len(flips)), np.uint32)
    angles, signed = np.empty((most, 1), np.uint8), np.empty((most, 1), np.uint32)
    weakest = np.empty(word_bits, np.int64)
    for band in range(_BANDS):
        words, signatures, strengths = _describe(components[band])
        sizes = np.abs(components[band, :word_bits].T.copy()).view(np.int32)
        for angle in np.flatnonzero(strengths > _LEAST_STRENGTH):
            # Ranking by counting has no branches. The low bits break ties.
            size = sizes[angle]
            for bit in range(word_bits):
                size[bit] = size[bit] & -16 | bit
            for bit in range(word_bits):
                place = 0
                for other in range(word_bits):
                    place += size[other] < size[bit]
                weakest[place] = bit
            for number, flip in enumerate(flips):
                word = band << word_bits | words[angle]
                for place in range(8):
                    word ^= (flip >> place & 1) << weakest[place]
                tried[count, number] = word
            angles[count, 0], signed[count, 0] = angle, signatures[angle]
            count += 1
    return tried[:count], angles[:count], signed[:count]
