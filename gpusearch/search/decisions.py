"""Thresholds: from an error rate that the user can accept to a score under the user's rule."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from numbers import Real
from weakref import WeakKeyDictionary

import numpy as np
from xxhash import xxh3_128

from gpusearch.backends.contract import Span
from gpusearch.errors import InputError
from gpusearch.fleet import Fleet, Query
from gpusearch.fleet.pieces import Block
from gpusearch.fleet.source import BITS
from gpusearch.gallery import Snapshot
from gpusearch.scoring import RULES, Matcher
from gpusearch.search import fitting, stored_model
from gpusearch.search.coarseness import correlation_areas
from gpusearch.search.cohort import cohort_rows
from gpusearch.search.impostors import ImpostorModel
from gpusearch.search.outliers import TemplateChecker
from gpusearch.search.overlaps import Conversion, summarise_overlaps
from gpusearch.search.priors import get_prior
from gpusearch.search.risks import Doubts, Risks, any_of
from gpusearch.templates import Templates

DEFAULT_FPIR = 1e-3
DEFAULT_FMR = 1e-6

# Each searcher's last fit, with a digest of its cohort. Most commits leave that as it was.
_fits = WeakKeyDictionary[Matcher, tuple[bytes, fitting.Fit]]()


def check_decision(
    rate_name: str, rate: float | None, threshold: float | None, score: str | None
) -> None:
    """Refuse a request that does not say clearly what a match is."""
    if rate is not None and not (isinstance(rate, Real) and 0 < rate < 1):
        raise InputError(f"{rate_name} must be a probability between 0 and 1, not {rate!r}")
    if threshold is None:
        return
    if rate is not None:
        raise InputError(f"give either {rate_name} or threshold, not both")
    if not isinstance(threshold, Real) or not abs(float(threshold)) < 1e30:
        raise InputError(f"threshold must be a finite number, not {threshold!r}")
    if score is None:
        raise InputError(
            f"a threshold of {threshold} means something else under each rule; "
            f"name the rule too, with --score {' or '.join(RULES)} (in Python, score=)"
        )


def reject_searcher_options(**options: object) -> None:
    """Raise InputError if any of `options`, which an open `searcher` has fixed, is not None."""
    if names := [name for name, value in options.items() if value is not None]:
        raise InputError(
            f"{', '.join(names)} cannot be given with searcher, which has its own options; "
            "pass them to Searcher instead"
        )


def picks_of(
    snapshot: Snapshot, everything: Sequence[Span], rows: np.ndarray
) -> list[tuple[Block, np.ndarray]]:
    """Rising rows as a fleet takes them, given the span of each shard."""
    return [(everything[index].block, within) for index, _, within in snapshot.by_shard(rows)]


def scores_of(table: np.ndarray) -> np.ndarray:
    """The scores of a table of hits, with infinity for pairs that are not comparable."""
    return np.where(table["bits"] > 0, table["score"], np.float32("inf"))


class Calibration:
    """The impostor model of one generation of a gallery, and the cohort that it came from.

    `model` is the gallery's stored one if that holds, and otherwise that of the cohort's `fit`.
    Every search of the generation shares it, so it is read-only: see `replace_model`.
    """

    def __init__(
        self, snapshot: Snapshot, matcher: Matcher, fleet: Fleet, everything: Sequence[Span]
    ) -> None:
        self.snapshot, self.matcher, self.fleet = snapshot, matcher, fleet
        self._everything = everything
        layout, min_bits = matcher.layout, matcher.min_bits
        self.normalised = Matcher(layout, max_shift=matcher.max_shift, min_bits=min_bits)
        self.normalised.batch_size = matcher.batch_size  # A memory limit may have lowered it.
        # Through the fleet, since whoever reads one row must verify its whole shard.
        bits = fleet.read(picks_of(snapshot, everything, rows := cohort_rows(snapshot)))
        labels = snapshot.take(rows, ("subjects", "eyes"))
        cohort = Templates(layout, {**bits.columns, **labels.columns})
        self._span = Span(fleet.keep(cohort), 0, len(cohort))
        self._areas = correlation_areas(cohort)
        self.fit = self._fitted(cohort)
        self.cohort, self.distinct, cohort_model = cohort, self.fit.distinct, self.fit.model
        stored = stored_model.load(snapshot, matcher, cohort_model) if cohort_model.pairs else None
        self._checker = TemplateChecker(
            stored or cohort_model, self.normalised, cohort[self.distinct]
        )

    @property
    def checker(self) -> TemplateChecker:
        return self._checker

    @property
    def model(self) -> ImpostorModel:
        return self._checker.model

    @cached_property
    def median_area(self) -> float:
        """The cohort's median correlation area. A prior's `area` may be much lower."""
        return float(np.median(self._areas))

    def replace_model(self, model: ImpostorModel) -> "Calibration":
        """Return a copy that decides by `model`."""
        calibration = copy(self)
        calibration._checker = replace(self._checker, model=model)
        return calibration

    def read_templates(self, rows: np.ndarray) -> Templates:
        """Copy the codes and masks of one or more `rows`, in the order given."""
        if self.fleet.is_local_and_unlimited:
            return self.snapshot.take(rows, BITS)  # The same, in half the time.
        sorted_rows = np.unique(rows)
        templates = self.fleet.read(picks_of(self.snapshot, self._everything, sorted_rows))
        return templates[sorted_rows.searchsorted(rows)]

    def table(self, templates: Templates, matcher: Matcher) -> np.ndarray:
        """Hits of some templates on the cohort."""
        batches = templates.batches(matcher.batch_size)
        return np.concatenate([self.hits(self.fleet.query(matcher, part)) for part in batches])

    def hits(self, query: Query) -> np.ndarray:
        return query.table(self._span)

    def submit_hits(self, query: Query) -> Callable[[], np.ndarray]:
        """Start `hits` on a GPU, while the caller works on."""
        return query.submit_table(self._span)

    def thresholds(self, query: Query, fpir: float) -> np.ndarray:
        """For each probe, the score at which a stranger like it gets any match with `fpir`."""
        return self.risks(query.probes, self.hits(query)).thresholds(fpir)

    def risks(self, probes: Templates, table: np.ndarray) -> Risks:
        """What probes risk, given their hits on the cohort."""
        model, size, mixture, doubts = self.model, len(self.snapshot), None, None
        if self.matcher.score == "sqrt":
            scores = scores_of(table)
        else:
            bits = table["bits"].copy()
            scores = np.fmin(self.normalised.scores(table["disagreeing"], bits), np.inf)
            mixture = self._mixture(bits)
        spreads = model.spreads(correlation_areas(probes), self.ordered(scores))
        # The prior knows nothing of coarse templates in the gallery. Each is judged by itself.
        if not model.pairs and (is_coarse := self._areas > model.area).any():
            rates = model.rates(scores[:, is_coarse], model.spreads(self._areas[is_coarse]))
            doubts = Doubts(scores_of(table[:, is_coarse]), any_of(size, rates))
        return Risks(model, size, spreads, mixture, doubts)

    def ordered(self, scores: np.ndarray) -> np.ndarray:
        """From each probe's scores on the cohort, those on its distinct eyes, rising."""
        if len(self.distinct) == scores.shape[1]:
            return np.sort(scores, axis=1)
        return np.sort(scores.take(self.distinct, axis=1), axis=1)

    def typical(self, model: ImpostorModel) -> Risks:
        """What a probe risks that is no coarser than most, and has the median of usable bits."""
        mixture = None
        if self.matcher.score != "sqrt":
            median = int(self.cohort.usable_bits().argsort()[len(self.cohort) // 2])
            mixture = self._mixture(self.table(self.cohort[median], self.matcher)["bits"])
        return Risks(model, len(self.snapshot), np.array([model.spread]), mixture)

    def _fitted(self, cohort: Templates) -> fitting.Fit:
        matcher, layout, digest = self.matcher, self.matcher.layout, xxh3_128()
        for array in cohort.codes, cohort.masks, fitting.first_of_label(cohort):
            digest.update(array.data)
        if (known := _fits.get(matcher)) and known[0] == digest.digest():
            return known[1]
        best = self.table(cohort, self.normalised)
        unshifted = self.table(cohort, Matcher(layout, max_shift=0, min_bits=matcher.min_bits))
        scores = scores_of(best), scores_of(unshifted)
        fit = fitting.fit(get_prior(matcher), cohort, self._areas, scores)
        _fits[matcher] = digest.digest(), fit
        return fit

    def _mixture(self, bits: np.ndarray) -> tuple[Conversion, np.ndarray]:
        overlaps, weights = summarise_overlaps(bits, self.matcher.min_bits)
        return Conversion.at(self.matcher, overlaps), weights
