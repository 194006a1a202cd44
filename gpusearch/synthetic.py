"""Seeded synthetic iris codes with the statistics of real ones. They show speed, not accuracy.

An eye is a field of complex noise, correlated between rings and band-limited round the iris, as a
Gabor filter's response is; its code is the signs. A later sample mixes in another such field, is
rotated, and has other eyelids. Every template follows from the seed and its own number alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpusearch.errors import InputError, whole_number
from gpusearch.layout import Layout
from gpusearch.parallel import parallel_map
from gpusearch.templates import Templates


@dataclass(frozen=True)
class _Recipe:
    shape: tuple[int, ...]
    wavelengths: tuple[float, ...]  # In columns, one for each log-Gabor filter.
    ring_correlation: float
    mate_distance: tuple[float, float]  # Mean and standard deviation.


_RECIPES = {
    # Unmasked, strangers' distances have Daugman's 249 degrees of freedom.
    "short": _Recipe((8, 128, 2), (8,), 0.865, (0.11, 0.065)),
    # Run lengths and about 530 degrees of freedom, as real codes of this size have.
    "long": _Recipe((16, 256, 2, 2), (28, 17.5), 0.81, (0.2, 0.06)),
}
LAYOUTS = tuple(_RECIPES)

_EYE, _CHANGE, _CAPTURE, _MASKS = range(4)  # Independent streams of random numbers.
_MASK_CHOICES = 1024  # Of each of: upper eyelid, lower eyelid, reflections.
_BATCH_BITS = 1 << 19  # A batch's responses stay in the second-level cache.


class Population:
    """An endless row of synthetic eyes, in the layout "short" or "long"."""

    def __init__(self, layout: str = "short", *, seed: int = 0, masked: bool = True) -> None:
        if layout not in _RECIPES:
            raise InputError(f"layout must be {' or '.join(LAYOUTS)}, not {layout!r}")
        self._recipe, self._seed = _RECIPES[layout], whole_number("seed", seed, least=0)
        self.layout = Layout(self._recipe.shape, f"synthetic-{layout}")
        frequencies = np.arange(1, self.layout.columns // 2) / self.layout.columns
        octaves = np.log2(np.outer(self._recipe.wavelengths, frequencies))
        self._gains = np.exp(-(octaves**2) / 2).astype(np.float32)
        self._occlusions = self._draw_occlusions(masked)

    def stream(self, count: int) -> Iterator[Templates]:
        """The first samples of eyes 0 to `count`, in batches, made on all cores."""
        size = 16 * _BATCH_BITS // self.layout.bits
        starts = range(0, count, size)
        return parallel_map(lambda at: self.templates(range(at, min(at + size, count))), starts)

    def templates(self, eyes: Sequence[int] | np.ndarray, *, sample: int = 0) -> Templates:
        """One sample of each numbered eye. Samples after the first are its mates.

        Eye 7 has the subject "eye-7", and its sample 1 the id "eye-7-1".
        """
        numbers = np.asarray(eyes, np.int64)
        if not len(numbers) or numbers.min() < 0:
            raise InputError("eyes must be one or more numbers, none of them negative")
        size = _BATCH_BITS // self.layout.bits
        batches = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        codes = np.concatenate([self._codes(batch, sample) for batch in batches])
        choices = self._random(numbers, 3, _MASKS, sample) % _MASK_CHOICES
        masks = np.bitwise_and.reduce(self._occlusions[np.arange(3), choices], axis=1)
        subjects = [f"eye-{number}" for number in numbers.tolist()]
        return Templates.from_packed(
            codes,
            masks,
            shape=self.layout.shape,
            encoder=self.layout.encoder,
            ids=[f"{subject}-{sample}" for subject in subjects],
            subjects=subjects,
        )

    def _codes(self, eyes: np.ndarray, sample: int) -> np.ndarray:
        rings, columns = self.layout.shape[:2]
        spectra = self._noise(eyes, _EYE, 0)
        if sample:
            distance, shift = np.array([self._capture(eye, sample) for eye in eyes]).T
            # Signs of two Gaussians with correlation cos(pi * d) differ with probability d.
            angle = np.pi * distance.reshape(-1, 1, 1, 1)
            spectra = np.cos(angle) * spectra + np.sin(angle) * self._noise(eyes, _CHANGE, sample)
            turns = shift.reshape(-1, 1, 1, 1) * np.arange(1, columns // 2) / columns
            spectra = (spectra * np.exp(-2j * np.pi * turns)).astype(np.complex64)
        kept = self._recipe.ring_correlation
        for ring in range(1, rings):
            spectra[:, ring] = kept * spectra[:, ring - 1] + (1 - kept**2) ** 0.5 * spectra[:, ring]
        responses = np.zeros((*spectra.shape[:3], columns), np.complex64)
        np.multiply(spectra, self._gains, out=responses[..., 1 : columns // 2])
        signs = np.fft.ifft(responses).view(np.float32) > 0
        # Real and imaginary bits move as a pair, from (filter, column) to (column, filter).
        pairs = np.stack(list(np.moveaxis(signs.view(np.uint16), 2, 0)), axis=-1)
        return self.layout.pack(pairs.view(bool))

    def _noise(self, eyes: np.ndarray, stream: int, sample: int) -> np.ndarray:
        """White complex spectra: (eyes, rings, filters, frequencies).

        Uniform bytes are far cheaper than Gaussians, and each response sums dozens of them.
        """
        shape = (self.layout.shape[0], *self._gains.shape)
        words = self._random(eyes, np.prod(shape) // 4, stream, sample)
        noise = np.add(words.view(np.int8), 0.5, dtype=np.float32)
        return noise.view(np.complex64).reshape(len(eyes), *shape)

    def _random(self, eyes: np.ndarray, words: int, stream: int, sample: int) -> np.ndarray:
        """Each eye's own `words` numbers of a stream, by jumping to each run of eyes."""
        runs = np.split(eyes, np.flatnonzero(np.diff(eyes) != 1) + 1)
        drawn = []
        for run in runs:
            generator = np.random.PCG64([self._seed, stream, sample])
            generator.advance(int(run[0]) * int(words))
            drawn.append(generator.random_raw((len(run), words)))
        return np.concatenate(drawn)

    def _capture(self, eye: int, sample: int) -> tuple[float, int]:
        """How far a later sample is from the first, and by how many columns it is turned."""
        random = np.random.default_rng([self._seed, _CAPTURE, sample, eye])
        mean, spread = self._recipe.mate_distance
        distance = min(random.gamma((mean / spread) ** 2, spread**2 / mean), 0.5)
        reach = self.layout.max_shift
        return distance, round(np.clip(random.normal(0, reach / 3), -reach, reach))

    def _draw_occlusions(self, masked: bool) -> np.ndarray:
        """Packed masks to choose from: (upper lid, lower lid, reflections; choices; bytes)."""
        random = np.random.default_rng([self._seed, _MASKS, 0, 1])
        rings, columns = self.layout.shape[:2]
        radius = np.linspace(0.45, 0.97, rings)[:, None]  # The iris has radius 1.
        points = (radius * np.exp(2j * np.pi * np.arange(columns) / columns)).astype(np.complex64)

        def draw(low: float, high: float) -> np.ndarray:
            return random.uniform(low, high, (_MASK_CHOICES, 1, 1)).astype(np.float32)

        def clear_of_lid(side: int, lowest: float, highest: float) -> np.ndarray:
            edge = draw(lowest, highest) + draw(-0.15, 0.15) * points.real - 0.2 * points.real**2
            return side * points.imag < edge

        def clear_of_spot() -> np.ndarray:
            centre = draw(0.4, 0.9) * np.exp(2j * np.pi * draw(0, 1))
            return abs(points - centre) > draw(0.03, 0.15)

        usable = [clear_of_lid(-1, 0.3, 1.0), clear_of_lid(1, 0.6, 1.2)]
        usable.append(clear_of_spot() & clear_of_spot())
        cells = np.concatenate(usable) | (not masked)
        bits = np.repeat(cells, self.layout.bits // points.size, axis=2)
        return self.layout.pack(bits).reshape(3, _MASK_CHOICES, -1)
