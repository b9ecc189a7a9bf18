"""The cut: which data each module observes, most trusted first, from a TOML file or the same thing in Python."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any
from unicodedata import normalize

from cutstan._util.files import PathLike, locate_offset, read_text
from cutstan._util.nesting import check_nesting_depth
from cutstan.errors import CutstanError, Location, suggest_name

_MODULE_SYNTAX_HINT = 'A module is written:\n  [[module]]\n  name = "trusted"\n  observes = ["y"]'
_TOP_LEVEL_KEYS = ("module", "prior_only", "parameter")
_MODULE_KEYS = ("name", "observes", "each", "influence", "sampler")
_DECISION_KEYS = ("inferred_in", "keep", "given")


@dataclass(frozen=True)
class Module:
    """One `[[module]]` table. `observes` and `each` are Stan text; `sampler` holds its sampler options."""

    name: str
    observes: tuple[str, ...]
    each: str | None = None
    influence: float = 0.0
    sampler: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Decision:
    """The modules that infer a shared parameter (the set T), the reported version, and the given versions (C)."""

    inferred_in: tuple[str, ...]
    keep: str
    given: Mapping[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Cut:
    """Modules, most trusted first, and decisions by parameter name. `file` and `text` serve only error messages."""

    modules: tuple[Module, ...]
    prior_only: tuple[str, ...] = ()
    decisions: Mapping[str, Decision] = field(default_factory=dict, hash=False)
    file: str = field(default="", compare=False, repr=False)
    text: str = field(default="", compare=False, repr=False)

    def locate(self, text: str, last: bool = False) -> Location | None:
        """Returns the first (or `last`) location of `text` in the cut file, as a string or else as a word."""
        if not self.file:
            return None
        uncommented_text = re.sub(
            r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|#.*""", lambda token: token[1] or " " * len(token[0]), self.text
        )
        escaped_text = re.escape(text)
        for pattern in (
            rf"""(?<!name = )["']{escaped_text}["']""",
            rf"""["']{escaped_text}["']""",
            rf"(?<!\w){escaped_text}(?!\w)",
        ):
            if matches := list(re.finditer(pattern, uncommented_text)):
                return locate_offset(self.file, self.text, matches[-1 if last else 0].start())
        return Location(self.file)

    def to_dict(self) -> dict[str, Any]:
        """Returns the TOML structure as built-in values, without defaults. The inverse of `read_cut`."""
        modules = [
            _drop_defaults(
                name=module.name,
                each=module.each,
                observes=list(module.observes),
                influence=module.influence,
                sampler=_to_builtin(module.sampler),
            )
            for module in self.modules
        ]
        decisions = {
            name: _drop_defaults(inferred_in=list(decision.inferred_in), keep=decision.keep, given=dict(decision.given))
            for name, decision in self.decisions.items()
        }
        return _drop_defaults(prior_only=list(self.prior_only), module=modules, parameter=decisions)

    def to_toml(self) -> str:
        values = self.to_dict()
        tables = [("", {"prior_only": values["prior_only"]})] if self.prior_only else []
        tables += [("[[module]]\n", module) for module in values["module"]]
        tables += [(f"[parameter.{_format_key(name)}]\n", table) for name, table in values.get("parameter", {}).items()]
        return "\n".join(
            header + "".join(f"{key} = {_format_value(value)}\n" for key, value in table.items())
            for header, table in tables
        )


def read_cut(source: Cut | PathLike | Mapping[str, Any]) -> Cut:
    """Reads a cut from a TOML file, from that file's structure, or from `{"module name": ["observed", ...], ...}`."""
    if isinstance(source, Cut):
        return source
    if isinstance(source, str | os.PathLike):
        return parse_cut(read_text(source, "cut file"), str(source))
    if not isinstance(source, Mapping):
        hint = 'Give the path of a TOML file, or a dict such as {"trusted": ["y1"], "suspect": ["y2"]}.'
        raise CutstanError(f"A cut cannot be a {type(source).__name__}.", hint=hint)
    check_nesting_depth(source, "The cut")
    return _CutParser().parse_cut(_expand_short_form(source))


