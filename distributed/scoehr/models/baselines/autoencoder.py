"""medGAN's autoencoder, and the base class of the paper's method and its baselines."""

from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.common.errors import ScoehrError
from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.models.base import GenerativeModel, TokenWeightCallback
from scoehr.models.baselines.flat_encoding import RowVectorizer
from scoehr.models.batch import Batch, HistoryBatch, ObservedFeatures
from scoehr.models.noise import NoiseSource


class ShallowAutoencoder(nn.Module):
    """A one-layer tanh encoder and a one-layer decoder. `decoder` returns logits; callers apply the sigmoid."""

    def __init__(self, vectorizer: RowVectorizer, latent_size: int) -> None:
        super().__init__()
        self.vectorizer = vectorizer
        self.encoder = nn.Sequential(nn.Linear(vectorizer.vector_size, latent_size), nn.Tanh())
        self.decoder = nn.Linear(latent_size, vectorizer.vector_size)
        # Otherwise, the first epochs are spent on learning the marginal frequencies of rare codes.
        self.decoder.bias.data = vectorizer.baseline_values.logit(eps=1e-4)

    def compute_reconstruction_loss(self, batch: Batch, noise: NoiseSource, progress: float) -> Tensor:
        """Return the paper's equation 5, averaged over the rows of `batch`. `noise` and `progress` are unused.

        It is the cross-entropy of the binary features (equation 6) plus the squared error of the continuous features
        (equation 7). The paper swaps the two feature types in these equations.
        """
        vectors = self.vectorizer(batch)
        flag_count = self.vectorizer.flag_count
        logits = self.decoder(self.encoder(vectors)).float()
        binary_loss = F.binary_cross_entropy_with_logits(
            logits[:, :flag_count], vectors[:, :flag_count], reduction="sum"
        )
        continuous_loss = F.mse_loss(logits[:, flag_count:].sigmoid(), vectors[:, flag_count:], reduction="sum")
        return (binary_loss + continuous_loss) / len(vectors)


class FlatVectorModel(GenerativeModel):
    """A model that generates rows in the paper's vector encoding."""

    def __init__(self, feature_spec: FeatureSpec, config: ModelConfig) -> None:
        super().__init__(feature_spec, config)
        self.vectorizer = RowVectorizer(feature_spec)
        if not self.vectorizer.vector_size:
            raise ScoehrError(f"Every column is constant, so the preset {config.preset!r} has nothing to learn.")

    def generate_vectors(self, noise: NoiseSource) -> Tensor:
        """Return unrounded vectors generated from `noise`, shape (rows, vector size)."""
        raise NotImplementedError

    def sample_rows(
        self,
        noise: NoiseSource,
        observed_features: ObservedFeatures | None = None,
        token_weight_callback: TokenWeightCallback | None = None,
        history: HistoryBatch | None = None,
    ) -> tuple[Tensor, Tensor]:
        if observed_features or token_weight_callback or history:
            raise ScoehrError(
                f"The preset {self.config.preset!r} supports no conditioning on known values or visit histories. "
                "Use the preset 'default'."
            )
        return self.vectorizer.decode_vectors(self.generate_vectors(noise))
