"""A gallery's files are private, so each new one must belong to the gallery's owner."""

import os
from pathlib import Path

from gpusearch.errors import GalleryError


def assign_gallery_owner(path: Path, manifest_path: Path) -> None:
    """Give the file at `path` to the gallery's owner, or raise GalleryError.

    That is the owner of the manifest or, if it is missing or root's, of the gallery directory.
    """
    has_manifest_owner = manifest_path.exists() and manifest_path.stat().st_uid != 0
    owner_status = (manifest_path if has_manifest_owner else manifest_path.parent).stat()
    # The file's uid is compared, not the process's, because a mount may map one to the other.
    if owner_status.st_uid in (0, path.lstat().st_uid):
        return
    try:
        os.chown(path, owner_status.st_uid, owner_status.st_gid, follow_symlinks=False)
    except PermissionError:
        # A user may create a gallery of their own in a directory that another user shares.
        if has_manifest_owner:
            raise GalleryError(
                f"{manifest_path.parent} belongs to another user, uid {owner_status.st_uid}, who "
                "could not read the new files; run the command as that user"
            ) from None
