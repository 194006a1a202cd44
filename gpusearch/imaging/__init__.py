"""Eye images to iris codes and keypoints. Every function is deterministic and thread-safe."""

from gpusearch.imaging.annulus import annular_iris
from gpusearch.imaging.encoder import ENCODER, QUALITY_MEASURES, EncodedEye, encode_eye
from gpusearch.imaging.geometry import Circle
from gpusearch.imaging.keypoints import Keypoints, pack_keypoints, unpack_keypoints
from gpusearch.imaging.matchers import MATCHERS, KeypointMatch, match_keypoints
from gpusearch.imaging.preview import draw_preview
from gpusearch.imaging.reading import read_image
from gpusearch.imaging.segmentation import NoIrisError, Segmentation, segment
from gpusearch.imaging.synthetic import SyntheticEye, synthetic_eye

__all__ = [
    "ENCODER",
    "MATCHERS",
    "QUALITY_MEASURES",
    "Circle",
    "EncodedEye",
    "KeypointMatch",
    "Keypoints",
    "NoIrisError",
    "Segmentation",
    "SyntheticEye",
    "annular_iris",
    "draw_preview",
    "encode_eye",
    "match_keypoints",
    "pack_keypoints",
    "read_image",
    "segment",
    "synthetic_eye",
    "unpack_keypoints",
]
