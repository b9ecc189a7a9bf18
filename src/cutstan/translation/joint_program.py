"""The user's joint program, and a cache of its analyses."""

import os
import pickle
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np

from cutstan.analysis.passes.simplify import simplify_program
from cutstan.analysis.pipeline import partition_program
from cutstan.analysis.tracing.trace import TraceInputs
from cutstan.codegen.planner import ProgramWriter
from cutstan.cut import Cut
from cutstan.engines import Engines, check_program
from cutstan.engines.interruption import call_interruptibly
from cutstan.errors import CutstanError
from cutstan.plan import Output, Stage
from cutstan.syntax.ast import Call, Program
from cutstan.syntax.includes import IncludeResolver, expand_includes
from cutstan.syntax.parser import parse
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.traversal import find_used_functions, walk

_MAX_CACHED_ANALYSES = 8


@dataclass(frozen=True, eq=False)
class Analysis:
    writer: ProgramWriter
    verified_keys: set[Any] = field(default_factory=set)  # each tuple of steps with external draws that was verified


class JointProgram:
    def __init__(self, text: str, file: str, includes: IncludeResolver | None) -> None:
        self.name = os.path.basename(file)
        self.source, origins = expand_includes(text, file, includes)
        try:
            original_program = parse(text, file, includes)
        except CutstanError as error:
            # stanc has better messages, especially for old syntax, but may crash on a program that exceeds a limit.
            if "the limit" not in error.cause:
                check_program(self.source, origins)
            raise
        check_program(self.source, origins)
        self.original_program, self.program = original_program, simplify_program(original_program)
        transformed_data_code = (
            original_program.transformed_data,
            find_used_functions(original_program.transformed_data, original_program.functions),
        )
        self.has_random_transformed_data = any(
            type(node) is Call and node.name.endswith("_rng") for node in walk(transformed_data_code)
        )
        self._analyses: dict[Any, Analysis] = {}

    def analyse(
        self,
        cut: Cut,
        data: Mapping[str, Any],
        imputed_names: Collection[str],
        is_complete: bool,
        seed: int,
        engine: str = "auto",
    ) -> Analysis:
        """Returns a cached analysis. Cuts that differ only in influences or in their decisions' values share one."""
        data_names = [declaration.name for declaration in self.program.data]
        digests = tuple((name, _compute_digest(data[name])) for name in data_names if name in data)
        modules = tuple((module.name, module.observes, module.each) for module in cut.modules)
        seed = seed if self.has_random_transformed_data else 0
        key = modules, cut.prior_only, tuple(cut.decisions), tuple(imputed_names), is_complete, seed, engine, digests
        if (analysis := self._analyses.pop(key, None)) is None:
            dependence = partition_program(
                self.program,
                cut,
                TraceInputs(data, imputed_names, is_complete),
                partial(_evaluate_transformed_data, seed=seed, engine=engine),
            )
            analysis = Analysis(ProgramWriter(dependence, self.program))
        self._analyses = dict([*list(self._analyses.items())[1 - _MAX_CACHED_ANALYSES :], (key, analysis)])
        return analysis


def _compute_digest(value: Any) -> bytes:
    """Hashes integers as reals, so that data have the same digest before and after validation converts them."""
    if type(value) is np.ndarray and value.dtype.kind in "if":
        return blake2b(np.ascontiguousarray(value, float).ravel().data).digest() + repr(value.shape).encode()
    return blake2b(pickle.dumps(value)).digest()


def _evaluate_transformed_data(
    program: Program, data: Mapping[str, Any], sizes: Mapping[str, int], seed: int, engine: str
) -> dict[str, Any]:
    end_offsets = np.cumsum(list(sizes.values()))
    columns = dict(zip(sizes, np.split(np.arange(end_offsets[-1]), end_offsets[:-1]), strict=True))
    outputs = tuple(Output(name, np.arange(len(indices)), indices) for name, indices in columns.items() if len(indices))
    text, origins = format_stan_program(program)
    stage = Stage("transformed data", "transformed data", "generate", text, data, (), outputs, origins)
    model = Engines(engine).target(stage).borrow()
    if (values := call_interruptibly(lambda: model.write(np.empty(0), seed))) is None:
        raise CutstanError(f"The transformed data cannot be computed: {model.failure()}", hint="Check the data.")
    return {name: values[indices] for name, indices in columns.items()}
