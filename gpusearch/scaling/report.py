"""A scale experiment as one page that needs no script and no other file."""

from collections.abc import Sequence

from gpusearch.reports import markup
from gpusearch.reports.markup import paragraph
from gpusearch.reports.words import Table, listed, number
from gpusearch.scaling import wording
from gpusearch.scaling.figures import Figure
from gpusearch.scaling.results import Scaling

_DEFINITIONS = {
    "Time": "Of one search, for the ten closest templates to each probe of a batch: from call to "
    "result, warm, with thresholds and labels but without reading or encoding the probes.",
    "Host": "The peak resident memory of a process that does nothing else: the interpreter, the "
    "gallery and any index. Private memory leaves out mapped files. On the CPU it includes the "
    "gallery, as far as there was memory to spare for a transposed copy in the mapped one's place.",
    "Card": "The peak of all that the search allocates on all cards. CUDA's own comes on top.",
    "FPIR": "The share of strangers for whom any template matches. Its bound is the rate that the "
    "threshold was set for, which errs on the safe side.",
    "FPIR, fixed": "The same, at one threshold for all sizes: that which passes 1% of the "
    "strangers at the basis, or ten if that is more, but a quarter at most. It is predicted from "
    "a normal tail for each stranger, fitted to their closest scores at the basis, since some "
    "attract more false matches than others.",
    "FNIR": "The share of mated probes for which none of the ten closest is a mate that matches.",
    "Predicted": "From the basis alone: the thresholds that its model gives for each size, and its "
    "mates' scores against them. For an index, the observed bin-misses are added.",
    "Penetration": "The mean share of the gallery that the exact matcher compared.",
    "Bin-miss": "The share of mated probes for which no mate was compared.",
    "Projection": "Time and memory follow a straight line through the largest size and the last at "
    "which they were at most half as great. Thresholds and FNIR are predicted as above. Indexes "
    "are not projected, since their bin-miss cannot be.",
}


def page(scaling: Scaling, figures: Sequence[Figure]) -> str:
    run, sizes = scaling.conditions, scaling.grid.sizes
    sections = {
        "Plots": markup.figures(*(markup.figure(one.svg, one.caption) for one in figures)),
        **{heading: _table(*noted) for heading, noted in wording.tables(scaling).items()},
        "Conditions": markup.terms(_conditions(scaling)),
        "Definitions": markup.terms(_DEFINITIONS),
    }
    scope = (
        f"Templates: {'; '.join(f'{size:,}' for size in sizes)}. "
        f"Probes: {run.mated:,} mated, {run.strangers:,} strangers."
    )
    blocks = [
        paragraph(scope, "scope"),
        *(paragraph(said, "verdict") for said in wording.verdicts(scaling)),
        *(paragraph(said, "caveat") for said in wording.caveats(scaling)),
        *(markup.section(title, [body]) for title, body in sections.items()),
    ]
    return markup.document(f"Scale: {run.gallery or 'a synthetic population'}", blocks)


def _conditions(scaling: Scaling) -> dict[str, str]:
    run, method, hardware = scaling.conditions, scaling.method, scaling.conditions.hardware
    origin = f"Nested subsets of {run.gallery}" if run.gallery else f"Synthetic, seed {run.seed}"
    memory = hardware["memory_bytes"] and f"{number(hardware['memory_bytes'] / 1e9)} GB"
    parts = hardware["processor"], f"{hardware['cores']} cores", memory, hardware["platform"]
    shifts = " and ".join(map(str, scaling.grid.max_shifts))
    limit = f"memory limit {number(method.memory_limit / 1e9)} GB" if method.memory_limit else ""
    devices = ", ".join(run.devices), f"threads {method.threads or 'all'}", limit
    return {
        "Templates": f"{origin}; {' x '.join(map(str, run.shape))} bits, encoder {run.encoder}",
        "Matcher": f"score {method.score}, max shift {shifts}, min bits {method.min_bits:,}",
        "Devices": "; ".join(filter(None, devices)),
        "Driver's machine" if method.cluster else "Machine": ", ".join(filter(None, parts)),
        "Versions": listed(run.versions),
        "Finished": run.finished,
    }


def _table(table: Table, note: str) -> str:
    kinds = ("first" * bool(row[0]) for row in table.rows)
    return f"{paragraph(note, 'scope')}\n{markup.table(*table, kinds=kinds)}"
