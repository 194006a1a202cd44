"""An evaluation by subject in words, which the terminal shares, and as one page."""

import itertools
from collections.abc import Iterator, Sequence

from gpusearch import fusion
from gpusearch.reports import markup
from gpusearch.reports.markup import Cell, paragraph
from gpusearch.reports.plots import Series, log_axis, plot
from gpusearch.reports.words import SYNTHETIC, between, percent
from gpusearch.subjects.evaluation.results import EYES, RuleResult, SubjectEvaluation

_FEW_ERRORS = 10
_DEFINITIONS = {
    "Pair": "One visit against one enrolled subject with a like eye. A visit is a subject's n-th "
    "left probe with their n-th right one. Each eye counts by its closest enrolled sample.",
    "FNMR at FMR": "The share of genuine pairs that fail the cut which passes that share of "
    "impostor pairs, with its 95% interval. Ties with the cut, and pairs with no score, fail.",
    "Held out": "The subjects are dealt into two halves, and no pair crosses them. Each half is "
    "scored by a rule trained on the other. The saved rules are then trained on both.",
    "left, right": "That eye alone, on the pairs in which both sides have it.",
    "mean, min, max": "Of the eyes' scores. The minimum is OR and the maximum is AND.",
    "weighted": "A weighted sum, with each eye's weight in proportion to its d'.",
    "llr": "The likelihood ratio of two Gaussian mixtures.",
    "rvm": "A relevance vector machine for each eye, and the mean of their posteriors. It is "
    "trained incrementally in irvm, on granules in grvm, and in both ways in igrvm.",
}


def scope(evaluation: SubjectEvaluation) -> str:
    return (
        f"Subjects: {evaluation.subjects:,}. Genuine pairs: {evaluation.genuine_pairs:,}, "
        f"{evaluation.two_eyed_pairs:,} of them with both eyes. "
        f"Impostor pairs: {evaluation.impostor_pairs:,}."
    )


def verdict(evaluation: SubjectEvaluation) -> str:
    def missed(rule: RuleResult) -> float:
        return rule.misses[-1].rate

    rules, mean = evaluation.rules.values(), evaluation.rules["mean"]
    words = f"At an FMR of {percent(evaluation.fmrs[-1])}, the mean misses {missed(mean):.2%}"
    if eyes := [rule for rule in rules if rule.name in EYES]:
        alone = " and ".join(f"{missed(eye):.2%} for the {eye.name} eye" for eye in eyes)
        words += f", against {alone} alone"
    best = min((rule for rule in rules if rule.name not in EYES), key=missed)
    if best.misses[-1].rate == missed(mean):
        return f"{words}. No other rule misses fewer."
    doubt = (
        ", though their intervals overlap" if best.misses[-1].high >= mean.misses[-1].low else ""
    )
    return f"{words}. The rule {best.name} misses fewest, {missed(best):.2%}{doubt}."


def caveats(evaluation: SubjectEvaluation) -> Iterator[str]:
    """What a reader must know before quoting a figure."""
    if evaluation.conditions["synthetic"]:
        yield SYNTHETIC
    if not evaluation.two_eyed_pairs:
        yield "No genuine pair has both eyes, so nothing was fused. Label the eyes in a manifest."
    if reason := evaluation.untrained_because:
        yield f"No rule was trained on a half's left (0) and right (1) scores: {reason}."
    if (passed := int(evaluation.fmrs[-1] * evaluation.impostor_pairs)) < _FEW_ERRORS:
        fmr = percent(evaluation.fmrs[-1])
        yield f"The cut for {fmr} is uncertain. Impostor pairs that pass it: {passed}."
    if enrolled := len(evaluation.enrolled):
        yield f"Probes left out as already enrolled: {enrolled:,}."
    if failed := len(evaluation.failed):
        yield f"Inputs that gave no probe: {failed:,}. They are in none of the rates."


def table(evaluation: SubjectEvaluation) -> tuple[list[str], list[list[Cell]]]:
    def row(rule: RuleResult) -> list[Cell]:
        misses = (Cell(f"{m.rate:.2%}", aside=between(m.low, m.high)) for m in rule.misses)
        seconds = "" if rule.training_seconds is None else f"{rule.training_seconds:.2f}"
        return [Cell(rule.name), *misses, Cell(seconds), Cell(rule.fusion or "")]

    rates = (f"FNMR at {percent(fmr)}" for fmr in evaluation.fmrs)
    return ["rule", *rates, "training, s", "--fusion"], list(map(row, evaluation.rules.values()))


def page(evaluation: SubjectEvaluation) -> str:
    header, rows = table(evaluation)
    fixed = "Each eye alone, and the fixed rules. The weighted sum may hide the mean."
    groups = {fixed: [*fusion.UNTRAINED, *EYES, "weighted"]}
    if evaluation.models:
        groups["The trained rules, beside the mean. Their curves may coincide."] = [
            "mean",
            *fusion.TRAINED,
        ]
    figures = (_det_figure(evaluation, names, caption) for caption, names in groups.items())
    terms = {
        "Version" if name == "gpusearch" else name.replace("_", " ").capitalize(): str(value)
        for name, value in evaluation.conditions.items()
        if name != "synthetic"
    }
    blocks = [
        paragraph(scope(evaluation), "scope"),
        paragraph(verdict(evaluation), "verdict"),
        *(paragraph(caveat, "caveat") for caveat in caveats(evaluation)),
        markup.section("Misses", [markup.table(header, rows, labels=[len(header) - 1])]),
        markup.section("DET curves", [markup.figures(*figures)]),
        markup.section("Conditions", [markup.terms(terms)]),
        markup.section("Definitions", [markup.terms(_DEFINITIONS)]),
    ]
    return markup.document(f"Fusion rules: {evaluation.conditions['gallery']}", blocks)


def _det_figure(evaluation: SubjectEvaluation, names: Sequence[str], caption: str) -> str:
    series = [
        Series(
            name, style, _steps(evaluation.rules[name]), kind="dashed" if name in EYES else "line"
        )
        for style, name in enumerate(names)
        if name in evaluation.rules
    ]
    # The figures share their axes.
    fmrs, misses = zip(*(p for rule in evaluation.rules.values() for p in rule.det), strict=True)
    y = log_axis("FNMR", [*misses, 1 / evaluation.genuine_pairs], percent)
    return markup.figure(plot(log_axis("FMR", fmrs, percent), y, series), caption, series)


def _steps(rule: RuleResult) -> list[tuple[float, float]]:
    """Misses fall only when one more impostor passes, so a slope would contradict the table."""
    points = rule.det[:1]
    for (_, misses), point in itertools.pairwise(rule.det):
        points += (point[0], misses), point
    return points
