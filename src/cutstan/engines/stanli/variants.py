"""The equivalent programs that stanli may run for one stage, each admitted only if all its forms are verified."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from cutstan._util.caching import cached_property
from cutstan.engines.form_table import Form
from cutstan.engines.rewrites import (
    get_declared_types,
    has_call,
    parse_cached,
    remove_unread_blocks,
    remove_unused_functions,
    writes_derived,
)
from cutstan.engines.stanc import try_compile
from cutstan.engines.stanli.cost_model import CostModel
from cutstan.engines.stanli.fixed_inputs import lift_inputs
from cutstan.engines.stanli.forms import Context, FormCollector
from cutstan.engines.stanli.linear_predictor import expand_linear_predictors
from cutstan.engines.stanli.v0_24 import VERIFIED_FORMS
from cutstan.engines.stanli.v0_24.workarounds import apply_workarounds
from cutstan.errors import Location
from cutstan.syntax.ast import Declaration, Program, Type
from cutstan.syntax.printer import format_stan_program


@lru_cache(maxsize=4096)
def is_verified(form: Form, context: Context) -> bool:
    return context in (VERIFIED_FORMS.get_value(form) or "")


class Variant:
    """One program for stanli. Its first parameters are `fixed_parameters`."""

    def __init__(self, program: Program, is_derived: bool, fixed_parameters: tuple[Declaration, ...] = ()) -> None:
        self.program = apply_workarounds(program)
        self.writes_derived, self.fixed_parameters = is_derived, fixed_parameters
        self.data: Mapping[str, Type] = get_declared_types(program.data)
        self.draws_randomly = has_call(program.generated_quantities, "_rng")
        collector = FormCollector(self.program)
        self.has_varying_control = collector.has_varying_control
        self.unverified: dict[tuple[Form, Context], Location | None] = {
            use: location for use, location in collector.forms.items() if not is_verified(*use)
        }

    @cached_property
    def mir(self) -> bytes:
        """Empty if stanc reports an error."""
        return try_compile(format_stan_program(self.program)[0]) or b""

    @property
    def is_usable(self) -> bool:
        return not self.unverified and bool(self.mir)


@dataclass(frozen=True)
class FixedInputVariants:
    density: Variant
    prelude: Variant | None
    costs: CostModel


class Variants:
    """Each is built on first use, and shared by all the stages that have this program."""

    def __init__(self, text: str, inputs: frozenset[str], outputs: frozenset[str]) -> None:
        self._program = remove_unused_functions(remove_unread_blocks(parse_cached(text), outputs))
        self._inputs, self._writes_derived = inputs, writes_derived(self._program, outputs)
        self.data = get_declared_types(self._program.data)

    @cached_property
    def direct(self) -> Variant:
        """With its inputs, if any, as data."""
        return Variant(self._program, self._writes_derived)

    @cached_property
    def lifted(self) -> FixedInputVariants | None:
        """With its inputs as fixed parameters."""
        return self._lift_inputs(self._program)

    @cached_property
    def expanded(self) -> FixedInputVariants | None:
        """As `lifted`, with each regression on an upstream prediction written as one linear predictor."""
        program = expand_linear_predictors(self._program, self._inputs)
        return self._lift_inputs(program) if program else None

    def _lift_inputs(self, program: Program) -> FixedInputVariants | None:
        programs = lift_inputs(program, self._inputs) if self._inputs else None
        if programs is None:
            return None
        density = Variant(programs[0].program, self._writes_derived, programs[0].fixed_parameters)
        prelude = Variant(programs[1].program, True, programs[1].fixed_parameters) if programs[1] else None
        if not density.is_usable or (prelude and not prelude.is_usable):
            return None
        return FixedInputVariants(density, prelude, CostModel.from_programs(*programs))


get_variants = lru_cache(maxsize=256)(Variants)
