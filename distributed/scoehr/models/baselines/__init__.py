"""The published method, its ablation and its three baselines, written from the paper's description."""
