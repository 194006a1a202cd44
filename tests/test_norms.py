"""Z-norm and T-norm."""

import json
import threading

import emulator
import numpy as np
import pytest

import gpusearch as gs
from gpusearch.backends.selection import Closest
from gpusearch.search import moments as summing
from gpusearch.search import norms

EYES = gs.Population(seed=6)
ENROLLED = EYES.templates(range(90))
PROBES = EYES.templates(range(85, 95), sample=1)


def all_scores(searcher, probes, **options):
    found = searcher.identify(probes, k=len(ENROLLED), **options)
    return np.array(
        [[c.score for c in sorted(r, key=lambda c: ENROLLED.ids.index(c.id))] for r in found]
    )


def moments(scores):
    impostors = np.sort(scores, axis=1)[:, 2:]
    return impostors.mean(axis=1), impostors.std(axis=1)


@pytest.mark.parametrize(("score", "batch_size"), [("sqrt", 256), ("raw", 256), ("sqrt", 89)])
def test_scores_are_in_deviations_of_the_probes_or_the_templates_impostors(
    make_gallery, score, batch_size
):
    with gs.Searcher(make_gallery(ENROLLED, shard_rows=40), device="cpu", score=score) as searcher:
        searcher.matcher.batch_size = batch_size
        plain, z, t = (all_scores(searcher, PROBES, norm=norm) for norm in (None, "z", "t"))
        means, deviations = moments(all_scores(searcher, ENROLLED))

    np.testing.assert_allclose(z, (plain - means) / deviations, atol=1e-4)
    means, deviations = moments(plain)
    np.testing.assert_allclose(t.T, (plain.T - means) / deviations, atol=1e-4)


@pytest.mark.parametrize("norm", norms.NORMS)
def test_the_closest_and_the_matches_are_exact(make_gallery, monkeypatch, norm):
    monkeypatch.setattr(norms, "_ROWS", 16)
    gallery = make_gallery(ENROLLED, shard_rows=40)
    gallery.delete(["eye-86-0"])
    with gs.Searcher(gallery, device="cpu", score="sqrt") as searcher:
        whole = searcher.identify(PROBES, k=100, norm=norm)
        cut = whole[0][5].score

        assert {len(ranking) for ranking in whole} == {89}
        assert searcher.identify(PROBES, k=3, norm=norm) == [r[:3] for r in whole]
        assert searcher.identify(PROBES, k=None, norm=norm) == [r.matches for r in whole]
        within = searcher.identify(PROBES, k=None, norm=norm, threshold=cut)
    assert [[c.id for c in r] for r in within] == [
        [c.id for c in r if c.score <= cut] for r in whole
    ]


def test_all_cards_work_on_z_norm_at_once(emulate, make_gallery, monkeypatch):
    emulate(emulator.Cupy(80, device_count=2))
    gallery, options = make_gallery(ENROLLED[:36], shard_rows=9), {"max_shift": 0}
    with gs.Searcher(gallery, device="cpu", **options) as searcher:
        expected = searcher.identify(PROBES[:2], norm="z")

    def met(run):
        return lambda *given: (meeting.wait(), run(*given))[1]

    meeting = threading.Barrier(2, timeout=10)
    for job in Closest, summing.Summaries:
        monkeypatch.setattr(job, "run", met(job.run))
    with gs.Searcher(gallery, device="gpu", **options) as searcher:
        assert [*map(list, searcher.identify(PROBES[:2], norm="z"))] == [*map(list, expected)]


def test_a_norm_accepts_no_one_whom_the_plain_search_refuses(make_gallery):
    probes = EYES.templates(range(60, 600), sample=1)
    with gs.Searcher(make_gallery(ENROLLED), device="cpu") as searcher:
        plain, z, t = (
            {
                (r.probe, c.id)
                for r in searcher.identify(probes, fpir=0.3, norm=norm)
                for c in r.matches
            }
            for norm in (None, "z", "t")
        )
    assert {(f"eye-{n}-1", f"eye-{n}-0") for n in range(60, 90)} < z < plain == t


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (90, {"norm": "s"}, "z or t"),
        (90, {"norm": "z", "index": "sketch"}, "without an index"),
        (10, {"norm": "t"}, "30 different eyes"),
    ],
)
def test_a_norm_that_cannot_be_had_is_refused(make_gallery, size, options, message):
    with pytest.raises(gs.InputError, match=message):
        gs.Searcher(make_gallery(ENROLLED[:size]), device="cpu").identify(PROBES, **options)


@pytest.mark.parametrize("norm", norms.NORMS)
def test_the_command_line_names_its_norm(make_gallery, run, norm):
    codes, masks = PROBES[:2].unpack()
    masks[1] = False
    gs.write_templates("p.h5", gs.Templates.from_arrays(codes, masks, encoder=EYES.layout.encoder))
    out = run(
        "identify", make_gallery(ENROLLED).path, "p.h5", "--norm", norm, "--format", "json"
    ).out

    document = json.loads(out)
    mate, blank = document["results"]
    assert document["norm"] == norm
    assert mate["candidates"][0]["score"] < mate["threshold"] < -4
    assert not blank["candidates"]
