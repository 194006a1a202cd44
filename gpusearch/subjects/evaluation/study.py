"""An evaluation by subject, from start to finish."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

import gpusearch
from gpusearch import fusion
from gpusearch.errors import InputError, Rejection
from gpusearch.evaluation.metrics import error_rate
from gpusearch.evaluation.truth import check_labelled, without_enrolled
from gpusearch.formats.failures import collect_failures
from gpusearch.gallery import Gallery
from gpusearch.reports import provenance
from gpusearch.search import Searcher
from gpusearch.search.indexing import Progress
from gpusearch.search.ranking import check_probes
from gpusearch.subjects.evaluation import output
from gpusearch.subjects.evaluation.pairs import Pairs, score_pairs
from gpusearch.subjects.evaluation.results import EYES, RuleResult, SubjectEvaluation, model_file
from gpusearch.subjects.roster import UNLABELLED
from gpusearch.subjects.rule import SubjectRule, conditions
from gpusearch.templates import Templates

_FMRS = 1e-1, 1e-2, 1e-3, 1e-4, 1e-5
_MOST_TRAINING_PAIRS = 100_000  # Of impostors, and a fiftieth as many of mates.

_Trainer = Callable[[np.ndarray, np.ndarray], fusion.Fusion]


def evaluate_subjects(
    gallery: Gallery | str | os.PathLike[str],
    probes: Templates,
    *,
    out: str | os.PathLike[str] | None = None,
    failed: Iterable[Rejection] = (),
    device: str = "auto",
    score: str | None = None,
    max_shift: int | None = None,
    min_bits: int | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    cluster: str | None = None,
    progress: Progress = lambda share: None,
) -> SubjectEvaluation:
    """Compare each eye alone and every fusion rule, on subjects that a rule was not trained on.

    The report and the trained rules are written to the folder `out`, if one is given. It counts the
    inputs that `failed` to give a probe. The other options are `Searcher`'s.
    """
    if out is not None:
        output.check_folder(out)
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
        check_probes(probes, searcher.gallery.layout)
        if not len(probes):
            raise InputError("probes must be one or more Templates: see read_templates")
        check_labelled(probes)

        def work() -> tuple[Pairs, list[Rejection], int]:
            resident = searcher.refresh()
            others, enrolled = without_enrolled(resident.snapshot, probes)
            pairs = score_pairs(resident, others, lambda share: progress(share / 2))
            return pairs, enrolled, len(resident.snapshot)

        pairs, enrolled, size = searcher.with_fallback(work)
        described = _conditions(searcher, size)

    impostors = np.count_nonzero(~pairs.is_genuine)
    if not (fmrs := [fmr for fmr in _FMRS if fmr * impostors >= 1][-3:]):
        raise InputError(
            f"{impostors} impostor pairs can show no rate; give probes of more subjects"
        )
    rules = _untrained(pairs, fmrs)
    trainers: dict[str, _Trainer] = {"weighted": _weighted}
    for name in fusion.TRAINED:
        trainers[name] = partial(fusion.train, name, conditions=conditions(searcher.matcher))
    models, obstacle = {}, None
    for done, (name, trainer) in enumerate(trainers.items(), 1):
        try:
            rules[name], model = _cross_validate(name, trainer, pairs, fmrs)
        except InputError as error:  # All of them ask the same of the scores.
            obstacle = str(error)
            break
        if isinstance(model, fusion.Trained):
            models[name] = model
        progress((1 + done / len(trainers)) / 2)

    genuine = pairs.scores[pairs.is_genuine, :UNLABELLED]
    evaluation = SubjectEvaluation(
        conditions=described,
        subjects=len(np.unique(pairs.subjects[pairs.is_genuine])),
        genuine_pairs=len(genuine),
        two_eyed_pairs=int(np.isfinite(genuine).all(axis=1).sum()),
        impostor_pairs=int(impostors),
        fmrs=fmrs,
        rules=rules,
        untrained_because=obstacle,
        enrolled=enrolled,
        failed=collect_failures(probes, failed),
        models=models,
    )
    if out is not None:
        output.write(evaluation, out)
    return evaluation


def is_missed(genuine: np.ndarray, impostor: np.ndarray, fmrs: Iterable[float]) -> np.ndarray:
    """For each rate, which genuine distances fail the cut that passes that share of impostors.

    A tie with the first impostor too many fails, and so does NaN.
    """
    ordered = np.sort(np.append(np.fmin(impostor, np.inf), np.inf))
    cuts = ordered[[int(round(fmr * len(impostor), 6)) for fmr in fmrs]]
    return ~(genuine < cuts[:, None])


def _untrained(pairs: Pairs, fmrs: list[float]) -> dict[str, RuleResult]:
    rules = {}
    for side, name in enumerate(EYES):
        own = Pairs(*(column[pairs.is_offered[:, side]] for column in pairs))
        if own.is_genuine.any() and not own.is_genuine.all():
            rules[name] = _measure(name, None, own.scores[:, side], own, fmrs)
    for name, rule in fusion.UNTRAINED.items():
        rules[name] = _measure(name, name, SubjectRule(rule).fuse(pairs.scores), pairs, fmrs)
    return rules


def _weighted(genuine: np.ndarray, impostor: np.ndarray) -> fusion.Fusion:
    return fusion.Mean(fusion.decidability_weights(genuine, impostor).round(2).clip(0.01))


def _cross_validate(
    name: str, trainer: _Trainer, pairs: Pairs, fmrs: list[float]
) -> tuple[RuleResult, fusion.Fusion]:
    """Each half is scored by the other's rule. Also returns the rule that both halves train."""

    def train(is_seen: np.ndarray | bool) -> fusion.Fusion:
        def sample(is_kind: np.ndarray, most: int) -> np.ndarray:
            rows = np.random.default_rng(0).permutation(np.flatnonzero(is_seen & is_kind))
            return pairs.scores[rows[:most], :UNLABELLED]

        most = _MOST_TRAINING_PAIRS
        return trainer(sample(pairs.is_genuine, most // 50), sample(~pairs.is_genuine, most))

    fused = np.empty(len(pairs.scores), np.float32)
    for half in 0, 1:
        is_tested = pairs.halves == half
        fused[is_tested] = SubjectRule(train(~is_tested)).fuse(pairs.scores[is_tested])
    started = time.perf_counter()
    model = train(True)
    seconds = time.perf_counter() - started
    spelled = model_file(name) if isinstance(model, fusion.Trained) else model.name
    return _measure(name, spelled, fused, pairs, fmrs, seconds), model


def _measure(
    name: str,
    spelled: str | None,
    fused: np.ndarray,
    pairs: Pairs,
    fmrs: list[float],
    seconds: float | None = None,
) -> RuleResult:
    genuine, impostor = fused[pairs.is_genuine], fused[~pairs.is_genuine]
    subjects = pairs.subjects[pairs.is_genuine]
    misses = [error_rate(row, subjects) for row in is_missed(genuine, impostor, fmrs)]
    along = np.unique(np.geomspace(1, len(impostor) / 3, 40).astype(int).clip(1)) / len(impostor)
    across = is_missed(genuine, impostor, along).mean(axis=1)
    det = list(zip(along.tolist(), across.tolist(), strict=True))
    return RuleResult(name, spelled, len(impostor), misses, det, seconds)


def _conditions(searcher: Searcher, templates: int) -> dict[str, Any]:
    matcher = searcher.matcher
    return {
        "gallery": searcher.gallery.snapshot().folder.resolve().name,
        "templates": templates,
        **conditions(matcher),
        "synthetic": matcher.layout.is_synthetic,
        "max_shift": matcher.max_shift,
        "min_bits": matcher.min_bits,
        "device": searcher.device,
        "gpusearch": gpusearch.__version__,
        "finished": provenance.now(),
    }
