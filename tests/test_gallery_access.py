"""Writers under another uid, and on a file system with no locks."""

import errno
import os
from pathlib import Path

import pytest
from helpers import contents, random_templates

import gpusearch as gs

fcntl = pytest.importorskip("fcntl")
OWNER_IDS = 54321, 54322
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change owners")


def list_owners(directory):
    return {(path.stat().st_uid, path.stat().st_gid) for path in directory.iterdir()}


@pytest.fixture(name="gallery")
def create_gallery_of_another_user(make_gallery):
    gallery = make_gallery(random_templates(40))
    (gallery.path / "writer.lock").unlink()
    for path in gallery.path.iterdir():
        os.chown(path, *OWNER_IDS)
    return gallery


@requires_root
def test_files_that_root_writes_belong_to_the_gallery_owner(gallery):
    gallery.enroll(random_templates(3, seed=1))
    gallery.delete(["t0-0"])
    gallery.compact()
    with gs.Searcher(gallery, device="reference") as searcher:
        searcher.build_index("sketch")
    assert list_owners(gallery.path) == {OWNER_IDS}


@requires_root
def test_gallery_that_root_creates_belongs_to_the_directory_owner(tmp_path):
    os.chown(tmp_path, *OWNER_IDS)
    templates = random_templates(3)
    gs.Gallery.create_with(tmp_path, templates, layout=templates.layout)
    assert list_owners(tmp_path) == {OWNER_IDS}


@requires_root
def test_default_tokens_that_root_creates_belong_to_the_gallery_owner(gallery):
    from gpusearch.cli.serving import _tokens

    _, tokens_path = _tokens(None, gallery.path)
    assert Path(tokens_path).stat().st_uid == OWNER_IDS[0]


@requires_root
@pytest.mark.parametrize("has_lock_file", [False, True])
def test_writer_that_cannot_change_owners_is_rejected(gallery, monkeypatch, has_lock_file):
    def deny_chown(*arguments, **options):
        raise PermissionError

    if has_lock_file:
        gallery.delete([])
    expected = contents(gallery)
    monkeypatch.setattr(os, "chown", deny_chown)
    for write in (
        lambda: gallery.enroll(random_templates(1, seed=1)),
        lambda: gallery.delete(["t0-0"]),
    ):
        with pytest.raises(gs.GalleryError, match="belongs to another user, uid 54321"):
            write()
    assert (contents(gallery), list_owners(gallery.path)) == (expected, {OWNER_IDS})


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_gallery_can_be_exported_but_not_changed(
    make_gallery, tmp_path, monkeypatch, error_number
):
    def fail_flock(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    gallery = make_gallery(random_templates(3))
    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with pytest.raises(gs.GalleryError, match="does not support flock"):
        gallery.delete(["t0-0"])
    assert gs.write_templates(tmp_path / "all.h5", gallery.batches()) == 3
    assert set(tmp_path.iterdir()) == {gallery.path, tmp_path / "all.h5"}
