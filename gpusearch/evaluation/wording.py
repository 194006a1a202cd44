"""An evaluation as tables and sentences, which the terminal and the page share."""

from gpusearch.evaluation.metrics import Rate
from gpusearch.evaluation.results import Evaluation, Method, Setting
from gpusearch.reports.words import ABSENT, SYNTHETIC, Table, between, number, of, percent


def settings_table(evaluation: Evaluation) -> Table:
    def row(method: Method, setting: Setting) -> list[str]:
        is_exact = method is evaluation.exact
        return [
            method.name if setting is method.settings[0] else "",
            "all" if is_exact else number(setting.shortlist),
            percent(setting.penetration),
            _rate(setting.bin_miss.rate),
            "" if is_exact else _interval(setting.bin_miss),
            "" if is_exact else f"{setting.gamma:.4f}",
            "" if is_exact else _rate(setting.fallback),
            _rate(setting.rank_1),
            _decimal(setting.seconds and 1000 * setting.seconds),
            _decimal(evaluation.speedup(setting)),
        ]

    header = ["index", "shortlist", "penetration", "bin-miss", "95% interval", "gamma"]
    header += ["fell back", "rank-1", "ms a probe", "speed-up"]
    return Table(header, [row(m, s) for m in evaluation.methods for s in m.settings])


def methods_table(evaluation: Evaluation) -> Table:
    def row(method: Method) -> list[str]:
        real = [ABSENT] * 4
        if cut := method.real_cut:
            passed = of(cut.impostors_passed, cut.impostor_pairs)
            real = [_rate(cut.bin_miss.rate), _interval(cut.bin_miss), _rate(cut.fallback), passed]
        costs = number(method.bytes_per_template), _decimal(method.build_seconds)
        return [method.name, *real, *costs]

    header = ["index", "bin-miss at real 0.1%", "95% interval", "fell back", "impostors passed"]
    return Table([*header, "bytes a template", "build, s"], list(map(row, evaluation.methods)))


def verdict(evaluation: Evaluation) -> str:
    best, limit = evaluation.cheapest, percent(evaluation.max_bin_miss)
    took = f"{number(best.seconds and 1000 * best.seconds)} ms a probe"
    if not evaluation.indexes:
        return f"The exact search ranks a mate first for {_rate(best.rank_1)} of probes, in {took}."
    lead = f"Cheapest within {limit} bin-miss:"
    if best.target_penetration is None:
        return f"{lead} the exact search, {took}."
    doubt = f" Its interval reaches {_rate(best.bin_miss.high)}."
    return (
        f"{lead} {best.index} at penetration {number(best.target_penetration, digits=6)}, "
        f"with {_rate(best.bin_miss.rate)} bin-miss in {took}, "
        f"{number(evaluation.speedup(best), digits=2)} times as fast as the exact search."
        f"{doubt if best.bin_miss.high > evaluation.max_bin_miss else ''}"
    )


def probe_counts(evaluation: Evaluation) -> str:
    probes = evaluation.probes
    offered = probes.mated + probes.strangers + len(probes.enrolled) + len(probes.failed)
    return (
        f"{probes.mated:,} mated, {probes.strangers:,} not mated, "
        f"{len(probes.enrolled):,} left out as already enrolled, "
        f"{len(probes.failed):,} failed ({_rate(len(probes.failed) / offered)})"
    )


def caveats(evaluation: Evaluation) -> list[str]:
    """What a reader must know before quoting a figure."""
    conditions = evaluation.conditions
    notes = [SYNTHETIC] if conditions.synthetic else []
    if (distractors := conditions.templates - conditions.real_templates) and evaluation.indexes:
        notes.append(
            f"Templates with no subject: {distractors:,}. If they are padding, they flatter the "
            "rates at a given penetration; the real 0.1% figure leaves them out."
        )
    if failed := len(evaluation.probes.failed):
        notes.append(f"Inputs that gave no probe: {failed:,}. Only rates with failures count them.")
    for method in evaluation.indexes:
        notes += method.warnings
        if method.unindexed:
            notes.append(
                f"{method.name} lacks {method.unindexed:,} of the templates, which every search "
                "compares. They were enrolled after its build, or have no keypoints."
            )
        if method.settings[0].seconds is None:
            notes.append(f"{method.name} was made elsewhere, so its cost is unknown.")
    return notes


def _decimal(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.2f}"


def _rate(share: float) -> str:
    return f"{share:.2%}"


def _interval(rate: Rate) -> str:
    return between(rate.low, rate.high)
