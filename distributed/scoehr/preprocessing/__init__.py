"""Convert a table to the token and quantile arrays that a model trains on, and model output back to a table.

`prepare` resolves the schema, `dataset` builds the training set, `fit` fits the codec and `codec` applies it.
This package does not import torch.
"""
