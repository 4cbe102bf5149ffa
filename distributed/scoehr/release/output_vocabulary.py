"""The words that ScoEHR itself can write to an output, so that a surname such as Long does not match its own text.

Each of these words weakens the detection of a protected value that equals it. Docstrings, comments and the names of
functions and variables never reach an output, so they are excluded.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from scoehr.common.formatting import split_tokens

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_EXCLUDED_PACKAGES = ("cli", "datasets", "review")
"""The packages whose text reaches no model, synthetic table, report or metrics file."""
_LIBRARY_WORDS = frozenset(
    split_tokens("alignment creation display informats microsoft modification original unicode worksheets xport")
)
"""Words of the file metadata that pandas, pyreadstat and XlsxWriter generate."""


def is_output_word(token: str) -> bool:
    """Return whether `token`, as `split_tokens` returns it, occurs in a template or in a module's output text.

    Parsing every module is slow, so only those whose source contains `token` are parsed, until one matches.
    """
    if token in _LIBRARY_WORDS:
        return True
    paths = _index_source_files().get(token, ())
    return any(path.suffix == ".html" or token in _read_output_words(path) for path in paths)


@cache
def _index_source_files() -> dict[str, list[Path]]:
    """Return the templates, and then the modules, whose source contains each word."""
    paths_by_token = defaultdict(list)
    for path in [*_PACKAGE_DIRECTORY.rglob("*.html"), *_PACKAGE_DIRECTORY.rglob("*.py")]:
        if path.parent.name in _EXCLUDED_PACKAGES:
            continue
        source = path.read_text(encoding="utf-8").replace(r"\n", " ")  # an escape would join the next word
        for token in set(split_tokens(source)):
            paths_by_token[token].append(path)
    return dict(paths_by_token)


@cache
def _read_output_words(path: Path) -> frozenset[str]:
    module = ast.parse(path.read_text(encoding="utf-8"))
    return frozenset(split_tokens(" ".join(_iterate_output_strings(module))))


def _iterate_output_strings(node: ast.AST) -> Iterator[str]:
    """Yield the string literals below `node`, except docstrings, and the names that can be serialized as keys.

    Field names are the keys of `model.json` and `metrics.json`, and attribute names are the keys of the weights.
    """
    match node:
        case ast.Expr(value=ast.Constant()):  # the docstring of a module, class, function or attribute
            return
        case ast.Constant(value=str(text)):
            yield text
        case ast.Attribute(attr=name, ctx=ast.Store()):
            yield name
        case ast.ClassDef(body=statements):
            for statement in statements:
                if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
                    yield statement.target.id
    for child in ast.iter_child_nodes(node):
        yield from _iterate_output_strings(child)
