"""The service's rate with clients that each ask again at once, beside the library's in batches.

The clients run on the same cores, a probe to a request, and every answer must be the library's.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import common
from serving import Client, Served, samples, served

import gpusearch as gs
from gpusearch.answers import ranking_record


def crowd(
    server: Served, probes: gs.Templates, found: gs.Identification, seconds: float
) -> tuple[float, float]:
    """A client for each probe. Returns the searches a second, and the median wait."""

    def ask(sample: dict[str, str], expected: dict[str, Any]) -> list[float]:
        waits = []
        with closing(Client(server)) as client:
            while (asked := time.perf_counter()) < started + seconds:
                (result,) = client.post("/identify", templates=[sample])["results"]
                waits.append(time.perf_counter() - asked)
                assert result == expected | {"generation": found.generation}
        return waits

    records, started = [ranking_record(ranking) for ranking in found], time.perf_counter()
    with ThreadPoolExecutor(len(probes)) as pool:
        waits = [wait for own in pool.map(ask, samples(probes), records) for wait in own]
    return len(waits) / (time.perf_counter() - started), statistics.median(waits)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=5, help="of each turn")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{common.hardware(options.threads)}; synthetic templates")
    settings = "--device", options.device, "--threads", str(options.threads)
    for layout in options.layouts:
        with (
            common.synthetic_gallery(layout, options.count, options.keep) as gallery,
            gs.Searcher(gallery, device=options.device, threads=options.threads) as searcher,
            served(gallery.path, *settings) as server,
        ):
            probes = common.mates(layout, options.count, options.clients)
            common.check_answers(layout, probes, searcher.identify(probes))
            for some in probes[0], probes:
                measure(searcher, server, some, options.seconds, options.rounds)


def measure(
    searcher: gs.Searcher, server: Served, probes: gs.Templates, seconds: float, rounds: int
) -> None:
    """They take turns, so that a noisy moment hits them alike."""

    def scans() -> tuple[float, float]:
        with closing(Client(server)) as client:
            metrics = client.metrics()
        return metrics["scan_probes_sum"], metrics["scan_probes_count"]

    found, before, turns = searcher.identify(probes), scans(), []
    for _ in range(rounds):
        (batch,) = common.race(lambda: searcher.identify(probes), seconds=seconds / 2)
        turns.append((len(probes) / batch, *crowd(server, probes, found, seconds)))
    library, rate, wait = map(statistics.median, zip(*turns, strict=True))
    scanned, count = (after - earlier for after, earlier in zip(scans(), before, strict=True))
    print(
        f"{searcher.gallery.layout} x {len(searcher.gallery):,}, {len(probes):2} clients: "
        f"{rate:,.1f} searches/s, {rate / library:.0%} of the library's {library:,.1f}; "
        f"{wait * 1000:.1f} ms each; {scanned / count:.1f} probes a scan",
        flush=True,
    )


if __name__ == "__main__":
    main()
