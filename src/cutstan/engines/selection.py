"""Chooses the engine for each stage."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from cutstan._util.parallel import map_in_threads
from cutstan._util.progress import Progress
from cutstan.engines import _native
from cutstan.engines.interruption import call_interruptibly, raise_if_cancelled
from cutstan.engines.marshalling import bind_inputs, format_title, make_native_arrays
from cutstan.engines.parameter_sizes import SIZES_VARIABLE, make_sizes_program
from cutstan.engines.rewrites import get_declared_types, parse_cached, prune_program
from cutstan.engines.stanli import backend as stanli_backend
from cutstan.errors import CutstanError, suggest_name
from cutstan.plan import Output, Stage
from cutstan.settings import ENGINES
from cutstan.syntax.ast import Program
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.slicing import slice_statements
from cutstan.syntax.traversal import collect_names

if TYPE_CHECKING:
    from cutstan.engines.cmdstan.backend import CmdStan

_MIN_STAGES_FOR_THREADS = 16


class Engines:
    """Makes the targets of one run. `auto` is stanli, and CmdStan for the stages that stanli is not verified to run.

    The choice depends on the stage alone, so every worker makes the same one.
    """

    def __init__(
        self,
        engine: str = "auto",
        threads: int | None = None,
        progress: Progress | None = None,
        to_sample: bool = False,
    ) -> None:
        """On stanli, only targets that are `to_sample` are optimized. Their user must call `confirm` on the models."""
        if engine not in ENGINES:
            raise CutstanError(f"There is no engine {engine!r}.", hint=suggest_name(str(engine), ENGINES))
        self.engine, self._threads, self._progress = engine, threads, progress
        self._optimizes = to_sample
        self.used: dict[str, str] = {}  # stage -> "stanli" or "cmdstan"
        self._prepared: WeakKeyDictionary[Stage, _native.Target] = WeakKeyDictionary()
        self._cmdstan: CmdStan | None = None

    def prepare(self, stages: Iterable[Stage]) -> None:
        """Tries each distinct program on stanli, and compiles concurrently all that need CmdStan."""
        call_interruptibly(lambda: self._prepare(stages))

    def _prepare(self, stages: Iterable[Stage]) -> None:
        to_compile = []
        for stage in _select_distinct_programs(stages):
            if target := self._try_stanli(stage):
                self._prepared[stage] = target
                continue
            to_compile.append(stage)
            if self.engine == "cmdstan" and stage.inputs and parse_cached(stage.program).parameters:
                to_compile.append(_make_sizes_stage(stage))
        if to_compile:
            self._get_cmdstan().compile_stages(to_compile)

    def target(self, stage: Stage) -> _native.Target:
        target = self._prepared.pop(stage, None) or call_interruptibly(lambda: self._try_stanli(stage))
        self.used[stage.name] = "stanli" if target else "cmdstan"
        return target or call_interruptibly(lambda: self._get_cmdstan().make_target(stage, self._get_dimension))

    def iterate_targets(self, stages: Sequence[Stage]) -> Iterator[_native.Target]:
        """The target of each stage in turn. With many stages, stanli constructs a few ahead on other threads."""

        def try_stanli(stage: Stage) -> _native.Target | None:
            """Whatever needs more than stanli is left to the caller's thread."""
            if self.engine != "cmdstan" and stage not in self._prepared:
                with suppress(_native.UnsupportedProgramError):
                    return Engines("stanli").target(stage)
            return None

        threads = (self._threads or 1) if len(stages) >= _MIN_STAGES_FOR_THREADS else 1
        for stage, target in zip(stages, map_in_threads(try_stanli, stages, threads), strict=True):
            if target:
                self._prepared[stage] = target
            yield self.target(stage)

    def unconstrain(
        self, stage: Stage, values: Mapping[str, Any], inputs: NDArray[np.float64] | None = None
    ) -> NDArray[np.float64]:
        """The unconstrained point with these values of the parameters, and NaN for those that `values` leaves out."""
        program, sizes = parse_cached(stage.program), self._get_parameter_sizes(stage)
        q = np.full(sum(sizes.values()), np.nan)
        given = tuple(parameter for parameter in program.parameters if parameter.name in values)
        if not given:
            return q
        for parameter in given:
            if missing := sorted(collect_names(parameter) & sizes.keys() - values.keys()):
                raise CutstanError(
                    f"{format_title(stage)}, the constraints of {parameter.name} read {missing[0]}, which has no "
                    "initial value.",
                    hint=f"Give an initial value for {missing[0]} too.",
                )
        statements = slice_statements(program.transformed_data, collect_names(given))
        transforms = prune_program(Program(program.functions, program.data, statements, given))
        target = self._make_helper_target(_replace_program(stage, transforms, inputs))
        assert isinstance(target, _native.PerDrawTarget)
        is_given = np.repeat([name in values for name in sizes], list(sizes.values()))
        q[is_given] = target.unconstrain(make_native_arrays(get_declared_types(given), values))
        return q

    def versions(self) -> dict[str, str]:
        """Of stanli, whose stanc checks every program, and of CmdStan if it was needed."""
        from importlib.metadata import version

        return {"stanli": version("stanli")} | ({"cmdstan": self._cmdstan.version} if self._cmdstan else {})

    def _make_helper_target(self, stage: Stage) -> _native.Target:
        return self._try_stanli(stage, False) or self._get_cmdstan().make_target(stage, self._get_dimension)

    def _try_stanli(self, stage: Stage, may_optimize: bool = True) -> _native.Target | None:
        """None if the stage is to run on CmdStan."""
        raise_if_cancelled()
        if self.engine == "cmdstan":
            return None
        try:
            return stanli_backend.make_target(stage, self._get_dimension, self._optimizes and may_optimize)
        except _native.UnsupportedProgramError as error:
            if self.engine == "stanli":
                raise _native.UnsupportedProgramError(error.cause, error.location, "Use the engine cmdstan.") from None
            self._get_cmdstan(reason=error)
            return None

    def _get_cmdstan(self, reason: CutstanError | None = None) -> "CmdStan":
        from cutstan.engines.cmdstan.backend import CmdStan
        from cutstan.engines.cmdstan.toolchain import Toolchain

        if self._cmdstan is None:
            report_progress = None if self._progress is None else self._progress.update
            self._cmdstan = CmdStan(self._threads, Toolchain(reason), report_progress)
        return self._cmdstan

    def _get_dimension(self, stage: Stage) -> int:
        return sum(self._get_parameter_sizes(stage).values())

    def _get_parameter_sizes(self, stage: Stage) -> dict[str, int]:
        names = [parameter.name for parameter in parse_cached(stage.program).parameters]
        if not names:
            return {}
        model = self._make_helper_target(_make_sizes_stage(stage)).borrow()
        sizes = model.write([], 0)
        if sizes is None:
            raise CutstanError(f"{format_title(stage)}, Stan cannot find the parameters' sizes: {model.failure()}")
        return dict(zip(names, map(int, sizes), strict=True))


def _select_distinct_programs(stages: Iterable[Stage]) -> list[Stage]:
    """The first stage with each program."""
    by_program: dict[str, Stage] = {}
    for stage in stages:
        if stage.kind != "supplied":
            by_program.setdefault(stage.program, stage)
    return list(by_program.values())


def _make_sizes_stage(stage: Stage) -> Stage:
    program = parse_cached(stage.program)
    indices = np.arange(len(program.parameters))
    outputs = (Output(SIZES_VARIABLE, indices, indices),)
    return replace(_replace_program(stage, make_sizes_program(program)), outputs=outputs)


def _replace_program(stage: Stage, program: Program, inputs: NDArray[np.float64] | None = None) -> Stage:
    """A stage that runs `program`, a part of this stage's, on the same data with these inputs."""
    text, lines = format_stan_program(program)
    origins = {line: stage.origins[old.line] for line, old in lines.items() if old.line in stage.origins}
    return replace(stage, program=text, data=bind_inputs(stage, inputs), inputs=(), outputs=(), origins=origins)
