"""Times an 11-point influence sweep on HPV, with scores, as a whole command. The goal is under 10 s on two cores."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HPV = Path(__file__).parents[1] / "stan" / "hpv"
GOAL_SECONDS = 10


def measure_sweep(seed, directory):
    """Wall time, CPU time, exit code, and the result."""
    result = Path(directory, f"{seed}.json")
    files = [HPV / "model.stan", "--cut", HPV / "cut.toml", "--data", HPV / "data.json", "--json", result]
    start_time, before = time.perf_counter(), os.times()
    process = subprocess.run(
        [sys.executable, "-m", "cutstan", "sweep", *files, "--seed", str(seed)], capture_output=True
    )
    wall, after = time.perf_counter() - start_time, os.times()
    if process.returncode not in (0, 3):
        sys.exit(process.stderr.decode())
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return wall, cpu, process.returncode, json.loads(result.read_text())


def get_best_influence(result, module, score):
    return max((row for row in result["scores"] if row["module"] == module), key=lambda row: row[score])["influence"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    wall_times = []
    print("seed  wall s  CPU s  exit  best influence by elpd, and by WAIC (prevalence, cancer)")
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(1, parser.parse_args().seeds + 1):
            wall, cpu, exit_code, result = measure_sweep(seed, directory)
            best_influences = [
                tuple(get_best_influence(result, name, score) for name in ("prevalence", "cancer"))
                for score in ("elpd", "waic")
            ]
            print(
                f"{seed:4}  {wall:6.1f}  {cpu:5.1f}  {exit_code:4}  {best_influences[0]}  {best_influences[1]}",
                flush=True,
            )
            wall_times.append(wall)
    median = statistics.median(wall_times)
    print(f"Median {median:.1f} s: the goal of {GOAL_SECONDS} s is {'met' if median < GOAL_SECONDS else 'MISSED'}.")


if __name__ == "__main__":
    main()
