"""Writes a fit's draws as one CSV table, or as one Stan CSV file per chain. Numbers round-trip exactly."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutstan._util.files import PathLike, create_directory, open_output, write_output
from cutstan._util.parallel import map_in_threads
from cutstan.engines import csv_text
from cutstan.errors import CutstanError, Location
from cutstan.execution.results import RunResult
from cutstan.fit.indexing import Names, build_row_index, select_columns, split_chains
from cutstan.metadata import ModelMetadata
from cutstan.storage.output_guard import OutputGuard

FAILURE_COMMENT = "# cutstan: diagnostics FAILED; do not rely on these draws\n"

_VALUES_PER_CHUNK = 100_000
_STAN_VERSION = {"major": 2, "minor": 39, "patch": 0}  # the CmdStan version whose CSV format is written


def write_csv(run: RunResult, metadata: ModelMetadata, path: PathLike) -> None:
    """Writes the table of `draws_pd()` to `path` atomically."""
    OutputGuard(metadata.input_paths).check_file(path)
    with open_output(path) as file:
        file.writelines(iterate_csv_chunks(run, metadata))


def iterate_csv_chunks(run: RunResult, metadata: ModelMetadata, vars: Names = None) -> Iterator[bytes]:
    """Yields `draws_pd()` as CSV in chunks of a few megabytes, after a comment line if the diagnostics failed."""
    labels, columns = select_columns(metadata, vars)
    index = build_row_index(run)
    header = ",".join(f'"{label}"' if "," in label else label for label in (*index, *labels))
    yield f"{FAILURE_COMMENT if run.failures else ''}{header}\n".encode()

    def read_rows(start: int, stop: int) -> list[NDArray[Any]]:
        return [*(values[start:stop] for values in index.values()), *run.table.read(columns, start, stop).T]

    yield from _format_rows(read_rows, range(run.table.shape[0]), len(labels), run.settings.thread_count)


def write_stan_csv(run: RunResult, metadata: ModelMetadata, directory: PathLike) -> list[str]:
    """Writes one file per chain in CmdStan's `fixed_param` format, with `lp__` set to 0.

    Also writes the config file that CmdStanPy 2 requires for each chain. As in CmdStanPy, no file is overwritten.
    """
    labels, columns = select_columns(metadata)
    chain_count = len(run.settings.chain_lengths)
    paths = prepare_stan_csv_paths(metadata.name, directory, chain_count, OutputGuard(metadata.input_paths))
    model_name = paths[0].stem.rpartition("_")[0]

    def read_rows(start: int, stop: int) -> list[NDArray[Any]]:
        return [*np.zeros((2, stop - start)), *run.table.read(columns, start, stop).T]

    header = ",".join(["lp__", "accept_stat__", *map(to_stan_label, labels)])
    for chain, rows in enumerate(split_chains(run, np.arange(run.table.shape[0]))):
        sample_config = {
            "num_samples": len(rows),
            "num_warmup": 0,
            "save_warmup": 0,
            "thin": 1,
            "algorithm": "fixed_param",
        }
        comments = {f"stan_version_{part}": version_number for part, version_number in _STAN_VERSION.items()}
        comments_text = "".join(
            f"# {key} = {value}\n"
            for key, value in {
                **comments,
                "model": model_name,
                "method": "sample",
                **sample_config,
                "id": chain + 1,
            }.items()
        )
        with open_output(paths[chain]) as file:
            file.write(f"{comments_text}{FAILURE_COMMENT if run.failures else ''}{header}\n".encode())
            file.writelines(
                _format_rows(read_rows, range(rows[0], rows[-1] + 1), len(labels), run.settings.thread_count)
            )
            file.write(_format_timing(sum(run.seconds.values()) / chain_count).encode())
        config: dict[str, Any] = {
            f"stan_{part}_version": str(version_number) for part, version_number in _STAN_VERSION.items()
        }
        method = {"value": "sample", "sample": sample_config}
        output = {"file": paths[chain].name, "sig_figs": 17}
        config |= {"model_name": model_name, "id": chain + 1, "method": method, "output": output}
        write_output(_get_config_path(paths[chain]), json.dumps(config).encode())
    return [str(path) for path in paths]


def prepare_stan_csv_paths(program: str, directory: PathLike, chain_count: int, guard: OutputGuard) -> list[Path]:
    """Checks that each chain's files can be written, creates `directory`, and returns the paths of the CSV files."""
    model_name = re.sub(r"\W", "_", Path(program).stem, flags=re.ASCII)
    paths = [Path(directory, f"{model_name}_cut_{chain + 1}.csv") for chain in range(chain_count)]
    for path in filter(Path.exists, paths):
        raise CutstanError("The file exists already.", Location(str(path)), "Choose another directory.")
    guard.check_files([*paths, *map(_get_config_path, paths)])
    create_directory(directory)
    return paths


def _get_config_path(csv_path: Path) -> Path:
    return csv_path.with_name(f"{csv_path.stem}_config.json")


def to_stan_label(label: str) -> str:
    """Converts `label` to its Stan CSV spelling: `Sigma[1,2]` to `Sigma.1.2`, and a tuple's `t.2` to `t:2`."""
    return re.sub(r"[\[,]", ".", re.sub(r"\.(?=\d)", ":", label)).replace("]", "")


def _format_timing(seconds: float) -> str:
    return (
        "# \n#  Elapsed Time: 0 seconds (Warm-up)\n"
        f"#                {seconds:.3f} seconds (Sampling)\n#                {seconds:.3f} seconds (Total)\n# \n"
    )


def _format_rows(
    read_rows: Callable[[int, int], Sequence[NDArray[Any]]], rows: range, column_count: int, thread_count: int
) -> Iterator[bytes]:
    """Formats `rows` as CSV. Formatting can cost more than sampling, so long tables use `thread_count` threads."""
    rows_per_chunk = max(_VALUES_PER_CHUNK // (column_count + 1), 256)
    chunks = (
        np.array(read_rows(start, min(start + rows_per_chunk, rows.stop)), float).T for start in rows[::rows_per_chunk]
    )
    return map_in_threads(csv_text, chunks, thread_count if len(rows) > rows_per_chunk else 1)
