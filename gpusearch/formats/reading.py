"""Any mix of inputs, as one stream of templates."""

import itertools
import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from gpusearch.errors import InputError, RejectedError, Rejection
from gpusearch.formats import hdbif, hdf5, images, matlab, npz, open_iris
from gpusearch.formats.discovery import Paths, discover, rejection
from gpusearch.formats.doubts import InputNotices
from gpusearch.formats.failures import (
    FailedSample,
    attach_failures,
    concatenate_batches,
    get_failures,
    get_labels,
)
from gpusearch.formats.masks import IMAGE_SUFFIXES, is_mask_file
from gpusearch.formats.source import Source, index_directory
from gpusearch.layout import Layout
from gpusearch.outputs import check_output_directory
from gpusearch.parallel import parallel_map
from gpusearch.templates import Stream, Templates

log = logging.getLogger(__name__)

# A reader returns a file's one template, which happens on all cores, or a lazy stream of many.
Reader = Callable[[Source], Templates | Stream]

# By the end of the file's name. The first that fits is taken.
_READERS: dict[str, Reader] = {
    "_tmpl.npz": hdbif.read,
    **dict.fromkeys(IMAGE_SUFFIXES, images.read),
    ".h5": hdf5.read,
    ".hdf5": hdf5.read,
    ".npz": npz.read,
    ".json": open_iris.read,
    ".ndjson": open_iris.read,
    ".jsonl": open_iris.read,
    ".mat": matlab.read,
}
# The others look for a mask on the disk, or use the HDF5 library, which damage can hang.
_UPLOAD_READERS = images.read, npz.read, open_iris.read, matlab.read
_UNSUPPORTED_IMAGES = (
    *(".avif", ".dcm", ".dng", ".heic", ".heif", ".iir", ".jls"),
    *(".jxl", ".pcx", ".ras", ".raw", ".tga", ".wsq"),
)
# Files that probably hold eyes or templates, but have no reader. They are rejected even in a
# directory, where skipping them would lose samples.
_UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys([".pkl", ".pickle"], open_iris.PICKLE_ERROR),
    ".npy": "an .npy file holds one array; use numpy.savez(path, codes=codes, masks=masks)",
    **dict.fromkeys(_UNSUPPORTED_IMAGES, "its image format is not supported; convert it to PNG"),
}
_PICKLE_HEADER = re.compile(rb"\x80[\x02-\x05]")  # The opcode PROTO and a protocol version.
_MAX_CONSECUTIVE_REJECTIONS = 100


