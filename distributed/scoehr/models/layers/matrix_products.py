"""Matrix products for degenerate shapes, which CPU and CUDA BLAS libraries do not handle alike."""

from torch import Tensor


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` without passing an empty operand to BLAS.

    Args:
        left: Shape (..., m, k).
        right: Shape (..., k, n).

    Returns:
        Shape (..., m, n). It depends on both operands in the autograd graph even if one is empty, because
        DistributedDataParallel waits for a gradient of every parameter.
    """
    if left.numel() and right.numel():
        return left @ right
    return left.sum(-1, keepdim=True) * right.sum(-2, keepdim=True)


def accumulate_product(output: Tensor, left: Tensor, right: Tensor, alpha: float) -> None:
    """Add `alpha * left @ right` to `output` in place.

    Args:
        output: Shape (m, n), contiguous.
        left: Shape (m, k).
        right: Shape (k, n).
        alpha: The factor of the product.
    """
    if not left.numel() or not right.numel():
        return
    if output.is_cuda:
        # A transposed (n, 1) tensor counts as contiguous with strides (1, 1), for which cuBLASLt returns
        # CUBLAS_STATUS_INVALID_VALUE. The view has strides (n, 1). On a CPU it could change the rounding.
        output = output.view(-1).view(output.shape)
    output.addmm_(left, right, alpha=alpha)
