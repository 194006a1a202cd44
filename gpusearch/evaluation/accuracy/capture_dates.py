"""Capture dates that cannot be true. One of them can dominate a least-squares slope."""

import numpy as np

from gpusearch.evaluation.accuracy.trends import FEWEST_SUBJECTS

# Outside this range lie placeholders and clock epochs, such as 1900, 1970, 1980 and 9999.
_MIN_DATE, _MAX_DATE = np.datetime64("1985-01-01"), np.datetime64("2089-12-31")
_TRIMMED_FRACTION = 0.05
_MIN_PAIR_COUNT = 10
_MIN_MARGIN_DAYS = 30


def find_implausible_dates(dates: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Mark the placeholders and the outliers among `dates`.

    Parameters
    ----------
    dates : datetime64[D] array of shape (pair_count, 2)
        The two capture dates of each mated pair. NaT is never marked.
    subjects : array of shape (pair_count,)
        The subject of each pair.

    Returns
    -------
    bool array of the shape of `dates`
        An outlier is further from the central 90% of the dates than their whole range is long.
    """
    is_implausible = (dates < _MIN_DATE) | (dates > _MAX_DATE)
    is_valid = ~is_implausible & ~np.isnat(dates)
    days = dates.astype(np.int64)
    paired_days = np.sort(days[is_valid.all(axis=1)], axis=None)
    if len(paired_days) < 2 * _MIN_PAIR_COUNT:
        return is_implausible
    trimmed_count = int(_TRIMMED_FRACTION * len(paired_days))
    first_day, last_day = paired_days[[trimmed_count, -1 - trimmed_count]]
    margin_days = max(last_day - first_day, _MIN_MARGIN_DAYS)
    is_early = is_valid & (days < first_day - margin_days)
    is_late = is_valid & (days > last_day + margin_days)
    for is_outlier in is_early, is_late:
        # Many subjects on several days are a small session of the study. A reset clock or a
        # default value gives one day.
        subject_count = len(np.unique(subjects[is_outlier.any(axis=1)]))
        if subject_count < FEWEST_SUBJECTS or len(np.unique(days[is_outlier])) == 1:
            is_implausible |= is_outlier
    return is_implausible
