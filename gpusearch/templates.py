"""A batch of iris templates with their labels."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpusearch.bits import MASK_SAMPLE, as_array, as_bits, inversion
from gpusearch.errors import InputError, Rejection
from gpusearch.labels import SPELLINGS, decode_labels, encode_labels
from gpusearch.layout import Layout, check_axes, describe_axis_error
from gpusearch.text import printable

log = logging.getLogger(__name__)

Labels = Iterable[Any] | None

# What images give beside the code: the type of each column, and the shape of one template's entry.
FEATURES = {"quality": (np.float32, (4,)), "keypoints": (np.uint8, (100, 20))}
COLUMNS = ("codes", "masks", *SPELLINGS, *FEATURES)


def get_blank_value(column_name: str) -> np.ndarray:
    """Return the scalar array that stands for a missing entry of this column."""
    dtype, _ = FEATURES.get(column_name, ("S1", ()))
    return np.full((), np.nan, dtype) if column_name == "quality" else np.zeros((), dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Templates:
    """Packed codes and masks of one layout. A set mask bit means usable.

    Make them with `from_arrays`, `from_packed` or `gpusearch.read_templates`. Indexing by a
    number, a slice or an array gives `Templates` again.
    """

    layout: Layout
    # Arrays with a row for each template, as a gallery stores them. Only codes, masks and ids
    # are always there.
    columns: Mapping[str, np.ndarray]

    @classmethod
    def from_arrays(
        cls,
        codes: ArrayLike,
        masks: ArrayLike,
        *,
        ids: Labels = None,
        subjects: Labels = None,
        eyes: Labels = None,
        captured: Labels = None,
        encoder: str | None = None,
        check_masks: bool = True,
    ) -> "Templates":
        """Take arrays of 0 and 1, of shape `(n, rows, columns, ...)`. Ids default to 0, 1, ...

        With `check_masks`, masks that look inverted and axes that look transposed get a logged
        warning. Wrong axes for a known `encoder` always raise InputError.
        """
        codes, masks = as_array("codes", codes), as_array("masks", masks)
        if codes.ndim < 3:
            raise InputError(
                f"codes must have the shape (n, rows, columns, ...), not {codes.shape}"
            )
        if masks.shape != codes.shape:
            raise InputError(f"masks have the shape {masks.shape}, but codes {codes.shape}")
        layout = Layout(codes.shape[1:], encoder)
        codes, masks = as_bits("codes", codes), as_bits("masks", masks)
        labels = {"ids": ids, "subjects": subjects, "eyes": eyes, "captured": captured}
        return cls._labelled(layout, layout.pack(codes), layout.pack(masks), labels, check_masks)

    @classmethod
    def from_packed(
        cls,
        codes: ArrayLike,
        masks: ArrayLike,
        *,
        shape: Sequence[int],
        ids: Labels = None,
        subjects: Labels = None,
        eyes: Labels = None,
        captured: Labels = None,
        encoder: str | None = None,
        check_masks: bool = True,
    ) -> "Templates":
        """Take `numpy.packbits(bits.reshape(n, -1), axis=1)` of templates of the given shape.

        Rows of a whole number of 512 bits are used in place, so they may be memory-mapped.
        """
        layout = Layout(shape, encoder)
        codes, masks = as_array("codes", codes), as_array("masks", masks)
        for name, packed in ("codes", codes), ("masks", masks):
            fits = packed.shape[1:] in {(layout.packed_bytes,), (layout.row_bytes,)}
            if packed.dtype != np.uint8 or not fits:
                raise InputError(
                    f"packed {name} of the shape {layout.shape} must be uint8 "
                    f"(n, {layout.packed_bytes}), not {packed.dtype} {packed.shape}"
                )
        if len(masks) != len(codes):
            raise InputError(f"there are {len(masks):,} masks for {len(codes):,} codes")
        labels = {"ids": ids, "subjects": subjects, "eyes": eyes, "captured": captured}
        return cls._labelled(layout, layout.pad(codes), layout.pad(masks), labels, check_masks)

    @classmethod
    def _labelled(
        cls,
        layout: Layout,
        codes: np.ndarray,
        masks: np.ndarray,
        labels: dict[str, Labels],
        check_masks: bool,
    ) -> "Templates":
        if labels["ids"] is None:
            labels["ids"] = range(len(codes))
        check_axes(layout)
        if check_masks and (axis_error := describe_axis_error(layout)):
            log.warning("%s.", axis_error)
        made = cls(layout, {"codes": codes, "masks": masks}).with_labels(**labels)
        if check_masks and (doubt := inversion(made.usable_share(), len(made))):
            log.warning("%s: %s", printable(made.name), doubt)
        return made

    @classmethod
    def concatenate(cls, batches: Sequence["Templates"]) -> "Templates":
        """Join one or more batches of the same layout."""
        first, *others = batches
        for other in others:
            if problem := first.layout.mismatch(other.layout):
                raise InputError(f"{other.name}: {problem}")
        if not others:
            return first
        names = [name for name in COLUMNS if any(name in batch.columns for batch in batches)]
        return cls(
            first.layout,
            {name: np.concatenate([batch.column(name) for batch in batches]) for name in names},
        )

    def with_labels(self, **labels: Labels) -> "Templates":
        """Return these templates with other `ids`, `subjects`, `eyes` or `captured` dates."""
        columns = dict(self.columns)
        for name, values in labels.items():
            if values is None:
                continue
            column = columns[name] = encode_labels(name, values)
            if len(column) != len(self):
                raise InputError(f"there are {len(column):,} {name} for {len(self):,} templates")
            blank = column == b""
            if name == "ids" and blank.any():
                raise InputError(f"template {blank.argmax():,} has an empty id")
            if name != "ids" and blank.all():
                del columns[name]
        return Templates(self.layout, columns)

    def column(self, name: str) -> np.ndarray:
        """One of `COLUMNS`. An absent one is blank: empty labels, NaN quality, zero keypoints."""
        if name in self.columns:
            return self.columns[name]
        _, shape = FEATURES.get(name, (None, ()))
        return np.broadcast_to(get_blank_value(name), (len(self), *shape))

    @property
    def codes(self) -> np.ndarray:
        """Packed: uint8 `(n, layout.row_bytes)`."""
        return self.columns["codes"]

    @property
    def masks(self) -> np.ndarray:
        """Packed like `codes`."""
        return self.columns["masks"]

    @cached_property
    def ids(self) -> list[str]:
        return decode_labels(self.column("ids"))

    @cached_property
    def subjects(self) -> list[str]:
        return decode_labels(self.column("subjects"))

    @cached_property
    def eyes(self) -> list[str]:
        return decode_labels(self.column("eyes"))

    @cached_property
    def captured(self) -> list[str]:
        return decode_labels(self.column("captured"))

    @property
    def name(self) -> str:
        """What a message calls these templates."""
        first = decode_labels(self.column("ids")[:1]) or ["no templates"]
        return f"{first[0]} and {len(self) - 1:,} more" if len(self) > 1 else first[0]

    def unpack(self) -> tuple[np.ndarray, np.ndarray]:
        """Return codes and masks as bool `(n, rows, columns, ...)`."""
        return self.layout.unpack(self.codes), self.layout.unpack(self.masks)

    def usable_bits(self) -> np.ndarray:
        return np.bitwise_count(self.masks.view(np.uint64)).sum(axis=1, dtype=np.int32)

    def usable_share(self) -> float:
        """The mean share of usable bits, from a sample if there are many templates."""
        sample = self.masks[:: len(self) // MASK_SAMPLE + 1]
        return int(np.bitwise_count(sample).sum()) / max(len(sample) * self.layout.bits, 1)

    def copy(self) -> "Templates":
        """Return these templates in new arrays. A slice shares its arrays with its source."""
        columns = {name: np.array(column) for name, column in self.columns.items()}
        return replace(self, columns=columns)

    def batches(self, size: int) -> Iterator["Templates"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator["Templates"]:
        return self.batches(1)

    def __getitem__(self, rows: int | slice | Sequence[int] | np.ndarray) -> "Templates":
        if isinstance(rows, int | np.integer):
            rows = [int(rows)]
        # Kernels ignore strides, so a slice with a step has to be copied.
        taken = {name: np.ascontiguousarray(column[rows]) for name, column in self.columns.items()}
        return Templates(self.layout, taken)

    def __repr__(self) -> str:
        return f"<Templates: {len(self):,} of {self.layout}>"


# Batches as they are read, with a rejection in the place of each input that could not be.
Stream = Iterable[Templates | Rejection]


def as_stream(templates: Templates | Stream) -> Stream:
    """Take one batch or many, and refuse anything else, such as file names."""
    is_many = isinstance(templates, Iterable) and not isinstance(templates, Templates)
    for item in templates if is_many else [templates]:
        yield item if isinstance(item, Rejection) else check_templates(item)


def check_templates(value: object) -> Templates:
    if not isinstance(value, Templates):
        raise InputError(
            f"expected Templates, not {type(value).__name__}: see read_templates and from_arrays"
        )
    return value
