"""What a search returns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, overload

import numpy as np

from gpusearch.labels import decode_labels
from gpusearch.scoring import Matcher
from gpusearch.search.outliers import CandidateTemplates, count_assumed_outliers
from gpusearch.search.risks import Risks, any_of
from gpusearch.search.undecided import Decision, estimate_overlaps, explain_undecided, make_decision
from gpusearch.templates import Templates


@dataclass(frozen=True, slots=True)
class Candidate:
    """An enrolled template at its best shift, where the probe is `numpy.roll(probe, shift)`."""

    id: str
    subject: str | None
    eye: str | None
    score: float  # Lower is closer. Under a norm, in standard deviations.
    distance: float  # The share of `bits` that disagree.
    bits: int  # Usable in both.
    shift: int
    is_match: bool
    # How often a stranger like the probe finds anything as close in a gallery of this size.
    false_match_chance: float = field(default=1.0, compare=False)


@dataclass(frozen=True, eq=False)
class BatchHits:
    """The ranked hits of a batch of probes, and what is needed to decide them on first access."""

    hits: np.ndarray
    labels: Templates  # One for each hit.
    judged_scores: np.ndarray  # By the rule, even if `hits` has normalised scores.
    risks: Risks
    candidate_templates: CandidateTemplates | None
    matcher: Matcher
    probes: Templates
    has_norm: bool

    def create_candidates(
        self, hit_indices: range, threshold: float, fpir: float | None
    ) -> tuple[Candidate, ...]:
        """`fpir` is None if `threshold` was given explicitly."""
        selection, columns = slice(hit_indices.start, hit_indices.stop), self.labels.columns
        labels = [
            decode_labels(columns[name][selection]) if name in columns else [""] * len(hit_indices)
            for name in ("ids", "subjects", "eyes")
        ]
        probabilities = self._false_match_probabilities[selection].tolist()
        candidates = []
        for hit, (probability, outlier_probability), id_, subject, eye in zip(
            self.hits[selection].tolist(), probabilities, *labels, strict=True
        ):
            _, _, score, disagreeing_bits, bits, shift = hit
            is_match = score <= threshold and outlier_probability <= (fpir or 1)
            probability = max(probability, outlier_probability)
            # At the threshold, rounding must not make the probability contradict the decision.
            if fpir and is_match != (probability <= fpir):
                probability = float(fpir) if is_match else math.nextafter(fpir, 1)
            measures = score, disagreeing_bits / bits, bits, shift
            candidates.append(
                Candidate(id_, subject or None, eye or None, *measures, is_match, probability)
            )
        return tuple(candidates)

    def explain_undecided(
        self, probe_index: int, threshold: float, fpir: float | None
    ) -> str | None:
        """Return why a typical mate of this probe would fail `threshold`, or None."""
        if self.has_norm:  # `threshold` is in standard deviations, so the rule's own is needed.
            threshold = self.risks.thresholds(fpir)[probe_index] if fpir else np.inf
        usable_counts = self.probes[probe_index].usable_bits()
        bit_count = estimate_overlaps(self.matcher.layout, usable_counts).item()
        spread_ratio = self.risks.spreads[probe_index] / self.risks.model.spread if fpir else 1
        return explain_undecided(self.matcher, float(threshold), bit_count, spread_ratio)

    @cached_property
    def _false_match_probabilities(self) -> np.ndarray:
        """Shape (hit count, 2): by the probe's impostor distribution, and by the template's own."""
        probe_indices, scores = self.hits["probe"], self.judged_scores
        if self.has_norm:  # A later candidate must not be less probable than an earlier one.
            by_probe = np.split(scores, np.flatnonzero(np.diff(probe_indices)) + 1)
            scores = np.concatenate([np.maximum.accumulate(part) for part in by_probe])
        probabilities = np.zeros((len(scores), 2))
        probabilities[:, 0] = self.risks.chances(probe_indices, scores)
        if self.candidate_templates:
            checker, hit_indices, templates = self.candidate_templates
            hits = self.hits.take(hit_indices)
            fmrs = checker.estimate_fmrs(templates, hits, self.risks.spreads.take(hits["probe"]))
            probabilities[hit_indices, 1] = any_of(count_assumed_outliers(self.risks.size), fmrs)
        return probabilities


@dataclass(frozen=True, eq=False)
class Ranking(Sequence[Candidate]):
    """One probe's candidates, closest first."""

    probe: str
    threshold: float  # A score of at most this is a match, unless the template is an outlier.
    compared: int  # Templates that the exact matcher saw.
    device: str
    _hit_indices: range = field(default=range(0), repr=False)
    _batch: BatchHits | None = field(default=None, repr=False)
    _probe_index: int = field(default=0, repr=False)
    _fpir: float | None = field(default=None, repr=False)  # If that set the threshold.

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        if self._batch is None or not self._hit_indices:
            return ()
        return self._batch.create_candidates(self._hit_indices, self.threshold, self._fpir)

    @property
    def matches(self) -> tuple[Candidate, ...]:
        return tuple(candidate for candidate in self if candidate.is_match)

    @cached_property
    def undecided_reason(self) -> str | None:
        """Why the probe's mate could not have matched. None if it could, or if there is a match."""
        if self._batch is None or self.matches:
            return None
        return self._batch.explain_undecided(self._probe_index, self.threshold, self._fpir)

    @property
    def decision(self) -> Decision:
        return make_decision(bool(self.matches), self.undecided_reason)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the results, not `_batch`, which holds the bits of probes and of the cohort."""
        results = {"candidates": self.candidates, "undecided_reason": self.undecided_reason}
        return vars(self) | results | {"_batch": None}

    @overload
    def __getitem__(self, rank: int) -> Candidate: ...
    @overload
    def __getitem__(self, rank: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, rank: int | slice) -> Candidate | Sequence[Candidate]:
        return self.candidates[rank]

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self.candidates)

    def __len__(self) -> int:
        return len(self._hit_indices)

    def __eq__(self, other: object) -> bool:
        """The same candidates, on whichever device."""
        return isinstance(other, Sequence) and self.candidates == tuple(other)


class Identification(list[Ranking]):
    """A ranking for each probe, in the probes' order, all from one generation of the gallery."""

    def __init__(
        self, *, device: str, score: str, generation: int, norm: str | None = None
    ) -> None:
        self.device, self.score, self.generation = device, score, generation
        self.norm = norm


