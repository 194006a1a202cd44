import csv
import json
import math
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import emulator
import numpy as np
import pytest

import gpusearch as gs
from gpusearch.gallery.lock import writer_lock
from gpusearch.scaling import analysis, measuring, scale, strangers, worker
from gpusearch.scaling.plan import Trial
from gpusearch.scaling.subsets import Subset

EYES = gs.Population("short")
QUICK = {"mates": 20, "seconds": 1e-6, "batches": [2], "devices": ["cpu"]}
FLAGS = "--mates", 20, "--seconds", 1e-6, "--batch", 2


@pytest.fixture
def launched(monkeypatch):
    """Run trials in this process, which is faster. Gives the list of those that were judged."""
    trials, measure = [], worker.measure

    def noted(gallery, probes, trial, method, *, judge):
        trials.extend([trial] * judge)
        return measure(gallery, probes, trial, method, judge=judge)

    monkeypatch.setattr(worker, "_launch", lambda job: json.loads(json.dumps(worker._work(job))))
    monkeypatch.setattr(worker, "measure", noted)
    return trials


def failing_at(monkeypatch, size, error):
    measure = worker.measure

    def fail(gallery, probes, trial, method, *, judge):
        if judge and trial.size == size:
            raise error
        return measure(gallery, probes, trial, method, judge=judge)

    monkeypatch.setattr(worker, "measure", fail)


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_subsets_are_nested_and_search_like_real_galleries(make_gallery, tmp_path):
    enrolled, probes = EYES.templates(range(60)), EYES.templates([3, 57, 99], sample=1)
    gallery = make_gallery(enrolled, shard_rows=16)
    gone, first = [0, 15, 16, 30, 59], [3, 17, 31, 57]
    gallery.delete(enrolled[gone].ids)
    order = first + [row for row in range(60) if row not in gone + first]
    for size in range(1, 56):
        subset = Subset(gallery.path, size, np.array(first), tmp_path)
        expected = enrolled[sorted(order[:size])]
        assert gs.Templates.concatenate(list(subset.batches())).ids == expected.ids
        if size % 18 == 1:
            copy = make_gallery(expected)
            with gs.Searcher(subset, device="cpu") as part, gs.Searcher(copy, device="cpu") as real:
                assert part.identify(probes) == real.identify(probes)


def test_figures_are_those_of_an_ordinary_search(launched, make_gallery, tmp_path):
    options = QUICK | {"mates": 100, "fpir": 0.2, "indexes": ["sketch:bits=64"]}
    result = scale(tmp_path / "out", sizes=[1000, 3000], **options)
    mates = EYES.templates(range(100), sample=1)
    unknown = EYES.templates(range(1 << 40, (1 << 40) + 100), sample=1)
    with gs.Searcher(make_gallery(EYES.templates(range(3000))), device="cpu") as searcher:
        for errors, index in zip(result.errors[1::2], (None, "sketch:bits=64"), strict=True):
            found = searcher.identify(mates, fpir=0.2, index=index)
            pairs = zip(mates.subjects, found, strict=True)
            missed = sum(all(c.subject != eye for c in ranking.matches) for eye, ranking in pairs)
            others = searcher.identify(unknown, fpir=0.2, index=index)
            assert (errors.size, errors.fnir.errors) == (3000, missed)
            assert errors.fpir.errors == sum(bool(ranking.matches) for ranking in others)
            assert errors.fixed_fpir.errors == sum(
                ranking[0].score <= errors.fixed_threshold for ranking in others
            )
        bound = searcher.open_index(index)
        lacking = sum(n not in bound.shortlist(mates[n], 30).positions for n in range(100))
    assert (errors.penetration, errors.bin_miss.errors) == (0.01, lacking)
    assert errors.predicted_fnir >= errors.bin_miss.rate > 0

    basis, larger = result.errors[:2]
    assert basis.fixed_fpir.errors == 10
    assert larger.fixed_fpir.low < larger.predicted_fixed_fpir < larger.fixed_fpir.high
    assert basis.predicted_fnir == basis.fnir.rate
    assert (
        basis.threshold - larger.threshold
        > 0.004
        > abs(larger.predicted_threshold - larger.threshold)
    )
    assert [one.size for one in result.projections] == [10**8, 10**9]
    assert larger.threshold > result.projections[0].threshold > result.projections[1].threshold


