"""The Python interface: a joint Stan program and a cut."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cutstan._util.files import PathLike, get_absolute_paths
from cutstan._util.nesting import check_nesting_depth
from cutstan._util.progress import Progress, open_progress_bars
from cutstan.analysis.attribution.modelled_data import find_modelled_data
from cutstan.codegen.planner import IMPUTED_STAGE_NAME
from cutstan.cut import Cut, Module, read_cut
from cutstan.engines import Engines
from cutstan.errors import CutstanError, Location, create_missing_extra_error, suggest_name
from cutstan.execution.hashing import ContentHasher
from cutstan.fit.fit import CutFit
from cutstan.inference.run import compute_stage_keys, run_plan
from cutstan.io.data import DataSource, read_data
from cutstan.metadata import ModelMetadata
from cutstan.settings import Options, Settings
from cutstan.syntax.includes import DiskIncludeResolver, IncludeResolver, read_program
from cutstan.translation.joint_program import JointProgram
from cutstan.translation.metadata_builder import build_metadata
from cutstan.translation.translation import Translation

if TYPE_CHECKING:
    from pathlib import Path

    from cutstan.execution.protocols import Executor, TaskStore
    from cutstan.execution.results import RunResult
    from cutstan.io.draws import ExternalDraws
    from cutstan.plan import Plan

__all__ = ["CutModel", "create_starter_cut"]
CutSource = Cut | PathLike | Mapping[str, Any]
_RUN_SETTING_NAMES = ("draws", "chains", "seed", "threads", "engine", "child_draws")


class CutModel:
    """An unchanged joint Stan program, from `stan_file` or `stan_code`, and a cut: a TOML file or Python values.

    `#include` searches `include_paths` and the including file's directory, unless `includes` resolves names itself.
    """

    def __init__(
        self,
        stan_file: PathLike | None = None,
        cut: CutSource | None = None,
        *,
        stan_code: str | None = None,
        name: str = "model.stan",
        include_paths: Iterable[PathLike] | PathLike = (),
        includes: IncludeResolver | None = None,
    ) -> None:
        if (stan_file is None) == (stan_code is None):
            raise CutstanError("Give either stan_file or stan_code.")
        if cut is None:
            raise CutstanError(
                "A cut is needed.", hint='List the data, most trusted first: cut={"a": ["y"], "b": ["z"]}.'
            )
        text = stan_code if stan_file is None else read_program(stan_file)
        paths = [include_paths] if isinstance(include_paths, str | os.PathLike) else include_paths
        self._source = _ProgramSource(text or "", name if stan_file is None else os.fspath(stan_file))
        self.joint_program = self._source.parse(includes or DiskIncludeResolver(paths))
        self.name, self.cut = self.joint_program.name, read_cut(cut)
        included_files = (file for file, _ in self._source.included_files.values())
        self.input_paths = get_absolute_paths([stan_file, *included_files, self.cut.file or None])

    def __copy__(self) -> CutModel:
        model_copy = object.__new__(type(self))
        vars(model_copy).update(vars(self))
        return model_copy

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the program's text, without its syntax tree or the cache of analyses."""
        return {name: value for name, value in vars(self).items() if name != "joint_program"}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self.joint_program = self._source.parse(DiskIncludeResolver())

    def with_cut(self, cut: CutSource) -> CutModel:
        """Returns a model of the same program with another `cut`. Both share the cache of analyses."""
        model_copy = self.__copy__()
        model_copy.cut = read_cut(cut)
        model_copy.input_paths = (*self.input_paths, *get_absolute_paths([model_copy.cut.file or None]))
        return model_copy

    def plan(
        self,
        data: DataSource = None,
        *,
        seed: int = 1,
        engine: str = "auto",
        held_out: Mapping[str, Sequence[int]] | None = None,
    ) -> Translation:
        """Returns the modules, their order and the factorisation.

        `engine` evaluates transformed data, and `seed` matters only to an `_rng` there. `held_out` leaves
        observations, counted from 0 among a module's, out of its likelihood.
        """
        is_complete = data is not None or not self.joint_program.program.data
        engine = Settings(engine=engine).engine  # validates the name
        analysis = self.joint_program.analyse(self.cut, read_data(data), (), is_complete, seed, engine)
        return Translation(self.joint_program, self.cut, analysis, held_out=held_out)

    def translate(self, output_dir: PathLike, data: DataSource = None, *, engine: str = "auto") -> list[Path]:
        """Writes a standalone Stan program per module, its data and a manifest, and returns their paths.

        `engine` evaluates transformed data and verifies the partition.
        """
        from cutstan.translation.standalone import StandaloneFiles

        translation = self.plan(data, engine=engine)
        files = StandaloneFiles(translation, output_dir)
        files.check_paths([*self.input_paths, *get_absolute_paths([data])])
        if translation.has_data:
            translation.verify(Engines(engine))
        return files.write()

    def build_settings(self, modules: Mapping[str, Any] | None = None, **options: Any) -> Settings:
        """Returns the settings that `sample` would use. Precedence: `modules`, the cut's options, then `options`."""
        check_nesting_depth([modules, options], "A sampler option")
        run_settings = {name: options.pop(name) for name in _RUN_SETTING_NAMES if name in options}
        options_by_module = {module.name: dict(module.sampler) for module in self.cut.modules if module.sampler}
        for name, overrides in Settings.from_json({"modules": modules}).modules.items():
            options_by_module[name] = options_by_module.get(name, {}) | overrides.to_json()
        return Settings.from_json(run_settings | {"defaults": Options.from_json(options), "modules": options_by_module})

    def sample(
        self,
        data: DataSource = None,
        *,
        draws: int | None = None,
        chains: int | None = None,
        seed: int | None = None,
        threads: int | None = None,
        engine: str = "auto",
        child_draws: int = 1,
        modules: Mapping[str, Any] | None = None,
        upstream: Mapping[str, Any] | None = None,
        output_dir: PathLike | None = None,
        scheduler: str | None = None,
        client: Any = None,
        show_progress: bool | Progress | None = None,
        **options: Any,
    ) -> CutFit:
        """Samples the cut posterior: 4,000 `draws` in all, over 4 `chains`, unless `upstream` has other numbers.

        `options` apply to every module and `modules` to the ones named: `iter_warmup`, `adapt_delta`, `max_treedepth`,
        `metric`, `inits`, `inner_length`, `thin`. `upstream` maps a module, or an imputed data variable, to external
        draws. `output_dir` stores the run, and resumes it. `scheduler` or `client` runs it on Dask.
        """
        run_directory = None
        if output_dir is not None:
            from cutstan.storage import layout
            from cutstan.storage.output_guard import check_run_directory

            check_run_directory(run_directory := layout.resolve_run_directory(output_dir))
            seed = layout.read_stored_seed(run_directory) if seed is None else seed
        arguments = {"seed": seed, "threads": threads, "engine": engine, "child_draws": child_draws} | options
        settings, converted_data = (
            self.build_settings(modules, draws=draws, chains=chains, **arguments),
            read_data(data),
        )
        external_draws: dict[str, ExternalDraws] = {}
        if upstream:
            from cutstan.io.draws import align_draws, read_draws

            sources = {name: read_draws(source) for name, source in upstream.items()}
            external_draws = align_draws(sources, draws and draws // child_draws, chains)
            first_source = next(iter(external_draws.values()))
            arguments["seed"] = settings.seed
            settings = self.build_settings(
                modules, draws=first_source.draw_count * child_draws, chains=first_source.chain_count, **arguments
            )
        translation, stage_draws = self._translate(converted_data, external_draws, settings)
        del converted_data  # a cached analysis holds its own copy of the data
        upstream_files = (table.origin for source in external_draws.values() for table in source.tables)
        input_paths = (*self.input_paths, *get_absolute_paths([data, *upstream_files]))
        with open_progress_bars(show_progress) as progress:
            engines, plan = Engines(settings.engine, settings.thread_count, progress), translation.plan
            translation.verify(engines, stage_draws[IMPUTED_STAGE_NAME][0] if IMPUTED_STAGE_NAME in stage_draws else ())
            executor = None if scheduler is None and client is None else _create_dask_executor(scheduler, client)

            def run_and_verify(
                task_store: TaskStore | None = None, stage_keys: Mapping[str, str] | None = None
            ) -> RunResult:
                run = run_plan(
                    plan,
                    settings,
                    external_draws=stage_draws,
                    progress=progress,
                    store=task_store,
                    executor=executor,
                    stage_keys=stage_keys,
                )
                translation.verify_draws(lambda count: run.table.read(None, 0, min(settings.draws, count)), engines)
                return run

            metadata = build_metadata(translation, input_paths)
            if run_directory is None:
                run = run_and_verify()
            else:
                run = _run_stored(run_directory, plan, metadata, settings, stage_draws, run_and_verify)
        fit = CutFit(run, metadata)
        fit.warn_if_failed()
        return fit

    def _translate(
        self, data: Mapping[str, Any], external_draws: Mapping[str, ExternalDraws], settings: Settings
    ) -> tuple[Translation, Any]:
        """Returns the translation, and the draws of each stage that `external_draws` replace."""
        data_names = [declaration.name for declaration in self.joint_program.program.data]
        module_names = [module.name for module in self.cut.modules]
        module_draws = {
            name: draws for name, draws in external_draws.items() if name in module_names or name not in data_names
        }
        imputed_draws = {name: draws for name, draws in external_draws.items() if name not in module_draws}
        for name in module_draws:
            if name.partition("[")[0] not in (*module_names, "prior") and name not in module_names:
                raise CutstanError(
                    f"{name} is neither a module nor a data variable.",
                    hint=suggest_name(name, module_names + data_names),
                )
        analysis = self.joint_program.analyse(
            self.cut, data, tuple(imputed_draws), not module_draws, settings.seed, settings.engine
        )
        translation = Translation(
            self.joint_program, self.cut, analysis, {name: draws.variables for name, draws in module_draws.items()}
        )
        if not external_draws:
            return translation, {}
        from cutstan.translation.external_draws import bind_external_draws

        return translation, bind_external_draws(translation, module_draws, imputed_draws)


class _ProgramSource:
    """A program's text and a cache of its included files, so that it can be reparsed without the disk."""

    def __init__(self, text: str, file: str) -> None:
        self._text, self._file = text, file
        self.included_files: dict[tuple[str, ...], tuple[str, str]] = {}  # by the arguments of `IncludeResolver`

    def parse(self, includes: IncludeResolver) -> JointProgram:
        def read_include(name: str, including_files: Sequence[str]) -> tuple[str, str]:
            if (key := (name, *including_files)) not in self.included_files:
                self.included_files[key] = includes(name, including_files)
            return self.included_files[key]

        return JointProgram(self._text, self._file, read_include)


def _run_stored(
    directory: Path,
    plan: Plan,
    metadata: ModelMetadata,
    settings: Settings,
    stage_draws: Mapping[str, Any],
    run_and_verify: Callable[[TaskStore, Mapping[str, str]], RunResult],
) -> RunResult:
    """Runs the plan in a run directory. If `run_and_verify` raises, the run is not marked as finished."""
    from cutstan.storage.inputs import RunInputs
    from cutstan.storage.writer import open_run

    hasher = ContentHasher()
    stage_keys = compute_stage_keys(plan, settings, stage_draws, hasher)
    inputs = RunInputs.from_plan(plan, metadata, settings, stage_keys, hasher)
    del hasher  # it references every array that it has hashed
    with open_run(directory, plan, metadata, inputs) as writer:
        run = run_and_verify(writer.task_store, stage_keys)
        writer.write_result(run)
    return run


def _create_dask_executor(scheduler: str | None, client: Any) -> Executor:
    try:
        from cutstan.execution.dask import DaskExecutor
    except ModuleNotFoundError as error:
        raise create_missing_extra_error("dask", "Running on Dask", error) from None
    return DaskExecutor(scheduler, client)


def create_starter_cut(stan_file: PathLike, include_paths: Collection[PathLike] = ()) -> str:
    """Returns the text of a cut file with one module per modelled data variable."""
    source = _ProgramSource(read_program(stan_file), os.fspath(stan_file))
    variable_names = find_modelled_data(source.parse(DiskIncludeResolver(include_paths)).program)
    if not variable_names:
        raise CutstanError(
            "No data have a density of their own here.", Location(os.fspath(stan_file)), "Write the cut by hand."
        )
    heading = (
        "# One module for each observed variable. Put the most trusted first, and merge those that belong together.\n\n"
    )
    return heading + Cut(tuple(Module(name, (name,)) for name in variable_names)).to_toml()
