"""The forward pass of a stack, a bounded number of rows at a time."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hebbjax._engine.analysis import UnreadSignalError
from hebbjax._engine.inputs import to_data
from hebbjax._engine.masking import clear_rows
from hebbjax._engine.tuning import get_tuning
from hebbjax._utils.errors import explain_tracing_errors
from hebbjax._utils.pytree import UserFunction, unwrap_function
from hebbjax._utils.readers import get_chunk_row_count
from hebbjax._utils.transforms import is_traced, jit_kernel
from hebbjax._utils.tree import index_tree, is_finite, is_source, scan_chunks
from hebbjax._utils.validation import (
    NonFiniteError,
    check_finite,
    get_float_dtype,
    to_real_array,
)
from hebbjax.networks.layer import is_layer
from hebbjax.rules.three_factor import SharedSignal
from hebbjax.stages import flatten
from hebbjax.terms import Data, PyTree

# A `Layer`, or a function from a batch to a batch.
type Stage = Any
type Stages = tuple[Stage, ...]


@contextlib.contextmanager
def name_stage_errors(index: int, stage: Stage) -> Iterator[None]:
    try:
        with explain_tracing_errors():
            yield
    except UnreadSignalError:
        raise
    except (ValueError, TypeError) as error:
        function = unwrap_function(stage)
        name = getattr(function, "__name__", type(function).__name__)
        raise ValueError(f"stack[{index}], {name}: {error}") from error


def apply_stage(index: int, stage: Stage, data: Data) -> tuple[Stage, Array]:
    """Return the stage with any ordered state that its outputs advance, and its outputs."""
    X = data.X
    with name_stage_errors(index, stage):
        if is_layer(stage):
            stage, Y = stage._compute_outputs(data._replace(Y=None))
        else:
            Y = jnp.asarray(stage(X))
        if Y.shape[:1] != X.shape[:1]:
            raise ValueError(
                f"it turns a batch of shape {X.shape} into {Y.shape}, which is not one."
            )
    return stage, clear_rows(Y, data.mask)


def _apply_stages(stages: Stages, data: Data) -> tuple[Stages, list[Array]]:
    """Return the stages with their advanced states, and X followed by every stage's outputs."""
    X = clear_rows(data.X.astype(get_float_dtype(data.X)), data.mask)
    next_stages, activations = list[Stage](), [X]
    for index, stage in enumerate(stages):
        next_stage, Y = apply_stage(index, stage, data._replace(X=activations[-1]))
        next_stages.append(next_stage)
        activations.append(Y)
    return tuple(next_stages), activations


def get_activation_types(stages: Stages, data: Data) -> list[jax.ShapeDtypeStruct]:
    return jax.eval_shape(lambda *args: _apply_stages(*args)[1], stages, index_tree(data, slice(1)))


