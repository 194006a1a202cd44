"""Templates that break the impostor model's assumptions, in the synthetic short layout."""

import numpy as np

import gpusearch as gs

POPULATION = gs.Population("short", seed=11)
OUTLIER_KINDS = (
    *("constant", "mostly_constant", "white_noise", "repeated_row", "sinusoid", "sparse"),
    *("shared_rows", "partial_copy"),
)


def create_templates(codes, masks, label_prefix):
    labels = [f"{label_prefix}-{index}" for index in range(len(codes))]
    encoder = POPULATION.layout.encoder
    return gs.Templates.from_arrays(
        codes, masks, ids=labels, subjects=labels, encoder=encoder, check_masks=False
    )


def create_outliers(kind, count, *, seed=0):
    generator = np.random.default_rng(seed)
    codes, _ = POPULATION.templates(range(900_000, 900_000 + count)).unpack()
    masks = np.ones_like(codes)
    match kind:
        case "constant":
            codes[:] = False
        case "mostly_constant":
            codes[:, :, :96] = False
        case "white_noise":
            codes = generator.random(codes.shape) < 0.5
        case "repeated_row":
            codes[:] = codes[:, :1]
        case "sinusoid":  # At the encoder's wavelength, where impostors' scores vary most.
            phases = 2 * np.pi * np.arange(128) / generator.uniform(7.5, 8.5, (count, 1, 1))
            codes[:] = np.stack([np.cos(phases), np.sin(phases)], axis=-1) > 0
        case "sparse":
            masks[:, :, 18:] = False
        case "shared_rows":
            codes[:, :3] = codes[0, :3]
        case "partial_copy":
            codes[:, :3] = POPULATION.templates(range(200, 200 + count)).unpack()[0][:, :3]
        case _:
            raise ValueError(f"unknown outlier kind {kind!r}")
    return create_templates(codes, masks, kind)


def append_unchecked(gallery, templates):
    """Add `templates` without the checks of `enroll`, as an earlier release could."""
    with gallery.transaction() as change:
        change.append(templates)
    return gallery


def retain_columns(templates, column_count, label_prefix):
    """Return relabelled copies in which only the first `column_count` columns are usable."""
    codes, masks = templates.unpack()
    masks[:, :, column_count:] = False
    return create_templates(codes, masks, label_prefix)
