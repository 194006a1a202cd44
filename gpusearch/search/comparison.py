"""One-to-one verification."""

from dataclasses import dataclass, field

import numpy as np

from gpusearch.backends import reference
from gpusearch.errors import InputError
from gpusearch.scoring import Matcher
from gpusearch.search.coarseness import correlation_areas
from gpusearch.search.decisions import (
    DEFAULT_FMR,
    Calibration,
    check_decision,
    reject_searcher_options,
)
from gpusearch.search.overlaps import Conversion
from gpusearch.search.priors import get_prior
from gpusearch.search.ranking import check_probes
from gpusearch.search.searcher import Searcher
from gpusearch.search.undecided import Decision, explain_undecided, make_decision
from gpusearch.templates import Templates, check_templates


@dataclass(frozen=True)
class Comparison:
    """Two templates at their best shift. With too little overlap, every number is None."""

    score: float | None = None
    distance: float | None = None
    bits: int | None = None
    shift: int | None = None
    threshold: float | None = None
    is_match: bool = False
    device: str = "cpu"
    # Why a typical mated pair could not have matched. None if it could, or if this pair matches.
    undecided_reason: str | None = field(default=None, compare=False)

    @property
    def comparable(self) -> bool:
        return self.score is not None

    @property
    def decision(self) -> Decision:
        return make_decision(self.is_match, self.undecided_reason)


class Verifier:
    """Thresholds for single pairs: by the gallery's `calibration`, or else by the encoder's prior.

    A pair is judged by the wider impostor spread of its two templates.
    """

    def __init__(self, matcher: Matcher, calibration: Calibration | None = None) -> None:
        self._matcher = matcher
        self._calibration = calibration if calibration and calibration.model.pairs else None
        self._model = self._calibration.model if self._calibration else get_prior(matcher)

    @classmethod
    def from_searcher(cls, searcher: Searcher) -> "Verifier":
        """Use the latest generation of the gallery. Call it within `searcher.with_fallback`."""
        resident = searcher.refresh()
        return cls(searcher.matcher, resident.calibration if len(resident.snapshot) else None)

    @property
    def uses_gallery(self) -> bool:
        return self._calibration is not None

    def measure_probe_spreads(self, probes: Templates) -> np.ndarray:
        """Return each probe's impostor spread, which is a lower bound for any pair with it."""
        if self._calibration is None:
            return self._model.spreads(correlation_areas(probes))
        return self._calibration.risks(
            probes, self._calibration.table(probes, self._matcher)
        ).spreads

    def measure_pair_spreads(
        self, probe_spreads: np.ndarray, templates: Templates, hits: np.ndarray
    ) -> np.ndarray:
        """Return the impostor spread of each of `hits`, which lies on its one of `templates`."""
        spreads = np.maximum(probe_spreads, self._model.spreads(correlation_areas(templates)))
        if self._calibration is None:
            return spreads
        return np.maximum(spreads, self._calibration.checker.measure_spreads(templates, hits))

    def compute_thresholds(self, spreads: np.ndarray, hits: np.ndarray, fmr: float) -> np.ndarray:
        """Return the float32 threshold of each of the comparable `hits`, under the rule."""
        conversion = Conversion.at(self._matcher, hits["bits"].astype(float))
        return conversion.from_sqrt(self._model.thresholds(fmr, spreads)).astype(np.float32)

    def compare_templates(
        self, probe: Templates, templates: Templates, fmr: float | None, threshold: float | None
    ) -> list[Comparison]:
        """Compare one probe with each of `templates`, at `threshold` if given, or else at `fmr`."""
        hits = reference.match(self._matcher, probe, templates)
        is_comparable = hits["bits"] > 0
        thresholds = np.full(len(hits), threshold or 0, np.float32)
        spreads = np.full(len(hits), self._model.spread)
        if threshold is None and is_comparable.any():
            comparable_hits = hits[is_comparable]
            spreads[is_comparable] = self.measure_pair_spreads(
                self.measure_probe_spreads(probe), templates[is_comparable], comparable_hits
            )
            thresholds[is_comparable] = self.compute_thresholds(
                spreads[is_comparable], comparable_hits, float(fmr or DEFAULT_FMR)
            )
        return list(map(self._make_comparison, hits, thresholds.tolist(), spreads.tolist()))

    def _make_comparison(self, hit: np.void, threshold: float, spread: float) -> Comparison:
        _, _, score, disagreeing_count, bit_count, shift = hit.item()
        is_match, reason = score <= threshold, None
        if not is_match:
            spread_ratio = spread / self._model.spread
            reason = explain_undecided(self._matcher, threshold, bit_count, spread_ratio)
        if not bit_count:
            return Comparison(undecided_reason=reason)
        distance = disagreeing_count / bit_count
        return Comparison(
            score, distance, bit_count, shift, threshold, is_match, undecided_reason=reason
        )


def compare(
    a: Templates,
    b: Templates,
    *,
    score: str | None = None,
    max_shift: int | None = None,
    min_bits: int | None = None,
    fmr: float | None = None,
    threshold: float | None = None,
    searcher: Searcher | None = None,
) -> Comparison:
    """Compare the probe `a`, which is shifted, with `b`. Options are those of `Searcher`.

    Without a `threshold`, an impostor model gives one for the false match rate `fmr`, by default
    1e-6. That is the model of `searcher`'s gallery, with the searcher's options, if one is given,
    and otherwise the encoder's prior.
    """
    if searcher is not None:
        if not isinstance(searcher, Searcher):
            raise InputError(f"searcher must be a gpusearch.Searcher, got {searcher!r}")
        reject_searcher_options(score=score, max_shift=max_shift, min_bits=min_bits)
    check_decision("fmr", fmr, threshold, searcher.named_score if searcher else score)
    for side in map(check_templates, (a, b)):
        if len(side) != 1:
            raise InputError(f"{side.name}: a comparison takes one template a side; try identify")
    check_probes(a, b.layout)
    if searcher is None:
        matcher = Matcher(b.layout, score=score, max_shift=max_shift, min_bits=min_bits)
        return Verifier(matcher).compare_templates(a, b, fmr, threshold)[0]
    check_probes(b, searcher.gallery.layout)
    return searcher.with_fallback(
        lambda: Verifier.from_searcher(searcher).compare_templates(a, b, fmr, threshold)[0]
    )
