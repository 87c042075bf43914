"""Keeping the model's text from running as code in the scorers of reasoning-gym, some of which evaluate it."""

import ast
import math
import re
from collections.abc import Callable
from typing import Any

_FUNCTIONS = {
    *("sin", "cos", "tan", "cot", "sec", "csc", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("exp", "log", "ln", "sqrt", "Abs", "abs"),
}
_MAX_CHARACTERS, _MAX_DIGITS = 10_000, 200
_UNPARSABLE = (ValueError, TypeError, OverflowError, RecursionError, MemoryError)


def is_safe_for(score: Callable[..., Any], answer: str) -> bool:
    """Return whether this answer is safe to pass to the scorer. Any answer is safe if it evaluates no code."""
    names = set(score.__code__.co_names)
    if names & {"parse_expr", "sympify"}:  # SymPy parses with `eval`.
        return len(answer) <= _MAX_CHARACTERS and _is_formula(answer)
    return not names & {"eval", "exec"} or (len(answer) <= _MAX_CHARACTERS and _is_inert(answer))


def _is_inert(answer: str) -> bool:
    """Return whether the text is a literal, or is not Python at all."""
    try:
        ast.literal_eval(answer)
    except SyntaxError:
        return True
    except _UNPARSABLE:
        return False
    return True


def _is_formula(answer: str) -> bool:
    """Return whether the text is arithmetic on numbers, letters and elementary functions, and is quick to evaluate."""
    if not re.fullmatch(r"[A-Za-z0-9 .+*/()-]+", answer) or re.search(r"[\d.][eE]", answer):
        return False
    try:
        return _digits(ast.parse(answer, mode="eval").body) <= _MAX_DIGITS
    except (SyntaxError, *_UNPARSABLE):
        return False


def _digits(node: ast.expr) -> float:
    """Estimate the number of digits of a formula's value. Raise for anything that does not belong in a formula."""
    match node:
        case ast.Constant(value=int() | float() as value):
            digits = math.log10(max(value, 2))
        case ast.Name(id=name) if len(name) == 1 or name == "pi":
            digits = math.log10(2)
        case ast.UnaryOp(op=ast.UAdd() | ast.USub(), operand=inner):
            digits = _digits(inner)
        case ast.Call(func=ast.Name(id=name), args=[inner], keywords=[]) if name in _FUNCTIONS:
            # SymPy rewrites exp(n * log(a)) as a ** n.
            digits = 10 ** _digits(inner) if name == "exp" and "Call" in ast.dump(inner) else _digits(inner)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub(), right=right):
            digits = max(_digits(left), _digits(right)) + math.log10(2)
        case ast.BinOp(left=left, op=ast.Mult() | ast.Div(), right=right):
            digits = _digits(left) + _digits(right)
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            digits = _digits(left) * 10 ** _digits(right)
        case _:
            raise ValueError("This is not a formula.")
    return digits
