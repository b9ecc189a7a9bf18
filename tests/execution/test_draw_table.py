from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cutstan.execution.draw_table import Block, BlockTable, MemoryTaskStore
from cutstan.execution.task import TaskResult

ROWS = st.integers(0, 12)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 5), max_size=8), ROWS, ROWS, st.lists(st.sets(ROWS), min_size=2, max_size=2))
def test_any_part_of_a_table_reads_as_the_whole_array_does(columns, start, stop, boundaries):
    expected, storage = np.arange(72.0).reshape(12, 6), MemoryTaskStore()
    expected[:, 4] = np.nan  # no stage writes it
    table = BlockTable(storage, 12, 6)
    for stage_columns, edges in zip(([3, 0], [1, 5, 2]), boundaries, strict=True):
        blocks = [Block(f"{stage_columns}{low}", low, high) for low, high in pairwise(sorted({0, 12} | edges))]
        for block in blocks:
            storage.put(block.key, TaskResult({}, draws=expected[block.start : block.stop, stage_columns].T))
        table.add_columns(np.array(stage_columns), blocks)
    np.testing.assert_array_equal(table.read(columns, start, stop), expected[start:stop, columns])
