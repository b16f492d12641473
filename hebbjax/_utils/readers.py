"""Reading a fixed number of rows at a time, from an on-disk array or from chunks of any size."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeGuard, cast

import jax
import numpy as np

from hebbjax._utils.columns import ColumnMatcher
from hebbjax._utils.tree import PyTree, find_largest_divisor
from hebbjax._utils.validation import to_real_array

# The approximate number of array elements in memory at a time.
MAX_CHUNK_ELEMENTS = 2**23
_MAX_CHUNK_ROWS = 2**16

_END_OF_STREAM = object()


class IndexableArray(Protocol):
    """An array in memory or on disk, such as a memory map, an HDF5 dataset or a Zarr array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...

    def __getitem__(self, index: slice | np.ndarray, /) -> object: ...


def is_array(source: object) -> TypeGuard[IndexableArray]:
    """Return whether `source` has a shape and can be indexed."""
    return hasattr(source, "shape") and hasattr(source, "__getitem__")


def is_stream(X: object) -> bool:
    """Return whether X is an iterable of chunks, or a host array too large to read at once."""
    if is_array(X):
        is_host_matrix = not isinstance(X, jax.Array) and len(X.shape) == 2
        return is_host_matrix and math.prod(X.shape) > 8 * MAX_CHUNK_ELEMENTS
    if isinstance(X, list | tuple):
        return len(X) > 0 and is_array(X[0]) and X[0].ndim == 2
    return True


