"""A U-Net for vectors. Its levels are fully connected layers of decreasing width: a latent has no spatial structure."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.models.layers.initialization import create_scaled_linear


class TimeEmbedding(nn.Module):
    """A sinusoidal embedding of the diffusion angle, from shape (rows, 1) to (rows, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.logspace(0, 1.5, 8), persistent=False)
        self.projection = nn.Linear(2 * len(self.frequencies), width)

    def forward(self, angle: Tensor) -> Tensor:
        phases = angle * self.frequencies
        return F.silu(self.projection(torch.cat([phases.sin(), phases.cos()], 1)))


class DenseResidualBlock(nn.Module):
    """A residual two-layer perceptron whose hidden units are scaled by a function of the time embedding."""

    def __init__(self, width: int, time_embedding_size: int) -> None:
        super().__init__()
        self.hidden_layer = create_scaled_linear(width, width)
        self.output_layer = nn.Linear(width, width)
        self.time_modulation = nn.Linear(time_embedding_size, width)
        nn.init.zeros_(self.output_layer.weight)
        nn.init.ones_(self.time_modulation.bias)

    def forward(self, hidden: Tensor, time_features: Tensor) -> Tensor:
        return hidden + self.output_layer((self.hidden_layer(hidden) * self.time_modulation(time_features)).relu_())


class DenseUNet(nn.Module):
    """Predicts the velocity of a diffusion state.

    Args:
        state_size: The size of the input and the output.
        width: The top level's width. Each lower level has half the width of the one above.
        depth: The number of levels.
        block_count: The number of residual blocks per level, in the encoder and again in the decoder.
        time_embedding_size: The width of the time embedding.
    """

    def __init__(self, state_size: int, width: int, depth: int, block_count: int, time_embedding_size: int) -> None:
        super().__init__()
        widths = [width >> level for level in range(depth)]

        def create_levels(widths: list[int]) -> nn.ModuleList:
            return nn.ModuleList(
                nn.ModuleList(DenseResidualBlock(width, time_embedding_size) for _ in range(block_count))
                for width in widths
            )

        self.time_embedding = TimeEmbedding(time_embedding_size)
        self.input_projection = nn.Linear(state_size, width)
        self.time_projection = nn.Linear(time_embedding_size, width, bias=False)
        self.down_blocks = create_levels(widths)
        self.up_blocks = create_levels(widths[:-1])
        self.down_projections = nn.ModuleList(nn.Linear(outer, inner) for outer, inner in pairwise(widths))
        self.up_projections = nn.ModuleList(nn.Linear(inner, outer) for outer, inner in pairwise(widths))
        self.output_projection = nn.Linear(width, state_size)
        self.output_modulation = nn.Linear(time_embedding_size, state_size)
        self.input_projection.weight.data *= 2
        # A velocity of zero is exact for standard normal data.
        nn.init.zeros_(self.output_projection.weight)
        nn.init.zeros_(self.output_projection.bias)
        nn.init.ones_(self.output_modulation.bias)

    def get_feature_weights(self) -> list[Tensor]:
        """Return the weight matrices that act on the features, as opposed to the time embedding."""
        blocks = [module for module in self.modules() if isinstance(module, DenseResidualBlock)]
        layers = [self.input_projection, self.output_projection, *self.down_projections, *self.up_projections]
        layers += [layer for block in blocks for layer in (block.hidden_layer, block.output_layer)]
        return [layer.weight for layer in layers if isinstance(layer, nn.Linear)]

    def forward(self, x: Tensor, angle: Tensor, context: Tensor | None = None) -> Tensor:
        """Return the velocity, with the shape of `x`.

        Args:
            x: Perturbed states, shape (..., rows, state size).
            angle: Shape (rows, 1) or (1, 1).
            context: Added to the top level's input, shape (rows, width).
        """
        time_features = self.time_embedding(angle)
        hidden = self.input_projection(x) + self.time_projection(time_features)
        if context is not None:
            hidden = hidden + context
        skip_connections = []
        for level, blocks in enumerate(self.down_blocks):
            if level:
                skip_connections.append(hidden)
                hidden = self.down_projections[level - 1](hidden)
            hidden = _apply_blocks(blocks, hidden, time_features)
        for level in reversed(range(len(skip_connections))):
            hidden = skip_connections[level] + self.up_projections[level](hidden)
            hidden = _apply_blocks(self.up_blocks[level], hidden, time_features)
        return self.output_projection(hidden) * self.output_modulation(time_features)


def _apply_blocks(blocks: nn.Module, hidden: Tensor, time_features: Tensor) -> Tensor:
    for block in blocks.children():
        hidden = block(hidden, time_features)
    return hidden
