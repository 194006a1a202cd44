"""Identifying people: from probes, through leaders and thresholds, to candidates."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpusearch.errors import whole_number
from gpusearch.fusion import names
from gpusearch.search import Searcher
from gpusearch.search.decisions import DEFAULT_FPIR, check_decision
from gpusearch.search.indexing import Progress
from gpusearch.search.ranking import check_probes
from gpusearch.search.resident import LABELS, Resident
from gpusearch.search.searcher import DEFAULT_K
from gpusearch.search.undecided import compute_mated_scores, estimate_overlaps
from gpusearch.subjects.person import Person
from gpusearch.subjects.ranking import Leaders, search
from gpusearch.subjects.results import (
    EyeScore,
    SubjectCandidate,
    SubjectIdentification,
    SubjectRanking,
)
from gpusearch.subjects.roster import Roster
from gpusearch.subjects.rule import SubjectRule, subject_rule
from gpusearch.subjects.thresholds import Thresholds, stranger_shares
from gpusearch.templates import Templates

_NO_USABLE_PROBE = "no probe has min_bits usable bits and an eye label that the gallery contains"


def identify_subjects(
    searcher: Searcher,
    probes: Templates,
    *,
    fusion: names.Named = "mean",
    k: int | None = DEFAULT_K,
    fpir: float | None = None,
    threshold: float | None = None,
    progress: Progress = lambda share: None,
) -> SubjectIdentification:
    """Return each person's `k` closest subjects or, with `k=None`, all that match.

    Probes with the same subject are one person. `fusion` is "mean", "min", "max", "weighted:L,R",
    a trained rule's file or a `Fusion`. A `threshold` is on the fused score. By default it is set
    so that a stranger gets any match with probability `fpir`, 0.001 unless given.
    """
    check_decision("fpir", fpir, threshold, searcher.named_score)
    k = None if k is None else whole_number("k", k, least=1)
    check_probes(probes, searcher.gallery.layout)
    rule = subject_rule(names.rule(fusion), searcher.matcher)
    people = Roster.of_templates(probes)

    def work() -> SubjectIdentification:
        resident = searcher.refresh()
        snapshot, matcher = resident.snapshot, resident.matcher
        found = SubjectIdentification(
            device=resident.fleet.name,
            score=matcher.score,
            fusion=rule.fusion.name,
            generation=snapshot.manifest.generation,
            subjects=len(Roster.of_gallery(snapshot)),
            templates=len(snapshot),
        )
        persons = (Person(resident, probes[r], people.eyes[r]) for r in people.in_order())
        for batch in _batches(persons, matcher.batch_size):
            usable = [person for person in batch if len(person.eyes)]
            ranked = dict(_rank(resident, usable, rule, k, fpir or DEFAULT_FPIR, threshold))
            reason = _NO_USABLE_PROBE if len(snapshot) else None
            found += [ranked.get(one, SubjectRanking(one.name, (), reason)) for one in batch]
            progress(len(found) / len(people))
        return found

    return searcher.with_fallback(work)


def _batches(persons: Iterable[Person], size: int) -> Iterator[list[Person]]:
    """Whole persons, with `size` templates at most unless one person has more."""
    batch, count = list[Person](), 0
    for person in persons:
        if batch and count + len(person.eyes) > size:
            yield batch
            batch, count = [], 0
        batch.append(person)
        count += len(person.eyes)
    if batch:
        yield batch


def _rank(
    resident: Resident,
    persons: list[Person],
    rule: SubjectRule,
    k: int | None,
    fpir: float,
    given: float | None,
) -> Iterator[tuple[Person, SubjectRanking]]:
    if not persons:
        return
    templates, matcher = Templates.concatenate([p.templates for p in persons]), resident.matcher
    queries = [resident.fleet.query(matcher, b) for b in templates.batches(matcher.batch_size)]
    deciders: list[Thresholds | _Given]
    if given is None:
        ends = np.cumsum([len(person.eyes) for person in persons])
        shares = np.split(np.vstack([stranger_shares(resident, q) for q in queries]), ends[:-1])
        deciders = [Thresholds(p, rule, own, fpir) for p, own in zip(persons, shares, strict=True)]
    else:
        deciders = [_Given(given)] * len(persons)
    leaders = [
        Leaders(person, rule, k, np.inf if k else decider.highest)
        for person, decider in zip(persons, deciders, strict=True)
    ]
    search(leaders, queries)
    for one, decider in zip(leaders, deciders, strict=True):
        candidates = _candidates(one, decider) if len(one.subjects) else []
        ranking = SubjectRanking(one.person.name, (c for c in candidates if k or c.is_match))
        if not ranking.matches:
            ranking.undecided_reason = _explain_undecided(one.person, rule, decider.highest)
        yield one.person, ranking


def _explain_undecided(person: Person, rule: SubjectRule, max_threshold: float) -> str | None:
    """Return why typical mates of these probes would fail `max_threshold`, or None."""
    matcher = person.resident.matcher
    bit_counts = estimate_overlaps(matcher.layout, person.templates.usable_bits())
    eye_scores = np.full((1, 3), np.nan)
    mated_scores = compute_mated_scores(matcher, np.maximum(bit_counts, matcher.min_bits))
    np.fmin.at(eye_scores[0], person.eyes, mated_scores)
    (fused_score,) = rule.fuse(eye_scores)
    if fused_score <= max_threshold:
        return None
    return (
        f"typical mates would score {fused_score:.4f}, above the threshold {max_threshold:.4f}: "
        "the probes have too little iris texture or too few usable bits for this threshold"
    )


class _Given:
    """In the place of `Thresholds`: the same for all."""

    def __init__(self, threshold: float) -> None:
        self.highest = float(np.float32(threshold))

    def of(self, subjects: np.ndarray, hits: np.ndarray) -> np.ndarray:
        return np.full(len(subjects), self.highest)


def _candidates(leaders: Leaders, decider: Thresholds | _Given) -> list[SubjectCandidate]:
    hits = leaders.person.closest_pairs(leaders.subjects)
    is_there = hits["bits"] > 0
    thresholds = decider.of(leaders.subjects, hits)
    labels = leaders.person.resident.snapshot.take(hits["row"][is_there], LABELS)
    eyes, subjects = np.full(hits.shape, None), np.full(len(hits), None)
    eyes[is_there] = [
        EyeScore(name, eye or None, score, disagreeing / bits, bits, shift)
        for name, eye, (_, _, score, disagreeing, bits, shift) in zip(
            labels.ids, labels.eyes, hits[is_there].tolist(), strict=True
        )
    ]
    subjects[is_there.nonzero()[0]] = [subject or None for subject in labels.subjects]
    return list(
        map(SubjectCandidate, subjects, leaders.scores.tolist(), thresholds.tolist(), *eyes.T)
    )
