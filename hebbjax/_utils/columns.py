"""Matching the columns of data frames by name."""

import dataclasses
from collections.abc import Hashable

import jax

from hebbjax._utils.tree import PyTree, is_source

type Columns = tuple[Hashable, ...] | None


def get_columns(value: PyTree, accepts_row: bool = False) -> Columns:
    """Return a data frame's column names. With `accepts_row`, a Series is one row of a frame."""
    if hasattr(value, "columns"):
        return tuple(value.columns)
    return tuple(value.index) if accepts_row and hasattr(value, "iloc") else None


def _select_columns(name: str, value: PyTree, expected: Columns) -> PyTree:
    """Return a data frame or a row with its columns in the `expected` order, if both have names."""
    actual = get_columns(value, accepts_row=True)
    if expected is None or actual is None or actual == expected:
        return value
    if len(actual) != len(expected) or set(actual) != set(expected):
        raise ValueError(
            f"{name} has the columns {actual}, but learning began with {expected}. To match them "
            "by position, pass an array."
        )
    return value[list(expected)]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ColumnNames:
    """The column names of each argument that was a data frame: a pytree with no leaves."""

    by_argument: tuple[tuple[str, Columns], ...]


def freeze_names(columns_by_argument: dict[str, Columns]) -> ColumnNames | None:
    return ColumnNames(tuple(sorted(columns_by_argument.items()))) if columns_by_argument else None


class ColumnMatcher:
    """Reorders each data frame's columns to match the first frame of the same argument."""

    def __init__(self, names: ColumnNames | None = None) -> None:
        self._columns_by_argument = dict(names.by_argument if names else ())

    def get_names(self) -> ColumnNames | None:
        return freeze_names(self._columns_by_argument)

    def align_frame(self, name: str, value: PyTree, accepts_row: bool = False) -> PyTree:
        if (columns := get_columns(value, accepts_row)) is None:
            return value
        return _select_columns(name, value, self._columns_by_argument.setdefault(name, columns))

    def align_fields(self, data: PyTree, name: str = "X", accepts_row: bool = True) -> PyTree:
        """Align the fields of a `Data`, or the one argument called `name`.

        With `accepts_row`, a Series is a row if it is the first field. So is a later one, if it has
        several entries and the first field is one sample. Any other Series is a column.
        """
        fields, structure = jax.tree.flatten_with_path(data, is_source)
        aligned: list[PyTree] = []
        for path, field in fields:
            is_row = not aligned or (_has_one_axis(aligned[0], field) and len(field) > 1)
            field_name = jax.tree_util.keystr(path)[1:] or name
            aligned.append(self.align_frame(field_name, field, accepts_row and is_row))
        return jax.tree.unflatten(structure, aligned)


def _has_one_axis(*values: object) -> bool:
    return all(getattr(value, "ndim", None) == 1 for value in values)
