"""Format and tokenize names."""

import re
from collections.abc import Callable, Sequence

_ABBREVIATED_PROSE_NAME_COUNT = 2


def format_name_list(
    names: Sequence[str], max_count: int = 8, *, as_prose: bool = False, format_name: Callable[[str], str] = repr
) -> str:
    """Join names for a message, such as `'a', 'b', 'c'`, or `'a', 'b' and 4 more` if there are too many.

    Args:
        names: The names, in display order.
        max_count: The maximum number of names to list.
        as_prose: Whether to write unquoted running text, such as `a, b and c`. An abbreviated list then has two names.
        format_name: Formats each name, unless `as_prose` is set.
    """
    texts = list(names) if as_prose else [format_name(name) for name in names]
    if len(texts) > max_count:
        listed_count = min(max_count, _ABBREVIATED_PROSE_NAME_COUNT) if as_prose else max_count
        return f"{', '.join(texts[:listed_count])} and {len(texts) - listed_count:,} more"
    if as_prose and len(texts) > 1:
        return f"{', '.join(texts[:-1])} and {texts[-1]}"
    return ", ".join(texts)


def split_tokens(text: str) -> tuple[str, ...]:
    """Return the runs of letters and digits in `text`, in lower case."""
    return tuple(re.findall(r"[^\W_]+", text.casefold()))
