"""Prints a syntax tree as readable Stan that parses back to an equal tree.

Nodes are first formatted as marked text, in which each possible line break carries a cost. `_wrap_lines` then chooses
among those break points.
"""

from collections.abc import Iterable
from typing import Any

from cutstan.errors import Location
from cutstan.syntax.ast import (
    Argument,
    Assignment,
    Binary,
    Block,
    Body,
    Call,
    CallStatement,
    Collection,
    Conditional,
    Declaration,
    For,
    Function,
    If,
    Increment,
    Index,
    Jump,
    Literal,
    Name,
    Program,
    Projection,
    Range,
    Statement,
    Tilde,
    Type,
    Unary,
    UnsizedType,
    While,
)
from cutstan.syntax.precedence import (
    ATOM,
    BLOCK_NAMES,
    BOUND_NAMES,
    CLOSING_BRACKETS,
    CONDITIONAL,
    CONDITIONAL_BAR_SUFFIXES,
    OR,
    POWER,
    PRECEDENCE,
    PREFIX,
    SUM,
    TRANSPOSE,
)

MAX_LINE_WIDTH = 100


def format_stan(node: Any) -> str:
    """Returns the source of a node, or of a tuple or list of statements. Only statements are line-wrapped."""
    if isinstance(node, Program):
        return format_stan_program(node)[0]
    if isinstance(node, Statement | tuple | list):
        writer = _LineWriter()
        writer.write_statements((node,) if isinstance(node, Statement) else node, "")
        return "\n".join(writer.lines)
    return _remove_break_points(_format_node(node, 0))


def format_stan_program(program: Program) -> tuple[str, dict[int, Location]]:
    """Returns the source of `program`, and a map from its line numbers to the user's source locations."""
    writer = _LineWriter()
    writer.write_comments(program.comments, "")
    for block in BLOCK_NAMES:
        if body := getattr(program, block):
            writer.lines.append(block.replace("_", " ") + " {")
            writer.write_statements(body, "  ")
            writer.lines.append("}")
    return "".join(line + "\n" for line in writer.lines), writer.origins


def _format_break(cost: int) -> str:
    """Returns a break point: a newline, which marked text contains nowhere else, and `cost` as one character."""
    return "\n" + chr(32 + cost)


def _remove_break_points(marked_text: str) -> str:
    first_segment, *other_segments = marked_text.split("\n")
    return " ".join([first_segment, *(segment[1:] for segment in other_segments)])