def _select_chunk_size(activation_types: list[jax.ShapeDtypeStruct]) -> int:
    """Return how many rows' activations fit the cache."""
    return max(1, get_tuning().chunk_element_count // max(t.size for t in activation_types))


def _check_rows_are_independent(index: int, stage: Stage, row_type: jax.ShapeDtypeStruct) -> None:
    """Reject a function whose output for a row depends on its neighbors, and so on the chunking."""
    if not isinstance(stage, UserFunction) or stage.function is flatten:
        return
    rows = np.random.default_rng(0).uniform(0.1, 0.9, (5, *row_type.shape[1:]))
    rows = (rows * np.array([1, 0.1, 0.5, 0.1, 1]).reshape(-1, *[1] * (rows.ndim - 1))).astype(
        row_type.dtype
    )
    with jax.ensure_compile_time_eval(), jax.debug_nans(False), name_stage_errors(index, stage):
        probe = jax.jit(lambda X: stage(X)[1])
        outputs = [probe(rows[indices]) for indices in ([0, 2, 1], [3, 2, 4], [0, 2, 4])]
        if not is_traced(outputs) and not all(
            np.array_equal(output, outputs[0], equal_nan=True) for output in outputs
        ):
            raise ValueError(
                "its output for a row depends on the other rows of the batch, but a stage must "
                "treat each row alone. For statistics over the rows, use stages.Standardise."
            )


def _get_rule_states(stages: Stages) -> list[PyTree]:
    return [stage.state if is_layer(stage) else None for stage in stages]


def _set_rule_states(stages: Stages, states: list[PyTree]) -> Stages:
    return tuple(
        stage if state is None else stage._update_state(rule_state=state)
        for stage, state in zip(stages, states, strict=True)
    )


@jit_kernel(trace_user_code=lambda stages, data: _apply_stages(stages, index_tree(data, slice(2))))
def apply_in_chunks(stages: Stages, data: Data) -> tuple[list[PyTree], Array, Array]:
    """Return the layers' states after X, the top stage's outputs, and whether all is finite."""

    def apply_to_chunk(states: list[PyTree], chunk: Data, *_: object) -> tuple[list[PyTree], Array]:
        next_stages, activations = _apply_stages(_set_rule_states(stages, states), chunk)
        return _get_rule_states(next_stages), activations[-1]

    activation_types = get_activation_types(stages, data)
    for index, stage in enumerate(stages):
        _check_rows_are_independent(index, stage, activation_types[index])
    chunk_size = _select_chunk_size(activation_types)
    states, Y = scan_chunks(apply_to_chunk, _get_rule_states(stages), data, len(data.X), chunk_size)
    return states, Y, is_finite((clear_rows(data.X, data.mask), Y))


def share_signal(signal: PyTree) -> PyTree:
    return SharedSignal(signal) if type(signal) is dict else signal


def convert_rows(data: Data) -> Data:
    """Convert samples for a jitted kernel, whose dtype is that of X."""
    X = to_real_array("X", data.X)
    return to_data(X, data.Y, share_signal(data.signal), get_float_dtype(X), data.mask, data.reset)


def read_rows(sources: Data, selection: slice | np.ndarray) -> Data:
    """Return some rows of arrays or data frames, which may be on disk."""

    def read_source(source: PyTree) -> PyTree:
        if isinstance(source, Array) and not is_traced(source):  # which may be on an Explicit mesh
            source = np.asarray(source)
        positional: PyTree = getattr(source, "iloc", source)
        return positional[selection]

    return jax.tree.map(read_source, sources, is_leaf=is_source)


class StageOutputs:
    """The outputs of some stages for X, as a lazy host array whose rows are computed when read.

    A layer's ordered state passes from one read to the next, and restarts at row 0.

    Attributes:
        first_row: The index in the user's data of the first row, for error messages.
    """

    def __init__(self, stages: Stages, sources: Data, first_row: int = 0) -> None:
        self.initial_stages, self.stages, self.first_row = stages, stages, first_row
        self.sources, X = sources._replace(Y=None), sources.X
        activation_types = get_activation_types(
            stages, convert_rows(read_rows(self.sources, slice(1)))
        )
        output_type = activation_types[-1]
        self.shape, self.dtype = (X.shape[0], *output_type.shape[1:]), output_type.dtype
        self.chunk_size = get_chunk_row_count(max(math.prod(X.shape[1:]), output_type.size))
        inner_size = _select_chunk_size(activation_types)
        if self.chunk_size > inner_size:  # a remainder would be compiled too
            self.chunk_size -= self.chunk_size % inner_size

    def __getitem__(self, selection: slice | np.ndarray) -> np.ndarray:
        indices: PyTree = (
            range(self.shape[0])[selection] if isinstance(selection, slice) else selection
        )
        Y = np.empty((len(indices), *self.shape[1:]), self.dtype)
        if 0 in indices[:1]:
            self.stages = self.initial_stages
        for start in range(0, len(indices), self.chunk_size):
            chunk = indices[start : start + self.chunk_size]
            rows = slice(chunk[0], chunk[-1] + 1) if isinstance(chunk, range) else chunk
            data = convert_rows(read_rows(self.sources, rows))
            states, Y[start : start + self.chunk_size], is_valid = apply_in_chunks(
                self.stages, data
            )
            if not is_valid:
                self._raise_nonfinite(data, chunk)
            self.stages = _set_rule_states(self.initial_stages, states)
        return Y

    def _raise_nonfinite(self, data: Data, row_indices: PyTree) -> None:
        """Raise for X, or for the lowest stage whose outputs are not finite."""
        for stage_count in range(len(self.stages) + 1):
            try:
                check_finite(X=apply_in_chunks(self.stages[:stage_count], data)[1])
            except NonFiniteError as error:
                row = self.first_row + int(row_indices[error.row])
                if not stage_count:
                    raise NonFiniteError("X", row, error.dtype) from None
                raise FloatingPointError(
                    f"The outputs of stack[{stage_count - 1}] are not finite for row {row} of X."
                ) from None
