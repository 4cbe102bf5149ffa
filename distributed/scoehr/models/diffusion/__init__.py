"""The variance-preserving SDE and the solvers of its reverse process."""
