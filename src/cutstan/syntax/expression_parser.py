"""Parses types, and expressions by precedence climbing. `with tokens:` counts one level of nesting."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from cutstan.errors import CutstanError
from cutstan.syntax.ast import (
    Binary,
    Call,
    Collection,
    Conditional,
    Expression,
    Index,
    Literal,
    Name,
    Projection,
    Range,
    Type,
    Unary,
    UnsizedType,
)
from cutstan.syntax.lexer import TokenStream
from cutstan.syntax.precedence import (
    BOUND_NAMES,
    CLOSING_BRACKETS,
    OR,
    POWER,
    PRECEDENCE,
    RESERVED_WORDS,
    SIZE_COUNTS,
    SUM,
)

Item = TypeVar("Item")


class ExpressionParser:
    def __init__(self, tokens: TokenStream) -> None:
        self.tokens = tokens

    def parse_name(self, expected: str = "a name") -> str:
        text = self.tokens.text
        if text in RESERVED_WORDS or not text[:1].isalpha():
            raise self.tokens.make_syntax_error(
                expected, f"{text} is a reserved word in Stan." if text in RESERVED_WORDS else ""
            )
        return self.tokens.advance()

    def parse_list(
        self, parse_item: Callable[[], Item], closing_bracket: str, *, allow_empty: bool = False
    ) -> tuple[Item, ...]:
        """Parses comma-separated items and `closing_bracket`. Only a one-item tuple may have a trailing comma."""
        tokens = self.tokens
        if allow_empty and tokens.accept(closing_bracket):
            return ()
        items = [parse_item()]
        while tokens.accept(",") and not (tokens.text == closing_bracket == ")" and len(items) == 1):
            items.append(parse_item())
        if not tokens.accept(closing_bracket):
            raise tokens.make_syntax_error(f"',' or '{closing_bracket}'")
        return tuple(items)

    def parse_expression(self) -> Expression:
        tokens = self.tokens
        with tokens:
            branches = []
            expression = self.parse_operation(OR)
            while tokens.accept("?"):
                branches.append((expression, self.parse_expression()))
                tokens.expect(":")
                expression = self.parse_operation(OR)
        for condition, then_value in reversed(branches):
            expression = Conditional(condition, then_value, expression)
        return expression

    def parse_operation(self, min_precedence: int) -> Expression:
        """Parses an expression whose binary operators have at least `min_precedence`."""
        tokens = self.tokens
        left: Expression
        if tokens.text in ("-", "+", "!"):
            with tokens:
                left = Unary(tokens.advance(), self.parse_operation(POWER))
        else:
            left = self.parse_postfix(self.parse_atom())
        while (precedence := PRECEDENCE.get(tokens.text, -1)) >= min_precedence:
            with tokens:
                left = Binary(
                    tokens.advance(), left, self.parse_operation(precedence if precedence == POWER else precedence + 1)
                )
        return left

    def parse_postfix(self, base: Expression) -> Expression:
        """Parses the indices, transposes and tuple projections that follow `base`."""
        tokens = self.tokens
        while True:
            if tokens.accept("["):
                base = Index(base, self.parse_list(self.parse_index, "]"))
            elif tokens.accept("'"):
                base = Unary("'", base)
            elif tokens.text[:1] == "." and tokens.text[1:].isdigit() and len(tokens.text) < 10:
                base = Projection(base, int(tokens.advance()[1:]))
            else:
                return base

    def parse_index(self) -> Expression | Range:
        tokens = self.tokens
        low = None if tokens.text in (":", ",", "]") else self.parse_expression()
        if not tokens.accept(":"):
            return low or Range(None, None)
        return Range(low, None if tokens.text in (",", "]") else self.parse_expression())

    def parse_atom(self) -> Expression:
        tokens = self.tokens
        text = tokens.text
        if text[:1].isalpha():
            name = tokens.advance() if (text, tokens.next_text) == ("target", "(") else self.parse_name("an expression")
            return Call(name, self.parse_arguments()) if tokens.text == "(" else Name(name)
        if text.lstrip(".")[:1].isdigit() or text[:1] == '"':
            return Literal(tokens.advance())
        if text not in CLOSING_BRACKETS:
            raise tokens.make_syntax_error("an expression")
        tokens.advance()
        if text != "(":
            return Collection(
                text, self.parse_list(self.parse_expression, CLOSING_BRACKETS[text], allow_empty=text == "[")
            )
        first = self.parse_expression()
        if tokens.accept(","):
            return Collection("(", (first, *self.parse_list(self.parse_expression, ")", allow_empty=True)))
        tokens.expect(")")
        return first

    def parse_arguments(self) -> tuple[Expression, ...]:
        tokens = self.tokens
        tokens.expect("(")
        if tokens.accept(")"):
            return ()
        first = self.parse_expression()
        if tokens.text in ("|", ","):
            return (first, *self.parse_list(self.parse_expression, ")", allow_empty=tokens.advance() == "|"))
        if not tokens.accept(")"):
            raise tokens.make_syntax_error("',' or ')'")
        return (first,)

    def parse_type(self) -> Type:
        tokens = self.tokens
        if not tokens.accept("array"):
            return self.parse_element_type()
        tokens.expect("[")
        array_sizes = self.parse_list(self.parse_expression, "]")
        return replace(self.parse_element_type(), array_sizes=array_sizes)

    def parse_element_type(self) -> Type:
        tokens = self.tokens
        if tokens.accept("tuple"):
            tokens.expect("(")
            with tokens:
                return Type("tuple", slots=self.parse_list(self.parse_type, ")"))
        if tokens.text not in SIZE_COUNTS:
            raise tokens.make_syntax_error("a type")
        kind = tokens.advance()
        bound_pairs = self.parse_list(self.parse_bound, ">") if tokens.accept("<") else ()
        bounds = dict(bound_pairs)
        if len(bounds) < len(bound_pairs):
            raise CutstanError("syntax error: a bound is given twice", tokens.get_location(lookbehind=1))
        sizes = self.parse_list(self.parse_expression, "]") if tokens.accept("[") else ()
        if len(sizes) not in SIZE_COUNTS[kind]:
            expected = " or ".join(map(str, SIZE_COUNTS[kind]))
            raise CutstanError(
                f"syntax error: {kind} takes {expected} size{'s' * (expected != '1')} in brackets, not {len(sizes)}",
                tokens.get_location(lookbehind=1),
            )
        return Type(kind, sizes, (), *map(bounds.get, BOUND_NAMES))  # type: ignore[arg-type]

    def parse_bound(self) -> tuple[str, Expression]:
        if self.tokens.text not in BOUND_NAMES:
            raise self.tokens.make_syntax_error("lower, upper, offset or multiplier")
        name = self.tokens.advance()
        self.tokens.expect("=")
        return name, self.parse_operation(SUM)  # no comparison, so that `>` closes the bounds

    def parse_unsized_type(self) -> UnsizedType:
        tokens = self.tokens
        rank = 0
        if tokens.accept("array"):
            tokens.expect("[")
            rank = 1
            while tokens.accept(","):
                rank += 1
            tokens.expect("]", "A function's signature gives no sizes: array[,] real x.")
        if tokens.accept("tuple"):
            tokens.expect("(")
            with tokens:
                return UnsizedType("tuple", rank, self.parse_list(self.parse_unsized_type, ")"))
        if tokens.text not in SIZE_COUNTS:
            raise tokens.make_syntax_error("a type")
        kind = tokens.advance()
        if tokens.text == "[":
            raise tokens.make_syntax_error(
                "a name", "A function's signature gives no sizes, and writes array[] real x."
            )
        return UnsizedType(kind, rank)
