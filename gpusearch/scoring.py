"""From bit counts to scores: the rules, and the settings that one comparison runs under."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from gpusearch.errors import InputError, whole_number
from gpusearch.layout import Layout
from gpusearch.templates import Templates

GATE_SCALE = 1024  # Fixed point for gates. Times the longest template, it still fits int32.
OPEN_GATE = np.iinfo(np.int32).min  # A cut that lets everything pass.
_BATCH_BYTES = 1 << 25


@dataclass(frozen=True)
class Rule:
    """`score = pivot - (pivot - distance) * gain(bits, reference_bits)`, clamped."""

    pivot: float
    gain: Callable[[np.ndarray, int], np.ndarray]
    lowest: float = -np.inf
    highest: float = np.inf


def _hybrid_gain(bits: np.ndarray, reference_bits: int) -> np.ndarray:
    """`raw` from the reference overlap up, `sqrt` below half of it, and a linear mix between."""
    weight = np.clip(2 - 2 * bits / reference_bits, 0, 1)
    return weight * np.sqrt(bits / reference_bits) + 1 - weight


RULES = {
    "sqrt": Rule(0.5, lambda bits, reference_bits: np.sqrt(bits / reference_bits)),
    "raw": Rule(0.0, lambda bits, _: np.ones_like(bits)),
    "linear": Rule(0.45, lambda bits, _: 0.5 + 0.00005 * bits, lowest=0.0, highest=1.0),
    "hybrid": Rule(0.5, _hybrid_gain),
}
DEFAULT_RULE = "sqrt"


class Matcher:
    """How two templates of a layout are compared: at which shifts, and under which rule."""

    shifts_are_rolls = True  # A subclass with other `rotations` must say otherwise.

    def __init__(
        self,
        layout: Layout,
        *,
        score: str | None = None,
        max_shift: int | None = None,
        min_bits: int | None = None,
    ) -> None:
        self.layout = layout
        self.score = DEFAULT_RULE if score is None else str(score)
        if self.score not in RULES:
            raise InputError(f"score must be one of {', '.join(RULES)}, not {score!r}")
        self.rule = RULES[self.score]
        max_shift = layout.max_shift if max_shift is None else max_shift
        self.max_shift = whole_number("max_shift", max_shift, least=0)
        min_bits = layout.min_bits if min_bits is None else min_bits
        self.min_bits = whole_number("min_bits", min_bits, least=1)
        if self.min_bits > layout.bits:
            raise InputError(f"min_bits is {min_bits:,}, but the code has only {layout.bits:,}")

        # 0, -1, +1, ...: the order in which ties are broken. Past a full turn, shifts repeat.
        order = np.arange(min(2 * self.max_shift + 1, layout.columns), dtype=np.int32)
        self.shifts = np.where(order % 2, -(order + 1) // 2, order // 2)

        rotated_bytes = 2 * layout.row_bytes * len(self.shifts)
        self.batch_size = min(max(_BATCH_BYTES // rotated_bytes, 1), 256)  # Probes for one scan.

        # The rule as kernels take it. A NaN gain marks an overlap too small to score.
        self.constants = np.array([self.rule.pivot, self.rule.lowest, self.rule.highest], "f4")
        self.gains = self.rule.gain(np.arange(layout.bits + 1.0), layout.reference_bits)
        self.gains = self.gains.astype(np.float32)
        self.gains[: self.min_bits] = np.nan

    def __reduce__(self) -> tuple:
        make = partial(Matcher, score=self.score, max_shift=self.max_shift, min_bits=self.min_bits)
        return make, (self.layout,)

    def scores(self, disagreeing: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """Return float32 scores, NaN where there are too few bits.

        Kernels repeat these four operations, each rounded once, and so get the same bits.
        """
        pivot, lowest, highest = self.constants
        distance = disagreeing.astype(np.float32) / np.maximum(bits, 1).astype(np.float32)
        return np.clip(pivot - (pivot - distance) * self.gains[bits], lowest, highest)

    def gates(self, limits: np.ndarray) -> np.ndarray:
        """Return int32 `(slope, cut)` for each limit, with which kernels skip most scoring.

        Whatever scores at most the limit has `slope * bits - GATE_SCALE * disagreeing >= cut`.
        """
        # A hit has pivot * bits - disagreeing >= (pivot - limit) * bits / gain. The last factor
        # lies between two parallel lines, which makes the condition linear.
        rounding, rise, below, above = self.gate_parameters
        depth = self.rule.pivot - rounding - np.maximum(np.minimum(limits, 1e3), -1e3, dtype=float)
        slope = np.ceil((self.rule.pivot - depth * rise) * GATE_SCALE)
        cut = np.floor(np.minimum(depth * below, depth * above) * GATE_SCALE)
        cut[(slope > GATE_SCALE) | (limits >= min(self.rule.highest, 1e3))] = OPEN_GATE
        gates = np.empty((len(limits), 2), np.int32)
        gates[:, 0] = np.maximum(np.minimum(slope, GATE_SCALE), 0)
        gates[:, 1] = np.maximum(np.minimum(cut, 1 << 30), OPEN_GATE)
        return gates

    @cached_property
    def gate_parameters(self) -> tuple[float, float, float, float]:
        """A score's float32 error, then the slope and intercepts of lines around `bits / gain`."""
        bits = np.arange(self.min_bits, self.layout.bits + 1)
        reach = bits / self.gains[bits]
        rise = (reach[-1] - reach[0]) / max(len(bits) - 1, 1)
        offsets = reach - rise * bits
        return 1e-6 * max(1.0, float(self.gains[-1])), rise, offsets.min(), offsets.max()

    def rotations(self, probes: Templates) -> np.ndarray:
        """Return each probe at each shift: uint8 `(probes, shifts, code and mask, row_bytes)`."""
        layout, (rings, columns) = self.layout, self.layout.shape[:2]
        ring = layout.bits // rings
        starts = (-self.shifts % columns * (ring // columns)).tolist()
        planes = np.concatenate([probes.codes, probes.masks], axis=1).reshape(-1, layout.row_bytes)
        wrapped = np.tile(layout.unpack(planes).reshape(len(probes), 2, rings, ring), 2)
        rotations = np.zeros((len(probes), len(starts), 2, layout.row_bytes), np.uint8)
        if ring % 8:
            for number, start in enumerate(starts):
                turned = wrapped[..., start : start + ring].reshape(len(planes), layout.bits)
                rotations[:, number] = layout.pack(turned).reshape(len(probes), 2, -1)
            return rotations
        # Rings of whole bytes are packed only once for each place within a byte that they start at.
        phases = {bit: np.packbits(wrapped[..., bit:], axis=3) for bit in {s % 8 for s in starts}}
        by_ring = rotations[..., : layout.packed_bytes].reshape(*rotations.shape[:3], rings, -1)
        for number, start in enumerate(starts):
            by_ring[:, number] = phases[start % 8][..., start // 8 : (start + ring) // 8]
        return rotations
