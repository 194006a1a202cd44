"""Mix searches, enrolments and deletions on a served gallery. Check every answer and the memory.

Another process also enrols, deletes and compacts. Every write notes its generation, so afterwards
the gallery's contents are known for each answer. Works on a copy of the gallery. Linux only.
"""

import itertools
import multiprocessing
import random
import re
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import common
from serving import Client, Served, samples, served

import gpusearch as gs
from gpusearch.answers import ranking_record
from gpusearch.gallery import enrolment
from gpusearch.labels import encode_labels

PROBES, SAMPLES = 64, 8  # Each probe has a mate in the gallery, and so many that come and go.
MEASURES = "score", "distance", "bits", "shift"
FLAT = 0.05  # The most that memory may grow, from the second fifth of the run to the last.


class Change(NamedTuple):
    generation: int
    id: str  # A template's own, then a slash and a number if it is one that comes and goes.
    is_enrolled: bool


def write_directly(path: Path, templates: gs.Templates, is_enrolled: bool) -> int:
    with gs.Gallery.open(path).transaction() as change:
        if is_enrolled:
            enrolment.enroll(change, templates, min_bits=None, skip_failed=False, screen=None)
        else:
            enrolment.delete(change, encode_labels("ids", templates.ids))
    return change.draft.manifest.generation


def compact(path: Path) -> int:
    return gs.Gallery.open(path).compact()


class Soak:
    def __init__(self, gallery: gs.Gallery, layout: str, folder: Path) -> None:
        self.path, self.size, eyes = gallery.path, len(gallery), gs.Population(layout)
        self.probes = common.mates(layout, self.size, PROBES)
        numbers = [int(subject.removeprefix("eye-")) for subject in self.probes.subjects]
        self.residents = eyes.templates(numbers)
        batches = [eyes.templates(numbers, sample=2 + sample) for sample in range(SAMPLES)]
        self.visitors = gs.Templates.concatenate(batches)
        self.changes, self.answers = list[Change](), list[tuple[int, int, dict[str, Any]]]()
        self.acknowledged, self.compactions, self.over = 0, 0, threading.Event()
        self._lock = threading.Lock()

        # For each probe, its measures with all that could ever be among its closest.
        all_visitors = gs.Gallery.create(folder / "visitors", layout=gallery.layout)
        all_visitors.enroll(self.visitors)
        self.known: list[dict[str, tuple[Any, ...]]] = [{} for _ in range(PROBES)]
        for source, k in (gallery, 20 + PROBES), (all_visitors, len(self.visitors)):
            with gs.Searcher(source, device="cpu") as searcher:
                for known, ranking in zip(
                    self.known, searcher.identify(self.probes, k=k), strict=True
                ):
                    for found in ranking_record(ranking)["candidates"]:
                        known[found["id"]] = tuple(found[name] for name in MEASURES)

    def search(self, server: Served, seed: int) -> None:
        chance, probes = random.Random(seed), samples(self.probes)
        with closing(Client(server)) as client:
            while not self.over.is_set():
                chosen = chance.choices(range(PROBES), k=chance.choice([1] * 30 + [50]))
                top, fpir = chance.choice([1, 10, 20]), chance.choice([1e-3, 1e-5])
                earliest, templates = self.acknowledged, [probes[probe] for probe in chosen]
                answer = client.post("/identify", templates=templates, top=top, fpir=fpir)
                assert answer["generation"] >= earliest, "an acknowledged write was not seen"
                self.answers += zip(chosen, [top] * len(chosen), answer["results"], strict=True)

    def churn(self, own: gs.Templates, write: Any, pause: float) -> None:
        """Enrol one of these that is out, or delete one that is in, again and again."""
        chance, present = random.Random(own.ids[0]), dict[int, gs.Templates]()
        for number in itertools.count():
            if self.over.wait(chance.uniform(0, 2 * pause)):
                return
            if (template := present.pop(row := chance.randrange(len(own)), None)) is None:
                template = present[row] = own[row].with_labels(ids=[f"{own.ids[row]}/{number}"])
            self.note(write(template, row in present), template, row in present)

    def through_server(self, server: Served, own: gs.Templates, pause: float) -> None:
        def write(template: gs.Templates, is_enrolled: bool) -> int:
            with closing(Client(server)) as client:
                if is_enrolled:
                    return client.post("/enroll", templates=samples(template))["generation"]
                return client.post("/delete", ids=template.ids)["generation"]

        self.churn(own, write, pause)

    def erase(self, other: ProcessPoolExecutor, pause: float) -> None:
        """Delete from the large shards, so that compacting replaces one each time."""
        for resident in random.Random(0).sample(list(self.residents), PROBES):
            if self.over.wait(pause):
                return
            self.note(other.submit(write_directly, self.path, resident, False).result(), resident)
            other.submit(compact, self.path).result()
            self.compactions += 1

    def note(self, generation: int, template: gs.Templates, is_enrolled: bool = False) -> None:
        with self._lock:
            self.changes.append(Change(generation, template.ids[0], is_enrolled))
            self.acknowledged = max(self.acknowledged, generation)

    def wrong_answers(self) -> int:
        """Replay the changes, and hold each answer to the gallery of its generation."""
        live = {name: name for known in self.known for name in known}  # Its id at the time.
        for name in self.visitors.ids:
            live.pop(name)
        changes, size, wrong = sorted(self.changes, reverse=True), self.size, 0
        for probe, top, result in sorted(self.answers, key=lambda answer: answer[2]["generation"]):
            while changes and changes[-1].generation <= result["generation"]:
                _, name, is_enrolled = changes.pop()
                size += 1 if is_enrolled else -1
                if is_enrolled:
                    live[name.partition("/")[0]] = name
                else:
                    del live[name.partition("/")[0]]
            truth = {live[name]: known for name, known in self.known[probe].items() if name in live}
            found = {c["id"]: tuple(c[name] for name in MEASURES) for c in result["candidates"]}
            scores = [measures[0] for measures in found.values()]
            wrong += not (
                result["compared"] == size
                and found.items() <= truth.items()
                and scores == sorted(measures[0] for measures in truth.values())[:top]
                and [c["match"] for c in result["candidates"]]
                == [score <= result["threshold"] for score in scores]
            )
        return wrong


