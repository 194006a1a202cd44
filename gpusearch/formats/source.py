"""One input file, with what the user said about it."""

import io
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gpusearch.errors import InputError
from gpusearch.layout import UNKNOWN_ENCODER
from gpusearch.templates import Templates


def index_directory(directory: Path) -> dict[str, list[Path]]:
    """Return the entries of `directory` by lower-case stem. An unlistable directory has none."""
    paths_by_stem: dict[str, list[Path]] = {}
    for path in sorted(directory.glob("*")):
        paths_by_stem.setdefault(path.stem.lower(), []).append(path)
    return paths_by_stem


@dataclass(frozen=True)
class Source:
    path: Path
    name: str  # The path as the user gave it.
    id: str = ""  # From a manifest, as are the next four.
    labels: Mapping[str, str] = field(default_factory=dict)
    mask: Path | None = None
    pupil: tuple[float, float, float] | None = None
    iris: tuple[float, float, float] | None = None
    encoder: str | None = None
    previews: Path | None = None  # A folder.
    report: Callable[[float], None] = lambda share: None  # How much of the file has been read.
    content: bytes | None = field(default=None, repr=False)  # Of an upload, which has no path.
    # Called with the keys of the file that no reader uses.
    report_unused_keys: Callable[[Collection[str]], None] = lambda keys: None
    # A stream caches this function, because listing a directory per file takes quadratic time.
    index_directory: Callable[[Path], dict[str, list[Path]]] = index_directory

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.content is None else len(self.content)

    def id_of(self, own_id: str = "", number: int | str | None = None) -> str:
        """The id of a template: record `number`, from 1, if the file holds many."""
        if own_id and not self.id:
            return own_id
        return f"{self.id or self.name}{f'#{number}' if number else ''}"

    def encoder_of(self, revealed: str | None = None) -> str | None:
        """The encoder that the file reveals or, failing that, the one that the user named."""
        if revealed in (None, UNKNOWN_ENCODER):
            return self.encoder
        if self.encoder not in (None, revealed):
            raise InputError(f"its encoder is {revealed}, but --encoder says {self.encoder}")
        return revealed

    def check_unused_columns(self, *, uses_mask: bool = False) -> None:
        """Raise InputError if the manifest gives a template file values that are for images."""
        if self.pupil or self.iris:
            raise InputError("the manifest's pupil and iris circles apply only to eye images")
        if self.mask and not uses_mask:
            raise InputError("the file has its own mask, so leave the manifest's 'mask' empty")

    def template(self, code: np.ndarray, mask: np.ndarray, encoder: str | None) -> Templates:
        """The file's one template. A mask that several planes share is repeated."""
        masks = np.broadcast_to(mask, code.shape)[None]
        return Templates.from_arrays(
            code[None],
            masks,
            ids=[self.id_of()],
            encoder=self.encoder_of(encoder),
            check_masks=False,
        )