def select_matches(ranking: Ranking) -> Ranking:
    """Return `ranking` without the candidates that do not match."""
    if len(ranking.matches) == len(ranking):
        return ranking
    selected = replace(ranking, _hit_indices=ranking._hit_indices[: len(ranking.matches)])
    # The matches need not be the leading hits, so the cached property is set, not computed again.
    vars(selected)["candidates"] = ranking.matches
    return selected


def narrowed(
    rankings: Sequence[Ranking], k: int | None, fpir: float, threshold: float | None
) -> list[Ranking]:
    """What an exact search without a norm would have found, from one with a larger `k`.

    The closest templates are the same at every error rate, so one scan can serve many callers.
    With `k=None`, the candidates within the threshold are left, for `select_matches`.
    """
    batch_thresholds: dict[BatchHits, list[float]] = {}

    def narrow_ranking(ranking: Ranking) -> Ranking:
        limit = ranking.threshold if threshold is None else float(np.float32(threshold))
        batch, hit_indices = ranking._batch, ranking._hit_indices
        if batch is None:
            return replace(ranking, threshold=limit)
        if threshold is None and ranking._fpir != fpir:
            if batch not in batch_thresholds:
                batch_thresholds[batch] = batch.risks.thresholds(fpir).tolist()
            limit = batch_thresholds[batch][ranking._probe_index]
        scores = batch.hits["score"][hit_indices.start : hit_indices.stop]
        count = np.count_nonzero(scores <= limit) if k is None else k
        decision_fpir = fpir if threshold is None else None
        return replace(
            ranking, threshold=limit, _hit_indices=hit_indices[:count], _fpir=decision_fpir
        )

    return [narrow_ranking(ranking) for ranking in rankings]
