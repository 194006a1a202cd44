"""Identify an iris among millions.

Names load on first use, so that the command line starts without NumPy, Numba or HDF5.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpusearch.errors import (
    ClusterError,
    CorruptGalleryError,
    DeviceError,
    GalleryError,
    GpusearchError,
    InputError,
    RejectedError,
    Rejection,
)

if TYPE_CHECKING:
    from gpusearch.duplicates import (
        DuplicateGroup,
        DuplicatePair,
        Duplicates,
        DuplicateScreen,
        find_duplicates,
    )
    from gpusearch.evaluation import Evaluation, evaluate
    from gpusearch.formats import encode_image, read_templates, stream_templates, write_templates
    from gpusearch.fusion import Fusion
    from gpusearch.gallery import Enrolment, Gallery, GalleryInfo
    from gpusearch.indexes import Corpus, Index, Shortlist
    from gpusearch.layout import Layout
    from gpusearch.scaling import Scaling, scale
    from gpusearch.search import (
        CalibrationReport,
        Candidate,
        Comparison,
        Identification,
        Ranking,
        Searcher,
        compare,
    )
    from gpusearch.subjects import (
        EyeScore,
        SubjectCandidate,
        SubjectIdentification,
        SubjectRanking,
        identify_subjects,
    )
    from gpusearch.subjects.evaluation import SubjectEvaluation, evaluate_subjects
    from gpusearch.synthetic import Population
    from gpusearch.templates import Templates

__version__ = "0.3.0"

__all__ = [
    "CalibrationReport",
    "Candidate",
    "ClusterError",
    "Comparison",
    "Corpus",
    "CorruptGalleryError",
    "DeviceError",
    "DuplicateGroup",
    "DuplicatePair",
    "DuplicateScreen",
    "Duplicates",
    "Enrolment",
    "Evaluation",
    "EyeScore",
    "Fusion",
    "Gallery",
    "GalleryError",
    "GalleryInfo",
    "GpusearchError",
    "Identification",
    "Index",
    "InputError",
    "Layout",
    "Population",
    "Ranking",
    "RejectedError",
    "Rejection",
    "Scaling",
    "Searcher",
    "Shortlist",
    "SubjectCandidate",
    "SubjectEvaluation",
    "SubjectIdentification",
    "SubjectRanking",
    "Templates",
    "compare",
    "encode_image",
    "evaluate",
    "evaluate_subjects",
    "find_duplicates",
    "identify_subjects",
    "read_templates",
    "scale",
    "stream_templates",
    "write_templates",
]

_LAYERS = {
    "duplicates": "DuplicateGroup DuplicatePair DuplicateScreen Duplicates find_duplicates",
    "evaluation": "Evaluation evaluate",
    "formats": "encode_image read_templates stream_templates write_templates",
    "fusion": "Fusion",
    "gallery": "Enrolment Gallery GalleryInfo",
    "indexes": "Corpus Index Shortlist",
    "layout": "Layout",
    "scaling": "Scaling scale",
    "search": "CalibrationReport Candidate Comparison Identification Ranking Searcher compare",
    "subjects": "EyeScore SubjectCandidate SubjectIdentification SubjectRanking identify_subjects",
    "subjects.evaluation": "SubjectEvaluation evaluate_subjects",
    "synthetic": "Population",
    "templates": "Templates",
}


def __getattr__(name: str) -> Any:
    for layer, names in _LAYERS.items():
        if name in names.split():
            return getattr(import_module(f"gpusearch.{layer}"), name)
    raise AttributeError(f"module 'gpusearch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
