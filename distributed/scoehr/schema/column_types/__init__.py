"""Column types, which parse and render one column each. To add one, write its class and add it to `AnyColumnType`."""

from typing import Annotated

from pydantic import Field

from scoehr.schema.column_types.base import ColumnType, ModeledType, OutputHead, UnmodeledType
from scoehr.schema.column_types.categorical import CategoryType, CodeType, FlagType
from scoehr.schema.column_types.code_list import CodeListType
from scoehr.schema.column_types.numeric import ContinuousType, CountType, OrderedType
from scoehr.schema.column_types.presence import PresenceType
from scoehr.schema.column_types.pseudonym import PseudonymType
from scoehr.schema.column_types.temporal import DateType
from scoehr.schema.column_types.unmodeled import IdentifierType, TextType

AnyColumnType = Annotated[
    FlagType
    | CategoryType
    | PseudonymType
    | CodeType
    | CodeListType
    | CountType
    | ContinuousType
    | DateType
    | IdentifierType
    | TextType
    | PresenceType,
    Field(discriminator="kind"),
]

__all__ = [
    "AnyColumnType",
    "CategoryType",
    "CodeListType",
    "CodeType",
    "ColumnType",
    "ContinuousType",
    "CountType",
    "DateType",
    "FlagType",
    "IdentifierType",
    "ModeledType",
    "OrderedType",
    "OutputHead",
    "PresenceType",
    "PseudonymType",
    "TextType",
    "UnmodeledType",
]
