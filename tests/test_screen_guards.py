"""The duplicate screen rejects what it cannot check, and leaves a shared searcher unchanged."""

import pytest
from outliers import POPULATION, append_unchecked, create_templates, retain_columns

import gpusearch as gs
from gpusearch.duplicates import pairs

SCREEN = gs.DuplicateScreen(device="cpu")


@pytest.fixture(name="gallery")
def create_gallery(make_gallery):
    return make_gallery(POPULATION.templates(range(700)))


def get_reasons(gallery, templates, screen=SCREEN):
    return dict(gallery.enroll(templates, screen=screen, skip_failed=True).rejected)


@pytest.mark.parametrize("score", ["sqrt", "raw"])
@pytest.mark.parametrize("column_count", [20, 28, 40, 64])
def test_screen_rejects_sparse_copies(gallery, column_count, score):
    copies = retain_columns(POPULATION.templates(range(30)), column_count, "copy")
    reasons = get_reasons(gallery, copies, gs.DuplicateScreen(device="cpu", score=score))
    assert set(reasons) == set(copies.ids)
    assert all("duplicate" in reason or "usable" in reason for reason in reasons.values())


@pytest.mark.parametrize("column_count", [8, 16, 48, 64])
def test_screen_rejects_partly_constant_copies(gallery, column_count):
    codes, masks = POPULATION.templates(range(30)).unpack()
    codes[:, :, :column_count] = False
    copies = create_templates(codes, masks, "copy")
    assert set(get_reasons(gallery, copies)) == set(copies.ids)


def test_rejected_sparse_template_does_not_block_full_sample(gallery):
    full_sample = POPULATION.templates([5000])
    sparse_sample = retain_columns(full_sample, 30, "sparse")
    reasons = get_reasons(gallery, gs.Templates.concatenate([sparse_sample, full_sample]))
    assert list(reasons) == ["sparse-0"]
    assert "bits are usable" in reasons["sparse-0"]


def test_screen_rejects_sparse_first_template(tmp_path):
    gallery = gs.Gallery.create(tmp_path / "empty", layout=POPULATION.layout)
    with pytest.raises(gs.RejectedError, match="cannot be ruled out"):
        gallery.enroll(retain_columns(POPULATION.templates([1]), 20, "sparse"), screen=SCREEN)


def test_dedupe_warns_of_uncheckable_templates(gallery, caplog):
    gs.find_duplicates(gallery, device="cpu", resume=False)
    assert not caplog.text
    append_unchecked(gallery, retain_columns(POPULATION.templates([5000, 5001]), 20, "sparse"))
    gs.find_duplicates(gallery, device="cpu", resume=False)
    assert "Duplicates of 2 of the templates may be missed. The first is sparse-0" in caplog.text


def test_rejected_enrolment_keeps_thresholds_of_shared_searcher(gallery, monkeypatch, caplog):
    monkeypatch.setattr(pairs, "LARGE_JOB", 1)
    caplog.set_level("INFO", "gpusearch")
    # So many copies of so few eyes make the screen refit the gallery's model, not the draft's.
    copies = POPULATION.templates([*range(5000, 5100)] * 30).with_labels(ids=range(3000))
    alias = POPULATION.templates([7]).with_labels(ids=["alias"], subjects=["alias"])
    probes = POPULATION.templates(range(5), sample=1)
    with gs.Searcher(gallery, device="cpu") as searcher:
        expected_thresholds = [ranking.threshold for ranking in searcher.identify(probes)]
        with pytest.raises(gs.RejectedError, match="alias"):
            gallery.enroll([copies, alias], screen=gs.DuplicateScreen(searcher=searcher))
        assert "Fitting the thresholds" in caplog.text
        assert [ranking.threshold for ranking in searcher.identify(probes)] == expected_thresholds


@pytest.mark.parametrize(
    ("name", "value"),
    [("device", "auto"), ("score", "raw"), ("max_shift", 0), ("min_bits", 9), ("threads", 1)],
)
def test_screen_rejects_search_option_with_searcher(gallery, name, value):
    with (
        gs.Searcher(gallery, device="cpu") as searcher,
        pytest.raises(gs.InputError, match=f"{name} cannot be given with searcher"),
    ):
        gs.DuplicateScreen(searcher=searcher, **{name: value})


def test_screened_enrolment_rejects_enrolled_id_with_another_subject(gallery, run, start):
    relabelled = POPULATION.templates([7]).with_labels(subjects=["bob"])
    gs.write_templates("relabelled.h5", relabelled)
    result = run("enroll", gallery.path, "relabelled.h5", "--reject-duplicates", status=1)
    assert "'eye-7', not 'bob'" in result.err

    service = start(gallery, screened=True)
    assert "'eye-7', not 'bob'" in service.post("/enroll", relabelled, status=409)["error"]
    renamed = relabelled.with_labels(ids=["another id"])
    assert "duplicate of eye-7-0" in service.post("/enroll", renamed, status=409)["error"]
    assert len(gallery) == 700
