"""The part of a `where` expression that has `@name`, and so differs from query to query."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kdstore import io
from kdstore.common.arrow import from_numpy
from kdstore.common.messages import show
from kdstore.common.names import unclashed
from kdstore.common.units import factor
from kdstore.filter.expressions import Column, Columns, Expression
from kdstore.filter.lookup import ID, lookup_in
from kdstore.filter.parser import AllOf, Comparison, Constant, Members, Name, Term, conjuncts, names_in, parse, parts_of
from kdstore.filter.tokens import refusal
from kdstore.io.columns.cells import unpadded
from kdstore.io.columns.conversion import forced_field
from kdstore.io.columns.types import TEXT, pack
from kdstore.io.model import Cells, RowNamer
from kdstore.view import View

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class QueryColumn(NamedTuple):
    """A column of some queries, as it was read."""

    values: pa.Array | Cells
    unit: str | None


class Threshold(NamedTuple):
    """A stored column against a column of the queries, with the stored one on the left."""

    stored: Name
    operator: str
    own: Name


class JoinFilter:
    """An expression's conditions with `@name`: thresholds, those on the query alone, and the others."""

    def __init__(self, view: View, text: str) -> None:
        self.view, self.text, self.lookup = view, text, lookup_in(view)
        self.terms = [term for term in conjuncts(parse(text)) if any(name.is_own for name in names_in(term))]
        self.thresholds = [threshold for term in self.terms if (threshold := _as_threshold(term))]
        self.on_queries = [term for term in self.terms if all(name.is_own for name in names_in(term))]
        self.others = [term for term in self.terms if not _as_threshold(term) and term not in self.on_queries]
        # What each of the queries' columns is compared with, which tells how to read it if it is text.
        self._partners: dict[str, list[Column]] = {}
        for term in self.terms:
            for name in names_in(term):
                if name.is_own:
                    self._partners.setdefault(name.name, [])
                else:
                    self.lookup(name.name)
            for own, other in _compared(term):
                if isinstance(other, Name) and not other.is_own:
                    self._partners[own.name].append(self.lookup(other.name))
                elif _is_text(other):
                    self._partners[own.name].append(Column("", TEXT))

    def on(self, column: Callable[[str], QueryColumn], name_row: RowNamer) -> Conditions:
        """Return the conditions of some queries, given a way to get their columns."""
        return Conditions(self, {name: self._typed(name, column(name), name_row) for name in self._partners})

    def _typed(self, name: str, column: QueryColumn, name_row: RowNamer) -> pa.Array:
        """Return a column in the type that it has, or if it has none, in that of the stored one beside it."""
        values = column.values
        stored = [partner for partner in self._partners[name] if partner.name] or self._partners[name]
        for partner in stored:
            if column.unit and (unit := self.view.units.get(partner.name)) and factor(column.unit, unit) != 1:
                problem = f"@{name} is in {show(column.unit)}, but {show(partner.name)} in {show(unit)}; convert it"
                raise refusal(self.text, problem)
        kinds = {partner.type for partner in stored}
        kind = stored[0].type if stored else pa.bool_()
        if not isinstance(values, Cells) and values.type == TEXT and pa.types.is_timestamp(kind):
            values = Cells(values, ".")
        if not isinstance(values, Cells):
            return pa.nulls(len(values), kind) if stored and values.null_count == len(values) else values
        table = pack({name: values})
        schema = pa.schema([forced_field(name, kind)])
        if kinds not in ({TEXT}, {pa.float32()}):
            survey = io.Survey()
            survey.see(pack({name: unpadded(values)}) if pa.types.is_integer(kind) else table)
            [found] = survey.schema().types
            if not stored or found != TEXT:  # or else the stored type finds the cell to blame
                schema = pa.schema([forced_field(name, found)])
        return io.conform(table, schema, name_row).column(0).chunk(0)


class Conditions:
    """A `JoinFilter` with the values of some queries."""

    def __init__(self, join: JoinFilter, values: Mapping[str, pa.Array]) -> None:
        taken = {*join.view.space.axes, *join.view.columns}
        self.join, self.values = join, values
        self._own = {name: Column(unclashed(f"@{name}", taken, "@"), own.type) for name, own in values.items()}
        self.whole = self.expression(join.terms)
        self.beyond_thresholds = self.expression(join.others) if join.others else None

    def expression(self, terms: list[Term]) -> Expression:
        return Expression(self.join.text, self.join.lookup, AllOf(tuple(terms)), self._own)

    def of_queries(self, rows: np.ndarray | None = None) -> dict[str, pa.Array]:
        """Return the columns of some queries, under the names that expressions know them by."""
        taken = None if rows is None else from_numpy(rows)
        return {self._own[name].name: own if taken is None else own.take(taken) for name, own in self.values.items()}

    def possible(self) -> np.ndarray | bool:
        """Return which queries pass the conditions that have no stored column."""
        return self.expression(self.join.on_queries).matches(self.of_queries()) if self.join.on_queries else True

    def stored_names(self, expression: Expression) -> set[str]:
        return expression.names - {column.name for column in self._own.values()}

    def test(self, expression: Expression, rows: np.ndarray, ids: np.ndarray, workers: int) -> np.ndarray:
        """Return whether each id passes for the query in the same place of `rows`."""
        view = self.join.view
        held = view.locate(ids, workers)
        stored: Columns = {
            name: from_numpy(ids) if name == ID else view.gather(name, held, len(ids))
            for name in self.stored_names(expression)
        }
        return expression.matches({**stored, **self.of_queries(rows)})


def _as_threshold(term: Term) -> Threshold | None:
    if not isinstance(term, Comparison) or not isinstance(term.left, Name) or not isinstance(term.right, Name):
        return None
    if term.left.is_own == term.right.is_own:
        return None
    if term.right.is_own:
        return Threshold(term.left, term.operator, term.right)
    return Threshold(term.right, _MIRRORED.get(term.operator, term.operator), term.left)


def _compared(term: Term) -> Iterator[tuple[Name, Term]]:
    """Yield each `@name` in a comparison, with its other side."""
    if isinstance(term, Comparison):
        for own, other in [(term.left, term.right), (term.right, term.left)]:
            if isinstance(own, Name) and own.is_own:
                yield own, other
    for part in parts_of(term):
        yield from _compared(part)


def _is_text(term: Term) -> bool:
    constants = term.constants if isinstance(term, Members) else [term] if isinstance(term, Constant) else []
    return any(isinstance(constant.value, str) for constant in constants)
