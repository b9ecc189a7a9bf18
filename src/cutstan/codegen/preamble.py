"""Adds to a program exactly the functions, data and transformed data that it uses."""

from collections.abc import Callable, Collection
from dataclasses import replace

from cutstan.analysis.tracing.trace import Trace
from cutstan.errors import CutstanError
from cutstan.syntax.ast import Declaration, Program, Type
from cutstan.syntax.traversal import collect_names, find_used_functions
from cutstan.syntax.types import unconstrained


def add_preamble(
    program: Program,
    trace: Trace,
    precomputed: Collection[str] = (),
    narrow_type: Callable[[str, Type], Type] = lambda _, declared_type: declared_type,
) -> tuple[Program, list[str]]:
    """Returns the complete program, and the names of the user's variables in its data block.

    The `precomputed` transformed data are passed as data. So are random ones, which must have the same value in all
    modules, and those that size a variable of the data block. `narrow_type` applies array slices to a type.
    """
    constants, source = trace.transformed_data, trace.program
    declarations = {declaration.name: declaration for declaration in source.data} | constants.declarations
    precomputed, previous_count = set(precomputed) | constants.random_variables, -1
    used_names = collect_names(replace(program, functions=()))
    while previous_count != len(precomputed) + len(used_names):
        previous_count = len(precomputed) + len(used_names)
        statements, used_names = constants.slice_backward(used_names, precomputed)
        data_declarations = [
            declarations[name]
            for name in used_names
            if name in declarations and (name in precomputed or name not in constants.declarations)
        ]
        size_names = collect_names(
            [unconstrained(declaration.type) for declaration in (*data_declarations, *program.data)]
        )
        used_names |= size_names
        precomputed |= size_names & constants.declarations.keys()
        for index, (writes, reads) in enumerate(zip(constants.writes, constants.reads, strict=True)):
            # A statement cannot be rerun if it writes a precomputed variable, or reads a non-final value of one.
            if writes & precomputed or any(constants.last_write_index[name] >= index for name in reads & precomputed):
                precomputed |= writes
    data: list[Declaration] = []
    for name, declaration in declarations.items():
        if name in used_names and (name in precomputed or name not in constants.declarations):
            if name in precomputed and name not in trace.values:
                message = f"Every module needs the same value of {name}, which cannot be computed from these data."
                raise CutstanError(
                    message, declaration.location, "Give all the data, or compute it outside the program."
                )
            keeps_bounds = collect_names(declaration.type) <= {earlier_declaration.name for earlier_declaration in data}
            data_type = narrow_type(name, declaration.type if keeps_bounds else unconstrained(declaration.type))
            comment = "// from the joint program's transformed data" if name in precomputed else declaration.remark
            data.append(replace(declaration, type=data_type, value=None, remark=comment))
    # Generated sizes must be declared first if an array slice uses them in the user's data.
    size_declarations = tuple(declaration for declaration in program.data if declaration.type == Type("int"))
    other_declarations = tuple(declaration for declaration in program.data if declaration.type != Type("int"))
    is_narrowed = bool(
        collect_names([declaration.type for declaration in data])
        & {declaration.name for declaration in size_declarations}
    )
    data_block = (*size_declarations, *data, *other_declarations) if is_narrowed else (*data, *program.data)
    complete_program = replace(program, functions=(), data=data_block, transformed_data=statements)
    return replace(complete_program, functions=find_used_functions(complete_program, program.functions)), [
        declaration.name for declaration in data
    ]
