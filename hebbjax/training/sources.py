"""Reading samples from arrays, iterables of chunks, and data loaders, with all their fields."""

from collections.abc import Iterator

import jax
import numpy as np

from hebbjax._utils.columns import ColumnMatcher
from hebbjax._utils.readers import RowReader, is_array, iterate_chunks
from hebbjax._utils.tree import index_tree, is_source
from hebbjax.terms import Data, PyTree

CHUNK_FIELDS = "X", "Y", "signal", "mask", "reset"


def parse_chunk(chunk: PyTree) -> Data:
    fields = chunk if isinstance(chunk, dict) else {"X": chunk}
    if isinstance(chunk, tuple) and 0 < len(chunk) <= 3:
        fields = dict(zip(CHUNK_FIELDS, chunk, strict=False))
    elif isinstance(chunk, tuple) or "X" not in fields or fields.keys() - set(CHUNK_FIELDS):
        description = f"{len(chunk)} entries" if isinstance(chunk, tuple) else f"keys {list(chunk)}"
        raise ValueError(
            f"A chunk has {description}, but must be rows of X, a tuple (X, Y, signal), or a dict "
            f"with X and any of {', '.join(CHUNK_FIELDS[1:])}."
        )
    return Data(**fields)


def is_single_pass(sources: Data) -> bool:
    return any(isinstance(source, Iterator) for source in jax.tree.leaves(sources, is_source))


def check_shuffling(sources: Data) -> None:
    if sources.reset is not None:
        raise ValueError("reset marks an order of the samples, which key would shuffle away.")
    if not all(map(is_array, jax.tree.leaves(sources, is_source))):
        raise ValueError("Only arrays can be shuffled. Shuffle in the producer, and leave out key.")
    check_row_counts(sources)


def check_row_counts(sources: Data) -> None:
    for path, source in jax.tree.leaves_with_path(sources, is_source):
        if source.shape[:1] != sources.X.shape[:1]:
            raise ValueError(
                f"{path[0].name} and X have different numbers of rows: their shapes are "
                f"{source.shape} and {sources.X.shape}."
            )


class EpochReader:
    """One pass over X, with the other fields aligned to it however each is chunked.

    Args:
        output_ndim: The rank of one sample's Y.
        has_images: Whether a sample of X may have several axes.
    """

    def __init__(
        self,
        sources: Data,
        order: np.ndarray | None,
        output_ndim: int,
        has_images: bool,
        matcher: ColumnMatcher | None = None,
    ) -> None:
        X = (
            sources.X
            if is_array(sources.X)
            else map(parse_chunk, iterate_chunks(sources.X, has_images))
        )
        self.X = RowReader("X", X, 1, order, matcher)

        def make_readers(name: str) -> PyTree:
            row_ndim = output_ndim if name == "Y" else 0
            return jax.tree.map_with_path(
                lambda path, source: RowReader(
                    name + jax.tree_util.keystr(path), source, row_ndim, order, matcher
                ),
                getattr(sources, name),
                is_leaf=is_source,
            )

        names = [name for name in CHUNK_FIELDS[1:] if getattr(sources, name) is not None]
        self.readers_by_field = {name: make_readers(name) for name in names}
        self.other_readers = jax.tree.leaves(self.readers_by_field)

    def read_rows(self, count: int) -> Data | None:
        """Return as many of the next rows as every source has. If too few, see `get_error`."""
        rows = self.X.read_rows(count)
        data = rows if rows is None or isinstance(rows, Data) else Data(rows)
        row_count = 1 if data is None else len(data.X)
        fields = jax.tree.map(lambda reader: reader.read_rows(row_count), self.readers_by_field)
        min_row_count = min(reader.read_row_count for reader in (self.X, *self.other_readers))
        missing_count = self.X.read_row_count - min_row_count
        if data is None or missing_count >= row_count:
            return None
        if names := [name for name in fields if getattr(data, name) is not None]:
            raise ValueError(f"{names[0]} is both an argument and a field of the chunks.")
        return index_tree(data._replace(**fields), slice(row_count - missing_count))

    def get_error(self) -> BaseException | None:
        for reader in (self.X, *self.other_readers):
            if reader.error:
                return reader.error
        for reader in self.other_readers:
            if reader.read_row_count != self.X.read_row_count:
                return ValueError(f"{reader.name} and X have different numbers of rows.")
        return None

    def generate_chunks(self, count: int) -> Iterator[Data]:
        """Yield all the rows, `count` at a time."""
        while True:
            data = self.read_rows(count)
            if error := self.get_error():
                raise error
            if data is None:
                break
            yield data
        if not self.X.read_row_count:
            raise ValueError("X is empty: the stream gave no rows.")