def commit_cost(gallery: gs.Gallery, layout: str, device: str, threads: int) -> float:
    """The seconds that a commit adds to the next search, which fits the thresholds again."""

    def search() -> float:
        started = time.perf_counter()
        searcher.identify(newcomer)
        return time.perf_counter() - started

    newcomer, costs = gs.Population(layout).templates([len(gallery)]), []
    with gs.Searcher(gallery, device=device, threads=threads) as searcher:
        for _ in range(9):
            gallery.enroll(newcomer)
            costs.append(search() - search())
            gallery.delete(newcomer.ids)
    return statistics.median(costs)


def memory(server: Served) -> tuple[float, float, int]:
    """The megabytes that it has allocated, those of mapped files, and its open files."""
    status = (process := Path(f"/proc/{server.process.pid}")).joinpath("status").read_text()
    own, mapped = (int(re.findall(rf"Rss{kind}:\s*(\d+)", status)[0]) for kind in ("Anon", "File"))
    return own / 1000, mapped / 1000, len(list((process / "fd").iterdir()))


def run(soak: Soak, server: Served, seconds: float, clients: int, writes: float) -> list[Any]:
    """Returns samples of the server's memory."""
    writers, readings = 4, []
    shares = [soak.visitors[start::writers] for start in range(writers)]
    with (
        ThreadPoolExecutor(clients + writers + 1) as pool,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other,
    ):

        def directly(*arguments: Any) -> int:
            return other.submit(write_directly, soak.path, *arguments).result()

        jobs = [pool.submit(soak.search, server, seed) for seed in range(clients)]
        jobs += [
            pool.submit(soak.through_server, server, own, writers / writes) for own in shares[1:]
        ]
        jobs.append(pool.submit(soak.churn, shares[0], directly, writers / writes))
        jobs.append(pool.submit(soak.erase, other, seconds / 10))
        try:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and not any(job.done() for job in jobs):
                readings.append(memory(server))
                time.sleep(seconds / 500)
        finally:
            soak.over.set()
        for job in jobs:
            job.result()
    return readings


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--writes", type=float, default=8, help="a second, at most")
    parser.set_defaults(layouts=["short"])
    options = parser.parse_args()
    print(f"{common.hardware(options.threads)}; synthetic templates")
    for layout in options.layouts:
        with tempfile.TemporaryDirectory() as folder:
            with common.synthetic_gallery(layout, options.count, options.keep) as original:
                gallery = gs.Gallery.open(shutil.copytree(original.path, Path(folder, "gallery")))
            cost = commit_cost(gallery, layout, options.device, options.threads)
            print(f"{layout} x {len(gallery):,}: a commit adds {cost * 1000:.0f} ms to a search.")
            soak = Soak(gallery, layout, Path(folder))
            settings = "--device", options.device, "--threads", str(options.threads)
            with served(soak.path, *settings) as server:
                readings = run(soak, server, options.seconds, options.clients, options.writes)
                time.sleep(3)
                stale = Path(f"/proc/{server.process.pid}/maps").read_text().count(".h5 (deleted)")
            report(soak, readings, stale, options.seconds)


def report(soak: Soak, readings: list[Any], stale: int, seconds: float) -> None:
    wrong, met = soak.wrong_answers(), {result["generation"] for _, _, result in soak.answers}
    enrolments = sum(change.is_enrolled for change in soak.changes)
    print(
        f"{len(soak.answers):,} searches ({len(soak.answers) / seconds:.1f}/s) met {len(met):,} "
        f"generations; {enrolments:,} enrolments, {len(soak.changes) - enrolments:,} deletions, "
        f"{soak.compactions} compactions.\nWrong answers: {wrong}. Erased files mapped: {stale}."
    )
    size = len(readings) // 5
    fifths = [readings[start * size :][:size] for start in range(5)]
    medians = [list(map(statistics.median, zip(*fifth, strict=True))) for fifth in fifths]
    names = "Allocated MB", "Mapped MB", "Open files"
    for name, row in zip(names, zip(*medians, strict=True), strict=True):
        print(f"{name:12} by fifth of the run: {'  '.join(f'{value:5.0f}' for value in row)}")
    if wrong or stale or medians[-1][0] > (1 + FLAT) * medians[1][0]:
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
