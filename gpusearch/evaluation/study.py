"""An evaluation from start to finish."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real

import numpy as np

from gpusearch.errors import InputError, Rejection, whole_number
from gpusearch.evaluation import accuracy as accuracy_study
from gpusearch.evaluation import output, real_cut, sweep
from gpusearch.evaluation.accuracy.failures import exclude_probe_failures
from gpusearch.evaluation.results import EXACT, Census, Conditions, Evaluation, Method, Setting
from gpusearch.evaluation.stages import divide
from gpusearch.evaluation.truth import Truth, check_labelled, without_enrolled
from gpusearch.formats.failures import collect_failures, list_offered_ids
from gpusearch.gallery import Gallery, Snapshot
from gpusearch.indexes import Index, StoredIndex
from gpusearch.indexes.listed import ListedIndex
from gpusearch.reports import provenance
from gpusearch.search import Searcher
from gpusearch.search.indexing import Progress
from gpusearch.search.ranking import check_penetration, check_probes
from gpusearch.templates import Templates

log = logging.getLogger(__name__)


def evaluate(
    gallery: Gallery | str | os.PathLike[str],
    probes: Templates,
    indexes: Iterable[str | Index] = (),
    *,
    penetrations: Iterable[float] | None = None,
    max_bin_miss: float = 0.01,
    ranks: int = 10,
    out: str | os.PathLike[str] | None = None,
    failed: Iterable[Rejection] = (),
    failed_enrolments: Iterable[Rejection] | None = None,
    accuracy: bool = True,
    impostor_scores: int = accuracy_study.SAMPLED_PAIRS,
    seed: int = 0,
    device: str = "auto",
    score: str | None = None,
    max_shift: int | None = None,
    min_bits: int | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    cluster: str | None = None,
    progress: Progress = lambda share: None,
) -> Evaluation:
    """Measure the exact search, and each index at each of `penetrations`, on labelled probes.

    The CMC curve goes up to `ranks`. The report is written to the folder `out`, if one is given,
    and counts the inputs that `failed` to give a probe, with any that the probes' encoded files
    store, and the gallery's `failed_enrolments`.
    Without `accuracy`, the study of all pairs is skipped. Its score files hold `impostor_scores`
    at most, and `seed` draws those and the bootstrap. The other options are `Searcher`'s.
    """
    specs = list[str | Index]([indexes] if isinstance(indexes, str | Index) else indexes)
    asked = (
        []
        if penetrations is None
        else list(penetrations)
        if isinstance(penetrations, Iterable)
        else [penetrations]
    )
    ranks = whole_number("ranks", ranks, least=1)
    impostor_scores = whole_number("impostor_scores", impostor_scores, least=0)
    seed = whole_number("seed", seed, least=0)
    _check_options(specs, asked, max_bin_miss)
    if out is not None:
        output.check_folder(out)
    rejections = collect_failures(probes, failed)
    unenrolled = None
    if failed_enrolments is not None:
        if not accuracy:
            raise InputError(
                "failed_enrolments (--enroll-rejects) counts only in the accuracy study; "
                "leave it out, or accuracy=False (--no-accuracy)"
            )
        unenrolled = exclude_probe_failures(list(failed_enrolments), rejections)

    def work() -> Evaluation:
        snapshot = searcher.gallery.snapshot()
        truth, census = _admit(snapshot, probes, rejections)
        for spec in specs:
            if isinstance(spec, ListedIndex):
                spec.check_probe_ids(list_offered_ids(probes, rejections))
        ladders = [_ladder(spec, asked, len(snapshot)) for spec in specs]
        # The exact search and its cut; then, for each index, its build, its cut and its ladder;
        # then all pairs.
        stages = divide(progress, 2 + sum(2 + len(ladder) for ladder in ladders) + bool(accuracy))
        for spec in specs:  # First, so that one that cannot be built costs no wait.
            searcher.open_index(spec, progress=next(stages))

        study = _Study(searcher, truth, ranks, stages)
        exact = study.exact()
        measured = list(map(study.index, _names(specs), specs, ladders))
        judged = None
        if accuracy:
            log.info("Comparing all pairs.")
            judged = accuracy_study.measure(
                searcher,
                truth,
                ranks=min(ranks, len(snapshot)),
                failed_probes=census.failed,
                failed_enrolments=unenrolled,
                impostor_scores=impostor_scores,
                seed=seed,
                progress=next(stages),
            )
        truth.check_current(searcher.gallery.snapshot())
        conditions = _conditions(searcher, truth)
        return Evaluation(conditions, census, exact, measured, float(max_bin_miss), judged)

    with Searcher(
        gallery,
        device=device,
        score=score,
        max_shift=max_shift,
        min_bits=min_bits,
        threads=threads,
        memory_limit=memory_limit,
        cluster=cluster,
    ) as searcher:
        evaluation = searcher.with_fallback(work)
    progress(1)
    if out is not None:
        output.write(evaluation, out)
    return evaluation


@dataclasses.dataclass
class _Study:
    searcher: Searcher
    truth: Truth
    ranks: int
    stages: Iterator[Progress]

    def exact(self) -> Method:
        log.info("Measuring the exact search.")
        setting = self._setting(EXACT, None, None)
        cut = real_cut.cut_exact(self.searcher.refresh(), self.truth, next(self.stages))
        stored = 2.0 * self.searcher.gallery.layout.row_bytes
        return Method(EXACT, [setting], cut, stored, build_seconds=None, unindexed=0, parameters={})

    def index(self, name: str, spec: str | Index, ladder: Sequence[float]) -> Method:
        log.info("Measuring %s.", name)
        bound = self.searcher.open_index(spec)
        cut = real_cut.cut_index(bound, self.truth, next(self.stages))
        settings = [self._setting(name, spec, penetration) for penetration in ladder]
        built = bound.built
        if is_listed := isinstance(spec, ListedIndex):  # Its lists end; longer sizes add nothing.
            alike = itertools.groupby(settings, lambda setting: setting.penetration)
            settings = [next(group) for _, group in alike]
        is_stored = isinstance(built.index, StoredIndex)
        return Method(
            name,
            settings,
            cut,
            bytes_per_template=None if is_listed else float(built.nbytes / len(built.sequence)),
            build_seconds=None if is_listed else built.build_seconds,
            unindexed=len(bound.unindexed),
            parameters=dataclasses.asdict(built.index) if is_stored else {},  # type: ignore[call-overload]
            warnings=list(spec.warnings) if isinstance(spec, ListedIndex) else [],
        )

    def _setting(self, name: str, spec: str | Index | None, penetration: float | None) -> Setting:
        return sweep.measure(
            self.searcher,
            self.truth,
            name,
            spec,
            penetration,
            ranks=self.ranks,
            progress=next(self.stages),
        )


def _check_options(specs: list[str | Index], penetrations: list[float], bin_miss: float) -> None:
    for share in penetrations:
        check_penetration(share, has_index=bool(specs))
    if not (isinstance(bin_miss, Real) and 0 <= bin_miss <= 1):
        raise InputError(f"max_bin_miss is a share of the probes, from 0 to 1, not {bin_miss!r}")


def _admit(snapshot: Snapshot, probes: Templates, failed: list[Rejection]) -> tuple[Truth, Census]:
    check_probes(probes, snapshot.manifest.layout)
    if not len(probes):
        raise InputError("probes must be one or more Templates: see read_templates")
    check_labelled(probes)
    kept, enrolled = without_enrolled(snapshot, probes)
    if enrolled:
        counts = f"{len(enrolled):,} of {len(probes):,}"
        log.warning("Left out %s probes as already enrolled, such as %s.", counts, enrolled[0])
    truth = Truth(snapshot, kept)
    return truth, Census(
        mated=len(truth.mated),
        subjects=len(np.unique(truth.subjects(truth.mated))),
        strangers=len(kept) - len(truth.mated),
        timed=min(len(kept), sweep.TIMED_PROBES),
        enrolled=enrolled,
        failed=failed,
    )


def _ladder(spec: str | Index, asked: list[float], gallery_size: int) -> list[float]:
    whole_lists = [1.0] if isinstance(spec, ListedIndex) else []
    ladder = list(map(float, asked)) or sweep.default_penetrations(gallery_size) + whole_lists
    return sweep.distinct_penetrations(ladder, gallery_size)


def _names(specs: list[str | Index]) -> list[str]:
    """Number the repeats: two instances of one class have the same name."""
    plain = [EXACT, *(spec if isinstance(spec, str) else str(spec.name) for spec in specs)]
    repeats = (plain[:place].count(name) for place, name in enumerate(plain))
    return [f"{name} ({n + 1})" if n else name for name, n in zip(plain, repeats, strict=True)][1:]


def _conditions(searcher: Searcher, truth: Truth) -> Conditions:
    snapshot, matcher, layout = truth.snapshot, searcher.matcher, searcher.matcher.layout
    return Conditions(
        gallery=snapshot.folder.resolve().name,
        templates=len(snapshot),
        real_templates=int(np.count_nonzero(truth.is_real)),
        encoder=layout.encoder,
        shape=layout.shape,
        synthetic=layout.is_synthetic,
        score=matcher.score,
        max_shift=matcher.max_shift,
        min_bits=matcher.min_bits,
        device=searcher.device,
        threads=searcher.threads,
        platform=provenance.system(),
        versions=provenance.versions(),
        finished=provenance.now(),
    )
