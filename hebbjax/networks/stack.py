"""`Stack`: layers and functions, one on top of another."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from hebbjax._engine.compute_dtype import validate_compute_dtype
from hebbjax._engine.driver import show_progress
from hebbjax._engine.inputs import unwrap_rule
from hebbjax._utils.columns import ColumnMatcher, ColumnNames, Columns, freeze_names
from hebbjax._utils.pytree import unwrap_function, wrap_function
from hebbjax._utils.readers import is_array
from hebbjax._utils.transforms import is_traced, is_transformed
from hebbjax._utils.tree import index_tree, is_source
from hebbjax._utils.validation import to_random_key, to_real_array, validate_integer
from hebbjax.networks.fitting import (
    FitOptions,
    count_passes,
    find_signal_readers,
    fit_layerwise,
    fit_simultaneously,
    initialize_stages,
)
from hebbjax.networks.forward import (
    Stage,
    StageOutputs,
    Stages,
    apply_in_chunks,
    convert_rows,
    get_activation_types,
    read_rows,
)
from hebbjax.networks.layer import is_layer
from hebbjax.networks.routing import check_targets, takes_targets
from hebbjax.networks.stack_inputs import Loader, subtract_offset, to_source
from hebbjax.rule import Rule
from hebbjax.stages import Standardise
from hebbjax.terms import Data, PyTree
from hebbjax.training.sources import (
    check_row_counts,
    check_shuffling,
    is_single_pass,
)


def _read_first_rows(sources: Data) -> Data:
    """Return a few samples from the start, which are unmasked if any is."""
    if isinstance(sources.X, Loader):
        return sources.X.first_rows
    check_row_counts(sources)
    start = (
        0 if sources.mask is None or is_traced(sources.mask) else int(np.argmax(sources.mask[:]))
    )
    return read_rows(sources, slice(start, start + 64))


def _to_arrays(data: Data) -> Data:
    def convert_field(path: PyTree, value: PyTree) -> PyTree:
        return (
            value
            if is_array(value) and not hasattr(value, "columns")
            else to_real_array(path[0].name, value)
        )

    fields = jax.tree.map_with_path(convert_field, Data._make((None, *data[1:])), is_leaf=is_source)
    return fields._replace(X=to_source(data.X))


def _select_names(stages: Stages, names: ColumnNames | None, is_bottom: bool) -> dict[str, Columns]:
    """Return the column names that still apply if `stages` become part of another stack."""
    layers = list(filter(is_layer, stages))
    is_read = {"X": is_bottom, "Y": any(map(takes_targets, layers))}
    items = names.by_argument if names else ()
    return {name: columns for name, columns in items if is_read.get(name, bool(layers))}


def _center_inputs(stages: Stages, X: PyTree, first_rows: Data) -> tuple[Stages, PyTree, PyTree]:
    """If the bottom stage is `Standardise`, move a large offset from X into it. Return that too."""
    is_standardised = stages and isinstance(stages[0], Standardise)
    if (
        not is_standardised
        or (offset := stages[0]._find_offset(first_rows.X, first_rows.mask)) is None
    ):
        return stages, X, None
    return (stages[0]._shift_mean(-offset), *stages[1:]), subtract_offset(X, offset), offset


def _check_outputs_fit(outputs: np.ndarray, dtype: np.dtype) -> None:
    if not jnp.issubdtype(dtype, jnp.floating):
        is_valid = np.array_equal(outputs.astype(dtype), outputs)
    else:
        is_valid = bool(np.abs(outputs).max() <= float(jnp.finfo(dtype).max))
    if not is_valid:
        raise ValueError(f"out has dtype {dtype}, which cannot hold the outputs.")


def _convert_stage(index: int, stage: Stage) -> Stage:
    if isinstance(stage, Rule | type):
        hint = "hj.Layer(rule, W, lr)" if isinstance(stage, Rule) else f"{stage.__name__}()"
        raise TypeError(f"stack[{index}] is no stage. Did you mean {hint}?")
    return stage if is_layer(stage) else wrap_function(f"stack[{index}]", stage)


@jax.tree_util.register_pytree_with_keys_class
class Stack:
    """Layers and functions, each applied to the outputs of the one before: an immutable pytree.

    A stage is a `Layer`, one of `hebbjax.stages`, or any JAX function from a batch to a batch that
    treats each row alone. `stack[i]` is a stage, and `stack[:k]` is a `Stack`. A stack that was
    fitted on data frames matches the columns of later ones by name, in X, Y and the signal.

    Args:
        stages: The stages, from the bottom up.

    Examples:
        >>> stack = hj.Stack([jnp.abs, hj.Layer(hj.hebb, [[1.0, 0.0]], lr=0.5)]).fit([[-1, 2]])
        >>> stack[1].W.tolist(), stack([[0, -1]]).tolist()
        ([[1.5, 1.0]], [[1.0]])
    """

    _stages: Stages
    _columns: ColumnNames | None = None

    def __init__(self, stages: Iterable[Stage]) -> None:
        if not isinstance(stages, Iterable):
            raise TypeError("Give the stages as a list: Stack([first, second]).")
        flattened: list[Stage] = []
        names: dict[str, Columns] = {}
        for stage in stages:
            if isinstance(stage, Stack):
                names = _select_names(stage._stages, stage._columns, not flattened) | names
            flattened += stage._stages if isinstance(stage, Stack) else [stage]
        self._columns = freeze_names(names)
        self._stages = tuple(_convert_stage(*item) for item in enumerate(flattened))

    def tree_flatten_with_keys(self) -> tuple[list[PyTree], ColumnNames | None]:
        return [
            (jax.tree_util.SequenceKey(i), s) for i, s in enumerate(self._stages)
        ], self._columns

    @classmethod
    def tree_unflatten(cls, columns: ColumnNames | None, stages: Iterable[Stage]) -> "Stack":
        stack = object.__new__(cls)
        stack._stages, stack._columns = tuple(stages), columns
        return stack

    def __len__(self) -> int:
        return len(self._stages)

    def __iter__(self) -> Iterator[Stage]:
        return map(unwrap_function, self._stages)

    def __repr__(self) -> str:
        return f"Stack({list(self)})"

    @overload
    def __getitem__(self, index: int) -> Stage: ...
    @overload
    def __getitem__(self, index: slice) -> "Stack": ...
    def __getitem__(self, index: int | slice) -> Stage:
        selected = self._stages[index]
        if not isinstance(index, slice):
            return unwrap_function(selected)
        names = _select_names(selected, self._columns, index.indices(len(self))[0] == 0)
        return Stack.tree_unflatten(freeze_names(names), selected)

    def __call__(
        self, X: ArrayLike, *, out: np.ndarray | None = None, progress: bool = False
    ) -> PyTree:
        """The top stage's outputs for each row of X. The other stages' are never held whole.

        Args:
            X: (P, ...), in memory or on disk; or one sample, (N,).
            out: An array to fill and return, such as a memmap, or one in half precision. Without
                it the result is a JAX array if X is one, and otherwise a NumPy array.
            progress: Whether to show a progress bar. Needs tqdm.
        """
        X = ColumnMatcher(self._columns).align_frame("X", X, accepts_row=True)
        rows: PyTree = X if is_array(X) else to_real_array("X", X)
        if len(rows.shape) == 1:
            outputs = self(to_real_array("X", rows)[None], out=None if out is None else out[None])
            return outputs[0] if out is None else out
        rows = to_source(rows)
        stages, inputs = self._stages, rows
        if not isinstance(rows, Array):
            stages, inputs, _ = _center_inputs(stages, rows, Data(rows[:1]))
        if is_transformed() or (isinstance(rows, Array) and out is None and not progress):
            inputs = inputs if isinstance(inputs, Array) else inputs[:]
            _, outputs, is_valid = apply_in_chunks(stages, convert_rows(Data(inputs)))
            if is_transformed() or is_valid:  # otherwise `StageOutputs` finds the failed stage
                return outputs
        lazy_outputs = StageOutputs(stages, Data(inputs))
        if out is not None and out.shape != lazy_outputs.shape:
            raise ValueError(
                f"out has shape {out.shape}, but the outputs' is {lazy_outputs.shape}."
            )
        Y = np.empty(lazy_outputs.shape, lazy_outputs.dtype) if out is None else out
        with show_progress(progress, len(Y)) as report_progress:
            for start in range(0, len(Y), lazy_outputs.chunk_size):
                chunk = slice(start, start + lazy_outputs.chunk_size)
                with np.errstate(over="ignore"):
                    Y[chunk] = outputs = lazy_outputs[chunk]
                if out is not None and not np.can_cast(outputs.dtype, out.dtype):
                    _check_outputs_fit(outputs, out.dtype)
                report_progress(len(Y[chunk]))
        return jnp.asarray(Y) if isinstance(rows, Array) and out is None else Y

    def fit(
        self,
        X: ArrayLike | Iterable[PyTree],
        Y: ArrayLike | None = None,
        signal: PyTree = None,
        *,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        batch_size: int | None = 1,
        epochs: int = 1,
        key: Array | None = None,
        together: bool = False,
        progress: bool = False,
        compute_dtype: DTypeLike | None = None,
    ) -> "Stack":
        """The stack after learning from X, in memory that does not grow with X.

        Args:
            X: (P, ...), in memory or on disk: a memmap, HDF5 or Zarr. Or a loader: an iterable of
                chunks, as for `train_stream`, which then hold the other fields too.
            Y: Targets, for the layers whose rules list `"Y"` in `needs`.
            signal: A signal, for the layers whose rules read it.
            mask: False for a sample that no stage learns from, as in `train`.
            reset: True for the first sample of a trial, as in `train`.
            batch_size: Samples in a step; None is all of X.
            epochs: Passes over X, for each layer.
            key: A random key, to reshuffle at every epoch.
            together: If false, training is layer-wise: each layer learns as `train` would from
                the outputs of the trained stages below it. If true, it is simultaneous: each batch
                passes through all the stages, and every layer learns from the input that it got
                before any of them took its step.
            progress: Whether to show progress bars. Needs tqdm.
            compute_dtype: The precision of the products in the layers' steps, as in `train`.

        Raises:
            DivergenceError: A layer stopped being finite. It names the stage.
        """
        matcher = ColumnMatcher(self._columns)
        sources = _to_arrays(matcher.align_fields(Data._make((X, Y, signal, None, mask, reset))))
        key, epochs = to_random_key("key", key), validate_integer("epochs", epochs)
        self._check_order(sources, key, count_passes(self._stages, epochs, together))
        if batch_size is None and not is_array(sources.X):
            raise TypeError(
                "batch_size must be a Python integer, since a loader has no full batch."
            )
        size = (
            sources.X.shape[0] if batch_size is None else validate_integer("batch_size", batch_size)
        )
        if not is_array(sources.X):
            if any(field is not None for field in sources[1:]):
                raise ValueError("With a loader, Y, signal, mask and reset must be in its chunks.")
            loader: PyTree = Loader(sources.X, matcher)
            sources = Data(loader)
        first_rows = _read_first_rows(sources)
        # Layer-wise fitting starts the statistics anew, so earlier ones must not set the offset.
        stages = self._stages
        if stages and isinstance(stages[0], Standardise) and not together:
            stages = (dataclasses.replace(stages[0], statistics=None), *stages[1:])
        stages, centered_X, offset = _center_inputs(stages, sources.X, first_rows)
        first_row = convert_rows(index_tree(first_rows, slice(1)))
        signal_readers, is_eager = find_signal_readers(stages, first_row), not is_transformed()
        stages, row_size = initialize_stages(stages, first_row, signal_readers), first_row.X.size
        check_targets(stages, first_row, signal_readers)
        if together and size == 1 and first_row.X.ndim == 2:  # each stage's outputs are held
            row_size = max(array.size for array in get_activation_types(stages, first_row))
        options = FitOptions(
            size,
            epochs,
            key,
            progress and is_eager,
            is_eager,
            row_size,
            signal_readers,
            validate_compute_dtype(compute_dtype),
        )
        if not is_eager and offset is not None:
            centered_X = centered_X[:]
        fit_stages = fit_simultaneously if together else fit_layerwise
        stages = fit_stages(stages, sources._replace(X=centered_X), options)
        if offset is not None:
            stages = (stages[0]._shift_mean(offset), *stages[1:])
        return Stack.tree_unflatten(matcher.get_names(), stages)

    def _check_order(self, sources: Data, key: Array | None, pass_count: int) -> None:
        if pass_count > 1 and is_single_pass(sources):
            raise ValueError(
                f"X is an iterator, which can be read once, but fitting takes {pass_count} passes. "
                "Pass a loader or a list of tuples, or use together=True with one epoch."
            )
        if key is None:
            return
        for index, stage in enumerate(self._stages):
            if is_layer(stage) and unwrap_rule(stage.rule)[0].ordered:
                raise ValueError(f"stack[{index}] learns from the order of X. Leave out key.")
        check_shuffling(sources)
