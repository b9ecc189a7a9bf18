"""Generates one Stan program per module, and the Plan that runs them.

`planner` turns each factor into a `ProgramSlice` (`slicing`): the traced statement instances and target rows that the
stage needs. Slices that share a program are merged into a `SliceTemplate`. `program` builds the Stan program from the
template, and `auxiliary_data` supplies the index arrays that specialise it to each slice.
"""
