"""An evaluation's figures as CSV tables."""

from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.accuracy.aging import Aging, Period, QualityGap
from gpusearch.evaluation.accuracy.bootstrap import Estimate
from gpusearch.evaluation.accuracy.curves import Det, OperatingPoint
from gpusearch.evaluation.accuracy.worst import Case
from gpusearch.evaluation.results import Evaluation, Method, Setting
from gpusearch.formats.failures import get_labels
from gpusearch.reports.records import Record, Splits, flat, write_records, write_rows
from gpusearch.text import write_csv

_Row = tuple[Any, ...]


def write_settings(evaluation: Evaluation, file: TextIO) -> None:
    def record(setting: Setting) -> Record:
        return {
            "index": setting.index,
            "target_penetration": setting.target_penetration,
            "shortlist": setting.shortlist,
            "penetration": setting.penetration,
            "bin_miss": setting.bin_miss.rate,
            "bin_miss_low": setting.bin_miss.low,
            "bin_miss_high": setting.bin_miss.high,
            "gamma": setting.gamma,
            "fallback": setting.fallback,
            "rank_1": setting.rank_1,
            "seconds": setting.seconds,
            "median_seconds": setting.median_seconds,
            "speedup": evaluation.speedup(setting),
            "cheapest": setting is evaluation.cheapest,
        }

    write_records(map(record, evaluation.settings), file)


def write_indexes(evaluation: Evaluation, file: TextIO) -> None:
    def record(method: Method) -> Record:
        cut = method.real_cut
        return {
            "index": method.name,
            "real_bin_miss": cut and cut.bin_miss.rate,
            "real_bin_miss_low": cut and cut.bin_miss.low,
            "real_bin_miss_high": cut and cut.bin_miss.high,
            "real_fallback": cut and cut.fallback,
            "impostor_pairs": cut and cut.impostor_pairs,
            "impostors_passed": cut and cut.impostors_passed,
            "bytes_per_template": method.bytes_per_template,
            "build_seconds": method.build_seconds,
            "unindexed": method.unindexed,
        }

    write_records(map(record, evaluation.methods), file)


def write_cmc(evaluation: Evaluation, file: TextIO) -> None:
    rows = (
        (setting.index, setting.shortlist, rank, share)
        for setting in evaluation.settings
        for rank, share in enumerate(setting.cmc, 1)
    )
    write_csv(file, ("index", "shortlist", "rank", "identified"), rows)


def write_left_out(evaluation: Evaluation, file: TextIO) -> None:
    causes = {"failed": evaluation.probes.failed, "enrolled": evaluation.probes.enrolled}
    if evaluation.accuracy:
        causes["failed to enrol"] = evaluation.accuracy.failures.enrolments or []
    rows = (
        (item.name, cause, item.reason, *map(get_labels(item).get, ("ids", "subjects", "eyes")))
        for cause, rejections in causes.items()
        for item in rejections
    )
    write_csv(file, ("probe", "cause", "reason", "id", "subject", "eye"), rows)


def write_figures(accuracy: Accuracy, file: TextIO) -> None:
    header = "figure", "at", "value", "low", "high", "threshold", "extrapolated", "with_failures"
    write_csv(file, header, _figures(accuracy))