def parse_cut(text: str, file: str = "cut.toml") -> Cut:
    """Parses the text of a cut file. `file` appears in errors."""
    import tomllib

    text = normalize("NFC", text)  # so that names compare equal in any Unicode encoding
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise CutstanError("The cut file is nested too deeply.", Location(file)) from None
    except ValueError as error:
        cause, _, position = str(error).partition(" (at ")
        lines = text.rstrip().split("\n")
        line_number = min(int(match[1]), len(lines)) if (match := re.match(r"line (\d+)", position)) else len(lines)
        hint = 'Use straight quotes (").' if re.search("[“”‘’]", lines[line_number - 1]) else _MODULE_SYNTAX_HINT
        raise CutstanError(
            f"Not valid TOML: {cause}.", Location(file, line_number, 0, lines[line_number - 1]), hint
        ) from None
    check_nesting_depth(values, "The cut file", Location(file))
    return _CutParser(file, text).parse_cut(values)


def _expand_short_form(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Converts `{module name: observed data}` to the TOML structure, which is returned unchanged."""
    tables = values.get("module", values.get("modules"))
    if isinstance(tables, list | tuple) and any(isinstance(table, Mapping) for table in tables):
        return values
    expanded: dict[str, Any] = {"module": []}
    for name, value in values.items():
        if name == "prior_only" or (name == "parameter" and isinstance(value, Mapping)):
            expanded[name] = value
        else:
            expanded["module"].append({"name": name, **(value if isinstance(value, Mapping) else {"observes": value})})
    return expanded


class _CutParser:
    """Validates a cut's structure. The analysis resolves its names against the program."""

    def __init__(self, file: str = "", text: str = "") -> None:
        self.file, self.text = file, text
        self.locate = Cut((), file=file, text=text).locate

    def parse_cut(self, values: Mapping[str, Any]) -> Cut:
        self.check_keys(values, _TOP_LEVEL_KEYS, "a cut")
        tables = values.get("module")
        if not tables:
            raise CutstanError(
                "The cut has no modules.", Location(self.file) if self.file else None, _MODULE_SYNTAX_HINT
            )
        if not isinstance(tables, list | tuple) or not all(isinstance(table, Mapping) for table in tables):
            raise CutstanError(
                "Each module needs a [[module]] table of its own.", self.locate("module"), _MODULE_SYNTAX_HINT
            )
        modules: dict[str, Module] = {}
        for module_index, table in enumerate(tables):
            module = self.parse_module(table, module_index)
            if modules.setdefault(module.name, module) is not module:
                raise CutstanError(
                    f"Two modules are named {module.name}.", self.locate_module_key(module_index, "name")
                )
        location = self.locate("prior_only") if "prior_only" in values else None
        prior_only = self.read_strings(values.get("prior_only", ()), "prior_only", location)
        decision_tables = values.get("parameter", {})
        if not isinstance(decision_tables, Mapping) or not all(
            isinstance(table, Mapping) for table in decision_tables.values()
        ):
            hint = 'A decision is written:\n  [parameter.theta]\n  inferred_in = ["a", "b"]'
            raise CutstanError("Each decision needs a table named for its parameter.", self.locate("parameter"), hint)
        decisions = {name: self.parse_decision(name, table, modules) for name, table in decision_tables.items()}
        return Cut(tuple(modules.values()), prior_only, decisions, self.file, self.text)

    def parse_module(self, table: Mapping[str, Any], module_index: int) -> Module:
        def create_error(key: str, cause: str, hint: str = "") -> CutstanError:
            return CutstanError(cause, self.locate_module_key(module_index, key), hint)

        if "prior_only" in table:
            raise create_error("prior_only", "prior_only is inside a module.", "Move it above the first [[module]].")
        self.check_keys(table, _MODULE_KEYS, "a module")
        name, each_clause, influence = table.get("name"), table.get("each"), table.get("influence", 0.0)
        if not isinstance(name, str) or not name.strip():
            raise create_error("name", f"Module {module_index + 1} needs a name, in quotes.", _MODULE_SYNTAX_HINT)
        if not name.isprintable() and re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", name):
            raise create_error("name", f"The module name {name!r} has a line break or another control character.")
        try:
            observes = self.read_strings(table.get("observes", ()), f"observes of module {name}", None)
        except CutstanError as error:
            raise create_error("observes", error.cause, _MODULE_SYNTAX_HINT) from None
        if not observes:
            raise create_error("observes", f"Module {name} observes nothing.", _MODULE_SYNTAX_HINT)
        if each_clause is not None and not (isinstance(each_clause, str) and each_clause.strip()):
            raise create_error("each", f'each of module {name} must be text such as "t in 1:T".')
        if isinstance(influence, bool) or not isinstance(influence, Real) or not 0 <= float(influence) <= 1:
            raise create_error(
                "influence", f"influence of module {name} must be a number from 0 to 1, not {influence!r}."
            )
        if not isinstance(sampler := table.get("sampler", {}), Mapping):
            raise create_error("sampler", f"sampler of module {name} must be a table such as {{ adapt_delta = 0.95 }}.")
        return Module(name, observes, each_clause and each_clause.strip(), float(influence), _to_builtin(sampler))

    def parse_decision(self, name: str, table: Mapping[str, Any], modules: Mapping[str, Module]) -> Decision:
        self.check_keys(table, _DECISION_KEYS, "a decision")
        header = re.search(rf"""parameter\s*\.\s*["']?{re.escape(str(name))}\b""", self.text)
        location = locate_offset(self.file, self.text, header.start()) if header else self.locate(str(name))
        inferred_in = self.read_strings(table.get("inferred_in", ()), f"inferred_in of {name}", location, strip=False)
        if not inferred_in:
            raise CutstanError(f"The decision on {name} needs inferred_in: the modules that infer it.", location)
        if len(set(inferred_in)) < len(inferred_in):
            raise CutstanError(f"inferred_in of {name} lists a module twice.", location)
        keep, given = table.get("keep", inferred_in[0]), table.get("given", {})
        if not isinstance(given, Mapping):
            raise CutstanError(f'given of {name} must be a table such as {{ b = "a" }}.', location)
        for module in (*inferred_in, keep, *given, *given.values()):
            if not isinstance(module, str) or not _is_module(module, modules):
                cause = f"The decision on {name} names {module}, which is not a module."
                raise CutstanError(cause, self.locate(str(module), last=True), suggest_name(str(module), modules))
        for version in (keep, *given.values()):
            if version not in inferred_in:
                raise CutstanError(f"{version} has no version of {name}, as it is not in inferred_in.", location)
        for module in given:
            if module in inferred_in:
                raise CutstanError(f"{module} infers {name}, so it cannot also be given a version of it.", location)
        return Decision(inferred_in, keep, dict(given))

    def read_strings(
        self, value: Any, description: str, location: Location | None, strip: bool = True
    ) -> tuple[str, ...]:
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, Sequence) or not all(isinstance(item, str) and item.strip() for item in items):
            raise CutstanError(f"{description} must be a list of names in quotes, not {value!r}.", location)
        return tuple(item.strip() if strip else item for item in items)

    def check_keys(self, table: Iterable[str], valid_keys: Sequence[str], description: str) -> None:
        for key in table:
            if key not in valid_keys:
                raise CutstanError(
                    f"{key} is not a key of {description}.", self.locate(str(key)), suggest_name(str(key), valid_keys)
                )

    def locate_module_key(self, module_index: int, key: str) -> Location | None:
        """Returns the location of `key` in the table of module `module_index`, or else of its header."""
        header_offsets = [match.end() for match in re.finditer(r"^[ \t]*\[\[\s*module\s*\]\]", self.text, re.MULTILINE)]
        if module_index >= len(header_offsets):
            return self.locate(key)
        start, end = [*header_offsets, len(self.text)][module_index : module_index + 2]
        match = re.compile(rf"^[ \t]*{key}\b", re.MULTILINE).search(self.text, start, end)
        return locate_offset(self.file, self.text, match.start() if match else start)


def strip_step_index(name: str) -> str:
    """Removes the index from the name of a step of an `each` module: `step[3]` becomes `step`."""
    return re.sub(r"\[-?\d+\]$", "", name)


def _is_module(name: str, modules: Mapping[str, Module]) -> bool:
    """Whether this is a listed module, or one step of an `each` module, such as `step[3]`."""
    each_module = modules.get(strip_step_index(name))
    return name in modules or (each_module is not None and each_module.each is not None)


def _drop_defaults(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _to_builtin(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _format_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _format_value(name)


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_format_key(key)} = {_format_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_value, value)) + "]"
    if isinstance(value, float):
        return repr(float(value))
    text = json.dumps(value, ensure_ascii=False, default=str)
    escape_pattern = (
        "\x7f" if normalize("NFC", text) == text else "[^\x00-\x7e]"
    )  # TOML rejects DEL, and parsing normalizes
    return re.sub(escape_pattern, lambda match: f"\\U{ord(match[0]):08x}", text)
