"""Parse a formula to a syntax tree that contains only the permitted nodes. No formula is ever compiled or executed."""

import ast
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

MAX_FORMULA_LENGTH = 10_000
MAX_FORMULA_DEPTH = 100
MAX_FORMULA_NODE_COUNT = 20_000
"""`in` and a chained comparison repeat an operand, so nesting them grows the tree exponentially."""

_KEYWORDS = frozenset({"and", "or", "not", "in"})
_TOKEN_PATTERN = re.compile(
    r"""(?P<text>"(?:[^"\\\n]|\\["\\/bfnrtu])*"|'[^'\n]*')
    |`(?P<quoted_name>(?:[^`]|``)+)`
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<name>[^\W\d][\w.]*)(?P<call>(?=\s*\())?
    |(?P<operator>\*\*|[<>=!]=|[-+*/%^<>(),\[\]])
    |(?P<space>\s+)
    |(?P<invalid>.)""",
    re.VERBOSE,
)
_OPERATOR_NAMES: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Mod: "%",
    ast.Pow: "^",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.And: "and",
    ast.Or: "or",
}
_PRECEDENCE_GROUPS = (("or",), ("and",), ("==", "!=", "<", "<=", ">", ">="), ("+", "-"), ("*", "/", "%"), ("^",))
_PRECEDENCES = {name: precedence for precedence, names in enumerate(_PRECEDENCE_GROUPS) for name in names}


class FormulaError(ValueError):
    """A formula is invalid. The message contains none of its literals, which may be patients' values."""


@dataclass(frozen=True)
class ColumnReference:
    """A leaf of the syntax tree that reads a column."""

    name: str


@dataclass(frozen=True)
class Call:
    """An operator or a function, applied to its arguments."""

    function: str
    arguments: "tuple[Node, ...]"


type Node = float | str | ColumnReference | Call
"""A syntax tree. A float or a string is a literal."""


