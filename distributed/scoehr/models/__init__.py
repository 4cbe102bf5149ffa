"""The neural networks, the SDE and its solvers. This package has no optimizer, storage access or Ray code."""
