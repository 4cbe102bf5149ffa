"""Parse `--where` and `--balance`, and compile conditions to constraints on the model's features."""
