"""ScoEHR trains on a patient table and generates synthetic patients, with evidence of their utility and privacy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scoehr.common.version import __version__

if TYPE_CHECKING:
    from scoehr.common.errors import ScoehrError
    from scoehr.config.root import Config
    from scoehr.evaluation import evaluate
    from scoehr.metrics.utility.combining_rules import combine_estimates
    from scoehr.schema.table_schema import Schema
    from scoehr.synthesizer import Synthesizer
    from scoehr.workflows.run import run

__all__ = ["Config", "Schema", "ScoehrError", "Synthesizer", "__version__", "combine_estimates", "evaluate", "run"]

_LAZY_IMPORT_MODULES = {
    "Config": "config.root",
    "Schema": "schema.table_schema",
    "ScoehrError": "common.errors",
    "Synthesizer": "synthesizer",
    "combine_estimates": "metrics.utility.combining_rules",
    "evaluate": "evaluation",
    "run": "workflows.run",
}


def __getattr__(name: str) -> Any:
    """Load on first use: torch takes seconds to import, and `scoehr --help` does not need it."""
    if name not in _LAZY_IMPORT_MODULES:
        raise AttributeError(f"module 'scoehr' has no attribute {name!r}")
    return getattr(import_module(f"scoehr.{_LAZY_IMPORT_MODULES[name]}"), name)
