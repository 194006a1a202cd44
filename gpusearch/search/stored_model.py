"""The impostor model that a gallery keeps, and whether it still holds."""

import logging
import math
from contextlib import suppress
from dataclasses import asdict

from gpusearch.gallery import Snapshot
from gpusearch.gallery.manifest import MANIFEST_NAME, CalibrationRecord, damaged
from gpusearch.scoring import Matcher
from gpusearch.search.cohort import COHORT_SIZE
from gpusearch.search.fitting import MAX_OUTLIER_FRACTION, MAX_SPREAD_RATIO, MAX_TAIL_RATIO
from gpusearch.search.impostors import ImpostorModel

log = logging.getLogger(__name__)

VERSION = 1  # Raise it whenever the model's numbers change their meaning.
# The share of a gallery that may be enrolled or deleted. The cohort would hardly notice so few.
DRIFT = 0.01
# Records of 0.3.0 lack this setting, and one outlier could make their spread arbitrarily wide.
_ROBUST_SETTINGS = {"outlier_percent": round(100 * MAX_OUTLIER_FRACTION)}


def record(model: ImpostorModel, snapshot: Snapshot, matcher: Matcher) -> CalibrationRecord:
    numbers = {name: value for name, value in asdict(model).items() if math.isfinite(value)}
    seen = len(snapshot), snapshot.manifest.next_sequence
    return CalibrationRecord(VERSION, _settings(matcher) | _ROBUST_SETTINGS, numbers, *seen)


def load(snapshot: Snapshot, matcher: Matcher, cohort_model: ImpostorModel) -> ImpostorModel | None:
    """Return the stored model, or None if `cohort_model`, the cohort's own fit, must serve."""
    stored, settings = snapshot.manifest.calibration, _settings(matcher)
    if not stored or stored.version != VERSION:
        return None
    is_robust = stored.settings == settings | _ROBUST_SETTINGS
    if not is_robust and stored.settings != settings:
        return None
    remaining = snapshot.enrolled_before(stored.next_sequence)
    if stored.templates + len(snapshot) - 2 * remaining > DRIFT * stored.templates:
        log.info(
            "%s has changed too much for its calibration; calibrate it again.", snapshot.folder
        )
        return None
    model = _parse_model(snapshot, stored)
    if not is_robust and stored.templates <= COHORT_SIZE:
        return None  # It is only an earlier fit to the same cohort.
    max_ratio = MAX_SPREAD_RATIO if is_robust else MAX_TAIL_RATIO
    if model.spread > max_ratio * cohort_model.spread:
        log.warning(
            "The calibration of %s is ignored: outliers may have widened its spread to %.4f, "
            "where the cohort has %.4f. Calibrate it again.",
            snapshot.folder,
            model.spread,
            cohort_model.spread,
        )
        return None
    return model


def _parse_model(snapshot: Snapshot, stored: CalibrationRecord) -> ImpostorModel:
    with suppress(TypeError):
        if all(0 <= value < math.inf for value in stored.model.values()):
            model = ImpostorModel(**stored.model)  # type: ignore[arg-type]
            if model.mean and model.spread and model.shifts:
                return model
    path = snapshot.folder / MANIFEST_NAME
    raise damaged(path, "has a calibration that is not valid", "remove it with calibrate --drop")


def _settings(matcher: Matcher) -> dict[str, int]:
    """The rule is not among them: the model is of `sqrt` scores, and serves all."""
    return {"max_shift": matcher.max_shift, "min_bits": matcher.min_bits}
