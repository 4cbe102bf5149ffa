"""Complete partially observed rows, for `impute` and `sample --given`."""
