"""Requests share scans and commits, and the service follows its gallery."""

import asyncio
import gc
import json
import shutil
import sys
from pathlib import Path

import pytest
from services import EYES, held, records, samples, until

import gpusearch as gs
from gpusearch.gallery.lock import writer_lock
from gpusearch.gallery.transaction import Transaction
from gpusearch.service import Limits, scanner
from gpusearch.service.limits import Load
from gpusearch.service.metrics import Metrics


@pytest.fixture(autouse=True)
def _quick_to_follow(monkeypatch):
    monkeypatch.setattr(scanner, "FOLLOW_SECONDS", 0.02)
    monkeypatch.setattr(scanner, "RETRY_SECONDS", 0.02)


@pytest.fixture
def queued(monkeypatch):
    """The searches that have reached the scanner."""
    searches, usual = [], scanner.Scanner.search

    async def search(self, probes, *others):
        searches.append(probes)
        return await usual(self, probes, *others)

    monkeypatch.setattr(scanner.Scanner, "search", search)
    return searches


@pytest.mark.parametrize("score", ["sqrt", "raw"])
def test_unlike_requests_share_a_scan_and_get_the_librarys_answers(
    start, monkeypatch, queued, score
):
    service = start(EYES.templates(range(300)), score=score)
    probes = EYES.templates([0, 1, 900, 2, 901, 3, 4, 902] * 2, sample=1)
    asked = [
        ({}, {}),
        ({"top": 1}, {"k": 1}),
        ({"top": 500, "fpir": 0.9}, {"k": 500, "fpir": 0.9}),
        ({"top": 3, "fpir": 1e-9}, {"k": 3, "fpir": 1e-9}),
        ({"threshold": 0.44}, {"threshold": 0.44}),
        ({"all_matches": True}, {"k": None}),
        ({"all_matches": True, "fpir": 0.99}, {"k": None, "fpir": 0.99}),
        ({"all_matches": True, "threshold": 0.45}, {"k": None, "threshold": 0.45}),
    ]
    pairs = list(zip(probes.batches(2), asked, strict=True))
    expected = [records(service.searcher.identify(own, **how)) for own, (_, how) in pairs]

    with held(monkeypatch, service.searcher, "identify") as scans:
        service.later("/identify", probes[0])
        until(lambda: scans)
        answers = [service.later("/identify", own, **fields) for own, (fields, _) in pairs]
        until(lambda: len(queued) == 9)

    assert [answer.result()["results"] for answer in answers] == expected
    assert [len(scanned) for (scanned,) in scans] == [1, 16]


def test_a_large_request_takes_turns_with_small_ones(start, monkeypatch, queued):
    monkeypatch.setattr(scanner, "_TURN_SECONDS", 0)
    service, many = start(), EYES.templates(range(100), sample=1)
    expected = records(service.searcher.identify(many))

    with held(monkeypatch, service.searcher, "identify") as scans:
        large = service.later("/identify", many)
        until(lambda: scans)
        small = service.later("/identify", EYES.templates([500]))
        until(lambda: len(queued) == 2)

    assert large.result()["results"] == expected
    assert small.result()["results"][0]["probe"] in scans[1][0].ids
    assert [len(scanned) for (scanned,) in scans] == [32, 17, 32, 20]


def test_a_search_whose_client_has_gone_takes_no_more_turns(start, monkeypatch):
    monkeypatch.setattr(scanner, "_TURN_SECONDS", 0)
    service, body = start(), json.dumps({"templates": samples(EYES.templates(range(70)))})
    assert len(body) < 1 << 16, "above this, uvicorn pauses reading and sees the close a turn later"

    with held(monkeypatch, service.searcher, "identify") as scans:
        with service.connect(f"Content-Length: {len(body)}") as impatient:
            impatient.sendall(body.encode())
            until(lambda: scans)
        service.wait_for(1)  # By this answer, the server has seen it go.
    service.wait_for(0)

    assert len(scans) == 1


