"""The paper's score network: a convolutional U-Net with self-attention, over a vector reshaped to a square image.

In every layer, `hidden` has shape (rows, channels, height, width) and `time_features` has shape (rows or 1, size).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _create_group_norm(channels: int) -> nn.GroupNorm:
    """Return a group normalization with 32 groups at full size, or about four channels per group in a smaller model."""
    return nn.GroupNorm(math.gcd(channels, min(32, max(1, channels // 4))), channels)


def _create_convolution(input_channels: int, output_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(input_channels, output_channels, 3, stride, padding=1)


def _initialize_to_zero(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ConvResidualBlock(nn.Module):
    """Two convolutions with an additive time embedding. The residual branch starts at zero."""

    def __init__(self, input_channels: int, output_channels: int, time_embedding_size: int) -> None:
        super().__init__()
        self.input_layers = nn.Sequential(
            _create_group_norm(input_channels), nn.SiLU(), _create_convolution(input_channels, output_channels)
        )
        self.time_projection = nn.Linear(time_embedding_size, output_channels)
        self.output_layers = nn.Sequential(
            _create_group_norm(output_channels),
            nn.SiLU(),
            _initialize_to_zero(_create_convolution(output_channels, output_channels)),
        )
        self.shortcut = (
            nn.Identity() if input_channels == output_channels else nn.Conv2d(input_channels, output_channels, 1)
        )

    def forward(self, hidden: Tensor, time_features: Tensor) -> Tensor:
        return self.shortcut(hidden) + self.output_layers(
            self.input_layers(hidden) + self.time_projection(time_features)[..., None, None]
        )


class SelfAttention(nn.Module):
    """Residual single-head self-attention over all pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _create_group_norm(channels)
        self.qkv_projection = nn.Linear(channels, 3 * channels)
        self.output_projection = _initialize_to_zero(nn.Linear(channels, channels))

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.qkv_projection(self.norm(hidden).flatten(2).mT).chunk(3, 2)
        return hidden + self.output_projection(F.scaled_dot_product_attention(query, key, value)).mT.reshape(
            hidden.shape
        )


class UNetLevel(nn.Module):
    """One resolution: encoder blocks, the next level or the bottleneck, and decoder blocks with skip connections."""

    def __init__(self, input_channels: int, widths: list[int], block_count: int, time_embedding_size: int) -> None:
        super().__init__()
        width, *inner_widths = widths
        down_channels = [input_channels, *[width] * (block_count - 1)]
        self.down_blocks = nn.ModuleList(
            ConvResidualBlock(channels, width, time_embedding_size) for channels in down_channels
        )
        self.inner_module = (
            DownsampledLevel(width, inner_widths, block_count, time_embedding_size)
            if inner_widths
            else Bottleneck(width, time_embedding_size)
        )
        inner_width = inner_widths[0] if inner_widths else width
        up_channels = [inner_width + width, *[2 * width] * (block_count - 1), width + input_channels]
        self.up_blocks = nn.ModuleList(
            ConvResidualBlock(channels, width, time_embedding_size) for channels in up_channels
        )

    def forward(self, hidden: Tensor, time_features: Tensor) -> Tensor:
        skip_connections = [hidden]
        for block in self.down_blocks:
            skip_connections.append(block(skip_connections[-1], time_features))
        hidden = self.inner_module(skip_connections[-1], time_features)
        for block in self.up_blocks:
            hidden = block(torch.cat([hidden, skip_connections.pop()], 1), time_features)
        return hidden


class DownsampledLevel(nn.Module):
    """A `UNetLevel` at half the resolution, between a strided convolution and an upsampling layer."""

    def __init__(self, input_channels: int, widths: list[int], block_count: int, time_embedding_size: int) -> None:
        super().__init__()
        self.downsample = _create_convolution(input_channels, input_channels, stride=2)
        self.level = UNetLevel(input_channels, widths, block_count, time_embedding_size)
        self.upsample = nn.Sequential(nn.Upsample(scale_factor=2), _create_convolution(widths[0], widths[0]))

    def forward(self, hidden: Tensor, time_features: Tensor) -> Tensor:
        return self.upsample(self.level(self.downsample(hidden), time_features))


class Bottleneck(nn.Module):
    """The innermost module: self-attention between two residual blocks."""

    def __init__(self, width: int, time_embedding_size: int) -> None:
        super().__init__()
        self.input_block = ConvResidualBlock(width, width, time_embedding_size)
        self.output_block = ConvResidualBlock(width, width, time_embedding_size)
        self.attention = SelfAttention(width)

    def forward(self, hidden: Tensor, time_features: Tensor) -> Tensor:
        return self.output_block(self.attention(self.input_block(hidden, time_features)), time_features)


class ConvUNet(nn.Module):
    """Predicts the velocity of a vector that is zero-padded to `side_length` squared values.

    Args:
        vector_size: The unpadded size. `side_length` is the smallest side that holds it and that every level can halve.
        width: The top level's channel count. Lower levels have twice as many channels.
        depth: The number of levels.
        block_count: The number of encoder blocks per level.
        time_embedding_size: The width of the time embedding.
    """

    def __init__(self, vector_size: int, width: int, depth: int, block_count: int, time_embedding_size: int) -> None:
        super().__init__()
        downsampling_factor = 2 ** (depth - 1)
        self.side_length = downsampling_factor * math.ceil(math.sqrt(vector_size) / downsampling_factor)
        self.frequencies = nn.Buffer(torch.logspace(-1, 2.5, max(width // 2, 8)), persistent=False)
        self.time_embedding = nn.Sequential(
            nn.Linear(2 * len(self.frequencies), time_embedding_size),
            nn.SiLU(),
            nn.Linear(time_embedding_size, time_embedding_size),
            nn.SiLU(),
        )
        self.input_projection = _create_convolution(1, width)
        self.top_level = UNetLevel(width, [width, *[2 * width] * (depth - 1)], block_count, time_embedding_size)
        self.output_projection = nn.Sequential(
            _create_group_norm(width), nn.SiLU(), _initialize_to_zero(_create_convolution(width, 1))
        )

    def forward(self, x: Tensor, angle: Tensor) -> Tensor:
        """Return the velocity at `x`, both of shape (rows, side_length²), for `angle`, shape (rows or 1, 1)."""
        phases = angle * self.frequencies
        time_features = self.time_embedding(torch.cat([phases.sin(), phases.cos()], 1))
        hidden = self.input_projection(x.reshape(-1, 1, self.side_length, self.side_length))
        return self.output_projection(self.top_level(hidden, time_features)).flatten(1).float()
