"""Plant 50 duplicates in a synthetic gallery, find them, and time that beside a batch search.

De-duplication's rate is of the whole call: loading the gallery and fitting thresholds count too.
"""

import math
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path

import common

import gpusearch as gs
from gpusearch.duplicates import Duplicates, find_duplicates

PLANTED = 50


def planted(layout: str, count: int) -> tuple[gs.Templates, gs.Templates]:
    """Some enrolled templates, and a later sample of each under another subject."""
    later = common.mates(layout, count - PLANTED, PLANTED)
    eyes = [int(subject.removeprefix("eye-")) for subject in later.subjects]
    aliases = [f"alias-of-{subject}" for subject in later.subjects]
    return gs.Population(layout).templates(eyes), later.with_labels(subjects=aliases)


def check(found: Duplicates, originals: gs.Templates, aliases: gs.Templates) -> None:
    """See that every pair was planted and has the reference's score, and list the misses."""
    scores = {
        frozenset(a.ids + b.ids): gs.compare(a, b).score
        for a, b in zip(originals, aliases, strict=True)
    }
    for pair in found:
        expected = scores.pop(frozenset([pair.id_a, pair.id_b]), None)
        assert expected is not None, f"a false pair: {pair}"
        assert pair.score == expected, f"the reference gives {expected}: {pair}"
    strictest = min(pair.threshold for pair in found)
    print(f"  thresholds from {strictest:.3f} to {max(pair.threshold for pair in found):.3f}")
    print("  scores missed:", ", ".join(f"{s:.3f}" for s in sorted(scores.values())) or "none")


def measure(gallery: gs.Gallery, layout: str, **engine: object) -> None:
    count = len(gallery)
    with gs.Searcher(gallery, **engine) as searcher:
        probes = common.mates(layout, count - PLANTED, searcher.matcher.batch_size)
        searcher.identify(probes), searcher.identify(probes)
        (batch_seconds,) = common.race(partial(searcher.identify, probes, k=10))
    started = time.perf_counter()
    found = find_duplicates(gallery, resume=False, **engine)
    whole = time.perf_counter() - started
    ours = math.comb(count, 2) / whole
    batch = len(probes) * count / batch_seconds
    print(f"{layout} x {count:,} on the {found.device}: {len(found)} pairs, {PLANTED} planted")
    check(found, *planted(layout, count))
    print(
        f"  no false pair; {whole:.1f} s in all; {ours / 1e6:,.1f} million pairs/s, "
        f"{ours / batch:.0%} of a search for {len(probes)} probes ({batch / 1e6:,.1f})",
        flush=True,
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.set_defaults(count=100_000)
    options = parser.parse_args()
    print(f"{common.hardware(options.threads)}; synthetic templates")
    for layout in options.layouts:
        with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
            eyes, (_, aliases) = gs.Population(layout), planted(layout, options.count)
            path = Path(folder, f"{layout}-{options.count}-planted")
            gallery = gs.Gallery.create(path, layout=eyes.layout, exist_ok=True)
            if not len(gallery):  # Half of the aliases come before their originals.
                others = eyes.stream(options.count - PLANTED)
                gallery.enroll(chain([aliases[::2]], others, [aliases[1::2]]))
            measure(gallery, layout, device=options.device, threads=options.threads)


if __name__ == "__main__":
    main()