def test_all_matches_deepen_a_scan_only_if_there_are_many(start, monkeypatch):
    service, probes = start(EYES.templates(range(300)), score="raw"), EYES.templates([1, 900])
    usual, depths = service.searcher.identify, []
    monkeypatch.setattr(
        service.searcher, "identify", lambda probes, k: depths.append(k) or usual(probes, k=k)
    )
    scores = [found.score for found in usual(probes[0], k=300)[0]]

    for matches, expected in (63, [64]), (64, [64, 1001]), (300, [64, 1001]):
        threshold, depths[:] = scores[matches - 1], []
        answer = service.post("/identify", probes[0], all_matches=True, threshold=threshold)
        assert answer["results"] == records(usual(probes[0], k=None, threshold=threshold))
        assert depths == expected
    crowd = samples(probes) * 50
    error = service.post("/identify", crowd, all_matches=True, threshold=1, status=413)["error"]
    assert "over 204 matches; give top instead, or send fewer probes" in error


def test_a_crowd_is_waited_for_and_a_lone_client_is_not(make_gallery):
    async def client(delay, times):
        for _ in range(times):
            await asyncio.sleep(delay)
            await scanning.search(probe, 1, None)

    async def clients():
        await client(0, 3)
        # Without the wait, those that are back first would take the next scan for themselves.
        await asyncio.gather(*(client(0, 1) for _ in range(8)))
        await asyncio.gather(*(client(0.01 * number, 2) for number in range(8)))

    sizes, probe = [], EYES.templates([1])
    with gs.Searcher(make_gallery(probe), device="cpu") as searcher:
        scanning = scanner.Scanner(searcher, Metrics(Load(Limits())))
        # A scan that is never timed leaves no limit to the wait.
        scanning._timed = lambda probes, k: sizes.append(len(probes)) or searcher.identify(probes)
        asyncio.run(asyncio.wait_for(clients(), 60))
        scanning.pool.shutdown()

    assert sizes == [1, 1, 1, 8, 8, 8]


def test_a_request_that_breaks_a_scan_fails_alone_and_unquoted(start, monkeypatch, queued, caplog):
    service, probes = start(), EYES.templates([1, 2, 3, 4], sample=1)
    usual, secret = service.searcher.identify, samples(probes)[2]["code"]

    def breaking(batch, **options):
        if "eye-3-1" in batch.ids:
            raise IndexError(secret)
        return usual(batch, **options)

    monkeypatch.setattr(service.searcher, "identify", breaking)
    with held(monkeypatch, service.searcher, "identify"):
        statuses = zip(probes, [200, 200, 500, 200], strict=True)
        answers = [service.later("/identify", probe, status=status) for probe, status in statuses]
        until(lambda: len(queued) == 4)

    assert secret not in str([answer.result() for answer in answers]) + caplog.text
    assert "in breaking" in caplog.text
    assert service.client.get("/health").status_code == 200


def test_writes_share_a_commit_and_keep_their_own_verdicts(start, monkeypatch):
    service, new = start(), EYES.templates(range(100, 105))
    clashing = new[2:4].with_labels(ids=["innocent", "eye-5-0"])
    writes = [
        ("/enroll", {"templates": new[1]}, 200),
        ("/enroll", {"templates": new[1]}, 200),
        ("/enroll", {"templates": new[2].with_labels(ids=new[1].ids)}, 409),
        ("/enroll", {"templates": clashing}, 409),
        ("/delete", {"ids": ["eye-6-0", "nobody"]}, 404),
        ("/delete", {"ids": ["eye-7-0"]}, 200),
        ("/delete", {"ids": ["eye-7-0"]}, 404),
        ("/enroll", {"templates": new[4].with_labels(ids=["eye-7-0"])}, 200),
    ]
    with held(monkeypatch, Transaction, "commit") as commits:
        first = service.later("/enroll", new[0])
        until(lambda: commits)
        answers = []
        for path, fields, status in writes:
            answers.append(service.later(path, **fields, status=status))
            service.wait_for(1 + len(answers))
        assert not first.done()  # Nothing is acknowledged before its commit.

    generations = [answer.result().get("generation") for answer in answers]
    assert generations == [3 if status == 200 else None for _, _, status in writes]
    ids = {name for batch in service.gallery.batches() for name in batch.ids}
    assert ids == {*EYES.templates([*range(40), 100, 101]).ids}
    assert len(list(service.gallery.path.glob("*.h5"))) == service.gallery.info().shards
    assert (service.metric("enrolled_total"), service.metric("deleted_total")) == (3, 1)


