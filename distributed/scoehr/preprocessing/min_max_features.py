"""Scale numeric and cyclical features to the unit interval, for the models that use the encoding of the paper."""

import numpy as np

from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.column_encoder import ColumnEncoder

TokenCoordinates = list[list[float] | None]
"""The coordinates in [0, 1] of each token of a feature, or None for a token that has none."""


def compute_token_coordinates(codec: TableCodec) -> dict[int, TokenCoordinates]:
    """Return the coordinates of each token column of `codec` that is not a plain category, by column index."""
    coordinates_by_index = {}
    for column_index, name in enumerate(codec.token_columns):
        coordinates = _compute_column_coordinates(codec.column_encoders[name], codec.cyclic_angles.get(name))
        if coordinates:
            coordinates_by_index[column_index] = coordinates
    return coordinates_by_index


def _compute_column_coordinates(encoder: ColumnEncoder, angles: np.ndarray | None) -> TokenCoordinates | None:
    label_coordinates: TokenCoordinates = [None] * len(encoder.labels)
    if encoder.output_head == "score":  # the number itself is in a Gaussianized column
        return [[], *label_coordinates]
    if angles is not None:
        return [
            None if np.isnan(angle) else [float(1 + np.sin(angle)) / 2, float(1 + np.cos(angle)) / 2]
            for angle in angles
        ]
    if encoder.numeric_token_count > 2:
        bin_centers = np.mean(encoder.compute_bin_bounds(), axis=0)
        return [*_apply_min_max_scaling(bin_centers)[:, None].tolist(), *label_coordinates]
    return None


def compute_scaled_quantile_curves(codec: TableCodec) -> list[tuple[list[float], list[float]]]:
    """Return ascending quantiles, and the min-max scaled numbers at them, for each Gaussianized column of `codec`."""
    curves = []
    for name in codec.gaussianized_columns:
        if quantile_function := codec.column_encoders[name].quantile_function:
            quantiles, numbers = quantile_function.compute_interpolation_points()
            curves.append((quantiles.tolist(), _apply_min_max_scaling(numbers).tolist()))
    return curves


def _apply_min_max_scaling(numbers: np.ndarray) -> np.ndarray:
    return (numbers - numbers.min()) / (np.ptp(numbers) or 1)
