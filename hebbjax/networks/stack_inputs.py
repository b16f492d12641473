"""What a `Stack` does to its inputs on the host: match columns, and remove a large offset."""

import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from hebbjax._utils.columns import ColumnMatcher
from hebbjax._utils.readers import get_inputs, is_array, iterate_chunks
from hebbjax._utils.validation import to_real_array
from hebbjax.terms import Data, PyTree
from hebbjax.training.sources import CHUNK_FIELDS, EpochReader, parse_chunk


def _holds_numbers(entry: PyTree) -> bool:
    return isinstance(entry, tuple) and not any(map(is_array, entry))


def _is_list_of_chunks(entries: Sequence[PyTree]) -> bool:
    """Return whether the entries hold fields, or are matrices that cannot be stacked."""
    if not entries or isinstance(entries[0], tuple | dict):
        return bool(entries) and not _holds_numbers(entries[0])
    are_matrices = all(is_array(entry) and len(entry.shape) > 1 for entry in entries)
    return are_matrices and (hasattr(entries[0], "columns") or len(set(map(len, entries))) > 1)


def to_source(X: PyTree) -> PyTree:
    """Return X as an array or as an iterable of chunks. An array that is on disk stays there."""
    is_list_of_rows = isinstance(X, list | tuple) and not _is_list_of_chunks(X)
    if hasattr(X, "columns") or is_list_of_rows or not (is_array(X) or hasattr(X, "__iter__")):
        X = to_real_array("X", X)
    if is_array(X) and (len(X.shape) < 2 or not X.shape[0]):
        raise ValueError(f"X has shape {X.shape}, but needs one row, or image, per sample.")
    return X


class CenteredArray:
    """`X - offset`, computed in float64 on the host as its rows are read."""

    def __init__(self, X: PyTree, offset: np.ndarray) -> None:
        self.X, self.offset, self.shape, self.ndim = X, offset, X.shape, len(X.shape)

    def __getitem__(self, selection: PyTree) -> np.ndarray:
        return np.asarray(self.X[selection], float) - self.offset


class Loader:
    """A source's chunks, with their columns aligned, and `offset` subtracted from X.

    Attributes:
        first_rows: The first chunk that has an unmasked sample. It is read ahead, and replayed.
    """

    def __init__(self, source: PyTree, matcher: ColumnMatcher) -> None:
        self.source, self.matcher = source, matcher
        self.offset: np.ndarray | None = None
        chunks, read_chunks = iterate_chunks(source, has_images=True), []
        for chunk in chunks:
            read_chunks.append(copy.deepcopy(chunk) if _is_masked(chunk) else chunk)
            if not _is_masked(chunk):
                break
        if not read_chunks:
            raise ValueError("X is empty: the stream gave no rows.")
        self._first_pass: Iterator[PyTree] | None = itertools.chain(read_chunks, chunks)
        first_chunks: PyTree = [self._convert_chunk(read_chunks[-1])]
        reader = EpochReader(Data(first_chunks), None, 0, True)
        self.first_rows = next(reader.generate_chunks(2**16))

    def _convert_chunk(self, chunk: PyTree) -> PyTree:
        data = self.matcher.align_fields(parse_chunk(chunk))
        if self.offset is not None:
            data = data._replace(X=np.asarray(to_real_array("X", data.X), float) - self.offset)
        return {name: getattr(data, name) for name in CHUNK_FIELDS}

    def __iter__(self) -> Iterator[PyTree]:
        chunks, self._first_pass = self._first_pass, None
        return map(self._convert_chunk, chunks or iterate_chunks(self.source, has_images=True))


def _is_masked(chunk: PyTree) -> bool:
    """Return whether a chunk has no sample to learn from."""
    mask = chunk.get("mask") if isinstance(chunk, dict) else None
    return not len(get_inputs(chunk)) or (mask is not None and not np.any(np.asarray(mask)))


def subtract_offset(source: PyTree, offset: np.ndarray) -> PyTree:
    if not isinstance(source, Loader):
        return CenteredArray(source, offset)
    source.offset = offset
    return source
