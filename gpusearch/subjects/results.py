"""What a search by subject returns."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpusearch.search.undecided import Decision, make_decision


@dataclass(frozen=True, slots=True)
class EyeScore:
    """The closest pair of samples of one eye, by its enrolled template."""

    id: str
    eye: str | None
    score: float
    distance: float
    bits: int
    shift: int


@dataclass(frozen=True, slots=True)
class SubjectCandidate:
    subject: str | None  # None for a template that is its own subject.
    score: float  # Fused. Lower is closer.
    threshold: float  # It depends on how many eyes and samples were compared.
    left: EyeScore | None
    right: EyeScore | None
    unlabelled: EyeScore | None  # Of the pairs in which either template has no eye.

    @property
    def is_match(self) -> bool:
        return self.score <= self.threshold

    @property
    def closest(self) -> EyeScore:
        eyes = filter(None, (self.left, self.right, self.unlabelled))
        return min(eyes, key=lambda eye: eye.score)


class SubjectRanking(list[SubjectCandidate]):
    """One person's candidates, closest first."""

    def __init__(
        self,
        probe: str,
        candidates: Iterable[SubjectCandidate] = (),
        undecided_reason: str | None = None,
    ) -> None:
        super().__init__(candidates)
        self.probe = probe  # Their subject or, if they have none, their one template's id.
        # Why the subject's mates could not have matched. None if they could, or if any matches.
        self.undecided_reason = undecided_reason

    @property
    def decision(self) -> Decision:
        return make_decision(bool(self.matches), self.undecided_reason)

    @property
    def matches(self) -> list[SubjectCandidate]:
        return [candidate for candidate in self if candidate.is_match]


@dataclass(eq=False, repr=False)
class SubjectIdentification(list[SubjectRanking]):
    """A ranking for each person, in the order of their first probes, from one generation."""

    device: str
    score: str
    fusion: str
    generation: int
    subjects: int  # In the gallery.
    templates: int
