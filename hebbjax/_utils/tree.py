"""Operations on pytrees of arrays, mostly along their leading axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

type PyTree = Any
type Index = Array | int
# `body(carry, chunk, start, length)` returns the next carry, and outputs with a leading axis.
type ChunkBody[Carry] = Callable[[Carry, PyTree, Index, int], tuple[Carry, PyTree]]


def is_key(value: object) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_inexact(leaf: PyTree) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def is_finite(tree: PyTree) -> Array:
    """Return whether every number in `tree` is finite."""
    # On CPU a float sum is several times faster than `isfinite(leaf).all()`.
    leaves = filter(is_inexact, jax.tree.leaves(tree))
    return jnp.isfinite(sum(jnp.sum(0 * leaf) for leaf in leaves))


def mark_invalid(array: Array, is_valid: Array) -> Array:
    """Return `array`, with NaN where `is_valid` is false: compiled code cannot raise instead.

    Valid input creates no NaN on the way, which `jax.debug_nans` would report.
    """
    flag = jnp.asarray(is_valid, array.dtype)
    return array - jnp.broadcast_to(1 - flag / flag, array.shape)


def count_bytes(tree: PyTree) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def slice_tree(tree: PyTree, start: Index, size: int) -> PyTree:
    """Return `size` leading entries of every array in `tree`, from `start`."""
    slice_leaf = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda leaf: slice_leaf(leaf, start, size), tree)


def index_tree(tree: PyTree, index: Index | slice | None = 0) -> PyTree:
    """Return `leaf[index]` for every array in `tree`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def add_sample_axis(tree: PyTree) -> PyTree:
    """Give every array in `tree` a leading axis of length 1."""
    return index_tree(tree, None)


def select_tree(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Select one of two pytrees by a scalar `condition`, without a branch."""
    # A leaf that both share stays the same object, so that a loop sees that it is invariant.
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def concatenate_trees(trees: Sequence[PyTree]) -> PyTree:
    """Concatenate pytrees of one structure along the leading axis."""
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def merge_leading_axes(tree: PyTree) -> PyTree:
    """Merge the first two axes of every array in `tree`."""
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), tree)


def find_largest_divisor(count: int, maximum: int) -> int:
    """Return the largest divisor of `count` that is at most `maximum`."""
    return max(size for size in range(1, maximum + 1) if count % size == 0)


def scan_chunks[Carry](
    body: ChunkBody[Carry], carry: Carry, data: PyTree, total: int, size: int
) -> tuple[Carry, PyTree]:
    """Scan `body` over the `total` rows of `data`, `size` at a time, and concatenate its outputs.

    A shorter last chunk is a call of its own, since padding would add false samples. The chunks are
    the scan's inputs, so a gradient by `data` costs the same for each, however many there are.
    """
    if total <= size:
        return body(carry, data, 0, total)
    chunk_count, end = total // size, total - total % size
    chunks = jax.tree.map(lambda leaf: leaf[:end].reshape(chunk_count, size, *leaf.shape[1:]), data)

    def scan_step(carry: Carry, chunk_and_start: tuple[PyTree, Array]) -> tuple[Carry, PyTree]:
        return body(carry, *chunk_and_start, size)

    carry, outputs = lax.scan(scan_step, carry, (chunks, size * jnp.arange(chunk_count)))
    if end == total:
        return carry, merge_leading_axes(outputs)
    carry, last_outputs = body(carry, index_tree(data, slice(end, None)), end, total - end)
    return carry, concatenate_trees([merge_leading_axes(outputs), last_outputs])


def scan_ranges[Carry](
    body: Callable[[Carry, Any, int], tuple[Carry, PyTree]], carry: Carry, total: int, size: int
) -> tuple[Carry, PyTree]:
    """`scan_chunks` without data, for a `body(carry, start, length)`."""
    return scan_chunks(
        lambda carry, _, start, length: body(carry, start, length), carry, None, total, size
    )


def is_source(node: object) -> bool:
    """Return whether `node` is one field's data, such as an array, a list or a loader."""
    return node is not None and not isinstance(node, tuple | dict)
