"""What requests may hold and what answers hold. The API's description is made from these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from gpusearch.labels import MAX_LABEL_BYTES
from gpusearch.service.limits import MOST_TEMPLATES, MOST_TOP

Label = Annotated[str, Field(max_length=MAX_LABEL_BYTES)]
Rate = Annotated[float, Field(gt=0, lt=1)]


class Record(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )


class Labels(Record):
    id: Label | None = None
    """Needed to enrol from JSON. A file's is otherwise the one inside it, or else its name."""
    subject: Label | None = None
    """The person."""
    eye: Label | None = None
    """L or R, in any usual spelling."""
    captured: Label | None = None
    """YYYY-MM-DD."""


class Sample(Labels):
    """A code with its mask, or an image."""

    code: str | None = Field(None, repr=False)
    """Base64 of numpy.packbits(bits), in the gallery's shape: C order, high bit first."""
    mask: str | None = Field(None, repr=False)
    """Like the code. A set bit means usable."""
    image: str | None = Field(None, repr=False)
    """Base64 of a PNG, JPEG, BMP or TIFF file."""


class Samples(Record):
    templates: list[Sample] = Field([], max_length=MOST_TEMPLATES)
    """In a form, these are the parts named file, with id, subject, eye and captured as fields."""
    encoder: Label | None = None
    """The encoder of files that do not reveal theirs. Bare codes are taken for the gallery's."""


class Identify(Samples):
    top: int | None = Field(None, ge=1, le=MOST_TOP)
    """Candidates for each probe: 10 unless given."""
    all_matches: bool = False
    """Every match and nothing else, in place of top."""
    fpir: Rate | None = None
    """How often a stranger may get any match: 0.001 unless given."""
    threshold: float | None = None
    """A score of at most this matches. The server must have been started with --score."""
    skip_failed: bool = False
    """Go on with the good inputs, and list the others."""


class Verify(Samples):
    against_id: Label | None = None
    """Compare one probe with this enrolled template."""
    against_subject: Label | None = None
    """Or with this subject's templates. With neither, two samples are compared."""
    fmr: Rate | None = None
    """How often a stranger may match: 1e-6 unless given."""
    threshold: float | None = None
    """A score of at most this matches. The server must have been started with --score."""


class Enroll(Samples):
    skip_failed: bool = False
    """Go on with the good inputs, and list the others."""


class Delete(Record):
    ids: list[Label] = Field(min_length=1, max_length=MOST_TEMPLATES)
    """In a form, repeat the field."""


class Rejected(Record):
    input: str
    """A file's name, an id, or a sample's number from 1."""
    reason: str


class Candidate(Record):
    rank: int
    id: str
    subject: str | None
    eye: str | None
    score: float
    """Lower is closer."""
    distance: float
    """The share of the bits that disagree."""
    bits: int
    """Usable in both."""
    shift: int
    """In columns."""
    match: bool
    false_match_chance: float
    """How often a stranger like the probe finds anything as close in this gallery."""


class Decided(Record):
    decision: Literal["match", "no match", "undecided"]
    """Undecided if nothing matches, and a typical mate could not have matched either."""
    reason: str | None
    """Why the decision is undecided; otherwise null."""


class Ranking(Decided):
    probe: str
    threshold: float | None
    """A score of at most this is a match, unless the enrolled template is an outlier."""
    compared: int
    candidates: list[Candidate]
    """Closest first."""
    generation: int
    """Of the gallery that this probe met. A large request takes several scans."""


class Read(Record):
    rejected: list[Rejected]
    """What skip_failed left out."""
    notices: list[str]
    """Warnings about the inputs, such as masks that look inverted or keys that are not read."""


class Identified(Read):
    device: str
    score: str
    """The scoring rule."""
    generation: int
    """The earliest that any probe met."""
    norm: None
    results: list[Ranking]
    """In the order of the probes."""


class Verified(Decided):
    a: str
    """The probe."""
    b: str
    """The other sample, or the enrolled template. Of a subject's, the closest match, if any."""
    score: float | None
    """Null, like the next four, if too few bits are usable in both."""
    distance: float | None
    bits: int | None
    shift: int | None
    threshold: float | None
    match: bool
    device: str
    compared: int
    """Templates that the probe was compared with."""
    generation: int | None
    """Null if two samples were compared."""
    notices: list[str]
    """Warnings about the inputs, such as masks that look inverted."""


class Enrolled(Read):
    added: int
    unchanged: int
    """Enrolled already, with the same id and bits."""
    generation: int
    """The first that is sure to hold them."""


class Deleted(Record):
    deleted: int
    generation: int
    """The first that is sure to lack them."""


class Health(Record):
    status: Literal["ok", "failing"]
    problem: str | None
    """Why searches fail."""
    write_problem: str | None
    """Why the last commit failed, if it did."""
    device: str
    fallback: str | None
    """Why the device is not the GPU, under --device auto."""
    templates: int | None
    generation: int | None
    layout: dict[str, Any]
    """The shape, encoder, max_shift and reference_bits."""
    score: str
    version: str


class Error(Record):
    error: str
    """The cause and its remedy, in one line."""
    rejected: list[Rejected]
    """Every input at fault."""
