"""From the text of a `where` expression to a tree of named tuples, by recursive descent.

    any_of     = all_of {"or" all_of}
    all_of     = negation {"and" negation}
    negation   = "not" negation | comparison
    comparison = operand {("==" | "!=" | "<" | "<=" | ">" | ">=") operand | ["not"] "in" list}
    operand    = name | "@" name | constant | list | "(" any_of ")"
    list       = constants with commas between them, in (), [] or {}

The tree says nothing of types, and its names aren't looked up.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.filter.tokens import Number, Token, refusal, tokenize

MAX_DEPTH = 100  # each level takes five of Python's 1,000 frames
_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")
_CLOSING: dict[object, str] = {"(": ")", "[": "]", "{": "}"}


class Name(NamedTuple):
    name: str
    is_own: bool = False  # whether it is the query's, written with @


class Constant(NamedTuple):
    value: str | Number
    typed: str


class Members(NamedTuple):
    constants: tuple[Constant, ...]


class Comparison(NamedTuple):
    """`in` and `not in` are "==" and "!=" with `Members` on the right."""

    left: Term
    operator: str
    right: Term


class Not(NamedTuple):
    term: Term


class AllOf(NamedTuple):
    terms: tuple[Term, ...]


class AnyOf(NamedTuple):
    terms: tuple[Term, ...]


Term = Name | Constant | Members | Comparison | Not | AllOf | AnyOf


def parse(text: str) -> Term:
    return _Parser(text).whole()


def parts_of(term: Term) -> tuple[Term, ...]:
    if isinstance(term, Comparison):
        return term.left, term.right
    return term.terms if isinstance(term, AllOf | AnyOf) else (term.term,) if isinstance(term, Not) else ()


def names_in(term: Term) -> Iterator[Name]:
    if isinstance(term, Name):
        yield term
    for part in parts_of(term):
        yield from names_in(part)


def conjuncts(term: Term) -> list[Term]:
    """Return the conditions that must all hold."""
    return [own for part in term.terms for own in conjuncts(part)] if isinstance(term, AllOf) else [term]


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._tokens = text, tokenize(text)
        self._next = next(self._tokens)

    def whole(self) -> Term:
        term = self._any_of(depth=0)
        if self._next.kind != "end":
            raise self._expected("a comparison, 'and' or 'or'", "put odd names in `backticks`, and use no arithmetic")
        return term

    def _advance(self) -> Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _is_at(self, *symbols: object) -> bool:
        return self._next.kind == "symbol" and self._next.value in symbols

    def _skip(self, symbol: str) -> bool:
        """Move past `symbol`, if it is next."""
        is_next = self._is_at(symbol)
        if is_next:
            self._advance()
        return is_next

    def _expected(self, needed: str, advice: str) -> InputError:
        kind, _, start, stop = self._next
        found = "it ends" if kind == "end" else f"character {start + 1:,} starts {show(self._text[start:stop])}"
        return refusal(self._text, f"{found} where {needed} should be; {advice}")

    def _any_of(self, depth: int) -> Term:
        terms = [self._all_of(depth)]
        while self._skip("or"):
            terms.append(self._all_of(depth))
        return AnyOf(tuple(terms)) if len(terms) > 1 else terms[0]

    def _all_of(self, depth: int) -> Term:
        terms = [self._negation(depth)]
        while self._skip("and"):
            terms.append(self._negation(depth))
        return AllOf(tuple(terms)) if len(terms) > 1 else terms[0]

    def _negation(self, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise refusal(self._text, f"it is nested over {MAX_DEPTH} deep; drop parentheses, or use in and a list")
        return Not(self._negation(depth + 1)) if self._skip("not") else self._comparison(depth)

    def _comparison(self, depth: int) -> Term:
        left = self._operand(depth)
        links: list[Term] = []
        while self._is_at(*_OPERATORS, "in", "not"):
            operator = str(self._advance().value)
            if operator == "not" and not self._skip("in"):
                raise self._expected("'in'", "write not in and a list, or !=")
            if operator in _OPERATORS:
                right = self._operand(depth)
            else:
                operator, right = "==" if operator == "in" else "!=", self._list()
            links.append(Comparison(left, operator, right))
            left = right
        if not links:
            return left
        return AllOf(tuple(links)) if len(links) > 1 else links[0]

    def _operand(self, depth: int) -> Term:
        if self._next.kind in ("name", "own"):
            token = self._advance()
            return Name(str(token.value), token.kind == "own")
        if self._is_at("[", "{"):
            return self._list()
        if not self._skip("("):
            return self._constant("a name, a number or a string", "compare a column with something, as in x > 0")
        if self._is_at(")"):
            return self._rest_of_list([], ")")
        inner = self._any_of(depth + 1)
        if isinstance(inner, Constant) and self._skip(","):
            return self._rest_of_list([inner], ")")
        if not self._skip(")"):
            raise self._expected("')'", "close each parenthesis, and use no arithmetic")
        return inner

    def _constant(self, needed: str, advice: str) -> Constant:
        start = self._next.start
        sign = self._advance().value if self._is_at("-", "+") else None
        kind, value, _, stop = self._next
        if kind != "constant" or (sign and isinstance(value, str)):
            raise self._expected("a number" if sign else needed, advice)
        self._advance()
        return Constant(-value if sign == "-" and not isinstance(value, str) else value, self._text[start:stop])

    def _list(self) -> Members:
        if not self._is_at(*_CLOSING):
            raise self._expected("a list", "write one like ['oak', 'ash']")
        return self._rest_of_list([], _CLOSING[self._advance().value])

    def _rest_of_list(self, constants: list[Constant], closing: str) -> Members:
        while not self._skip(closing):
            constants.append(self._constant("a number or a string", "a list holds only those, with text in 'quotes'"))
            if not self._skip(",") and not self._is_at(closing):
                raise self._expected(f"',' or '{closing}'", "put a comma between the items of a list")
        return Members(tuple(constants))
