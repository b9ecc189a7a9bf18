"""Runs one tool once, in a process of its own, and writes its metrics and draws to a directory. run.py calls this.

    measure.py TOOL CASE DATA_FILE DRAWS THREADS SEED DIRECTORY

The clock runs from the import of the tool to its draws as arrays, with NumPy and pandas already loaded.
"""

import importlib
import json
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import ours
import pandas as pd
import peak
from problem import CASES, Data, Draws, Job

MAX_CHECKED_ELEMENTS = 5  # of each variable, where there is no reference to say which


def select_checked_columns(draws: Draws, reference: Data | None) -> pd.DataFrame:
    """Returns the columns to validate, labelled as in CmdStanPy."""
    columns = {}
    for name, values in draws.items():
        for index in list(np.ndindex(values.shape[1:]))[: None if reference else MAX_CHECKED_ELEMENTS]:
            label = f"{name}[{','.join(str(i + 1) for i in index)}]" if index else name
            columns[label] = values[(slice(None), *index)]
    return pd.DataFrame(columns)


def measure_tool(tool: str, job: Job, directory: Path) -> tuple[pd.DataFrame, Data]:
    if tool == "cutstan_command":
        return ours.run_command_line(job, directory)
    start = perf_counter()
    if tool.startswith("cutstan"):
        import_seconds, output = 0.0, ours.run_python_api(job, "cmdstan" if tool == "cutstan_cmdstan" else "auto")
    else:
        peer = importlib.import_module(f"peers.{tool}")
        import_seconds, output = perf_counter() - start, peer.run(job)
    metrics = {
        "seconds": perf_counter() - start,
        "setup": import_seconds + output.setup,
        "children": output.child_seconds,
    }
    metrics["megabytes"] = peak.get_peak_megabytes()
    return select_checked_columns(output.draws, job.case.read_reference()), metrics | output.get_extra_metrics()


def main(tool: str, case: str, data_file: str, draws: str, threads: str, seed: str, directory: str) -> None:
    table, metrics = measure_tool(
        tool, Job(CASES[case], Path(data_file), int(draws), int(threads), int(seed)), Path(directory)
    )
    table.to_parquet(Path(directory, "draws.parquet"))
    Path(directory, "metrics.json").write_text(json.dumps(metrics), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