def _figures(accuracy: Accuracy) -> Iterator[_Row]:
    failures = accuracy.failures

    def plain(name: str, at: float | None, value: Estimate, threshold: float | None = None) -> _Row:
        return name, at, *_spread(value), threshold, False, None

    def operating(name: str, point: OperatingPoint) -> _Row:
        whole = failures.added_to(point.miss_rate.value, of_pairs=name == "fnmr")
        rate = _spread(point.miss_rate)
        return name, point.target, *rate, point.threshold, point.extrapolated, whole

    if searches := accuracy.open_set:
        yield from (operating("fnir", point) for point in searches.points)
        for decision in searches.decisions:
            yield plain("identify_fpir", decision.target, decision.fpir, decision.median_threshold)
            yield plain("identify_fnir", decision.target, decision.fnir, decision.median_threshold)
    for rank, share in enumerate(accuracy.closed_set.cmc, 1):
        yield *plain("cmc", rank, share)[:-1], 1 - failures.added_to(1 - share.value)
    others = {"fta": failures.fta, "fte": failures.fte}
    if pairs := accuracy.verification:
        yield "eer", None, *_spread(pairs.eer), pairs.eer_threshold, pairs.eer_extrapolated, None
        yield from (operating("fnmr", point) for point in pairs.points)
        if pairs.d_prime:
            yield plain("d_prime", None, pairs.d_prime)
        if model := pairs.model:
            others["degrees_of_freedom"] = model.degrees_of_freedom
            others["effective_shifts"] = model.effective_shifts
    yield from (plain(n, None, Estimate(v, None)) for n, v in others.items() if v is not None)


def write_open_set(accuracy: Accuracy, file: TextIO) -> None:
    rows = _curve(accuracy.open_set.det) if accuracy.open_set else ()
    write_csv(file, ("threshold", "fpir", "fnir", "resolved"), rows)


def write_verification(accuracy: Accuracy, file: TextIO) -> None:
    rows = _curve(accuracy.verification.det) if accuracy.verification else ()
    write_csv(file, ("threshold", "fmr", "fnmr", "resolved"), rows)


def _curve(det: Det) -> Iterator[_Row]:
    points = zip(det.thresholds, det.false_rates, det.miss_rates, strict=True)
    return ((threshold, false, miss, false >= det.resolution) for threshold, false, miss in points)


def write_histograms(accuracy: Accuracy, file: TextIO) -> None:
    rows: Iterable[_Row] = ()
    if pairs := accuracy.verification:
        kinds = pairs.genuine, pairs.impostor, pairs.unshifted
        counts = (kind.counts if kind else [0] * len(pairs.genuine.counts) for kind in kinds)
        rows = zip([None, *pairs.edges], [*pairs.edges, None], *counts, strict=True)
    write_csv(file, ("above", "up_to", "genuine", "impostor", "unshifted_impostor"), rows)


def write_overlaps(accuracy: Accuracy, file: TextIO) -> None:
    rows = (
        (table.score, criterion, *bits, pairs, count, count / pairs)
        for table in (accuracy.verification.by_overlap if accuracy.verification else ())
        for criterion, counts in zip(table.criteria, table.false_matches, strict=True)
        for bits, pairs, count in zip(table.bits, table.pairs, counts, strict=True)
    )
    header = "score", "criterion", "least_bits", "most_bits", "pairs", "false_matches", "fmr"
    write_csv(file, header, rows)


def write_misses(accuracy: Accuracy, file: TextIO) -> None:
    write_rows(Case, accuracy.worst_misses, file)


def write_false_matches(accuracy: Accuracy, file: TextIO) -> None:
    write_rows(Case, accuracy.worst_false_matches, file)


def write_periods(aging: Aging, file: TextIO) -> None:
    groups = {"all": aging.periods, "common": aging.common_periods}
    records = (
        {"group": name} | flat(Period, one, _SPLITS)
        for name, group in groups.items()
        for one in group
    )
    write_records(records, file)


def write_quality_gaps(aging: Aging, file: TextIO) -> None:
    write_rows(QualityGap, aging.quality_gaps, file, _SPLITS)


def _split_estimate(name: str, estimate: Estimate | None) -> Record:
    cells = _spread(estimate) if estimate else [None] * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), cells, strict=True))


_SPLITS: Splits = {
    Estimate: _split_estimate,
    dict: lambda name, parts: {f"{name}_{key}": part for key, part in parts.items()},
}


def _spread(estimate: Estimate) -> _Row:
    return estimate.value, *(estimate.interval or (None, None))
