"""Density-preserving rewrites that remove syntax which the later passes do not handle."""

from dataclasses import replace
from typing import Any

from cutstan.analysis.passes.jacobians import lower_jacobians
from cutstan.analysis.passes.regroup_chains import regroup_chains
from cutstan.analysis.passes.type_inference import get_dimensions
from cutstan.errors import CutstanError
from cutstan.syntax.ast import (
    Argument,
    Assignment,
    Block,
    Body,
    Call,
    CallStatement,
    Declaration,
    Expression,
    For,
    Function,
    Index,
    Literal,
    Name,
    Program,
    Projection,
    Range,
    Statement,
    Type,
)
from cutstan.syntax.traversal import rewrite, walk


class NameGenerator:
    """Generates identifiers that do not occur in a syntax tree."""

    def __init__(self, tree: Any) -> None:
        nodes = list(walk(tree))
        self.used_names = {node.name for node in nodes if type(node) in (Declaration, Name, Function, Argument)}
        self.used_names |= {node.variable for node in nodes if type(node) is For}

    def make_unique(self, name_hint: str) -> str:
        name, suffix = name_hint, 1
        while name in self.used_names:
            suffix += 1
            name = f"{name_hint}_{suffix}"
        self.used_names.add(name)
        return name


def filter_statements(tree: Any, predicate: Any) -> Any:
    """Returns `tree` without the statements, at any depth, for which `predicate` is false."""

    def filter_bodies(node: Any) -> Any:
        bodies = {
            field: tuple(filter(predicate, value))
            for field, value in vars(node).items()
            if type(value) is tuple and value and isinstance(value[0], Statement) and not all(map(predicate, value))
        }
        return replace(node, **bodies) if bodies else node

    return rewrite(tree, filter_bodies)


def simplify_program(program: Program) -> Program:
    """Removes `print` and `profile`, and lowers `jacobian +=`, `reduce_sum`, and tuple and complex parameters."""

    def simplify_node(node: Any) -> Any:
        match node:
            case Call("reduce_sum" | "reduce_sum_static", (Name(function), sliced_argument, _, *shared_arguments)):
                return Call(
                    function, (sliced_argument, Literal("1"), Call("size", (sliced_argument,)), *shared_arguments)
                )
            case Block(profile=profile) if profile:
                return replace(node, profile="")
        return node

    program = filter_statements(
        program, lambda statement: not (isinstance(statement, CallStatement) and statement.call.name == "print")
    )
    for statement in walk((program.functions, program.transformed_parameters, program.model)):
        if isinstance(statement, Statement):
            location = statement.location
        elif statement == Call("target", ()):
            raise CutstanError(
                "This reads target(), whose value changes when the program is divided into modules.",
                location,
                "Add up the terms that you need in a variable, and read that.",
            )
    program = rewrite(regroup_chains(program), simplify_node)
    return _lower_composite_parameters(lower_jacobians(program, NameGenerator(program).make_unique))


def _lower_composite_parameters(program: Program) -> Program:
    """Splits tuple and complex parameters into real ones, and reassembles them as transformed parameters."""
    composite = next(
        (
            declaration
            for declaration in program.parameters
            if declaration.type.slots or declaration.type.kind.startswith("complex")
        ),
        None,
    )
    if composite is None:
        return program
    name_generator, declared_type, composite_variable = NameGenerator(program), composite.type, Name(composite.name)
    if declared_type.slots:
        component_types = {
            str(slot_number): replace(slot_type, array_sizes=declared_type.array_sizes + slot_type.array_sizes)
            for slot_number, slot_type in enumerate(declared_type.slots, 1)
        }
    else:
        real_type = Type(
            declared_type.kind.removeprefix("complex").lstrip("_") or "real",
            declared_type.sizes,
            declared_type.array_sizes,
        )
        component_types = {"real": real_type, "imag": real_type}
    components = tuple(
        replace(composite, name=name_generator.make_unique(f"{composite.name}_{key}"), type=node)
        for key, node in component_types.items()
    )
    sizes = declared_type.array_sizes if declared_type.slots else get_dimensions(declared_type)
    loop_variables = tuple(Name(name_generator.make_unique("i")) for _ in sizes)

    def index_element(base: Expression) -> Expression:
        return Index(base, loop_variables) if loop_variables else base

    component_elements = tuple(index_element(Name(component.name)) for component in components)
    assignments: Body = (Assignment(index_element(composite_variable), "=", Call("to_complex", component_elements)),)
    if declared_type.slots:
        assignments = tuple(
            Assignment(Projection(index_element(composite_variable), slot_number), "=", value)
            for slot_number, value in enumerate(component_elements, 1)
        )
    for loop_variable, size in reversed(list(zip(loop_variables, sizes, strict=True))):
        assignments = (For(loop_variable.name, Range(Literal("1"), size), assignments),)
    slot_replacements = {
        Projection(composite_variable, slot_number): Name(component.name)
        for slot_number, component in enumerate(components, 1)
    }
    parameters = tuple(
        new_declaration
        for old_declaration in program.parameters
        for new_declaration in (components if old_declaration is composite else (old_declaration,))
    )
    non_affine_type = rewrite(
        declared_type, lambda node: replace(node, offset=None, multiplier=None) if isinstance(node, Type) else node
    )
    return _lower_composite_parameters(
        replace(
            program,
            parameters=rewrite(
                parameters, lambda node: slot_replacements.get(node, node) if type(node) is Projection else node
            ),
            transformed_parameters=(
                replace(composite, type=non_affine_type),
                *assignments,
                *program.transformed_parameters,
            ),
        )
    )