def test_another_writers_commits_show_at_once_and_load_only_new_shards(start, monkeypatch):
    monkeypatch.setattr(scanner, "FOLLOW_SECONDS", 3600)
    service, probe = start(), EYES.templates([77], sample=1)
    other, (shard,) = gs.Gallery.open(service.gallery.path), service.gallery.snapshot().shards

    def matches():
        (result,) = service.post("/identify", probe, all_matches=True)["results"]
        return [found["id"] for found in result["candidates"]]

    other.enroll(EYES.templates([77]))
    assert matches() == ["eye-77-0"]
    other.delete(["eye-77-0"])
    assert matches() == []
    service.post("/verify", probe, against_id="eye-77-0", status=404)
    assert service.gallery.snapshot().shards[0] is shard


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_server_lets_go_of_erased_templates(start, request):
    service, probe = start(screened=True), EYES.templates([3], sample=1)
    gc.disable()  # An idle process never collects.
    request.addfinalizer(gc.enable)
    # Failures too, whose tracebacks have seen the shard.
    service.post("/verify", probe, against_subject="nobody", status=404)
    service.post("/enroll", probe.with_labels(subjects=["other"]), status=409)
    service.post("/delete", ids=["nobody"], status=404)
    service.post("/delete", ids=["eye-3-0"])
    service.post("/identify", probe)
    (old,), maps = service.gallery.path.glob("*.h5"), Path("/proc/self/maps")
    assert old.name in maps.read_text()

    gs.Gallery.open(service.gallery.path).compact()

    until(lambda: old.name not in maps.read_text())


def test_a_long_writer_gives_a_status_and_holds_up_no_search(start):
    service, new = start(limits={"lock_patience": 0.05}), EYES.templates([100])
    with writer_lock(service.gallery.path):
        response = service.client.post("/enroll", json={"templates": samples(new)})
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert "another program" in response.json()["error"]
        service.post("/identify", new)
    assert service.post("/enroll", new)["added"] == 1


def test_damage_is_a_500_that_names_the_file_until_it_is_mended(start, tmp_path):
    service, probe = start(), EYES.templates([3], sample=1)
    (shard,) = service.gallery.snapshot().shards
    backup, damaged = (
        shutil.copy(shard.path, tmp_path / "backup"),
        bytearray(shard.path.read_bytes()),
    )
    damaged[shard.extents["codes"].offset] ^= 1
    (tmp_path / "damaged").write_bytes(damaged)
    (tmp_path / "damaged").replace(shard.path)

    until(lambda: service.client.get("/health").status_code == 503)
    assert shard.path.name in service.client.get("/health").json()["problem"]
    assert shard.path.name in service.post("/identify", probe, status=500)["error"]
    service.post("/verify", probe, against_id="eye-3-0", status=500)
    assert service.metric("healthy") == 0

    backup.replace(shard.path)
    until(lambda: service.client.get("/health").status_code == 200)
    service.post("/identify", probe)
    (service.gallery.path / "manifest.json").unlink()
    assert "manifest.json is missing" in service.client.get("/health").json()["problem"]


def test_a_failed_device_or_disk_is_a_500_and_shows_in_health(start, monkeypatch):
    def fail(error):
        def failing(*_, **__):
            raise error

        return failing

    service, probe = start(), EYES.templates([100])
    with monkeypatch.context() as patch:
        patch.setattr(service.searcher, "identify", fail(gs.DeviceError("the card is gone")))
        assert service.post("/identify", probe, status=500)["error"] == "the card is gone"
        assert service.client.get("/health").json()["problem"] == "the card is gone"
    until(lambda: service.client.get("/health").status_code == 200)

    with monkeypatch.context() as patch:
        patch.setattr(Transaction, "commit", fail(OSError(28, "No space left", "people")))
        assert service.post("/enroll", probe, status=500)["error"] == "people: No space left"
        health = service.client.get("/health").json()
        assert (health["status"], health["templates"]) == ("ok", 40)
        assert "No space" in health["write_problem"]
    assert service.post("/enroll", probe)["added"] == 1
