"""Initialization of linear layers that precede a ReLU."""

from torch import nn


def create_scaled_linear(input_size: int, output_size: int, gain: float = 3.0) -> nn.Linear:
    """Return a linear layer whose ReLU breakpoints start spread over the range of the data.

    With torch's smaller default, sharp dependences such as two nearly equal cost columns took several times as many
    steps to learn.

    Args:
        input_size: The number of input features.
        output_size: The number of output features.
        gain: The factor on torch's default initial weights.
    """
    layer = nn.Linear(input_size, output_size)
    layer.weight.data *= gain
    nn.init.uniform_(layer.bias, -1, 1)
    return layer
