"""Matrix products of degenerate shapes agree with the plain CPU product."""

from itertools import product

import torch

from scoehr.models.layers.matrix_products import accumulate_product, multiply_matrices

SHAPES = list(product([0, 1, 2, 8], repeat=3))


def build_cases():
    """Return operands and their product for each shape. Integer values make every product exact."""
    generator = torch.Generator().manual_seed(0)
    cases = []
    for m, k, n in SHAPES:
        left = torch.randint(-4, 5, (m, k), generator=generator).float()
        right = torch.randint(-4, 5, (k, n), generator=generator).float()
        cases.append((left, right, left @ right))
    return cases


CASES = build_cases()


def test_product_matches_matmul_values_and_gradient_shapes(device):
    for left, right, expected in CASES:
        operands = [operand.to(device, copy=True).requires_grad_() for operand in (left, right)]
        actual = multiply_matrices(*operands)
        assert torch.equal(actual.cpu(), expected)
        gradients = torch.autograd.grad(actual.sum(), operands)
        assert [gradient.shape for gradient in gradients] == [left.shape, right.shape]


def test_product_is_accumulated_into_a_transposed_output(device):
    for left, right, expected in CASES:
        output = torch.ones(expected.T.shape, device=device).T.contiguous()
        accumulate_product(output, left.to(device), right.to(device), 3)
        assert torch.equal(output.cpu(), 1 + 3 * expected)
