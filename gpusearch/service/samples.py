"""From a request's files, images and bare codes to templates, by the product's own readers."""

import asyncio
import base64
import io
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpusearch.errors import InputError, Rejection
from gpusearch.formats import accepted, npz
from gpusearch.formats.doubts import InputNotices
from gpusearch.formats.reading import read_upload
from gpusearch.formats.source import Source
from gpusearch.labels import encode_labels
from gpusearch.layout import Layout
from gpusearch.parallel import core_count
from gpusearch.service.bodies import Upload
from gpusearch.service.limits import Share, check_count, check_values
from gpusearch.service.refusals import Refusal, rejection_records
from gpusearch.service.schemas import Labels, Sample, Samples
from gpusearch.templates import Templates

_MOST_READERS = 4  # Each may have a large image in memory.
_MOST_UNPACKED = 1 << 26  # Bytes of an .npz.
_FEW = 16  # Bare codes that are read between two turns of the event loop.
_ANY_IMAGE = ".png"  # The image reader tells the formats apart by their content.

Items = list[Templates | Rejection]


class Reading(NamedTuple):
    templates: Templates
    skipped: list[Rejection]
    notices: list[str]

    def remarks(self) -> dict[str, Any]:
        """The fields of `schemas.Read`."""
        return {"rejected": rejection_records(self.skipped), "notices": self.notices}


class SampleReader:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.pool = ThreadPoolExecutor(min(core_count(), _MOST_READERS), "gpusearch-reader")

    async def read(
        self, body: Samples, uploads: list[Upload], share: Share, *, skip_failed: bool = False
    ) -> Reading:
        """A request has one file in the pool at a time, so that requests take turns."""
        if not body.templates and not uploads:
            raise InputError("there are no samples; give templates in JSON, or -F file=@probe.png")
        items, count, notices = Items(), 0, InputNotices()
        inputs: list[Sample | Upload] = [*body.templates, *uploads]
        for number, given in enumerate(inputs, 1):
            name = (given.name if isinstance(given, Upload) else given.id) or str(number)
            if isinstance(given, Sample) and given.image is None:
                new = _or_rejected(name, partial(self._from_bits, given, name, body.encoder))
                if number % _FEW == 0:
                    await asyncio.sleep(0)
            else:
                read = partial(_from_file, given, name, body.encoder, notices)
                loop = asyncio.get_running_loop()
                new = await loop.run_in_executor(self.pool, _or_rejected, name, read)
            check_count(count := count + sum(map(_count, new)))
            share.hold(sum(map(_size, new)))
            items += new
            for item in new:
                if isinstance(item, Templates):
                    notices.add_templates(name, item)
        skipped: list[Rejection] = []
        batches = accepted(items, layout=self._layout, skipped=skipped if skip_failed else None)
        return Reading(Templates.concatenate(list(batches)), skipped, [*notices.format_notices()])

    def _from_bits(self, sample: Sample, name: str, encoder: str | None) -> Items:
        if sample.code is None or sample.mask is None:
            raise InputError("give a code and its mask, or an image")
        layout, planes = Layout(self._layout.shape, encoder) if encoder else self._layout, {}
        for field, text in ("code", sample.code), ("mask", sample.mask):
            if len(packed := _decoded(field, text)) != layout.packed_bytes:
                raise InputError(
                    f"its {field} has {len(packed):,} bytes, but {layout} packs into "
                    f"{layout.packed_bytes:,}; send base64 of numpy.packbits(bits)"
                )
            planes[f"{field}s"] = layout.pad(np.frombuffer(packed, np.uint8)[None])
        labels = {column: [label] for column, label in _columns(sample).items()}
        return [Templates(layout, planes).with_labels(ids=[name], **labels)]


def _from_file(
    given: Sample | Upload, name: str, encoder: str | None, notices: InputNotices
) -> Items:
    if isinstance(given, Upload):
        content, labels, suffix = given.content, given.labels, given.suffix or _ANY_IMAGE
    elif given.code is None and given.mask is None:
        content, labels, suffix = _decoded("image", given.image or ""), given, _ANY_IMAGE
    else:
        raise InputError("give a code and its mask, or an image, but not both")
    encode_labels("ids", [labels.id or name])  # Before each template of the file gets a copy.
    for column, label in _columns(labels).items():
        encode_labels(column, [label])
    if suffix == ".npz":
        _check_archive(content)
    elif "json" in suffix:
        check_values(content)
    path = Path(f"upload{suffix}")  # It only picks the reader.
    source = Source(
        path,
        name,
        labels.id or "",
        _columns(labels),
        encoder=encoder,
        content=content,
        report_unused_keys=partial(notices.add_unused_keys, name),
    )
    items, count = Items(), 0
    for item in read_upload(source):
        check_count(count := count + _count(item))
        items.append(item)
    return items


def _check_archive(content: bytes) -> None:
    """Judge an .npz by its headers, before any of it is unpacked."""
    entries = []
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(content)) as archive:
        entries = archive.infolist()  # If this fails, the reader will too, and say why.
    # Of the other methods, Python unpacks more than an entry declares.
    if {entry.compress_type for entry in entries} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise InputError("it is not compressed as NumPy does it; save it with numpy.savez")
    if sum(entry.file_size for entry in entries) > _MOST_UNPACKED:
        raise Refusal(413, f"an .npz may unpack to {_MOST_UNPACKED:,} bytes; send less at a time")
    with npz.members(io.BytesIO(content), ["codes"]) as arrays:
        counts = [count for member in arrays.values() for count in member.shape[:1]]
    check_count(sum(counts))


def _or_rejected(name: str, read: Callable[[], Items]) -> Items:
    try:
        return read()
    except InputError as error:
        return [Rejection(name, str(error))]


def _decoded(field: str, text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        raise InputError(
            f"its {field} is not base64; give the standard kind, with no prefix"
        ) from None


def _columns(labels: Labels) -> dict[str, str]:
    columns = {"subjects": labels.subject, "eyes": labels.eye, "captured": labels.captured}
    return {column: label for column, label in columns.items() if label}


def _count(item: Templates | Rejection) -> int:
    return 1 if isinstance(item, Rejection) else len(item)


def _size(item: Templates | Rejection) -> int:
    return 0 if isinstance(item, Rejection) else sum(c.nbytes for c in item.columns.values())
