"""Decides which statements of the transformed data block are traced, and which an engine evaluates."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from cutstan.analysis.passes.simplify import NameGenerator
from cutstan.analysis.tracing import builtins
from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import Assignment, Block, Call, Declaration, For, Name, Program, Statement, While
from cutstan.syntax.slicing import BlockSlicer
from cutstan.syntax.traversal import find_used_functions, walk
from cutstan.syntax.types import unconstrained

# Runs a program without parameters on its data, and returns the flattened generated quantities of the given sizes.
ProgramRunner = Callable[[Program, Mapping[str, Any], Mapping[str, int]], Mapping[str, Any]]


class TransformedData(BlockSlicer):
    def __init__(self, program: Program) -> None:
        super().__init__(program.transformed_data)
        self.program = program
        self.last_write_index = {name: index for index, names in enumerate(self.writes) for name in names}
        self.builtin_calls = [self._find_builtin_calls(statement) for statement in self.body]
        randomly_assigned = (
            names
            for names, calls in zip(self.writes, self.builtin_calls, strict=True)
            if any(function_name.endswith("_rng") for function_name in calls)
        )
        self.random_variables = self.find_dependents(set().union(*randomly_assigned)) & self.declarations.keys()

    def _find_builtin_calls(self, statement: Statement) -> set[str]:
        tree = (statement, find_used_functions(statement, self.program.functions))
        return {node.name for node in walk(tree) if type(node) is Call} - {
            function.name for function in self.program.functions
        }

    def find_statements_to_trace(self, observed_names: Iterable[str]) -> set[int]:
        """Returns the indices of the statements that depend on observed data or compute their inputs."""
        names, previous_count = self.find_dependents(observed_names), -1
        indices: set[int] = set()
        while previous_count != len(names):
            previous_count = len(names)
            indices = {index for index, written_names in enumerate(self.writes) if written_names & names}
            for index in indices:
                names |= self.writes[index] | {
                    name for name in self.reads[index] if self.last_write_index.get(name, -1) >= index
                }
        return indices

    def needs_engine(self, traced_indices: Collection[int]) -> bool:
        """Returns whether the block has values that the tracer cannot compute, or would compute slowly."""
        return any(
            not all(
                builtins.has_numeric_implementation(name) or name in builtin_tables.CONSTANTS or name == "reject"
                for name in self.builtin_calls[index]
            )
            or (index not in traced_indices and any(type(node) in (For, While) for node in walk(statement)))
            for index, statement in enumerate(self.body)
            if self.writes[index]
        )

    def build_evaluation_program(
        self, names: Collection[str], sizes: Mapping[str, tuple[Any, ...]]
    ) -> tuple[Program, dict[str, str]]:
        """Returns a program that generates a copy of each variable in `names`, and the names of the copies."""
        name_generator = NameGenerator(self.program)
        copy_names = {name: name_generator.make_unique(name + "_value") for name in names}
        declarations = []
        for name in names:
            base_type, rank = unconstrained(self.declarations[name].type), len(self.declarations[name].type.array_sizes)
            declarations.append(
                Declaration(
                    replace(base_type, array_sizes=sizes[name][:rank], sizes=sizes[name][rank:]), copy_names[name]
                )
            )
        copy_statements = tuple(Assignment(Name(copy_name), "=", Name(name)) for name, copy_name in copy_names.items())
        body, generated_statements = self.body, copy_statements
        if self.random_variables:  # only generated quantities use the run's seed
            local_statements = tuple(
                replace(statement, type=unconstrained(statement.type))
                if isinstance(statement, Declaration)
                else statement
                for statement in body
            )
            body, generated_statements = (), (Block(local_statements + copy_statements),)  # type: ignore[assignment]
        functions = find_used_functions(self.body, self.program.functions)
        return Program(
            functions, self.program.data, body, generated_quantities=(*declarations, *generated_statements)
        ), copy_names
