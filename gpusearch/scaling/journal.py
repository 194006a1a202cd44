"""What a run keeps in its folder, so that it can go on after an interruption."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import gpusearch
from gpusearch import files
from gpusearch.errors import InputError
from gpusearch.gallery.lock import LOCK_NAME, BusyError, writer_lock
from gpusearch.gallery.manifest import checksum
from gpusearch.outputs import check_output_directory
from gpusearch.reports.words import number
from gpusearch.scaling.measuring import Record
from gpusearch.scaling.plan import Trial

FORMAT, VERSION = "gpusearch-scale-journal", 1
_ALIKE = ("0.2.0",)  # Earlier releases whose trials this one may carry on.
_MARGIN_BYTES = 1 << 26  # For the trials' records and the report.


class Journal:
    """A file for each finished trial, and one of the conditions that they all ran under."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        self.out = Path(out).absolute()
        self.folder = self.out / "journal"
        self.gallery, self._conditions = self.folder / "gallery", self.folder / "conditions.json"
        check_output_directory(self.out)
        if os.path.lexists(self.out) and not (self.out.is_dir() and self._is_ours()):
            raise InputError(
                f"{self.out} is in use, and not by scale; name a new or empty folder for --out"
            )

    def check(self, conditions: Record) -> None:
        """Refuse to mix trials that ran under other conditions with new ones."""
        if not any(self.folder.glob("trial-*.json")):
            return
        for name, then, now in self._changes(conditions):
            said = "" if name in ("gallery", "probes", "calibration") else f" ({then}, now {now})"
            raise InputError(
                f"{self.out} holds a run that differs in its {name.replace('_', '-')}{said}; "
                "repeat that run to resume it, or name another folder for --out"
            )

    def check_room(self, needed: int) -> None:
        existing = next(place for place in (self.out, *self.out.parents) if place.exists())
        if (needed := needed + _MARGIN_BYTES) > (free := shutil.disk_usage(existing).free):
            raise InputError(
                f"this run needs {number(needed / 1e9)} GB of disk, and {existing} has "
                f"{number(free / 1e9)} GB free; give a smaller --size, or --out on another disk"
            )

    @contextmanager
    def writing(self, conditions: Record) -> Iterator[None]:
        """Have the folder alone."""
        self.out.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(writer_lock(self.folder, wait=False))
            except BusyError:
                raise InputError(f"another run is at work in {self.out}; wait for it") from None
            self.check(conditions)
            if any(self._changes(conditions)):
                self.drop_gallery()  # It is of a run that ended before its first trial did.
                _write(self._conditions, _stamped(conditions))
            yield

    def earlier_release(self) -> dict[str, str]:
        """For the report, if another release began the run and so took some of its timings."""
        began = (_read(self._conditions) or {}).get("versions", {}).get("gpusearch")
        return {"begun with gpusearch": began} if began in _ALIKE else {}

    def load(self, trial: Trial) -> Record | None:
        return _read(self._path(trial))

    def save(self, trial: Trial, record: Record) -> None:
        _write(self._path(trial), {"trial": vars(trial), **record})

    def drop_gallery(self) -> None:
        if self.gallery.exists():
            # Renamed first, so that an interruption leaves no gallery with shards missing.
            self.gallery.rename(self.gallery.with_name(f"dropped-{os.urandom(4).hex()}"))
        for dropped in self.folder.glob("dropped-*"):
            shutil.rmtree(dropped)

    def _changes(self, conditions: Record) -> Iterator[tuple[str, Any, Any]]:
        """An option that an earlier release lacked counts as not given."""
        before = _read(self._conditions) or {}
        if isinstance(then := before.get("versions"), dict) and then.get("gpusearch") in _ALIKE:
            then["gpusearch"] = gpusearch.__version__
        for name, now in _stamped(conditions).items():
            if before.get(name) != now:
                yield name, before.get(name), now

    def _path(self, trial: Trial) -> Path:
        key = checksum(json.dumps(vars(trial)).encode())
        return self.folder / f"trial-{trial.size}-{key}.json"

    def _is_ours(self) -> bool:
        if (_read(self._conditions) or {}).get("format") == FORMAT:
            return True
        found = *self.out.iterdir(), *self.folder.glob("*")
        # What a run leaves if it is interrupted in its first moment.
        return all(
            (path == self.folder and path.is_dir())
            or path == self.folder / LOCK_NAME
            or path.name.startswith(f".{self._conditions.name}.")
            for path in found
        )


def _stamped(conditions: Record) -> Record:
    return {"format": FORMAT, "version": VERSION, **conditions}


def _read(path: Path) -> Record | None:
    """A file that is damaged counts as missing: its trial is simply run again."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return document if isinstance(document, dict) else None


def _write(path: Path, document: Any) -> None:
    with files.replacing(path) as temporary:
        temporary.write_text(json.dumps(document), encoding="utf-8")
