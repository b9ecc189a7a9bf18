"""The Stan lexer: a stream of tokens with their source locations and comments."""

import re
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from cutstan.errors import CutstanError, Location
from cutstan.syntax.precedence import PRECEDENCE

MAX_NESTING = 100
_NESTING_ALLOWANCE = 10  # for the statement itself, and for the guards that code generation adds
END_OF_INPUT = ""

_DIGITS_PATTERN = r"[0-9]+(?:_[0-9]+)*"
_TOKEN_PATTERN = re.compile(
    rf"""[ \t\f]*(?:
      (?P<token>[A-Za-z][A-Za-z0-9_]*
        |(?:{_DIGITS_PATTERN}(?:\.(?:{_DIGITS_PATTERN})?)?|\.{_DIGITS_PATTERN})(?:[eE][+-]?{_DIGITS_PATTERN})?i?
        |"[^"\n]*"
        |%/%|\.[*/]=?|\.\^|\|\||&&|[-+*<>=!]=?|/(?![/*])=?|[][(){{}},;|?:^'%\\~])
     |(?P<newline>\n)
     |(?P<comment>//[^\n]*|/\*(?s:.*?)\*/)
     |(?P<other>/\*|.|\Z))""",
    re.VERBOSE,
)
_INVALID_TOKEN_MESSAGES = {
    "/*": ("this comment is never closed", "End it with */."),
    '"': ("this string is never closed", 'End it with " on the same line.'),
    "#": ("# does not start a comment in Stan", "Write // instead."),
    "&": ("& is not an operator in Stan", "Write && instead."),
    "\ufffd": ("this is not UTF-8 text", "Save the file as UTF-8."),
}


class _Comment(NamedTuple):
    text: str
    next_token_index: int  # the index of the next token
    is_trailing: bool  # whether a token precedes it on its line


class TokenStream:
    """A cursor over the tokens of `source`. `origins` maps each line of `source` to the user's file and line.

    `text` is the current token, or `END_OF_INPUT` after the last.
    """

    def __init__(self, source: str, origins: Mapping[int, Location]) -> None:
        self._origins = origins
        self._texts: list[str] = []
        self._positions: list[tuple[int, int]] = []
        self._comments: deque[_Comment] = deque()
        self._tokenize(source)
        self._index = self._nesting_depth = 0
        self.text = self._texts[0]

    def _tokenize(self, source: str) -> None:
        texts, positions = self._texts, self._positions
        line, line_start = 1, 0
        for match in _TOKEN_PATTERN.finditer(source):
            kind = match.lastgroup or ""
            text = match[kind]
            if kind == "token":
                texts.append(text)
                positions.append((line, match.start(kind) - line_start + 1))
            elif kind == "newline":
                line, line_start = line + 1, match.end()
            elif kind == "comment":
                self._comments.append(_Comment(text.rstrip(), len(texts), bool(positions) and positions[-1][0] == line))
                if "\n" in text:
                    line, line_start = line + text.count("\n"), match.start(kind) + text.rindex("\n") + 1
            elif text:
                default_message = f"the character {text!r} (U+{ord(text[0]):04X}) is not part of Stan"
                message, hint = _INVALID_TOKEN_MESSAGES.get(
                    text, (default_message, "Remove it, or type its plain ASCII form.")
                )
                location = self._origins[line]._replace(column=match.start(kind) - line_start + 1)
                raise CutstanError(f"syntax error: {message}", location, hint)
        texts += [END_OF_INPUT, END_OF_INPUT]
        positions.append(positions[-1] if positions else (1, 1))

    @property
    def next_text(self) -> str:
        return self._texts[self._index + 1]

    def is_block_start(self) -> bool:
        """Whether the current token opens a block, and not an array expression as in `{a, b} ~ normal(0, 1)`."""
        if self.text != "{":
            return False
        texts, depth = self._texts, 0
        for index in range(self._index, len(texts)):
            depth += (texts[index] == "{") - (texts[index] == "}")
            if texts[index] in (";", END_OF_INPUT) or texts[index : index + 2] == ["{", "}"] or depth > MAX_NESTING:
                break
            if not depth:  # an array, or a block that lacks its semicolon
                return texts[index + 1] not in ("~", "[", "'", "?", *PRECEDENCE) and texts[index + 1][:1] != "."
        return True

    def get_location(self, lookbehind: int = 0) -> Location:
        """Returns the location of the token `lookbehind` positions before the current one."""
        line, column = self._positions[max(self._index - lookbehind, 0)]
        origin = self._origins[line]
        return Location(origin.file, origin.line, column, origin.text)

    def advance(self) -> str:
        """Consumes and returns the current token."""
        token = self.text
        self._index += 1
        self.text = self._texts[self._index]
        return token

    def accept(self, text: str) -> bool:
        """Consumes the current token if it equals `text`, and returns whether it did."""
        if self.text != text:
            return False
        self.advance()
        return True

    def expect(self, text: str, hint: str = "") -> None:
        if not self.accept(text):
            # A missing semicolon belongs to the line that lacks it, not to the next one.
            raise self.make_syntax_error(f"'{text}'", hint, lookbehind=text == ";")

    def make_syntax_error(self, expected: str, hint: str = "", lookbehind: int = 0) -> CutstanError:
        actual = f"'{self.text[:40]}'" if self.text else "the end of the text"
        location, current_location = self.get_location(lookbehind), self.get_location()
        if location[:2] != current_location[:2]:
            actual += (
                f" on line {current_location.line}"
                if location.file == current_location.file
                else f" in {current_location}"
            )
        return CutstanError(f"syntax error: expected {expected}, but found {actual}", location, hint)

    def __enter__(self) -> None:
        """Counts one level of nesting, so that the parser's own recursion is bounded."""
        self._nesting_depth += 1
        if self._nesting_depth > MAX_NESTING + _NESTING_ALLOWANCE:
            raise CutstanError(
                f"the program is nested more than {MAX_NESTING} deep, the limit",
                self.get_location(),
                "Assign subexpressions to variables, or move nested statements into functions.",
            )

    def __exit__(self, *_: object) -> None:
        self._nesting_depth -= 1

    def consume_comments(self, *, before_previous: bool = False) -> tuple[str, ...]:
        """Consumes the comments before the current token or, with `before_previous`, before the previous token."""
        comments = []
        while self._comments and self._comments[0].next_token_index <= self._index - before_previous:
            comments.append(self._comments.popleft().text)
        return tuple(comments)

    def consume_trailing_comment(self) -> str:
        """Consumes the comments at the end of the previous token's line."""
        comments = []
        while self._comments and self._comments[0].next_token_index == self._index and self._comments[0].is_trailing:
            comments.append(self._comments.popleft().text)
        return " ".join(comments)
