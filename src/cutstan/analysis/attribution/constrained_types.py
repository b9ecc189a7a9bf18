"""Rules for partitioning a simplex, covariance matrix or other constrained type between modules.

Each part must be possible to sample conditionally on the earlier parts.
"""

import numpy as np

from cutstan.analysis.attribution.ownership import Ownership
from cutstan.analysis.tracing.dataflow_graph import Nodes
from cutstan.analysis.tracing.trace import VariableNodes
from cutstan.errors import CutstanError

ELEMENTWISE_TYPES = ("ordered", "positive_ordered", "simplex", "sum_to_zero_vector")
ROWWISE_TYPES = ("cholesky_factor_corr", "cholesky_factor_cov")
BLOCKWISE_TYPES = ("corr_matrix", "cov_matrix")  # a module infers a principal submatrix


def find_completing_edges(
    ownership: Ownership, variable: VariableNodes, first_steps: Nodes, is_decided: bool
) -> tuple[Nodes, Nodes]:
    """Returns (source, target) edges that move elements of `variable` into a module that can sample them.

    An element moves if no module reads it, or if it cannot be sampled apart from its row or block. `first_steps` is the
    first step that reads each node. If `is_decided`, the cut has a decision on `variable`, which applies to a whole
    indivisible value; otherwise an unsupported partition raises CutstanError.
    """
    kind, value_nodes, step_count = variable.declaration.type.kind, variable.constrained_blocks, len(ownership.steps)
    # One row per constrained value (such as one simplex of an array), and one column per element.
    steps = first_steps[value_nodes]
    is_read = steps < step_count
    latest_steps = np.where(is_read, steps, -1).max(axis=1, keepdims=True, initial=-1)
    earliest_steps = steps.min(axis=1, keepdims=True, initial=step_count)
    required_steps = np.broadcast_to(earliest_steps, steps.shape)
    if kind in ELEMENTWISE_TYPES:
        required_steps = np.where(is_read, steps, latest_steps)
    elif kind in ROWWISE_TYPES + BLOCKWISE_TYPES and variable.shape[-1] == variable.shape[-2] and not is_decided:
        matrix_steps = steps.reshape(len(value_nodes), *variable.shape[-2:])
        row_steps = matrix_steps.min(axis=2, initial=step_count)
        row_steps = np.where(row_steps < step_count, row_steps, latest_steps)
        if kind == "cholesky_factor_corr":  # row 1 is constant; off-diagonal elements determine the diagonal
            row_steps[:, :1] = earliest_steps
            is_diagonal_determined = (
                (matrix_steps == row_steps[:, :, None]) | (np.tri(row_steps.shape[1], k=-1) == 0)
            ).all(axis=2)
            is_read[:, :: row_steps.shape[1] + 1] &= ~is_diagonal_determined
        element_steps = np.broadcast_to(row_steps[:, :, None], matrix_steps.shape)
        required_steps = (
            element_steps if kind in ROWWISE_TYPES else np.maximum(element_steps, row_steps[:, None, :])
        ).reshape(steps.shape)
    for value_index, element_index in np.argwhere(is_read & (steps != required_steps) & (not is_decided))[:1]:
        earlier_step, later_step = sorted(
            (steps[value_index, element_index], required_steps[value_index, element_index])
        )
        earlier_name, later_name = ownership.get_step_name(earlier_step), ownership.get_step_name(later_step)
        raise CutstanError(
            f"{earlier_name} depends on part of {variable.name} and {later_name} on more of it, but a "
            f"{kind} cannot be divided in that way.",
            variable.declaration.location,
            f"Say which module infers all of it, with inferred_in under [parameter.{variable.name}], or build it from "
            "separate parameters.",
        )
    # Link each element that must move to one of the same value that is already in the required step.
    value_index, element_index = np.nonzero((steps != required_steps) & (latest_steps >= 0))
    source_index = (
        (steps[value_index] == required_steps[value_index, element_index, None]).argmax(axis=1)
        if value_index.size
        else element_index
    )
    return value_nodes[value_index, source_index], value_nodes[value_index, element_index]
