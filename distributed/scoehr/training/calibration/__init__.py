"""Post-training moment matching for the default model. `pipeline` lists the steps."""