def stream_templates(
    inputs: Paths,
    *,
    encoder: str | None = None,
    id_prefix: str = "",
    previews: str | os.PathLike[str] | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Iterator[Templates | Rejection]:
    """Read files, folders and manifests in batches, with a `Rejection` for each input at fault.

    `encoder` names the encoder of files that do not reveal theirs. A picture of what was found in
    each image goes to the folder `previews`. `progress` is called with the share that is done.
    """
    folder = None if previews is None else Path(previews)
    if folder:
        check_output_directory(folder)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = list(discover(inputs, is_input))

    def start(index: int) -> Stream:
        def report(share: float) -> None:
            progress((index + share) / len(found))

        if isinstance(source := found[index], Rejection):
            return [source]
        source = replace(
            source,
            encoder=encoder,
            previews=folder,
            report=report,
            report_unused_keys=partial(notices.add_unused_keys, source.name),
            index_directory=index_directory_once,
        )
        return _read(source, id_prefix)

    notices, index_directory_once = InputNotices(), cache(index_directory)
    for index, stream in enumerate(parallel_map(start, range(len(found)))):
        for item in stream:
            if isinstance(item, Templates):
                notices.add_templates(found[index].name, item)
            yield item
        progress((index + 1) / len(found))
    for message in notices.format_notices():
        log.warning("%s", message)


def read_templates(inputs: Paths, *, encoder: str | None = None, id_prefix: str = "") -> Templates:
    """Read all of the inputs, which must share a layout, or raise `RejectedError`.

    The result carries the failures that encoded files store, so that an evaluation counts them.
    """
    stream = stream_templates(inputs, encoder=encoder, id_prefix=id_prefix)
    return concatenate_batches(list(accepted(stream)))


def read_upload(source: Source) -> Stream:
    """Read a source's `content`. Its path only tells the kind, and no file is ever opened."""
    if _reader(source.path) in _UPLOAD_READERS:
        return _read(source, "")
    kinds = " ".join(ending for ending, reader in _READERS.items() if reader in _UPLOAD_READERS)
    reason = f"the kinds that can be uploaded are {kinds}; `gpusearch encode` makes an .npz"
    return [Rejection(source.name, _UNSUPPORTED_SUFFIXES.get(source.path.suffix, reason))]


def accepted(
    stream: Stream, *, layout: Layout | None = None, skipped: list[Rejection] | None = None
) -> Iterator[Templates]:
    """Yield the batches of one layout, by default the first one's.

    The other items go to `skipped`, and the last batch carries them too, so that a template file
    stores them. Without `skipped`, or with no batch at all, they end the stream in a
    `RejectedError`.
    """
    rejections = [] if skipped is None else skipped
    initial_count = len(rejections)
    last_batch = None
    for item in stream:
        if isinstance(item, Rejection):
            rejections.append(item)
        elif problem := (layout := layout or item.layout).mismatch(item.layout):
            rejections.append(Rejection(item.name, problem))
        else:
            if last_batch is not None:
                yield last_batch
            last_batch = item
    if rejections and (skipped is None or last_batch is None):
        raise RejectedError(rejections)
    if last_batch is None:
        raise InputError("there are no templates")
    yield attach_failures(last_batch, rejections[initial_count:])


def is_input(path: Path) -> bool:
    """Return whether a file that is found in a directory should be read or rejected."""
    reader = _reader(path)
    if reader is None:
        return path.suffix.lower() in _UNSUPPORTED_SUFFIXES or _is_misnamed_image(path)
    if reader is images.read and path.is_file():
        from gpusearch.imaging.reading import is_preview_file

        is_preview = path.suffix.lower() == ".png" and is_preview_file(path)
        return not (is_preview or is_mask_file(path))
    return True


def _is_misnamed_image(path: Path) -> bool:
    from gpusearch.imaging.reading import detect_image_format

    return path.is_file() and detect_image_format(path) is not None


def _reader(path: Path) -> Reader | None:
    name = path.name.lower()
    return next((reader for ending, reader in _READERS.items() if name.endswith(ending)), None)


def _read(source: Source, id_prefix: str) -> Stream:
    try:
        result = _select_reader(source)(source)
    except (InputError, OSError, ValueError) as error:
        return [_reject_file(source, error, id_prefix)]
    if isinstance(result, Templates):
        return _apply_labels(source, [result], id_prefix)
    if source.content is None:  # The service stops an upload at its own limit on records.
        result = _summarise_rejections(source, result)
    return _apply_labels(source, result, id_prefix)


def _select_reader(source: Source) -> Reader:
    path = source.path
    if source.content is None:
        path.stat()  # A missing file is that, whatever its name.
        if not path.is_file():  # Opening a FIFO would block.
            raise InputError("it is not a regular file")
    with source.open() as file:
        if _PICKLE_HEADER.match(file.read(2)):
            raise InputError(open_iris.PICKLE_ERROR)
    if reader := _reader(path):
        return reader
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise InputError(_UNSUPPORTED_SUFFIXES[path.suffix.lower()])
    if _is_misnamed_image(path):
        raise InputError("it is an image, but its name has no image suffix; rename or remove it")
    kinds = " ".join(ending for ending in _READERS if ending.startswith("."))
    raise InputError(f"its kind is unknown; the kinds read are {kinds}, and .csv manifests")


def _summarise_rejections(source: Source, stream: Stream) -> Stream:
    """Replace the end of a long run of invalid records by one rejection that counts them."""
    # A `FailedSample` is a valid record of a failure to acquire, so each one must be counted.
    for is_invalid, run in itertools.groupby(stream, lambda item: type(item) is Rejection):
        if not is_invalid:
            yield from run
            continue
        yield from itertools.islice(run, _MAX_CONSECUTIVE_REJECTIONS)
        for count, last_item in deque(enumerate(run, 1), maxlen=1):
            yield Rejection(source.name, f"{count:,} more records are invalid, up to {last_item}")


def _apply_labels(source: Source, stream: Stream, id_prefix: str) -> Stream:
    """Apply the manifest's labels and `id_prefix`, and turn a reader's error into a rejection."""
    template_count, is_empty = 0, True
    try:
        for item in stream:
            is_empty = False
            if isinstance(item, Rejection):
                yield _label_failure(source, item, id_prefix)
                continue
            labels = {name: [label] * len(item) for name, label in source.labels.items()}
            if id_prefix:
                labels["ids"] = [id_prefix + name for name in item.ids]
            failures = [_label_failure(source, one, id_prefix) for one in get_failures(item)]
            if failures:
                log.info("%s records inputs that failed to encode: %d.", source.name, len(failures))
            yield attach_failures(item.with_labels(**labels), failures)
            template_count += len(item)
        if is_empty:
            raise InputError("it holds no templates")
    except (InputError, OSError, UnicodeError) as error:
        failure = _reject_file(source, error, id_prefix)
        if template_count:
            note = f"; only its first {template_count:,} valid templates were read, and none after"
            failure = Rejection(failure.name, failure.reason + note)
        yield failure


def _reject_file(source: Source, error: Exception, id_prefix: str) -> Rejection:
    failure = rejection(source.name, error)
    if source.id or source.labels or id_prefix:
        failure = FailedSample(*failure, {"ids": source.id_of()})
    return _label_failure(source, failure, id_prefix)


def _label_failure(source: Source, failure: Rejection, id_prefix: str) -> Rejection:
    labels = {**get_labels(failure), **source.labels}
    if "ids" in labels:
        labels["ids"] = id_prefix + labels["ids"]
    return FailedSample(*failure, labels) if labels else failure