def get_chunk_row_count(elements_per_row: int) -> int:
    """Return the number of rows in a chunk of about `MAX_CHUNK_ELEMENTS` elements."""
    return max(1, min(_MAX_CHUNK_ROWS, MAX_CHUNK_ELEMENTS // max(1, elements_per_row)))


def get_chunk_step_count(elements_per_row: int, batch_size: int, epoch_length: int | None) -> int:
    """Return the steps in a chunk. One that divides the epoch leaves no shorter one to compile."""
    limit = max(1, get_chunk_row_count(elements_per_row) // batch_size)
    divisor = find_largest_divisor(epoch_length, limit) if epoch_length else 0
    return divisor if 3 * divisor > limit else limit


def _holds_fields(chunk: list[PyTree], is_from_loader: bool, has_images: bool) -> bool:
    """Return whether a list is `[X, Y, signal]`, as PyTorch's loaders yield, and not rows of X."""
    if is_from_loader or not 0 < len(chunk) <= 3:
        return is_from_loader
    if not all(map(is_array, chunk)):
        return False
    shapes = {tuple(entry.shape) for entry in chunk}
    if len(shapes) > 1 or (len(chunk[0].shape) > 1 and not has_images):
        return True
    if hasattr(chunk[0], "detach"):
        raise ValueError(
            f"A chunk is a list of tensors of shape {shapes.pop()}, which could be rows of X or "
            "(X, Y, signal). Yield a stacked tensor for rows, or a tuple for the fields."
        )
    return False


def iterate_chunks(source: Any, has_images: bool = False) -> Iterator[PyTree]:
    """Yield the chunks of `source`. Those that hold several fields are tuples or dicts."""
    is_from_loader = any(
        cls.__module__.startswith("torch.utils.data") for cls in type(source).__mro__
    )
    for chunk in source:
        if isinstance(chunk, list) and _holds_fields(chunk, is_from_loader, has_images):
            chunk = tuple(chunk)
        yield dict(chunk) if isinstance(chunk, Mapping) else chunk


def get_inputs(chunk: PyTree) -> PyTree:
    """Return the X of a chunk that may hold other fields too."""
    if isinstance(chunk, dict) and "X" not in chunk:
        raise ValueError(f"A chunk has the keys {list(chunk)}, but its inputs must be under X.")
    if isinstance(chunk, dict | tuple):
        return chunk["X"] if isinstance(chunk, dict) else chunk[0]
    return chunk


def _count_rows(chunk: PyTree) -> int:
    lengths = {len(leaf) for leaf in jax.tree.leaves(chunk)}
    if len(lengths) > 1:
        raise ValueError(f"The arrays of one chunk have different lengths: {sorted(lengths)}.")
    return max(lengths, default=0)


def _get_row_shapes(chunk: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape[1:], chunk)


class RowReader:
    """Reads the rows of an array, or of an iterable of chunks, which may be pytrees of arrays.

    Attributes:
        name: The argument's name, for error messages.
        row_ndim: The rank of one row. A chunk of that rank is a single row.
        order: The row indices of an array in reading order, or None for sequential order.
        read_row_count: The number of rows returned so far.
        error: The exception that reading raised, if any. The rows before it are still returned.
    """

    def __init__(
        self,
        name: str,
        source: object,
        row_ndim: int,
        order: np.ndarray | None = None,
        matcher: ColumnMatcher | None = None,
    ) -> None:
        self.name = name
        self.row_ndim = row_ndim
        self.order = order
        self.read_row_count = 0
        self.error: BaseException | None = None
        self._array: IndexableArray | None = None
        self._chunks: Iterator[PyTree] = iter(())
        self._matcher = matcher or ColumnMatcher()
        if is_array(source):
            source = self._matcher.align_frame(name, source)
            self._array = getattr(source, "iloc", source)
        else:
            self._chunks = iter(cast(Iterable[PyTree], source))
        self._buffered_rows: PyTree = None

    def _to_numpy(self, value: object) -> np.ndarray:
        return np.asarray(to_real_array(self.name, value))

    def _convert_chunk(self, chunk: PyTree) -> PyTree:
        """Convert a chunk's leaves to arrays, and add the leading axis to a single row."""
        chunk = self._matcher.align_fields(chunk, self.name, accepts_row=self.row_ndim > 0)
        leaves, structure = jax.tree.flatten(chunk, lambda node: isinstance(node, list))
        arrays = list(map(self._to_numpy, leaves))
        is_single_row = len(arrays) > 0 and arrays[0].ndim <= self.row_ndim and arrays[0].size > 0
        if is_single_row:
            arrays = [array[None] for array in arrays]
        return jax.tree.unflatten(structure, arrays)

    def _read_array(self, array: IndexableArray, row_count: int) -> np.ndarray:
        rows = slice(self.read_row_count, self.read_row_count + row_count)
        if isinstance(array, jax.Array):  # indexing would compile, and fails on an Explicit mesh
            array = self._array = cast(IndexableArray, np.asarray(array))
        if self.order is None:
            return self._to_numpy(array[rows])
        if self.read_row_count >= len(self.order):
            return np.empty(0)
        # HDF5 requires ascending indices.
        sorted_indices, inverse = np.unique(self.order[rows], return_inverse=True)
        return self._to_numpy(array[sorted_indices])[inverse]

    def _take_buffered_rows(self, max_rows: int) -> PyTree:
        # Copy the rows, since the producer may reuse its buffer for the next chunk.
        rows = jax.tree.map(lambda leaf: leaf[:max_rows].copy(), self._buffered_rows)
        self._buffered_rows = jax.tree.map(lambda leaf: leaf[max_rows:], self._buffered_rows)
        return rows

    def _read_chunks(self, row_count: int, parts: list[PyTree]) -> None:
        """Append up to `row_count` rows to `parts`, which retains them if the producer raises."""
        while row_count:
            if not _count_rows(self._buffered_rows):
                chunk = next(self._chunks, _END_OF_STREAM)
                if chunk is _END_OF_STREAM:
                    return
                self._buffered_rows = self._convert_chunk(chunk)
                continue
            part = self._take_buffered_rows(row_count)
            actual = _get_row_shapes(part)
            expected = _get_row_shapes(parts[0]) if parts else actual
            if parts and jax.tree.structure(part) != jax.tree.structure(parts[0]):  # type: ignore[operator]
                raise ValueError(
                    f"Every chunk must hold the same fields: {expected}, not {actual}."
                )
            if actual != expected:
                raise ValueError(f"{self.name}'s rows change shape, {expected} to {actual}.")
            parts.append(part)
            row_count -= _count_rows(part)

    def read_rows(self, row_count: int) -> PyTree:
        """Return the next `row_count` rows, or all that remain, or None if none remain."""
        parts: list[PyTree] = []
        try:
            if self._array is None:
                self._read_chunks(row_count, parts)
            else:
                parts.append(self._read_array(self._array, row_count))
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
        if not parts or not _count_rows(parts[0]):
            return None
        if len(parts) == 1:
            rows = parts[0]
        else:
            rows = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        self.read_row_count += _count_rows(rows)
        return rows
