"""The abstract syntax tree of a Stan program. Nodes are immutable, and equality ignores locations and comments."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from cutstan.errors import Location


@dataclass(frozen=True)
class Literal:
    """A number or a string as it is written: `3`, `1e-3`, `2.5i`, `"text"`."""

    text: str


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True)
class Unary:
    """A prefix `-`, `+` or `!`, or the postfix `'`."""

    operator: str
    operand: Expression


@dataclass(frozen=True)
class Binary:
    operator: str
    left: Expression
    right: Expression


@dataclass(frozen=True)
class Conditional:
    condition: Expression
    then: Expression
    otherwise: Expression


@dataclass(frozen=True)
class Call:
    """A function call, including `target()`. The printer infers a density's `|` from the suffix of `name`."""

    name: str
    arguments: tuple[Expression, ...]


@dataclass(frozen=True)
class Range:
    """`low:high` as an index, or `T[low, high]` as a truncation. Either end may be open."""

    low: Expression | None
    high: Expression | None


@dataclass(frozen=True)
class Index:
    base: Expression
    indices: tuple[Expression | Range, ...]


@dataclass(frozen=True)
class Projection:
    """`base.slot`, counting from 1."""

    base: Expression
    slot: int


@dataclass(frozen=True)
class Collection:
    """An array `{a, b}`, a row vector or matrix `[a, b]`, or a tuple `(a, b)`, named by its opening bracket."""

    bracket: str
    items: tuple[Expression, ...]


Expression: TypeAlias = Literal | Name | Unary | Binary | Conditional | Call | Index | Projection | Collection


@dataclass(frozen=True)
class Type:
    """A declared type: `array[array_sizes] kind<bounds>[sizes]`, or a `tuple` of `slots`."""

    kind: str
    sizes: tuple[Expression, ...] = ()
    array_sizes: tuple[Expression, ...] = ()
    lower: Expression | None = None
    upper: Expression | None = None
    offset: Expression | None = None
    multiplier: Expression | None = None
    slots: tuple[Type, ...] = ()


@dataclass(frozen=True)
class UnsizedType:
    """A type in a function's signature: `kind` (or `void`) inside `array_rank` array dimensions."""

    kind: str
    array_rank: int = 0
    slots: tuple[UnsizedType, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Statement:
    """`comments` precede the statement and `remark` is its trailing comment. Both include their `//` or `/*`."""

    location: Location | None = field(default=None, compare=False, repr=False)
    comments: tuple[str, ...] = field(default=(), compare=False, repr=False)
    remark: str = field(default="", compare=False, repr=False)


Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Declaration(Statement):
    """One variable: `real a, b;` parses to two of these."""

    type: Type
    name: str
    value: Expression | None = None


@dataclass(frozen=True)
class Assignment(Statement):
    """`operator` is `=`, `+=`, `.*=` and so on. `target` may be a tuple to unpack into."""

    target: Expression
    operator: str
    value: Expression


@dataclass(frozen=True)
class Tilde(Statement):
    variate: Expression
    distribution: str
    arguments: tuple[Expression, ...]
    truncation: Range | None = None


@dataclass(frozen=True)
class Increment(Statement):
    """`target += value`, or `jacobian += value`."""

    value: Expression
    total: str = "target"
    is_transform_jacobian: bool = field(default=False, compare=False, repr=False)  # of a built-in `_jacobian` function


@dataclass(frozen=True)
class CallStatement(Statement):
    """A call for its side effect, including `print`, `reject` and `fatal_error`."""

    call: Call


@dataclass(frozen=True)
class Jump(Statement):
    """`break`, `continue` or `return`."""

    keyword: str
    value: Expression | None = None


@dataclass(frozen=True)
class Block(Statement):
    """A nested `{ }` block, or a `profile("name")` block whose quoted name is in `profile`."""

    body: Body
    profile: str = ""


@dataclass(frozen=True)
class If(Statement):
    """The braces around a branch or a loop body produce no Block, and an empty statement produces no node."""

    condition: Expression
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class While(Statement):
    condition: Expression
    body: Body


@dataclass(frozen=True)
class For(Statement):
    """A loop over a range with both ends, or over the items of a container."""

    variable: str
    over: Expression | Range
    body: Body


@dataclass(frozen=True)
class Argument:
    type: UnsizedType
    name: str
    data_only: bool = False


@dataclass(frozen=True)
class Function(Statement):
    """A definition or, with no body, a forward declaration."""

    returns: UnsizedType
    name: str
    arguments: tuple[Argument, ...]
    body: Body | None


@dataclass(frozen=True)
class Program:
    """An absent block is an empty tuple. `comments` precede the first block."""

    functions: tuple[Function, ...] = ()
    data: tuple[Declaration, ...] = ()
    transformed_data: Body = ()
    parameters: tuple[Declaration, ...] = ()
    transformed_parameters: Body = ()
    model: Body = ()
    generated_quantities: Body = ()
    comments: tuple[str, ...] = field(default=(), compare=False)
