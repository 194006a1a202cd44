"""One-to-one decisions: two samples, or a probe and what is enrolled under an id or a subject."""

from typing import Any

import numpy as np

from gpusearch.answers import comparison_record
from gpusearch.errors import InputError
from gpusearch.gallery import Snapshot
from gpusearch.labels import encode_labels
from gpusearch.search import Searcher
from gpusearch.search.comparison import Verifier
from gpusearch.search.decisions import DEFAULT_FMR
from gpusearch.service.limits import MOST_TEMPLATES
from gpusearch.service.refusals import Refusal
from gpusearch.service.schemas import Verify
from gpusearch.templates import Templates


def verify(searcher: Searcher, samples: Templates, body: Verify) -> dict[str, Any]:
    claims = [claim for claim in (body.against_id, body.against_subject) if claim is not None]
    if len(samples) + len(claims) != 2:
        raise InputError("give two samples, or one with either against_id or against_subject")
    return searcher.with_fallback(lambda: _verify_samples(searcher, samples, body))


def _verify_samples(searcher: Searcher, samples: Templates, body: Verify) -> dict[str, Any]:
    probe, others, generation = samples[0], samples[1:], None
    # Two samples need not be like the gallery's templates, so they get the encoder's prior.
    verifier = Verifier(searcher.matcher)
    if not len(others):
        snapshot = searcher.gallery.snapshot()
        others, generation = _claimed(snapshot, probe, body), snapshot.manifest.generation
        if body.threshold is None:
            verifier = Verifier.from_searcher(searcher)
    # Each of a subject's templates is another chance for a stranger, so they share the rate.
    fmr = (body.fmr or DEFAULT_FMR) / len(others)
    results = verifier.compare_templates(probe, others, fmr, body.threshold)
    order = [(not result.is_match, not result.comparable, result.score or 0) for result in results]
    best = order.index(min(order))
    record = comparison_record(probe.ids[0], others.ids[best], results[best])
    return record | {"compared": len(others), "generation": generation}


def _claimed(snapshot: Snapshot, probe: Templates, body: Verify) -> Templates:
    columns = "codes", "masks", "ids", "eyes"
    if body.against_id is not None:
        if (rows := snapshot.find(encode_labels("ids", [body.against_id])))[0] < 0:
            raise Refusal(404, f"{body.against_id}: no such id is enrolled")
        return snapshot.take(rows, columns)
    subject = body.against_subject
    if not subject or not len(rows := _rows_of(snapshot, subject)):
        raise Refusal(404, f"{subject}: no such subject is enrolled")
    if len(rows) > MOST_TEMPLATES:
        raise InputError(f"{subject} has {len(rows):,} templates, too many; give against_id")
    own, (eye,) = snapshot.take(rows, columns), probe.eyes
    if eye and not len(own := own[np.isin(own.eyes, [eye, ""])]):
        raise Refusal(404, f"{subject}: only the other eye is enrolled")
    return own


def _rows_of(snapshot: Snapshot, subject: str) -> np.ndarray:
    (label,), found = encode_labels("subjects", [subject]), [np.empty(0, np.int64)]
    for shard, offset in zip(snapshot.shards, snapshot.offsets, strict=False):
        subjects = shard.templates(("ids", "subjects")).column("subjects")
        found.append(np.flatnonzero(subjects == label) + offset)
    rows = np.concatenate(found)
    return rows[snapshot.is_live(rows)]
