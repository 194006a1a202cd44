"""The iris code: the signs of two complex wavelets' responses along each ring of the strip."""

import cv2
import numpy as np

from gpusearch.imaging.geometry import blur_polar
from gpusearch.imaging.strip import WIDTH, Strip

ROWS, COLUMNS = 16, 256
# In pixels of the strip. The long wave survives blur; the short one tells sharp eyes apart.
WAVELENGTHS = (48, 16)
# A wavelet's gain is a Gaussian of log frequency, with this standard deviation.
BANDWIDTH = 0.8
RADIAL_BLUR = 1.0
# A bit is usable when this share of its neighbourhood shows iris.
LEAST_VISIBLE = 0.7
NEIGHBOURHOOD = 3.0


def _log_gabor_spectra() -> np.ndarray:
    """Return gains of shape (frequency, wavelet). Having no negative half makes them complex."""
    cycles = np.arange(1, COLUMNS // 2)
    detuning = np.log(np.outer(cycles, WAVELENGTHS) / WIDTH)
    spectra = np.zeros((COLUMNS, len(WAVELENGTHS)))
    spectra[cycles] = np.exp(-0.5 * (detuning / BANDWIDTH) ** 2)
    return spectra


SPECTRA = _log_gabor_spectra()


def iris_code(strip: Strip) -> tuple[np.ndarray, np.ndarray]:
    """Return code and mask, each bool (row, column, wavelet, real or imaginary part)."""
    rings = _rings(strip.texture, angular_blur=0.5)
    response = np.fft.ifft(np.fft.fft(rings)[..., None] * SPECTRA, axis=1)
    code = np.stack([response.real > 0, response.imag > 0], axis=-1)
    usable = _rings(strip.usable.astype(np.float32), angular_blur=NEIGHBOURHOOD) > LEAST_VISIBLE
    return code, np.broadcast_to(usable[..., None, None], code.shape).copy()


def _rings(polar: np.ndarray, *, angular_blur: float) -> np.ndarray:
    blurred = blur_polar(polar, radial=RADIAL_BLUR, angular=angular_blur)
    return cv2.resize(blurred, (COLUMNS, ROWS), interpolation=cv2.INTER_AREA)