@lru_cache(1024)
def parse_formula(formula: str) -> Node:
    """Return the syntax tree of `formula`.

    Raises:
        FormulaError: If `formula` is malformed, too long or too deeply nested.
    """
    if len(formula) > MAX_FORMULA_LENGTH:
        raise FormulaError(f"the formula is longer than {MAX_FORMULA_LENGTH:,} characters")
    # Python's parser supplies the grammar. It sees only operators, and a placeholder for each name and literal.
    leaves: dict[str, Node] = {}
    tokens = []
    for match in _TOKEN_PATTERN.finditer(formula):
        if match["invalid"]:
            hint = " (equality is `==`)" if match["invalid"] == "=" else ""
            raise FormulaError(f"the formula has an unexpected character at position {match.start() + 1}{hint}")
        if match["operator"] or match["name"] in _KEYWORDS:
            tokens.append(match[0].replace("^", "**"))
        elif not match["space"]:
            tokens.append(f"leaf_{len(leaves)}")
            leaves[tokens[-1]] = _parse_leaf(match)
    try:
        expression = ast.parse(" ".join(tokens), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise FormulaError(
            "the formula has a syntax error. Check its operators and parentheses, and put a column name that has "
            "spaces or punctuation in backticks"
        ) from None
    return _convert_expression(expression, leaves, 0, itertools.count(1))


def _parse_leaf(match: re.Match[str]) -> Node:
    if match["text"]:
        try:
            return match[0][1:-1] if match[0].startswith("'") else str(json.loads(match[0], strict=False))
        except json.JSONDecodeError:
            raise FormulaError(f"the text at position {match.start() + 1} has an invalid escape sequence") from None
    if match["number"]:
        if not math.isfinite(float(match[0])):
            raise FormulaError(f"the number at position {match.start() + 1} is too large")
        return float(match[0])
    if match["quoted_name"]:
        return ColumnReference(match["quoted_name"].replace("``", "`"))
    return ColumnReference(match["name"]) if match["call"] is None else Call(match["name"].lower(), ())


def _convert_expression(expression: ast.expr, leaves: dict[str, Node], depth: int, node_counter: Iterator[int]) -> Node:
    if next(node_counter) > MAX_FORMULA_NODE_COUNT:
        raise FormulaError(f"the formula expands to more than {MAX_FORMULA_NODE_COUNT:,} operations")
    if depth > MAX_FORMULA_DEPTH:
        raise FormulaError(f"the formula has more than {MAX_FORMULA_DEPTH} levels of operations")

    def build_call(function: str, *operands: ast.expr) -> Call:
        return Call(
            function, tuple(_convert_expression(operand, leaves, depth + 1, node_counter) for operand in operands)
        )

    match expression:
        case ast.Name(id=placeholder):
            return leaves[placeholder]
        case ast.Call(func=ast.Name(id=placeholder), args=arguments, keywords=[]):
            function = leaves[placeholder]
            if isinstance(function, Call):
                return build_call(function.function, *arguments)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as operator, operand=operand):
            sign = -1.0 if isinstance(operator, ast.USub) else 1.0
            argument = _convert_expression(operand, leaves, depth + 1, node_counter)
            return sign * argument if isinstance(argument, float) else Call("*", (sign, argument))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return build_call("not", operand)
        case ast.BinOp(left=left, op=binary_operator, right=right) if type(binary_operator) in _OPERATOR_NAMES:
            return build_call(_OPERATOR_NAMES[type(binary_operator)], left, right)
        case ast.BoolOp(op=boolean_operator, values=operands):
            return build_call(_OPERATOR_NAMES[type(boolean_operator)], *operands)
        case ast.Compare(
            left=left, ops=[ast.In() | ast.NotIn() as membership], comparators=[ast.List(elts=[_, *_] as items)]
        ):
            disjunction = Call("or", tuple(build_call("==", left, item) for item in items))
            return disjunction if isinstance(membership, ast.In) else Call("not", (disjunction,))
        case ast.Compare(left=left, ops=operators, comparators=operands) if all(
            type(comparison) in _OPERATOR_NAMES for comparison in operators
        ):
            triples = zip(operators, [left, *operands], operands, strict=False)
            calls = [build_call(_OPERATOR_NAMES[type(comparison)], *pair) for comparison, *pair in triples]
            return calls[0] if len(calls) == 1 else Call("and", tuple(calls))
    raise FormulaError(
        "the formula has an unsupported construct. It may contain only columns, numbers, texts, operators, "
        "functions and `in [...]`"
    )


def iterate_nodes(node: Node) -> Iterator[Node]:
    """Yield `node` and its descendants, from left to right."""
    yield node
    if isinstance(node, Call):
        for argument in node.arguments:
            yield from iterate_nodes(argument)


def list_referenced_columns(formula: str) -> list[str]:
    """Return the distinct columns that `formula` reads, in order of appearance."""
    nodes = iterate_nodes(parse_formula(formula))
    return list(dict.fromkeys(node.name for node in nodes if isinstance(node, ColumnReference)))


def format_column_name(name: str) -> str:
    """Return the column `name` as it is written in a formula."""
    is_plain = re.fullmatch(r"[^\W\d][\w.]*", name) and name not in _KEYWORDS
    return name if is_plain else f"`{name.replace('`', '``')}`"


def format_literal(value: float | str) -> str:
    """Return the number or text `value` as it is written in a formula."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return np.format_float_positional(value + 0.0, trim="-")


def format_formula(node: Node, parent_precedence: int = -1) -> str:
    """Return a formula that is equivalent to `node`, in parentheses if `parent_precedence` requires them."""
    if isinstance(node, ColumnReference):
        return format_column_name(node.name)
    if not isinstance(node, Call):
        is_negative_base = isinstance(node, float) and node < 0 and parent_precedence == _PRECEDENCES["^"]
        return f"({format_literal(node)})" if is_negative_base else format_literal(node)
    if node.function not in _PRECEDENCES:
        text = f"{node.function}({', '.join(map(format_formula, node.arguments))})"
        return f"({text})" if node.function == "not" and parent_precedence >= 0 else text
    precedence = _PRECEDENCES[node.function]
    text = f" {node.function} ".join(format_formula(argument, precedence) for argument in node.arguments)
    return f"({text})" if precedence <= parent_precedence else text
