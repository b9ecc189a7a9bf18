"""Makes targets from programs that CmdStan has compiled into shared libraries."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from cutstan.engines import _native
from cutstan.engines.cmdstan.build import Builder
from cutstan.engines.cmdstan.toolchain import Toolchain
from cutstan.engines.interruption import raise_if_cancelled
from cutstan.engines.marshalling import make_io_mapping, make_native_arrays
from cutstan.engines.rewrites import get_declared_types, parse_cached, writes_derived
from cutstan.engines.runtime_guards import guard_integer_division, limit_while_loops
from cutstan.engines.stanc import check_program
from cutstan.engines.unique_names import make_names_unique
from cutstan.errors import CutstanError
from cutstan.plan import Stage
from cutstan.syntax.ast import Block, Statement
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.traversal import rewrite

ProgressCallback = Callable[[str, str, int, int], None]


@lru_cache(maxsize=256)
def _prepare_text(text: str) -> tuple[str, dict[int, int]]:
    """The text to compile, and for each of its lines that of `text`.

    Comments go, so that editing one compiles nothing. So do profiles: stanc pastes their names into C++ unescaped.
    """

    def strip_annotations(node: Any) -> Any:
        node = replace(node, profile="") if isinstance(node, Block) else node
        return replace(node, comments=(), remark="") if isinstance(node, Statement) else node

    program = replace(rewrite(parse_cached(text), strip_annotations), comments=())
    renamed = make_names_unique(program)
    guarded = guard_integer_division(renamed)
    text, lines = format_stan_program(limit_while_loops(program if guarded is renamed else guarded))
    return text, {line: location.line for line, location in lines.items()}


class CmdStan:
    def __init__(self, threads: int | None, toolchain: Toolchain, report_progress: ProgressCallback | None) -> None:
        self.version, self._report_progress = toolchain.version, report_progress
        self._builder = Builder(toolchain, threads or _count_usable_cores(), self._poll)
        self._pending: dict[str, str] = {}  # module -> the library that it waits for

    def compile_stages(self, stages: Sequence[Stage]) -> None:
        programs = {}
        for stage in stages:
            text = _prepare_text(stage.program)[0]
            name = self._builder.make_name(text)
            if not self._builder.get_library_path(name).exists():
                check_program(stage.program, stage.origins)
                programs[name], self._pending[stage.module] = text, name
        try:
            self._builder.build(programs)
            self._poll()
        finally:
            self._pending.clear()

    def make_target(self, stage: Stage, get_dimension: Callable[[Stage], int]) -> _native.PerDrawTarget:
        self.compile_stages([stage])
        program, (text, lines) = parse_cached(stage.program), _prepare_text(stage.program)
        name, types = self._builder.make_name(text), get_declared_types(program.data)
        library = self._builder.get_library_path(name)
        inputs = {stage_input.name for stage_input in stage.inputs}
        data = make_native_arrays({key: value for key, value in types.items() if key not in inputs}, stage.data)
        origins = {line: str(stage.origins[old]) for line, old in lines.items() if old in stage.origins}
        is_derived = writes_derived(program, (output.name for output in stage.outputs))
        mapping, dimension = make_io_mapping(stage, types), get_dimension(stage) if inputs else 0
        try:
            return _native.make_cmdstan_target(str(library), name, data, origins, is_derived, mapping, dimension)
        except RuntimeError as error:
            hint = f"Delete {library} to have it compiled again."
            raise CutstanError(f"Cannot load a compiled program: {error}", hint=hint) from None

    def _poll(self) -> None:
        raise_if_cancelled()
        if self._report_progress:
            for module, name in self._pending.items():
                self._report_progress(module, "compiling", int(self._builder.get_library_path(name).exists()), 1)


def _count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
