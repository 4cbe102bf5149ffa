import torch

from scoehr.training.shampoo import Shampoo


def compute_final_loss(whitening):
    """Fit a linear map on strongly correlated inputs, which no diagonal preconditioner can decorrelate."""
    torch.manual_seed(0)
    mixing = torch.logspace(0, -1.5, 16)[:, None] * torch.linalg.qr(torch.randn(16, 16))[0]
    true_weight = torch.randn(8, 16)
    weight = torch.zeros(8, 16, requires_grad=True)
    optimizer = Shampoo([{"params": [weight], "whitening": whitening}], weight_decay=0)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 120)
        optimizer.zero_grad()
        (torch.randn(64, 16) @ mixing @ (weight - true_weight).T).square().mean().backward()
        optimizer.step()
    return float((mixing @ (weight.detach() - true_weight).T).square().mean())


def test_whitening_learns_correlated_inputs_faster_than_adam():
    assert max(map(compute_final_loss, ("both sides", "columns"))) < compute_final_loss("none") / 3
