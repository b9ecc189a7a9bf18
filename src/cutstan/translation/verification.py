"""Verifies a partition numerically, so that a bug in the translator raises an error instead of biasing the draws."""

from collections.abc import Collection, Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from cutstan.analysis.attribution.observations import format_elements
from cutstan.codegen.verification_programs import VerificationDensity, VerificationPrograms
from cutstan.engines import Engines
from cutstan.errors import CutstanError
from cutstan.syntax.ast import Call
from cutstan.syntax.builtin_tables import SOLVERS
from cutstan.syntax.traversal import walk

_POINT_COUNT = 4
_EXTRA_POINT_COUNT = 24  # evaluated only if a dependence has a zero gradient at the first points
_MAX_POINT_ATTEMPTS = 200
_ROUNDING_TOLERANCE = 1e-10
# A solver's steps depend on all its states, so a module's solution differs from the joint one within its tolerance.
_SOLVER_TOLERANCE = 1e-4
_RADII = (0.5, 1.0, 0.1, 2.0, 0.01)


class Verifier:
    def __init__(
        self, programs: VerificationPrograms, engines: Engines, imputed: Any, assigned_parameters: Collection[str]
    ) -> None:
        """`imputed` is one draw of the imputed data. The cut assigns `assigned_parameters` to modules explicitly."""
        self.programs, self.engines, self.imputed, self.assigned_parameters = (
            programs,
            engines,
            imputed,
            assigned_parameters,
        )
        self.joint_density, self.point_stage = programs.build_joint_density(), programs.build_point_stage()
        self.module_densities = programs.build_module_densities()
        engines.prepare(
            [self.point_stage, self.joint_density.stage, *(module.stage for module in self.module_densities)]
        )
        self.joint_model = engines.target(self.joint_density.stage).borrow()
        self.has_solver = any(type(node) is Call and node.name in SOLVERS for node in walk(programs.trace.program))

    def generate_random_points(self) -> Iterator[Any]:
        """Yields points at which the joint density is finite. The sequence is deterministic."""
        target = self.engines.target(self.point_stage)
        model = target.borrow()
        point = np.concatenate([np.zeros(len(self.programs.trace.parameter_nodes)), np.asarray(self.imputed, float)])
        if not model.bind(point[self.point_stage.input_columns]):
            return
        irrational_steps = np.sqrt(np.arange(2, target.dimension + 2) * np.pi)
        for attempt in range(1, _MAX_POINT_ATTEMPTS + 1):
            coordinates = _RADII[attempt % len(_RADII)] * (2 * (attempt * irrational_steps * 97 % 1) - 1)
            if (values := model.write(coordinates, 0)) is not None:
                point[self.point_stage.output_columns] = values
                if np.isfinite(_evaluate_density(self.joint_model, self.joint_density, point)[0]):
                    yield point.copy()

    def verify(self, candidates: Iterator[Any], is_final_attempt: bool) -> bool:
        """Checks that the modules' log densities sum to the joint one, up to a constant. Returns False if inconclusive.

        Also checks that no dependence which determines a parameter's module is spurious. Far from the posterior a
        solver's error can dominate. An incorrect partition disagrees at every point, so with a solver a subset of the
        points must agree.
        """
        points = list(islice(candidates, _POINT_COUNT * (4 if self.has_solver else 1)))
        if len(points) < 2:
            return False
        terms = [[-_evaluate_density(self.joint_model, self.joint_density, point)[0] for point in points]]
        if not np.isfinite(terms[0]).any():
            raise CutstanError(
                f"The joint program rejects the draws of its modules: {self.joint_model.failure()}",
                hint="Check the data and that statement.",
            )
        unconfirmed_dependencies = []
        targets = self.engines.iterate_targets([module.stage for module in self.module_densities])
        for module, target in zip(self.module_densities, targets, strict=True):
            model = target.borrow()
            terms.append([_evaluate_density(model, module, point)[0] for point in points])
            if not self.has_solver and not np.isfinite(terms[-1]).all():
                raise _create_partition_error(
                    f"{module.stage.name} has a non-finite log density where the joint one is finite: {model.failure()}"
                )
            if len(
                zero_gradient_coordinates := self._find_zero_gradient_coordinates(
                    model, module, module.shared_coordinates, points
                )
            ):
                unconfirmed_dependencies.append((model, module, zero_gradient_coordinates))
        values = np.array(terms)[:, np.isfinite(terms).all(axis=0)]
        residuals = values.sum(axis=0)
        tolerances = (_SOLVER_TOLERANCE if self.has_solver else _ROUNDING_TOLERANCE) * (1 + np.abs(values).sum(axis=0))
        agreement_counts = (np.abs(residuals - residuals[:, None]) <= tolerances + tolerances[:, None]).sum(axis=1)
        # The reference point has the smallest tolerance: one with a huge log density would agree with any other.
        if not len(residuals) or agreement_counts[tolerances.argmin()] < min(_POINT_COUNT, len(points)):
            if self.has_solver and not is_final_attempt:
                return False
            difference = np.ptp(residuals) if len(residuals) else np.inf
            raise _create_partition_error(f"the modules' log densities differ from the joint one by {difference:.3g}")
        extra_points = list(islice(candidates, _EXTRA_POINT_COUNT)) if unconfirmed_dependencies else []
        for model, module, zero_gradient_coordinates in unconfirmed_dependencies:
            zero_gradient_coordinates = self._find_zero_gradient_coordinates(
                model, module, zero_gradient_coordinates, extra_points
            )
            self._reject_spurious_dependence(
                module,
                self._find_ineffective_coordinates(model, module, zero_gradient_coordinates, points + extra_points),
            )
        return True

    def _find_zero_gradient_coordinates(
        self, model: Any, module: VerificationDensity, coordinates: Any, points: list[Any]
    ) -> Any:
        """Returns the `coordinates` in which the gradient of the module's likelihood is zero at all `points`."""
        for point in points:
            if not len(coordinates):
                break
            gradient_magnitudes = np.abs(
                _evaluate_density(model, module, point, omitted_weight=self.programs.prior_weight)[1][
                    : len(module.columns)
                ]
            )
            coordinates = coordinates[
                gradient_magnitudes[coordinates]
                <= 1e-14 * gradient_magnitudes[np.isfinite(gradient_magnitudes)].max(initial=0)
            ]
        return coordinates

    def _find_ineffective_coordinates(
        self, model: Any, module: VerificationDensity, coordinates: Any, points: list[Any]
    ) -> Any:
        """Drops the leading `coordinates` for which a large step changes the likelihood, as it does for a threshold.

        The first coordinate returned, if any, has no effect. The later ones are not tested.
        """
        tolerance = _SOLVER_TOLERANCE if self.has_solver else 1e-8

        def affects_likelihood(column: int) -> bool:
            for point, other_point in pairwise(points):
                old_log_density, perturbed_point = (
                    _evaluate_density(model, module, point, self.programs.prior_weight)[0],
                    point.copy(),
                )
                for value in (other_point[column], 10 * point[column], 100 * point[column]):
                    perturbed_point[column] = value
                    new_log_density = _evaluate_density(model, module, perturbed_point, self.programs.prior_weight)[0]
                    if np.isfinite(new_log_density) and abs(new_log_density - old_log_density) > tolerance * (
                        1 + abs(old_log_density)
                    ):
                        return True
            return False

        first_index = next(
            (
                index
                for index, coordinate in enumerate(coordinates)
                if not affects_likelihood(module.columns[coordinate])
            ),
            None,
        )
        return coordinates[:0] if first_index is None else coordinates[first_index:]

    def check_support_boundaries(self, draws: Any, stages: Collection[str]) -> None:
        """Raises if one of `stages` rejects a point that the joint program accepts.

        A stage that computes unused elements from placeholder values can have a spurious support boundary. Its `draws`
        never cross that boundary, so the probe points extrapolate from them.
        """
        trace, draw_count = self.programs.trace, len(draws)
        lower_limits, upper_limits = draws.min(axis=0), draws.max(axis=0)
        for parameter in trace.parameters.values():
            declared_type, columns = parameter.declaration.type, parameter.nodes - self.programs.first_parameter_node
            for limits, bound, default_limit in (
                (lower_limits, declared_type.lower, -np.inf),
                (upper_limits, declared_type.upper, np.inf),
            ):
                if (
                    limit := trace.evaluate(bound) if bound else default_limit
                ) is not None and not parameter.is_structured:
                    limits[columns] = limit
        probes = draws + 1.5 * (np.roll(draws, 1, axis=0) - np.roll(draws, draw_count // 2, axis=0))
        probes = np.where((lower_limits < probes) & (probes < upper_limits), probes, draws)
        for module in (module for module in self.module_densities if module.stage.name in stages):
            model = self.engines.target(module.stage).borrow()
            for draw, probe in zip(draws, probes, strict=True):
                point = draw.copy()
                point[module.columns] = probe[module.columns]
                if not _is_finite(_evaluate_density(model, module, point)) and _is_finite(
                    _evaluate_density(self.joint_model, self.joint_density, point)
                ):
                    raise CutstanError(
                        f"Module {module.stage.name} shares a computation with another module, whose part of it fails "
                        "for values that this one needs. Its draws would be truncated.",
                        hint="Compute each module's values in statements or functions of their own.",
                    )

    def _reject_spurious_dependence(self, module: VerificationDensity, coordinates: Any) -> None:
        """Raises if one of `coordinates` belongs to a parameter that the cut does not assign explicitly."""
        dependence = self.programs.writer.dependence
        nodes = np.sort(module.columns[coordinates] + self.programs.first_parameter_node)
        for parameter in self.programs.trace.parameters.values():
            parameter_nodes = nodes[(nodes >= parameter.first_node) & (nodes < parameter.first_node + parameter.size)]
            if len(parameter_nodes) and parameter.name not in self.assigned_parameters:
                earlier_module, later_module = (
                    module.stage.name,
                    dependence.ownership.steps[dependence.last_step[parameter_nodes[0]]].name,
                )
                raise CutstanError(
                    f"Module {earlier_module} reads {format_elements(parameter, parameter_nodes)}, but its likelihood "
                    "does not change with it at any point tried. If it does not really depend on it, "
                    f"{later_module} should infer it.",
                    parameter.declaration.location,
                    f"Say which module does: add [parameter.{parameter.name}] to the cut, with "
                    f'inferred_in = ["{later_module}"] or ["{earlier_module}"].',
                )


def _evaluate_density(
    model: Any, density: VerificationDensity, point: Any, omitted_weight: str = ""
) -> tuple[float, Any]:
    """Returns the log density and its gradient at `point`. `omitted_weight` is set to 0, and all others to 1."""
    coordinates = np.concatenate(
        [point[density.columns], [float(name != omitted_weight) for name in density.weight_names]]
    )
    if not model.bind(point[density.stage.input_columns]):
        return -np.inf, np.full(len(coordinates), np.nan)
    return model.log_density(coordinates)  # type: ignore[no-any-return]


def _is_finite(result: tuple[float, Any]) -> bool:
    return bool(np.isfinite(result[0]) and np.isfinite(result[1]).all())


def _create_partition_error(cause: str) -> CutstanError:
    return CutstanError(
        f"The program was not partitioned correctly, so nothing is sampled: {cause}.",
        hint="This is a bug in cutstan; please report it with the program. Giving each module's terms statements "
        "and variables of their own may avoid it.",
    )
