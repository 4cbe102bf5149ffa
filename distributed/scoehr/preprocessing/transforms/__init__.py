"""Invertible transforms from table columns to model features, under which most constraints hold by construction."""

from scoehr.preprocessing.transforms.base import FitContext
from scoehr.preprocessing.transforms.pipeline import TransformPipeline

__all__ = ["FitContext", "TransformPipeline"]
