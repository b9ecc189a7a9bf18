"""Runs and caches measurements, and validates their draws against a reference."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
from problem import BENCHMARK_DIRECTORY, CASES, Data

sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent / "tests"))
from support.reference import QUANTILES, estimate_ess, find_mismatches

TIMEOUT_SECONDS = 600  # seconds, for one job


@dataclass(frozen=True)
class Result:
    tool: str
    metrics: Data = field(default_factory=dict)
    table: pd.DataFrame | None = None  # None if the tool did not run
    failures: tuple[str, ...] = ()
    is_checked: bool = False
    effective_draws: float = 0.0
    scaled_from: int | None = None

    @property
    def is_valid(self) -> bool:
        return self.table is not None and not self.failures

    @property
    def rate(self) -> float:
        """Effective draws per second, for the whole job."""
        return self.effective_draws / self.metrics["seconds"]

    @property
    def rate_after_setup(self) -> float:
        return self.effective_draws / (self.metrics["seconds"] - self.metrics.get("setup", 0.0))


class BenchmarkRunner:
    def __init__(self, temp_directory: Path, threads: int, seed: int) -> None:
        self._temp_directory, self.threads, self._seed = temp_directory, threads, seed
        self._results: dict[tuple, Result] = {}

    def measure(self, tool: str, case: str, draws: int, threads: int | None = None, size: int | None = None) -> Result:
        key = (tool, case, draws, threads or self.threads, size or CASES[case].size)
        if key not in self._results:
            self._results[key] = self._run(*key)
        return self._results[key]

    def measure_tools(self, case: str, draws: int, tools: dict[str, int | None]) -> list[Result]:
        """Returns each tool's validated result. A tool with a draw limit in `tools` is extrapolated to `draws`."""
        results = [self.measure(tool, case, min(draw_limit or draws, draws)) for tool, draw_limit in tools.items()]
        return [
            _extrapolate_result(_validate_result(result, results, CASES[case].read_reference()), draws)
            for result in results
        ]

    def _run(self, tool: str, case: str, draws: int, threads: int, size: int) -> Result:
        data_file = self._temp_directory / f"{case}-{size}.json"
        if not data_file.exists():
            data_file.write_text(CASES[case].build_data_json(size), encoding="utf-8")
        with tempfile.TemporaryDirectory(dir=self._temp_directory) as directory:
            arguments = map(
                str, (BENCHMARK_DIRECTORY / "measure.py", tool, case, data_file, draws, threads, self._seed, directory)
            )
            environment = os.environ | {"CUTSTAN_CACHE": str(Path(directory, "cache"))}
            try:
                process = subprocess.run(
                    [sys.executable, *arguments],
                    env=environment,
                    capture_output=True,
                    text=True,
                    timeout=TIMEOUT_SECONDS,
                )
            except subprocess.TimeoutExpired:
                return Result(tool, failures=(f"did not end in {TIMEOUT_SECONDS} s",))
            if process.returncode != 0:
                last_line = (process.stderr.strip().splitlines() or [f"status {process.returncode}"])[-1]
                return Result(tool, failures=(f"did not run: {last_line}",))
            metrics = json.loads(Path(directory, "metrics.json").read_text(encoding="utf-8"))
            return Result(
                tool, metrics, pd.read_parquet(Path(directory, "draws.parquet")), tuple(metrics.get("failures", ()))
            )


def _build_reference(table: pd.DataFrame, columns: list[str]) -> Data:
    def summarize_column(values: pd.Series) -> Data:
        return {"mean": values.mean(), "sd": values.std()} | {key: values.quantile(p) for key, p in QUANTILES.items()}

    return {
        "effective_draws": _compute_min_ess(table, columns),
        "parameters": {name: summarize_column(table[name]) for name in columns},
    }


def _compute_min_ess(table: pd.DataFrame, columns: list[str]) -> float:
    return min(estimate_ess(table[name].to_numpy(dtype=float)) for name in columns)


def _validate_result(result: Result, row: list[Result], reference: Data | None) -> Result:
    """Checks `result` against `reference` or, if that is None, against the other tools, one of which must agree."""
    if result.table is None:
        return result
    completed_results = [other for other in row if other.table is not None]
    if reference:
        columns, references = list(reference["parameters"]), [reference]
    else:
        columns = [name for name in result.table if all(name in other.table for other in completed_results)]
        other_results = [other for other in completed_results if other.tool.split("_")[0] != result.tool.split("_")[0]]
        references = [_build_reference(other.table, columns) for other in other_results]
    failures = min((find_mismatches(result.table, other) for other in references), key=len, default=[])
    min_ess = _compute_min_ess(result.table, [name for name in columns if name in result.table])
    return replace(result, failures=(*result.failures, *failures), is_checked=bool(references), effective_draws=min_ess)


def _extrapolate_result(result: Result, draws: int) -> Result:
    """Extrapolates in the peer's favour: only the child time grows, and all draws count as effective."""
    if result.table is None or len(result.table) == draws:
        return result
    seconds = result.metrics["seconds"] + result.metrics["children"] * (draws / len(result.table) - 1)
    metrics = result.metrics | {"seconds": seconds}
    return replace(result, metrics=metrics, effective_draws=draws, scaled_from=len(result.table))
