"""Templates out, in the format that the file's name asks for."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from gpusearch import files
from gpusearch.errors import InputError
from gpusearch.formats import hdf5, npz, open_iris
from gpusearch.formats.reading import accepted
from gpusearch.outputs import check_output_file
from gpusearch.templates import Stream, Templates, as_stream

_WRITERS: dict[str, Callable[[Path, Iterable[Templates]], None]] = {
    ".h5": hdf5.write,
    ".hdf5": hdf5.write,
    ".npz": npz.write,
    ".json": partial(open_iris.write, as_list=True),
    ".ndjson": partial(open_iris.write, as_list=False),
    ".jsonl": partial(open_iris.write, as_list=False),
}


def write_templates(
    path: str | os.PathLike[str], templates: Templates | Stream, *, overwrite: bool = False
) -> int:
    """Write templates, or a stream of them, to one private file, and return how many."""
    path, count = Path(path), 0
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: the name must end in one of {' '.join(_WRITERS)}")
    check_output_file(path, overwrite=overwrite)

    stream = as_stream(templates)
    if isinstance(templates, Iterator):
        # A generator may reuse its arrays while an earlier batch is still waiting to be written.
        stream = (item.copy() if isinstance(item, Templates) else item for item in stream)

    def counted() -> Iterator[Templates]:
        nonlocal count
        for batch in accepted(stream):
            count += len(batch)
            yield batch

    with files.replacing(path, overwrite=overwrite) as temporary:
        writer(temporary, counted())
    return count
