"""The `COL[=VALUE]` syntax of `--target` and similar options."""

from collections.abc import Iterable


def split_column_expression(expression: str, column_names: Iterable[str]) -> tuple[str, str | None]:
    """Return the column and the value of `expression`. The value is None if it has none.

    Both parts may contain `=`, so the longest match among `column_names` is the column. Without a match, the column
    is the text before the first `=`.
    """
    matching_names = [name for name in column_names if f"{expression}=".startswith(f"{name}=")]
    column_name = max(matching_names, key=len, default=expression.partition("=")[0])
    return column_name, None if column_name == expression else expression.removeprefix(f"{column_name}=")