def test_the_fpir_of_a_thirty_times_larger_gallery_is_predicted(make_gallery):
    enrolled, probes = EYES.templates(range(15_000)), EYES.templates(range(20_000, 20_400))
    with gs.Searcher(make_gallery(enrolled[:500]), device="cpu") as basis:
        fixed = strangers.fixed_threshold(basis.refresh(), probes)
        assert strangers.fixed_threshold(basis.refresh(), probes[:3]) is None
    with gs.Searcher(make_gallery(enrolled), device="cpu", score="sqrt") as larger:
        observed = np.mean(
            [bool(r) for r in larger.identify(probes, k=None, threshold=fixed.score)]
        )
    textbook = analysis.grown(10 / 400, 30)
    assert abs(fixed.fpir(15_000) - observed) < min(0.08, abs(textbook - observed) / 2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's memory")
def test_a_trial_counts_its_own_memory_and_not_its_callers(tmp_path):
    ballast = np.ones(400 << 20, np.uint8)
    (timing,) = scale(tmp_path / "out", sizes=[100], **QUICK | {"devices": ["reference"]}).timings
    assert 10e6 < timing.private_bytes <= timing.host_bytes < ballast.nbytes
    assert timing.card_bytes is None


def test_a_process_that_crashes_gives_its_last_words():
    assert worker._launch(b"")["error"].startswith("EOFError")


def test_the_card_is_measured_without_faiss(launched, emulate, monkeypatch, tmp_path):
    emulate(emulator.Cupy(80, memory_bytes=1 << 30))
    monkeypatch.setitem(sys.modules, "faiss", None)
    options = QUICK | {"devices": ["auto", "cpu"], "indexes": ["sketch"], "mates": 3}
    result = scale(tmp_path / "out", sizes=[40], **options)
    assert result.conditions.devices == ["gpu (emulator)", "cpu"]
    exact, sketch, *others = (timing.card_bytes for timing in result.timings)
    assert (40 * 512 < exact < sketch, others) == (True, [None, None])
    assert result.errors[0].fnir == result.errors[2].fnir
    assert (tmp_path / "out/card-memory.svg").exists()


def test_the_users_gallery_is_only_read_and_its_name_stays_text(launched, make_gallery, tmp_path):
    path = make_gallery(EYES.templates(range(300)), shard_rows=128).path
    path = path.rename(tmp_path / "a&b'")
    before = contents(path)
    probes = [EYES.templates(range(290, 310), sample=1), EYES.templates([5])]
    options = QUICK | {"mates": None, "indexes": ["sketch"]}
    result = scale(
        tmp_path / "out", gallery=path, probes=gs.Templates.concatenate(probes), **options
    )
    assert contents(path) == before
    assert [(row.size, row.fnir.probes) for row in result.errors[:3]] == [
        (3, 3),
        (30, 10),
        (300, 10),
    ]
    assert (result.conditions.strangers, result.conditions.left_out) == (10, 1)
    page = (tmp_path / "out/report.html").read_text()
    assert ("a&amp;b&#x27;" in page, "a&b" in page) == (True, False)
    assert "judged on 3 of the 10" in page

    gs.Gallery.open(path).delete(["eye-1-0"])
    for out, sizes, problem in (
        (tmp_path / "out", [30], "differs in its gallery"),
        (tmp_path / "new", [300], "has 299 templates"),
        (path / "out", [30], "is inside the gallery"),
    ):
        with pytest.raises(gs.InputError, match=problem):
            scale(out, gallery=path, probes=probes[0], sizes=sizes, **options)


def test_an_interrupted_run_resumes_and_may_be_widened(launched, monkeypatch, tmp_path):
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        failing_at(patch, 200, KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            scale(out, sizes=[100, 200], **QUICK)
    assert [path.name for path in out.iterdir()] == ["journal"]
    for other in {"seed": 1}, {"fpir": 0.01}, {"mates": 21}, {"score": "raw"}, {"layout": "long"}:
        with pytest.raises(gs.InputError, match=f"differs in its {next(iter(other))}"):
            scale(out, sizes=[100, 200], **QUICK | other)

    resumed = scale(out, sizes=[100, 200], **QUICK)
    assert not (out / "journal/gallery").exists()
    wider = scale(out, sizes=[100, 200], indexes=["sketch"], keep=True, **QUICK)
    assert [(trial.size, trial.index) for trial in launched] == [
        *((100, "exact"), (200, "exact")),
        *((100, "sketch"), (200, "sketch")),
    ]
    assert (wider.timings[:2], len(gs.Gallery.open(out / "journal/gallery"))) == (
        resumed.timings,
        200,
    )
    assert (out / "bin-miss.svg").exists()
    assert scale(out, sizes=[100, 200], **QUICK).errors == resumed.errors
    assert not (out / "bin-miss.svg").exists()
    assert scale(tmp_path / "new", sizes=[100, 200], **QUICK).errors == resumed.errors


def test_a_trial_that_fails_is_reported_and_tried_again(launched, run, monkeypatch):
    command = "scale", "--size", "100,200", *FLAGS
    with monkeypatch.context() as patch:
        failing_at(patch, 200, gs.DeviceError("it does not fit"))
        assert "1 trial failed" in run(*command, status=1).err
    assert "No result for 200 templates" in Path("scale/report.html").read_text()
    assert "Resuming: 1 of 2" in run(*command).err


def test_a_run_too_large_for_the_disk_is_refused_at_once(run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    assert "needs 5.83 GB of disk" in run("scale", "--size", "10k,10M", status=1).err
    assert "needs 2.24 GB" in run("scale", "--size", "1M", "--index", "patches", status=1).err
    assert not Path("scale").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "problem"),
    [
        ("--size 10,000", 2, "write 10,000 as"),
        ("--size 1.5", 2, "'1.5'"),
        ("--size nan", 2, "'nan'"),
        ("--size 0", 1, "size must be"),
        ("--device tpu", 2, "'tpu'"),
        ("--device gpu --size 50", 1, "no NVIDIA GPU"),
        ("--index sketch:bytes=3 --size 50", 1, "no setting 'bytes'"),
        ("--penetration 0.1", 1, "name an index"),
        ("--seconds 0", 1, "seconds must be"),
        ("people", 1, "labelled probes"),
        ("--out .", 1, "is in use"),
        ("--out mine", 1, "is in use"),
    ],
)
def test_mistakes_get_one_line(launched, run, arguments, status, problem):
    Path("mine").write_text("kept")
    flags = () if "--seconds" in arguments else FLAGS
    last = run("scale", *flags, *arguments.split(), status=status).err.splitlines()[-1]
    assert (last.startswith("Error: "), problem in last) == (True, True), last


def test_two_runs_do_not_share_a_folder(tmp_path):
    with writer_lock(tmp_path / "journal"), pytest.raises(gs.InputError, match="another run"):
        scale(tmp_path, sizes=[100], **QUICK)


def test_the_documented_commands_write_every_file(launched, run):
    text = (Path(__file__).parent.parent / "docs/scale.md").read_text(encoding="utf-8")
    first = re.search(r"^```sh\n(.*)", text, re.MULTILINE)[1].replace("10k,100k,1M,10M", "50,0.2k")
    printed = run(*shlex.split(first)[1:], *FLAGS, "--max-shift", "0,1,2,3").out
    assert "Not measured" in printed
    assert re.search(r"The fixed threshold is 0\.\d+ and", " ".join(printed.split()))
    summary = json.loads(Path("scale/summary.json").read_text())
    assert (summary["conditions"]["seed"], summary["grid"]["max_shifts"]) == (0, [0, 1, 2, 3])
    assert summary["conditions"]["versions"]["numpy"] == np.__version__
    for table in "timings", "errors", "projections":
        rows = list(csv.DictReader(Path(f"scale/{table}.csv").read_text().splitlines()))
        assert [int(row["size"]) for row in rows] == [row["size"] for row in summary[table]]
    plots = {path.stem: ElementTree.parse(path).getroot() for path in Path("scale").glob("*.svg")}
    assert {"latency", "throughput", "fpir", "fpir-2", "fnir", "threshold"} <= set(plots)
    assert {plot.tag for plot in plots.values()} == {"{http://www.w3.org/2000/svg}svg"}
    assert "projection, not measured" in "".join(plots["fnir"].itertext())


@pytest.mark.parametrize(("searches", "p99"), [(299, None), (301, 297)])
def test_a_tail_from_too_few_searches_is_withheld(searches, p99):
    timed = {"seconds": list(range(searches)), "memory": dict.fromkeys(["host", "private", "card"])}
    trial = Trial(10, "cpu", "exact", 8, (None,), (4,))
    (timing,) = analysis.timings(trial, {"settings": [{"timings": [timed]}]})
    assert (timing.p99_seconds, timing.median_seconds) == (p99, searches // 2)
    assert timing.probes_per_second == 4 / (searches // 2)


@pytest.mark.parametrize(
    ("lap", "batch", "searches"), [(1 / 512, 1, 1000), (0.25, 1, 300), (0.25, 2, 40), (60, 1, 3)]
)
def test_how_long_a_timing_goes_on(lap, batch, searches):
    laps = []
    while measuring.wants_another(laps, 10, batch):
        laps.append(lap)
    assert len(laps) == searches


def test_a_projection_needs_a_slope_that_can_be_seen():
    assert analysis.extend([(10, 3), (100, 12), (150, 17), (200, 22)], 1000) == pytest.approx(102)
    assert analysis.extend([(10, 3), (100, 4)], 1000) is None
    assert analysis.extend([(100, 4)], 1000) is None
    assert analysis.grown(1e-12, 10) == pytest.approx(1e-11, rel=1e-6)
    assert math.isclose(analysis.grown(0.5, 2), 0.75)