def _wrap_lines(marked_text: str, indent: str) -> list[str]:
    """Ends each line at the lowest-cost break point that leaves it neither too long nor nearly empty."""
    segments = (" " + marked_text).split("\n")
    lines: list[str] = []
    start = 0
    while start < len(segments):
        margin = indent + "    " * bool(lines)
        length = len(margin) - 1
        candidates: list[tuple[bool, str, int]] = []  # (is too short, cost, -end): the minimum is the best
        for end in range(start + 1, len(segments) + 1):
            length += len(segments[end - 1])
            if length > MAX_LINE_WIDTH and candidates:
                break
            is_last = end == len(segments)
            candidates.append((not is_last and length < MAX_LINE_WIDTH // 3, "" if is_last else segments[end][0], -end))
        end = -min(candidates)[2]
        lines.append(margin + " ".join(segment[1:] for segment in segments[start:end]))
        start = end
    return lines


def _get_precedence(node: Any) -> int:
    match node:
        case Binary():
            return PRECEDENCE[node.operator]
        case Conditional():
            return CONDITIONAL
        case Unary():
            return TRANSPOSE if node.operator == "'" else PREFIX
        case Literal() if node.text.startswith("-"):
            return PREFIX
    return ATOM


def _format_operand(node: Any, min_precedence: int, cost: int) -> str:
    """Formats `node`, in parentheses if its precedence is below `min_precedence`."""
    return (
        _format_node(node, cost) if _get_precedence(node) >= min_precedence else f"({_format_node(node, cost + ATOM)})"
    )


def _format_list(items: Iterable[Any], cost: int) -> str:
    return ("," + _format_break(cost + ATOM)).join([_format_node(item, cost + ATOM + 1) for item in items])


def _format_tuple(items: tuple[Any, ...], cost: int) -> str:
    return f"({_format_list(items, cost)}{',' * (len(items) == 1)})"


def _format_node(node: Any, cost: int) -> str:
    """Returns the marked text of an expression, type or argument. Deeper break points have a higher cost."""
    match node:
        case Name():
            return node.name
        case Literal():
            return node.text
        case Index():
            return f"{_format_operand(node.base, ATOM, cost)}[{_format_list(node.indices, cost + ATOM)}]"
        case Binary():
            return _format_binary(node, cost)
        case Call() if node.name.endswith(CONDITIONAL_BAR_SUFFIXES) and len(node.arguments) > 1:
            variate, *parameters = node.arguments
            separator = f" |{_format_break(cost + ATOM)}"
            return f"{node.name}({_format_list([variate], cost)}{separator}{_format_list(parameters, cost)})"
        case Call():
            return f"{node.name}({_format_list(node.arguments, cost)})"
        case Unary(operator="'"):
            return _format_operand(node.operand, TRANSPOSE, cost) + "'"
        case Unary():
            return node.operator + _format_operand(node.operand, POWER, cost)
        case Conditional():
            condition, then_text = _format_operand(node.condition, OR, cost), _format_operand(node.then, OR, cost)
            break_point = _format_break(cost)
            return f"{condition}{break_point}? {then_text}{break_point}: {_format_node(node.otherwise, cost)}"
        case Range():
            endpoints = (node.low, node.high)
            return ":".join("" if end is None else _format_operand(end, PREFIX, cost) for end in endpoints)
        case Projection():
            is_number = isinstance(node.base, Literal)  # `1.1` would be read as one number
            return f"{_format_operand(node.base, ATOM + is_number, cost)}.{node.slot}"
        case Collection(bracket="("):
            return _format_tuple(node.items, cost)
        case Collection():
            return node.bracket + _format_list(node.items, cost) + CLOSING_BRACKETS[node.bracket]
        case Type():
            return _format_type(node, cost)
        case UnsizedType():
            array_prefix = f"array[{',' * (node.array_rank - 1)}] " if node.array_rank else ""
            return array_prefix + node.kind + (_format_tuple(node.slots, cost) if node.slots else "")
        case Argument():
            return f"{'data ' * node.data_only}{_format_node(node.type, cost)} {node.name}"
    raise TypeError(f"{node!r} is not a node of a Stan program")


def _format_binary(node: Binary, cost: int) -> str:
    precedence = PRECEDENCE[node.operator]
    if precedence == POWER:
        operator = node.operator if node.operator == "^" else f" {node.operator} "
        return _format_operand(node.left, POWER + 1, cost) + operator + _format_operand(node.right, POWER, cost)
    segments = []
    left: Any = node
    while isinstance(left, Binary) and PRECEDENCE[left.operator] == precedence:
        segments.append(
            f"{_format_break(cost + precedence)}{left.operator} {_format_operand(left.right, precedence + 1, cost)}"
        )
        left = left.left
    return _format_operand(left, precedence, cost) + "".join(reversed(segments))


def _format_type(node: Type, cost: int) -> str:
    text = f"array[{_format_list(node.array_sizes, cost)}] " if node.array_sizes else ""
    text += node.kind + (_format_tuple(node.slots, cost) if node.slots else "")
    bounds = [
        f"{name}={_format_operand(value, SUM, cost + 2 * ATOM)}"
        for name in BOUND_NAMES
        if (value := getattr(node, name))
    ]
    if bounds:
        text += f"<{(',' + _format_break(cost + ATOM)).join(bounds)}>"
    return text + (f"[{_format_list(node.sizes, cost + ATOM)}]" if node.sizes else "")


def _format_statement_head(node: Statement) -> str:
    """Formats a simple statement without its semicolon, or a compound statement up to its brace."""
    match node:
        case Declaration():
            value = f"{_format_break(ATOM)}= {_format_node(node.value, 0)}" if node.value else ""
            return f"{_format_node(node.type, ATOM)} {node.name}{value}"
        case Assignment():
            return (
                f"{_format_node(node.target, ATOM)}{_format_break(ATOM)}{node.operator} {_format_node(node.value, 0)}"
            )
        case Tilde():
            distribution = f"{node.distribution}({_format_list(node.arguments, 0)})"
            text = f"{_format_node(node.variate, ATOM)}{_format_break(ATOM)}~ {distribution}"
            if node.truncation:
                low, high = (
                    _format_node(end, ATOM) if end else "" for end in (node.truncation.low, node.truncation.high)
                )
                text += f"{_format_break(0)}T[{low}, {high}]"
            return text
        case Increment():
            return f"{node.total} += {_format_node(node.value, 0)}"
        case CallStatement():
            return _format_node(node.call, 0)
        case Jump():
            return f"{node.keyword} {_format_node(node.value, 0)}" if node.value else node.keyword
        case Block():
            return f"profile({node.profile})" if node.profile else ""
        case If():
            return f"if ({_format_node(node.condition, 0)})"
        case While():
            return f"while ({_format_node(node.condition, 0)})"
        case For():
            return f"for ({node.variable} in {_format_node(node.over, 0)})"
        case Function():
            return f"{_format_node(node.returns, ATOM)} {node.name}({_format_list(node.arguments, 0)})"
    raise TypeError(f"{node!r} is not a Stan statement")


class _LineWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.origins: dict[int, Location] = {}

    def write_code(self, marked_text: str, indent: str, location: Location | None) -> None:
        for line in _wrap_lines(marked_text, indent):
            self.lines.append(line)
            if location:
                self.origins[len(self.lines)] = location

    def write_comments(self, comments: Iterable[str], indent: str) -> None:
        for comment in comments:
            for line in comment.split("\n"):
                text = line.strip()
                self.lines.append(f"{indent}{' ' * text.startswith('*')}{text}".rstrip())

    def write_statements(self, body: Iterable[Statement], indent: str) -> None:
        for index, node in enumerate(body):
            if index and isinstance(node, Function) and node.body is not None:
                self.lines.append("")
            self.write_comments(node.comments, indent)
            nested_body: Body | None = getattr(node, "body", None)
            if nested_body is None:
                self.write_code(_format_statement_head(node) + ";", indent, node.location)
            else:
                self.write_code(f"{_format_statement_head(node)} {{".lstrip(), indent, node.location)
                self.write_statements(nested_body, indent + "  ")
                if isinstance(node, If):
                    self.write_else(node.otherwise, indent)
                self.lines.append(indent + "}")
            trailing_comment, *following_comments = node.remark.split("\n")
            if trailing_comment:
                self.lines[-1] += "  " + trailing_comment
            self.write_comments(following_comments, indent)

    def write_else(self, body: Body, indent: str) -> None:
        while len(body) == 1 and isinstance(branch := body[0], If):
            self.write_code(f"}} else {_format_statement_head(branch)} {{", indent, branch.location)
            self.write_comments(branch.comments, indent + "  ")
            self.write_statements(branch.body, indent + "  ")
            self.write_comments(filter(None, branch.remark.split("\n")), indent + "  ")
            body = branch.otherwise
        if body:
            self.lines.append(indent + "} else {")
            self.write_statements(body, indent + "  ")
