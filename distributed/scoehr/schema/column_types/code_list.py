"""The column type for several codes in one cell, such as `I10;E11.9`."""

from typing import Literal

from pydantic import Field

from scoehr.schema.column_types.categorical import CategoryType


class CodeListType(CategoryType):
    """A delimited list of codes in each cell. The model learns the individual codes, never the whole cell."""

    kind: Literal["code_list"] = "code_list"  # type: ignore[assignment]
    separator: str = Field(";", min_length=1)
    """The text between two codes. Whitespace around codes is ignored in input, and a blank separator matches any."""

    def split_codes(self, cell: str) -> list[str]:
        """Return the non-empty codes in `cell`, in order."""
        codes = (code.strip() for code in cell.split(self.separator.strip() or None))
        return [code for code in codes if code]
