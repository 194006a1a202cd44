"""What an evaluation returns. Rates are shares from 0 to 1, and None means not applicable."""

from dataclasses import asdict, dataclass, field
from typing import Any

from gpusearch.errors import Rejection
from gpusearch.evaluation.accuracy import Accuracy
from gpusearch.evaluation.metrics import Rate
from gpusearch.evaluation.real_cut import RealCut

EXACT = "exact"
FORMAT = "gpusearch-evaluation"


@dataclass(frozen=True)
class Setting:
    """One index at one shortlist size, or the exact search."""

    index: str
    target_penetration: float | None  # What `identify` was asked for.
    shortlist: int | None  # The most templates that this allows.
    penetration: float  # What it compared, fallbacks included.
    bin_miss: Rate
    gamma: float
    fallback: float  # The share of probes that got the exact scan instead.
    cmc: list[float]  # From rank 1.
    seconds: float | None  # The mean for one probe, the index's own work included.
    median_seconds: float | None

    @property
    def rank_1(self) -> float:
        return self.cmc[0]


@dataclass(frozen=True)
class Method:
    """An index, or the exact search, with its settings in order of rising penetration."""

    name: str
    settings: list[Setting]
    real_cut: RealCut | None
    bytes_per_template: float | None
    build_seconds: float | None
    unindexed: int  # Templates that the index lacks, which every search compares.
    parameters: dict[str, float]
    warnings: list[str] = field(default_factory=list)  # About a file of shortlists.


@dataclass(frozen=True)
class Conditions:
    """What was searched, how, and on what."""

    gallery: str
    templates: int
    real_templates: int  # Those with a subject.
    encoder: str
    shape: tuple[int, ...]
    synthetic: bool
    score: str
    max_shift: int
    min_bits: int
    device: str
    threads: int
    platform: str
    versions: dict[str, str]
    finished: str


@dataclass(frozen=True)
class Census:
    """What became of the probes."""

    mated: int
    subjects: int  # Of the mated probes.
    strangers: int
    timed: int
    enrolled: list[Rejection]  # Left out, since they are themselves in the gallery.
    failed: list[Rejection]  # Inputs that gave no template.


@dataclass(frozen=True)
class Evaluation:
    """The exact search and each index, measured on the same probes."""

    conditions: Conditions
    probes: Census
    exact: Method
    indexes: list[Method]
    max_bin_miss: float
    accuracy: Accuracy | None = None  # Of the exact search, unless it was skipped.

    @property
    def methods(self) -> list[Method]:
        return [self.exact, *self.indexes]

    @property
    def settings(self) -> list[Setting]:
        """Those of all methods, the exact search first."""
        return [setting for method in self.methods for setting in method.settings]

    @property
    def cheapest(self) -> Setting:
        """The fastest setting within `max_bin_miss`. The exact search always qualifies."""
        timed = [(s.seconds, s) for s in self.settings if s.seconds and self.is_within(s)]
        return min(timed, key=lambda pair: pair[0])[1]

    def is_within(self, setting: Setting) -> bool:
        return setting.bin_miss.rate <= self.max_bin_miss

    def speedup(self, setting: Setting) -> float | None:
        """How many times as fast as the exact search it is."""
        exact = self.exact.settings[0].seconds
        return exact / setting.seconds if exact and setting.seconds else None

    def summary(self) -> dict[str, Any]:
        """Everything, as plain values for JSON."""

        def setting(one: Setting) -> dict[str, Any]:
            return asdict(one) | {"rank_1": one.rank_1, "speedup": self.speedup(one)}

        def method(one: Method) -> dict[str, Any]:
            return asdict(one) | {"settings": list(map(setting, one.settings))}

        left_out = {
            name: [rejection._asdict() for rejection in getattr(self.probes, name)]
            for name in ("enrolled", "failed")
        }
        return {
            "format": FORMAT,
            "conditions": asdict(self.conditions),
            "probes": vars(self.probes) | left_out,
            "accuracy": self.accuracy and self.accuracy.summary(),
            "max_bin_miss": self.max_bin_miss,
            "cheapest": setting(self.cheapest),
            "exact": method(self.exact),
            "indexes": list(map(method, self.indexes)),
        }
