"""A scale experiment from its options to its report."""

import math
import os
from collections.abc import Iterable
from numbers import Real

from gpusearch.errors import InputError, Rejection, whole_number
from gpusearch.formats.failures import collect_failures
from gpusearch.gallery import Gallery
from gpusearch.memory import parse_size
from gpusearch.outputs import is_within
from gpusearch.parallel import core_count
from gpusearch.reports import provenance
from gpusearch.scaling import machine, output, plan, running
from gpusearch.scaling.conclusion import conclude
from gpusearch.scaling.journal import Journal
from gpusearch.scaling.plan import Grid, Method
from gpusearch.scaling.results import Scaling
from gpusearch.scaling.sources import Enrolled, Source, Synthetic
from gpusearch.scoring import Matcher
from gpusearch.search.decisions import DEFAULT_FPIR, check_decision
from gpusearch.search.ranking import check_penetration
from gpusearch.search.searcher import DEFAULT_PENETRATION
from gpusearch.templates import Templates


def scale(
    out: str | os.PathLike[str],
    *,
    gallery: Gallery | str | os.PathLike[str] | None = None,
    probes: Templates | None = None,
    sizes: Iterable[int] | None = None,
    devices: Iterable[str] | None = None,
    indexes: Iterable[str] = (),
    penetrations: Iterable[float] | None = None,
    batches: Iterable[int] | None = None,
    max_shifts: Iterable[int] | None = None,
    layout: str | None = None,
    seed: int | None = None,
    mates: int | None = None,
    fpir: float = DEFAULT_FPIR,
    seconds: float = 10,
    score: str | None = None,
    min_bits: int | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    cluster: str | None = None,
    keep: bool = False,
    failed: Iterable[Rejection] = (),
) -> Scaling:
    """Measure every combination of the plural options, and write a report to the folder `out`.

    The templates are nested subsets of `gallery`, searched with labelled `probes`; or else a
    synthetic population of `layout` and `seed`, with so many `mates` and as many strangers, whose
    gallery is left in `out` if you `keep` it. Each timing lasts about `seconds`. Trials that `out`
    already holds are not run again. The report counts the inputs that `failed` to give a probe.
    On a `cluster`, every node must see `out` and `gallery` at the same paths.
    """
    journal = Journal(out)
    check_decision("fpir", fpir, None, score)
    if not (isinstance(seconds, Real) and 0 < seconds < math.inf):
        raise InputError(f"seconds must be a number above 0, not {seconds!r}")
    names, shares = (
        plan.index_names(indexes),
        plan.several(() if penetrations is None else penetrations),
    )
    for share in shares:
        check_penetration(share, has_index=bool(names))
    if keep and gallery is not None:
        raise InputError("--keep is for the synthetic gallery; your own is never removed")
    source = _source(journal, gallery, probes, layout, seed, mates)
    matcher = Matcher(source.probes.layout, score=score, min_bits=min_bits)
    if threads is not None or cluster is None:
        threads = whole_number("threads", core_count() if threads is None else threads, least=1)
    limit = None if memory_limit is None else parse_size("memory_limit", memory_limit)
    method = Method(
        matcher.score, matcher.min_bits, float(fpir), threads, float(seconds), limit, cluster
    )
    shifts = matcher.max_shift if max_shifts is None else max_shifts
    grid = Grid(
        plan.rising("size", source.default_sizes if sizes is None else sizes, least=1),
        tuple(map(str, plan.several(devices or "auto"))),
        names,
        tuple(sorted(map(float, shares))) or (DEFAULT_PENETRATION,) * bool(names),
        plan.rising("batch", (1, 32) if batches is None else batches, least=1),
        plan.rising("max_shift", shifts, least=0),
    )

    setup = {"hardware": machine.hardware(), "versions": provenance.versions()}
    conditions = source.identity | vars(method) | setup
    journal.check(conditions)
    journal.check_room(running.disk_needed(journal, source, grid))
    with journal.writing(conditions):
        grid, records = running.run(journal, source, grid, method)
        failure_count = len(list(failed) if probes is None else collect_failures(probes, failed))
        scaling = conclude(journal, source, grid, method, records, failure_count)
        output.write(scaling, journal.out)
        if not (keep or scaling.failures):
            journal.drop_gallery()
    return scaling


def _source(
    journal: Journal,
    gallery: Gallery | str | os.PathLike[str] | None,
    probes: Templates | None,
    layout: str | None,
    seed: int | None,
    mates: int | None,
) -> Source:
    if gallery is None and probes is None:
        count = whole_number("mates", 1000 if mates is None else mates, least=1)
        return Synthetic(journal.gallery, layout or "short", seed or 0, count)
    if gallery is None or probes is None:
        raise InputError("give a gallery and its labelled probes, or neither for synthetic eyes")
    if (layout, seed, mates) != (None, None, None):
        raise InputError("--layout, --seed and --mates are for synthetic eyes, not for a gallery")
    source = Enrolled(gallery, probes)
    if is_within(source.path, journal.out):
        raise InputError(f"{source.path} must stay as it is; name a folder apart from it for --out")
    return source
