"""Constraints: row predicates that hold in the training data and so must hold in the output.

They are the entries of the schema's `rules`. A constraint only detects violations: `scoehr.schema_inference` mines
constraints, and `scoehr.preprocessing` and `scoehr.sampling` enforce them.
"""

from typing import Annotated

from pydantic import Field

from scoehr.schema.constraints.age_limit import MaxAgeConstraint
from scoehr.schema.constraints.arithmetic import (
    ElapsedTimeConstraint,
    EqualityConstraint,
    FormulaConstraint,
    OrderConstraint,
    SumConstraint,
)
from scoehr.schema.constraints.base import Constraint
from scoehr.schema.constraints.categorical import (
    AllowedCase,
    AllowedValuesConstraint,
    CodeListConstraint,
    ConditionalPresenceConstraint,
    ForbiddenCombinationConstraint,
    JointPresenceConstraint,
    OneHotConstraint,
    get_code_list_constraints,
)
from scoehr.schema.constraints.expressions import CheckConstraint, ExpressionConstraint
from scoehr.schema.constraints.functional_dependencies import (
    AnyOfConstraint,
    DeterminedByConstraint,
    FunctionalDependencyConstraint,
    LookupTable,
    SummaryConstraint,
)
from scoehr.schema.parsed_table import ParsedTable

AnyConstraint = Annotated[
    OrderConstraint
    | EqualityConstraint
    | SumConstraint
    | ElapsedTimeConstraint
    | ExpressionConstraint
    | CheckConstraint
    | DeterminedByConstraint
    | AnyOfConstraint
    | SummaryConstraint
    | ConditionalPresenceConstraint
    | JointPresenceConstraint
    | ForbiddenCombinationConstraint
    | AllowedValuesConstraint
    | OneHotConstraint
    | CodeListConstraint
    | MaxAgeConstraint,
    Field(discriminator="rule"),
]

__all__ = [
    "AllowedCase",
    "AllowedValuesConstraint",
    "AnyConstraint",
    "AnyOfConstraint",
    "CheckConstraint",
    "CodeListConstraint",
    "ConditionalPresenceConstraint",
    "Constraint",
    "DeterminedByConstraint",
    "ElapsedTimeConstraint",
    "EqualityConstraint",
    "ExpressionConstraint",
    "ForbiddenCombinationConstraint",
    "FormulaConstraint",
    "FunctionalDependencyConstraint",
    "JointPresenceConstraint",
    "LookupTable",
    "MaxAgeConstraint",
    "OneHotConstraint",
    "OrderConstraint",
    "ParsedTable",
    "SumConstraint",
    "SummaryConstraint",
    "get_code_list_constraints",
]
