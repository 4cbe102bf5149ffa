"""The encoding of the paper's Appendix C: a row is one vector in [0, 1] of binary, then continuous, features."""

import numpy as np
import torch
from torch import Tensor, nn

from scoehr.config.features import FeatureSpec
from scoehr.models.batch import Batch
from scoehr.models.layers.categorical import gaussianize_quantiles

FLAG_THRESHOLD = 0.5


class RowVectorizer(nn.Module):
    """Converts between tokens and the paper's vectors.

    A categorical column is one-hot encoded, or is a single flag if it has two tokens. A numeric column is min-max
    scaled, and a cyclic column is a sine and a cosine. In those two, a missing value or a non-numeric label sets a flag
    of its own, and the continuous features take their median.
    """

    def __init__(self, feature_spec: FeatureSpec) -> None:
        super().__init__()
        frequencies = feature_spec.token_frequencies
        self.feature_spec = feature_spec
        self.flag_tokens_by_column = [
            _select_flag_tokens(column_frequencies, feature_spec.token_coordinates.get(column))
            for column, column_frequencies in enumerate(frequencies)
        ]
        self.token_coordinates = {
            column: _impute_token_coordinates(frequencies[column], coordinates)
            for column, coordinates in feature_spec.token_coordinates.items()
        }
        self.quantile_curves = [np.array(curve) for curve in feature_spec.quantile_curves]

        flags = [(column, token) for column, tokens in enumerate(self.flag_tokens_by_column) for token in tokens]
        baseline_values = [frequencies[column][token] for column, token in flags]
        for column, coordinates in self.token_coordinates.items():
            baseline_values += _compute_weighted_median(frequencies[column], coordinates)
        baseline_values += [np.interp(0.5, *curve) for curve in self.quantile_curves]
        self.flag_count = len(flags)
        self.vector_size = len(baseline_values)
        self.flag_columns = nn.Buffer(torch.tensor([column for column, _ in flags], dtype=torch.long), persistent=False)
        self.flag_tokens = nn.Buffer(torch.tensor([token for _, token in flags], dtype=torch.int32), persistent=False)
        self.baseline_values = nn.Buffer(torch.tensor(baseline_values, dtype=torch.float32), persistent=False)
        """Each flag's frequency, followed by each continuous feature's median."""

    def compute_continuous_features(self, batch: Batch) -> Batch:
        """Return the continuous features of `batch` under the key "continuous", shape (rows, features).

        Only these are precomputed, because the flags would need far more memory.
        """
        tokens = batch["tokens"].cpu().numpy()
        levels = batch["quantiles"].mean(2).cpu().numpy()
        features: list[np.ndarray] = [np.empty((len(tokens), 0))]
        features += [coordinates[tokens[:, column]] for column, coordinates in self.token_coordinates.items()]
        features += [np.interp(levels[:, column], *curve) for column, curve in enumerate(self.quantile_curves)]
        return {"continuous": torch.from_numpy(np.column_stack(features)).to(batch["quantiles"])}

    def forward(self, batch: Batch) -> Tensor:
        """Return the vectors of `batch`, shape (rows, vector size). It must have the key "continuous"."""
        tokens = batch["tokens"]
        flags = tokens.gather(1, self.flag_columns.expand(len(tokens), -1)) == self.flag_tokens.to(tokens.dtype)
        return torch.cat([flags.float(), batch["continuous"]], 1)

    def decode_vectors(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens and Gaussianized values of `vectors`, which has shape (rows, vector size).

        Flags are rounded at `FLAG_THRESHOLD`. A one-hot group needs exactly one token, so it takes its argmax.
        """
        row_count = len(vectors)
        features = np.ascontiguousarray(vectors.float().cpu().numpy().T)
        tokens = np.zeros((len(self.flag_tokens_by_column), row_count), np.int32)

        offset = self.flag_count
        for column, coordinates in self.token_coordinates.items():
            numeric_tokens = np.flatnonzero(
                [point is not None for point in self.feature_spec.token_coordinates[column]]
            )
            points = features[offset : offset + coordinates.shape[1]]
            squared_distances = ((points - coordinates[numeric_tokens, :, None]) ** 2).sum(1)
            tokens[column] = numeric_tokens[squared_distances.argmin(0)]
            offset += len(points)
        levels = [
            np.interp(values, *curve[::-1])
            for values, curve in zip(features[offset:], self.quantile_curves, strict=True)
        ]

        offset = 0
        for column, flag_tokens in enumerate(self.flag_tokens_by_column):
            flags = features[offset : offset + len(flag_tokens)]
            offset += len(flag_tokens)
            if column not in self.token_coordinates:
                tokens[column] = flags.argmax(0) if len(flags) > 1 else (flags[0] >= FLAG_THRESHOLD) == flag_tokens[0]
            elif flag_tokens:
                is_flagged = flags.max(0) >= FLAG_THRESHOLD
                tokens[column] = np.where(is_flagged, np.take(flag_tokens, flags.argmax(0)), tokens[column])

        row_levels = np.reshape(levels, (len(levels), row_count)).T
        quantiles = torch.tensor(row_levels, dtype=torch.float32, device=vectors.device)[..., None].expand(-1, -1, 2)
        return torch.tensor(tokens.T, device=vectors.device), gaussianize_quantiles(quantiles, 0.5)


def _select_flag_tokens(frequencies: list[float], coordinates: list[list[float] | None] | None) -> list[int]:
    """Return the tokens of one column that are encoded as binary features."""
    if coordinates:
        return [token for token, point in enumerate(coordinates) if point is None]
    return list(range(len(frequencies))) if len(frequencies) > 2 else [int(np.argmin(frequencies))]


def _impute_token_coordinates(frequencies: list[float], coordinates: list[list[float] | None]) -> np.ndarray:
    """Return each token's coordinates, shape (tokens, dimensions), with the median for tokens that have none."""
    numeric_tokens = [token for token, point in enumerate(coordinates) if point is not None]
    median = _compute_weighted_median(
        [frequencies[token] for token in numeric_tokens], np.array([coordinates[token] for token in numeric_tokens])
    )
    return np.array([median if point is None else point for point in coordinates])


def _compute_weighted_median(frequencies: list[float], points: np.ndarray) -> list[float]:
    weights = np.add(frequencies, 1e-12)
    return [float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf")) for values in points.T]
