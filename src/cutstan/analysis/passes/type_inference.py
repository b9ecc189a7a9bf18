"""Static type inference for expressions. stanc has already type-checked the program."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import (
    Binary,
    Call,
    Collection,
    Conditional,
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
    Unary,
    UnsizedType,
)
from cutstan.syntax.traversal import get_defined_name
from cutstan.syntax.types import unconstrained

# The number of dimensions of each unconstrained kind, not counting array dimensions.
CORE_RANK = {"int": 0, "real": 0, "vector": 1, "row_vector": 1, "matrix": 2}
INT, REAL = Type("int"), Type("real")
ONE = Literal("1")
UNKNOWN_SIZE = Literal("?")  # a size that is not statically known
_INTEGER_OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "&&", "||", "%", "%/%")


def get_dimensions(declared_type: Type) -> tuple[Expression, ...]:
    return declared_type.array_sizes + unconstrained(declared_type).sizes


def is_scalar(inferred_type: Type | None) -> bool:
    return inferred_type is not None and inferred_type.kind in ("int", "real") and not inferred_type.array_sizes


def make_sized_type(unsized_type: UnsizedType) -> Type:
    sizes = (UNKNOWN_SIZE,) * CORE_RANK.get(unsized_type.kind.removeprefix("complex_"), 0)
    return Type(
        unsized_type.kind,
        sizes,
        (UNKNOWN_SIZE,) * unsized_type.array_rank,
        slots=tuple(map(make_sized_type, unsized_type.slots)),
    )


def infer_indexed_kind(kind: str, rank: int, is_single_index: Sequence[bool]) -> str:
    """Returns the kind that remains after indexing a container of `rank` dimensions. A single index drops its axis."""
    is_core_axis_dropped = [*is_single_index, *[False] * (rank - len(is_single_index))][rank - CORE_RANK[kind] :]
    if kind == "matrix":
        return [["matrix", "vector"], ["row_vector", "real"]][is_core_axis_dropped[0]][is_core_axis_dropped[1]]
    return "real" if is_core_axis_dropped == [True] else kind


def make_sum(first: Expression, second: Expression, offset: int = 0) -> Expression:
    """Returns the expression `first + second + offset`, with integer literals folded."""
    terms = []
    for term in (first, second):
        if isinstance(term, Literal) and term.text.isdigit():
            offset += int(term.text)
        else:
            terms.append(term)
    if not terms:
        return Literal(str(offset))
    total = terms[0] if len(terms) == 1 else Binary("+", *terms)
    return Binary("+" if offset > 0 else "-", total, Literal(str(abs(offset)))) if offset else total


class Scope:
    """The declarations seen so far. Stan forbids shadowing, so the latest declaration of a name applies."""

    def __init__(self, program: Program) -> None:
        self.functions: dict[str, list[Function]] = {}
        for function in program.functions:
            if function.body is not None:
                self.functions.setdefault(function.name, []).append(function)
        self.types: dict[str, Type] = {}
        for block in (program.data, program.transformed_data, program.parameters, program.transformed_parameters):
            self.declare(block)

    def declare(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Declaration):
                self.types[statement.name] = unconstrained(statement.type)
            elif isinstance(statement, For):
                iterable = statement.over
                element_type = INT if isinstance(iterable, Range) else self.of(iterable)
                if element_type is not None and element_type is not INT:
                    element_type = (
                        replace(element_type, array_sizes=element_type.array_sizes[1:])
                        if element_type.array_sizes
                        else REAL
                    )
                self.types.pop(statement.variable, None)
                if element_type is not None:
                    self.types[statement.variable] = element_type

    def resolve_overload(self, call: Call) -> Function | None:
        """Returns the user-defined overload that `call` invokes, or None if the argument types do not determine it."""
        overloads = [
            function
            for function in self.functions.get(get_defined_name(call.name), ())
            if len(function.arguments) == len(call.arguments)
        ]
        for index, argument in enumerate(call.arguments if len(overloads) > 1 else ()):
            if argument_type := self.of(argument):
                for kinds in ((argument_type.kind,), ("real",) if argument_type.kind == "int" else ()):
                    expected_types = [UnsizedType(kind, len(argument_type.array_sizes)) for kind in kinds]
                    if matching_overloads := [
                        function for function in overloads if function.arguments[index].type in expected_types
                    ]:
                        overloads = matching_overloads
                        break
        return overloads[0] if len(overloads) == 1 else None

    def get_density_name(self, family: str) -> str:
        """Returns the name of the normalised density function for `~ family(...)`."""
        if family + "_lpdf" in self.functions:
            return family + "_lpdf"
        return family + (
            "_lpmf" if family + "_lpmf" in self.functions or builtin_tables.is_discrete(family) else "_lpdf"
        )

    def of(self, expression: Expression) -> Type | None:
        """Returns the type of `expression`, or None if it cannot be inferred."""
        match expression:
            case Literal(text):
                return INT if text.replace("_", "").isdigit() else None if text[-1] in 'i"' else REAL
            case Name(name):
                return self.types.get(name)
            case Unary("!", _):
                return INT
            case Unary(operator, operand):
                inferred_type = self.of(operand)
                return _transpose_type(inferred_type) if operator == "'" and inferred_type else inferred_type
            case Binary():
                return self._infer_binary(expression)
            case Conditional(_, then_branch, else_branch):
                then_type, else_type = self.of(then_branch), self.of(else_branch)
                if then_type and else_type and get_dimensions(then_type) != get_dimensions(else_type):
                    return make_sized_type(UnsizedType(then_type.kind, len(then_type.array_sizes)))
                return else_type if then_type is None or then_type.kind == "int" else then_type
            case Index():
                return self._infer_indexing(expression)
            case Projection(base, slot):
                return (
                    inferred_type.slots[slot - 1] if (inferred_type := self.of(base)) and inferred_type.slots else None
                )
            case Collection(bracket, items) if items and bracket != "(" and (element_type := self.of(items[0])):
                count = (Literal(str(len(items))),)
                if bracket == "{":
                    kind = (
                        "real"
                        if element_type.kind == "int" and any(self.of(element) != element_type for element in items)
                        else element_type.kind
                    )
                    return replace(element_type, kind=kind, array_sizes=count + element_type.array_sizes)
                return Type("matrix" if element_type.sizes else "row_vector", count + element_type.sizes)
            case Call():
                return self._infer_call(expression)
        return None

    def _infer_elementwise(self, operands: Iterable[Expression], keeps_int: bool) -> Type | None:
        """Returns the type of an elementwise operation on `operands`."""
        operand_types = [self.of(operand) for operand in operands]
        known_types = [operand_type for operand_type in operand_types if operand_type]
        containers = [operand_type for operand_type in known_types if not is_scalar(operand_type)]
        if not containers and len(known_types) < len(operand_types):
            return None
        result = min(containers, key=lambda operand_type: UNKNOWN_SIZE in get_dimensions(operand_type), default=INT)
        is_int = keeps_int and all(
            operand_type is not None and operand_type.kind == "int" for operand_type in operand_types
        )
        return replace(result, kind="real") if result.kind == "int" and not is_int else result

    def _infer_binary(self, expression: Binary) -> Type | None:
        operator, operands = expression.operator, (expression.left, expression.right)
        if operator in _INTEGER_OPERATORS:
            return INT
        if operator not in ("*", "/", "\\"):
            return self._infer_elementwise(operands, keeps_int=operator in ("+", "-"))
        left, right = map(self.of, operands)
        if left is None or right is None:
            return None
        if is_scalar(left) or is_scalar(right):
            return left if right == INT or not is_scalar(left) else right
        if operator != "*":
            return left if operator == "/" else right
        rows = () if left.kind == "row_vector" else left.sizes[:1]
        columns = () if right.kind == "vector" else right.sizes[-1:]
        return Type(infer_indexed_kind("matrix", 2, (not rows, not columns)), rows + columns)

    def _infer_indexing(self, expression: Index) -> Type | None:
        base = self.of(expression.base)
        if base is None or base.kind.startswith("complex"):
            return None
        sizes: list[Expression | None] = list(get_dimensions(base))
        for axis, index in enumerate(expression.indices[: len(sizes)]):
            if isinstance(index, Range):
                high = index.high or sizes[axis] or UNKNOWN_SIZE
                starts_at_one = index.low in (None, ONE)
                sizes[axis] = (
                    high
                    if starts_at_one or high == UNKNOWN_SIZE
                    else make_sum(Binary("-", high, index.low or UNKNOWN_SIZE), ONE)
                )
            elif (inferred_type := self.of(index)) is None:
                return None
            else:
                sizes[axis] = inferred_type.array_sizes[0] if inferred_type.array_sizes else None
        rank = len(base.array_sizes)
        kind = base.kind if base.slots else infer_indexed_kind(base.kind, len(sizes), [size is None for size in sizes])
        return Type(kind, tuple(filter(None, sizes[rank:])), tuple(filter(None, sizes[:rank])), slots=base.slots)

    def _infer_call(self, call: Call) -> Type | None:
        name, arguments = call.name, call.arguments
        if get_defined_name(name) in self.functions:
            function = self.resolve_overload(call)
            return make_sized_type(function.returns) if function else None
        if (
            builtin_tables.get_density_family(name)
            or name.endswith("_cdf")
            or (not arguments and name in builtin_tables.CONSTANTS)
        ):
            return REAL
        if name in builtin_tables.SIZE_FUNCTIONS:
            return INT
        if name in builtin_tables.ELEMENTWISE or (name == "log_sum_exp" and len(arguments) == 2):
            inferred_type = self._infer_elementwise(arguments, keeps_int=name in builtin_tables.PRESERVES_INT)
            return (
                replace(inferred_type, kind="int")
                if inferred_type and name in builtin_tables.RETURNS_INT
                else inferred_type
            )
        first_type = self.of(arguments[0]) if arguments else None
        if name in builtin_tables.REDUCTIONS:
            return INT if name in builtin_tables.PRESERVES_INT and first_type and first_type.kind == "int" else REAL
        if name in builtin_tables.PRESERVES_SHAPE or name == "diag_post_multiply":
            return first_type
        if name == "diag_pre_multiply" or (name.startswith("mdivide_left") and len(arguments) == 2):
            return self.of(arguments[1])
        if name.startswith("mdivide_right") and len(arguments) == 2:
            return first_type
        if name in ("rep_vector", "rep_row_vector"):
            return Type(name[4:], arguments[1:])
        if name == "rep_array" and first_type:
            return replace(first_type, array_sizes=arguments[1:] + first_type.array_sizes)
        if name == "rep_matrix" and len(arguments) == 3:
            return Type("matrix", arguments[1:])
        if name in ("head", "tail", "segment") and first_type:
            return self._infer_indexing(Index(arguments[0], (Range(None, arguments[-1]),)))
        return self._infer_reshaping_call(name, arguments, first_type)

    def _infer_reshaping_call(
        self, name: str, arguments: tuple[Expression, ...], first_type: Type | None
    ) -> Type | None:
        sizes = get_dimensions(first_type) if first_type else ()
        if name in builtin_tables.GP_KERNELS and sizes:
            second_type = self.of(arguments[1])
            return Type(
                "matrix",
                (sizes[0], second_type.array_sizes[0] if second_type and second_type.array_sizes else sizes[0]),
            )
        if name in builtin_tables.ODE_SOLVERS:
            state_size, time_count = (
                (inferred_type and get_dimensions(inferred_type)[0]) or UNKNOWN_SIZE
                for inferred_type in map(self.of, arguments[1:4:2])
            )
            return (
                Type("vector", (state_size,), (time_count,))
                if name[:3] == "ode"
                else Type("real", (), (time_count, state_size))
            )
        if name in ("multiply_lower_tri_self_transpose", "diag_matrix") and sizes:
            return Type("matrix", sizes[:1] * 2)
        length = sizes[0] if len(sizes) == 1 else UNKNOWN_SIZE
        if name == "diagonal" and sizes:
            return Type("vector", sizes[:1] if sizes[0] == sizes[1] else (UNKNOWN_SIZE,))
        if name in ("rows_dot_product", "rows_dot_self") and first_type and first_type.kind == "row_vector":
            return Type("vector", (ONE,))
        if name in ("col", "rows_dot_product", "rows_dot_self") and sizes:
            return Type("vector", sizes[:1])
        if name in ("to_vector", "to_row_vector"):
            return Type(name[3:], (length,))
        if name == "to_array_1d" and first_type:
            return Type("int" if first_type.kind == "int" else "real", (), (length,))
        if name == "append_array" and first_type:
            return replace(first_type, array_sizes=(UNKNOWN_SIZE, *first_type.array_sizes[1:]))
        if name in ("append_row", "append_col"):
            vector_kind = "vector" if name == "append_row" else "row_vector"
            kinds = {inferred_type.kind if inferred_type else "" for inferred_type in map(self.of, arguments)}
            return (
                None
                if "" in kinds
                else make_sized_type(UnsizedType(vector_kind if kinds <= {vector_kind, "int", "real"} else "matrix"))
            )
        if name.endswith("row_vector") or name in ("row", "sub_row", "columns_dot_product", "columns_dot_self"):
            return Type("row_vector", (UNKNOWN_SIZE,))
        if name.endswith("_vector") or name in ("sub_col", "map_rect", *builtin_tables.ALGEBRAIC_SOLVERS):
            return Type("vector", (UNKNOWN_SIZE,))
        if name.endswith(("_matrix", "crossprod")) or name in ("block", "matrix_exp_multiply"):
            return Type("matrix", (UNKNOWN_SIZE, UNKNOWN_SIZE))
        return _transpose_type(first_type) if name == "transpose" and first_type else None


def _transpose_type(inferred_type: Type) -> Type:
    return Type(
        {"vector": "row_vector", "row_vector": "vector"}.get(inferred_type.kind, inferred_type.kind),
        inferred_type.sizes[::-1],
    )
