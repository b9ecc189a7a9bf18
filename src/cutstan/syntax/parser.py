"""A recursive-descent parser for Stan 2.39. It checks the syntax only: types are left to stanc."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from cutstan.errors import CutstanError, Location, suggest_name
from cutstan.syntax.ast import (
    Argument,
    Assignment,
    Binary,
    Block,
    Body,
    Call,
    CallStatement,
    Collection,
    Declaration,
    Expression,
    For,
    Function,
    If,
    Increment,
    Index,
    Jump,
    Name,
    Program,
    Projection,
    Range,
    Statement,
    Tilde,
    UnsizedType,
    While,
)
from cutstan.syntax.expression_parser import ExpressionParser
from cutstan.syntax.includes import IncludeResolver, MemoryIncludeResolver, expand_includes
from cutstan.syntax.lexer import END_OF_INPUT, TokenStream
from cutstan.syntax.precedence import ASSIGNMENT_OPERATORS, BLOCK_NAMES, TYPE_KEYWORDS

MAX_DEPTH = 1_000  # stanli's stanc overflows its stack at about 1,100
_DEPTH_ALLOWANCE = 10
_FRAMES_PER_LEVEL = 12

Tree = TypeVar("Tree")


def parse(text: str, file: str = "<string>", includes: IncludeResolver | None = None) -> Program:
    """Parses a program. By default, includes are resolved relative to `file`."""
    return _parse(TokenStream(*expand_includes(text, file, includes)), _Parser.parse_program)


def parse_expression(text: str, location: Location | None = None) -> Expression:
    """Parses one expression. Errors are reported at `location`, if given."""
    source, origins = expand_includes(text, includes=MemoryIncludeResolver({}))
    return _parse(TokenStream(source, defaultdict(lambda: location) if location else origins), _Parser.parse_expression)


def _parse(tokens: TokenStream, rule: Callable[["_Parser"], Tree]) -> Tree:
    tree = rule(_Parser(tokens))
    if tokens.text != END_OF_INPUT:
        raise tokens.make_syntax_error("nothing more")
    depth = check_depth(tree, MAX_DEPTH, "operations or branches", tokens.get_location())
    if depth > 40:  # later passes recurse over the tree
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES_PER_LEVEL * depth))
    return tree


def check_depth(
    tree: object, limit: int, description: str, location: Location | None = None, branch_depth: int = 1
) -> int:
    """Returns the depth of `tree`, or raises if it exceeds `limit`. `description` names what is chained.

    A sum of n terms, or a chain of n `else if`, has depth n without any nesting in the source. The statement, and the
    operands at the ends of a chain, may add _DEPTH_ALLOWANCE levels. An `if` counts as `branch_depth` levels.
    """
    max_depth = 0
    stack: list[tuple[Any, int, Location | None]] = [(tree, 0, location)]
    while stack:
        node, depth, location = stack.pop()
        if type(node) is tuple:
            stack += [(element, depth, location) for element in node]
        elif hasattr(node, "__dataclass_fields__"):
            location = getattr(node, "location", location)
            if depth > limit + _DEPTH_ALLOWANCE:
                raise CutstanError(
                    f"this chains more than {limit:,} {description}, the limit",
                    location,
                    "Split it into several statements, or write a loop.",
                )
            max_depth = max(max_depth, depth)
            stack += [
                (child, depth + (branch_depth if type(node) is If else 1), location)
                for child in vars(node).values()
                if child
            ]
    return max_depth


def _is_assignable(target: Expression) -> bool:
    if isinstance(target, Collection):
        return target.bracket == "(" and all(map(_is_assignable, target.items))
    while isinstance(target, Index | Projection):
        target = target.base
    return isinstance(target, Name)


class _Parser(ExpressionParser):
    jacobian_is_variable = False  # as in older programs; `jacobian +=` is then an assignment

    def parse_program(self) -> Program:
        tokens = self.tokens
        comments = tokens.consume_comments()
        blocks: dict[str, Any] = {}
        while tokens.text != END_OF_INPUT:
            block = self.parse_block_name(previous_block=next(reversed(blocks), None))
            parse_item = {
                "functions": self.parse_function,
                "data": self.parse_input_declaration,
                "parameters": self.parse_input_declaration,
            }.get(block, self.parse_statement)
            tokens.expect("{")
            blocks[block] = self.parse_until_brace(parse_item)
        return Program(**blocks, comments=comments + tokens.consume_comments())

    def parse_block_name(self, previous_block: str | None) -> str:
        tokens = self.tokens
        location = tokens.get_location()
        has_two_words = tokens.text in ("transformed", "generated")
        block = f"{tokens.text}_{tokens.next_text}" if has_two_words else tokens.text
        titles = [name.replace("_", " ") for name in BLOCK_NAMES]
        title = block.replace("_", " ")
        if block not in BLOCK_NAMES or "_" in tokens.text:
            hint = "It closes no block." if block == "}" else suggest_name(title, titles)
            raise tokens.make_syntax_error("the name of a block", hint)
        if previous_block and BLOCK_NAMES.index(block) <= BLOCK_NAMES.index(previous_block):
            raise CutstanError(
                f"syntax error: the {title} block cannot follow the {previous_block.replace('_', ' ')} block",
                location,
                f"Each block may appear at most once, in the order: {', '.join(titles)}.",
            )
        for _ in range(1 + has_two_words):
            tokens.advance()
        return block

    def parse_until_brace(self, parse_item: Callable[[], Body]) -> Body:
        """Calls `parse_item` until the closing brace, and consumes the brace."""
        tokens = self.tokens
        opening_location = tokens.get_location(lookbehind=1)
        items: list[Statement] = []
        while tokens.text != "}":
            if tokens.text == END_OF_INPUT or (tokens.text in ("model", "parameters") and tokens.next_text == "{"):
                raise tokens.make_syntax_error("'}'", f"The brace at {opening_location} is never closed.")
            items += parse_item()
        if items and (final_comments := tokens.consume_comments()):
            items[-1] = replace(items[-1], remark="\n".join([items[-1].remark, *final_comments]))
        tokens.advance()
        return tuple(items)

    def begin_statement(self) -> dict[str, Any]:
        """Returns the location and leading comments of the next statement, as keyword arguments for its node."""
        return {"location": self.tokens.get_location(), "comments": self.tokens.consume_comments()}

    def end_statement(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Consumes the semicolon, and returns `metadata` with the statement's inner and trailing comments added."""
        self.tokens.expect(";")
        comments = metadata["comments"] + self.tokens.consume_comments(before_previous=True)
        return {**metadata, "comments": comments, "remark": self.tokens.consume_trailing_comment()}

    def parse_function(self) -> Body:
        tokens = self.tokens
        metadata = self.begin_statement()
        return_type = UnsizedType("void") if tokens.accept("void") else self.parse_unsized_type()
        name = self.parse_name("the function's name")
        tokens.expect("(")
        arguments = self.parse_list(self.parse_argument, ")", allow_empty=True)
        if tokens.text == ";":
            return (Function(return_type, name, arguments, None, **self.end_statement(metadata)),)
        metadata["comments"] += tokens.consume_comments()
        return (
            Function(
                return_type, name, arguments, self.parse_body(*(argument.name for argument in arguments)), **metadata
            ),
        )

    def parse_argument(self) -> Argument:
        data_only = self.tokens.accept("data")
        return Argument(self.parse_unsized_type(), self.parse_name(), data_only)

    def parse_input_declaration(self) -> Body:
        """Parses a declaration of the data or parameters block, where no other statement is allowed."""
        if self.tokens.accept(";"):
            return ()
        if self.tokens.text not in TYPE_KEYWORDS:
            raise self.tokens.make_syntax_error("a declaration", suggest_name(self.tokens.text, sorted(TYPE_KEYWORDS)))
        return self.parse_declarations(allow_initializer=False)

    def parse_declarations(self, *, allow_initializer: bool = True) -> Body:
        tokens = self.tokens
        metadata = self.begin_statement()
        declared_type = self.parse_type()
        variables: list[tuple[str, Expression | None]] = []
        while not variables or tokens.accept(","):
            name = self.parse_name()
            if tokens.text == "[":
                raise tokens.make_syntax_error(
                    "';'", f"Since Stan 2.33 an array's sizes come first: array[N] real {name};"
                )
            self.jacobian_is_variable |= name == "jacobian"
            variables.append((name, self.parse_expression() if allow_initializer and tokens.accept("=") else None))
        first_declaration = Declaration(declared_type, *variables[0], **self.end_statement(metadata))
        return (
            first_declaration,
            *(Declaration(declared_type, *variable, location=first_declaration.location) for variable in variables[1:]),
        )

    def parse_body(self, *bound_names: str) -> Body:
        """Parses a branch, or the body of a loop or function that binds `bound_names`."""
        outer_jacobian_is_variable = self.jacobian_is_variable
        self.jacobian_is_variable |= "jacobian" in bound_names
        with self.tokens:
            has_braces = self.tokens.is_block_start() and self.tokens.accept("{")
            body = self.parse_until_brace(self.parse_statement) if has_braces else self.parse_statement()
        self.jacobian_is_variable = outer_jacobian_is_variable
        return body

    def parse_statement(self) -> Body:
        tokens = self.tokens
        keyword = tokens.text
        if keyword in TYPE_KEYWORDS:
            return self.parse_declarations()
        if tokens.accept(";"):
            return ()
        if keyword == "if":
            return self.parse_if()
        metadata = self.begin_statement()
        if tokens.is_block_start():
            return (Block(self.parse_body(), **metadata),)
        if tokens.accept("while"):
            return (While(self.parse_condition(), self.parse_body(), **metadata),)
        if tokens.accept("for"):
            return (self.parse_for(metadata),)
        if keyword in ("break", "continue", "return"):
            tokens.advance()
            value = self.parse_expression() if keyword == "return" and tokens.text != ";" else None
            return (Jump(keyword, value, **self.end_statement(metadata)),)
        if tokens.next_text == "+=" and (
            keyword == "target" or (keyword == "jacobian" and not self.jacobian_is_variable)
        ):
            tokens.advance()
            tokens.advance()
            return (Increment(self.parse_expression(), keyword, **self.end_statement(metadata)),)
        return (self.parse_expression_statement(self.parse_expression(), metadata),)

    def parse_condition(self) -> Expression:
        self.tokens.expect("(")
        condition = self.parse_expression()
        self.tokens.expect(")")
        return condition

    def parse_if(self) -> Body:
        """Parses an `if` statement. An `else if` chain is parsed iteratively, because it may be long."""
        tokens = self.tokens
        chain = []
        else_body: Body = ()
        while True:
            metadata = self.begin_statement()
            tokens.expect("if")
            chain.append((self.parse_condition(), self.parse_body(), metadata))
            if not tokens.accept("else"):
                break
            if tokens.text != "if":
                else_body = self.parse_body()
                break
        for condition, body, metadata in reversed(chain):
            else_body = (If(condition, body, else_body, **metadata),)
        return else_body

    def parse_for(self, metadata: dict[str, Any]) -> For:
        tokens = self.tokens
        tokens.expect("(")
        variable = self.parse_name()
        tokens.expect("in")
        first_expression = self.parse_expression()
        iterable = Range(first_expression, self.parse_expression()) if tokens.accept(":") else first_expression
        tokens.expect(")")
        return For(variable, iterable, self.parse_body(variable), **metadata)

    def parse_expression_statement(self, first_expression: Expression, metadata: dict[str, Any]) -> Statement:
        """Parses the rest of an assignment, `~` statement, call or profile block after `first_expression`."""
        tokens = self.tokens
        if tokens.text in ASSIGNMENT_OPERATORS:
            if not _is_assignable(first_expression):
                raise CutstanError(
                    "syntax error: only a variable or a part of one can be assigned", tokens.get_location()
                )
            return Assignment(
                first_expression, tokens.advance(), self.parse_expression(), **self.end_statement(metadata)
            )
        if tokens.accept("~"):
            distribution = self.parse_name("a distribution")
            tokens.expect("(")
            arguments = self.parse_list(self.parse_expression, ")", allow_empty=True)
            return Tilde(
                first_expression, distribution, arguments, self.parse_truncation(), **self.end_statement(metadata)
            )
        if isinstance(first_expression, Call):
            if first_expression.name == "profile" and tokens.text == "{" and len(first_expression.arguments) == 1:
                profile_name = getattr(first_expression.arguments[0], "text", "")
                if profile_name.startswith('"'):
                    return Block(self.parse_body(), profile_name, **metadata)
            return CallStatement(first_expression, **self.end_statement(metadata))
        hint = ""
        if isinstance(first_expression, Binary) and first_expression.operator == "<":
            hint = "Since Stan 2.33 assignment is written =, not <-."
        elif tokens.text[:1].isalpha() and isinstance(
            name := getattr(first_expression, "base", first_expression), Name
        ):
            hint = f"{name.name} is not a type. {suggest_name(name.name, sorted(TYPE_KEYWORDS))}"
        raise tokens.make_syntax_error("'~' or an assignment", hint, lookbehind=1)

    def parse_truncation(self) -> Range | None:
        tokens = self.tokens
        if (tokens.text, tokens.next_text) != ("T", "["):
            return None
        tokens.advance()
        tokens.advance()
        low = None if tokens.text == "," else self.parse_expression()
        tokens.expect(",")
        high = None if tokens.text == "]" else self.parse_expression()
        tokens.expect("]")
        return Range(low, high)
