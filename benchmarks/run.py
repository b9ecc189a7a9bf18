"""Runs cutstan beside its peers, and prints the ratios of their effective draws per second.

    python benchmarks/run.py                   everything: about 15 minutes on two cores
    python benchmarks/run.py table scaling     some of the parts: table, shapes, held_out, scaling, threads
    python benchmarks/run.py hpv --tools cutstan stanli      the rows of one case, for some of the tools

Each job runs once, in a new process with an empty cache. It counts only if its draws match the case's known answer
or, for the simulated shapes, another tool's draws. The peers need the extra [benchmarks], and CmdStan.
"""

import argparse
import compileall
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from bench import BenchmarkRunner, Result
from problem import CASES, Data

# Each tool, with the draws that it runs if it is too slow to run them all.
CUTSTAN_TOOLS = {"cutstan": None, "cutstan_command": None}
CMDSTAN_TOOLS = {"cutstan_cmdstan": None}
LOOP_TOOLS = {"cmdstanpy_loop": 200}
NUMPYRO_TOOLS = {"numpyro_vmap": None}
PEER_COMPARISONS = [
    (
        "table",
        "hpv",
        4_000,
        CUTSTAN_TOOLS | CMDSTAN_TOOLS | LOOP_TOOLS | {"stanli_loop": None, "stanli_frozen": None} | NUMPYRO_TOOLS,
    ),
    (
        "table",
        "hpv",
        400_000,
        CUTSTAN_TOOLS | LOOP_TOOLS | {"stanli_loop": 4_000, "stanli_frozen": None} | NUMPYRO_TOOLS,
    ),
    ("table", "propensity", 4_000, CUTSTAN_TOOLS | CMDSTAN_TOOLS | LOOP_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("table", "propensity", 40_000, CUTSTAN_TOOLS | LOOP_TOOLS | {"stanli_loop": 4_000} | NUMPYRO_TOOLS),
    ("table", "pkpd", 4_000, CUTSTAN_TOOLS | CMDSTAN_TOOLS | LOOP_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("shapes", "small_child", 40_000, CUTSTAN_TOOLS | {"stanli_loop": 4_000, "stanli_frozen": None} | NUMPYRO_TOOLS),
    ("shapes", "large_child", 2_000, CUTSTAN_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("shapes", "gaussian_process", 2_000, CUTSTAN_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("shapes", "ode", 4_000, CUTSTAN_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("shapes", "large_parent", 2_000, CUTSTAN_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("shapes", "observations", 1_000, {"cutstan": None, "stanli_loop": 60, "numpyro_vmap": 200}),
    ("shapes", "longitudinal", 4_000, CUTSTAN_TOOLS | {"stanli_loop": 200, "stanli_frozen": 400} | NUMPYRO_TOOLS),
    (
        "held_out",
        "misclassification",
        20_000,
        CUTSTAN_TOOLS | {"stanli_loop": 4_000, "stanli_frozen": None} | NUMPYRO_TOOLS,
    ),
    ("held_out", "growth", 2_000, CUTSTAN_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("held_out", "spatial", 2_000, CUTSTAN_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("held_out", "epidemic", 4_000, CUTSTAN_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    ("held_out", "item_response", 2_000, CUTSTAN_TOOLS | {"stanli_loop": None} | NUMPYRO_TOOLS),
    (
        "held_out",
        "instruments",
        1_000,
        {"cutstan": None, "stanli_loop": 60, "stanli_frozen": None, "numpyro_vmap": 200},
    ),
    ("held_out", "surveillance", 4_000, CUTSTAN_TOOLS | {"stanli_loop": 200, "stanli_frozen": 400} | NUMPYRO_TOOLS),
]
# cutstan against itself: the part, the case, what is compared, and the two jobs whose times are divided.
SCALING_COMPARISONS = [
    ("scaling", "hpv", "10x the draws", {"draws": 400_000}, {"draws": 40_000}),
    ("scaling", "propensity", "10x the draws", {"draws": 40_000}, {"draws": 4_000}),
    ("scaling", "observations", "10x the observations", {"draws": 1_000}, {"draws": 1_000, "size": 10_000}),
    ("threads", "propensity", "1 thread over 2", {"draws": 40_000, "threads": 1}, {"draws": 40_000, "threads": 2}),
    ("threads", "pkpd", "1 thread over 2", {"draws": 12_000, "threads": 1}, {"draws": 12_000, "threads": 2}),
]
PARTS = ("table", "shapes", "held_out", "scaling", "threads")
HEADER = (
    f"  {'':17}{'seconds':>9}{'set-up':>8}{'ESS':>8}{'ESS/s':>10}{'cutstan':>10}{'w/o set-up':>11}"
    f"{'grad/draw':>10}{'in grad':>8}{'peak MB':>8}"
)


def is_cutstan(result: Result) -> bool:
    return result.tool.startswith("cutstan")


def iterate_notes(result: Result) -> Iterator[str]:
    if result.scaled_from:
        yield f"scaled from {result.scaled_from:,}"
    if result.failures:
        yield f"NOT COUNTED: {result.failures[0][:120]}"
    elif not result.is_checked:
        yield "unchecked"
    if "draws_megabytes" in result.metrics:
        yield f"draws {result.metrics['draws_megabytes']:.0f} MB"


def format_result(result: Result, cutstan: Result | None) -> str:
    """`cutstan` is how many times faster it is than this peer, with and without both set-ups."""
    if result.table is None:
        return f"  {result.tool:17}{result.failures[0][:160]}"
    metrics, has_ratio = result.metrics, cutstan and not is_cutstan(result)
    cells = [
        (metrics["seconds"], 9, "{:.2f}"),
        (metrics.get("setup"), 8, "{:.2f}"),
        (result.effective_draws, 8, "{:.0f}"),
        (result.rate, 10, "{:.1f}"),
        (cutstan.rate / result.rate if has_ratio else None, 10, "{:.1f}x"),
        (cutstan.rate_after_setup / result.rate_after_setup if has_ratio else None, 11, "{:.1f}x"),
        (metrics.get("gradients_per_draw"), 10, "{:.1f}"),
        (metrics.get("gradient_share"), 8, "{:.0%}"),
        (metrics["megabytes"], 8, "{:.0f}"),
    ]
    text = "".join(("" if value is None else template.format(value)).rjust(width) for value, width, template in cells)
    return f"  {result.tool:17}{text}  {'; '.join(iterate_notes(result))}".rstrip()


def report_row(bench: BenchmarkRunner, case: str, draws: int, tools: dict[str, int | None]) -> Data:
    print(f"\n{case}, {draws:,} draws\n{HEADER}", flush=True)
    results = bench.measure_tools(case, draws, tools)
    cutstan = next((result for result in results if result.tool == "cutstan" and result.is_valid), None)
    for result in results:
        print(format_result(result, cutstan))
    best_peer = max(
        (result for result in results if result.is_valid and not is_cutstan(result)), key=lambda x: x.rate, default=None
    )
    ratio = cutstan.rate / best_peer.rate if cutstan and best_peer else None
    if ratio:
        print(f"  cutstan is {ratio:.1f}x the best peer, {best_peer.tool}", flush=True)
    attribute_by_key = {
        "effective_draws": "effective_draws",
        "scaled_from": "scaled_from",
        "faults": "failures",
        "checked": "is_checked",
    }
    metrics = {
        result.tool: result.metrics | {key: getattr(result, name) for key, name in attribute_by_key.items()}
        for result in results
    }
    passed = all(result.is_valid for result in results if is_cutstan(result))
    return {"case": case, "draws": draws, "ratio": ratio, "tools": metrics, "passed": passed}


def report_pair(bench: BenchmarkRunner, case: str, title: str, *jobs: Data) -> Data:
    results = [bench.measure("cutstan", case, **job) for job in jobs]
    if failures := [failure for result in results for failure in result.failures]:
        print(f"{case}, {title}: NOT COUNTED: {failures[0][:160]}", flush=True)
        return {"case": case, "check": title, "faults": failures, "passed": False}
    first, second = (result.metrics["seconds"] for result in results)
    print(f"{case}, {title}: {first:.2f} s / {second:.2f} s = {first / second:.2f}", flush=True)
    return {"case": case, "check": title, "seconds": [first, second], "ratio": first / second, "passed": True}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"parts and cases to run; the cases are {', '.join(CASES)}")
    parser.add_argument("--tools", nargs="+", default=[""], help="run the tools whose names start so")
    parser.add_argument("--skip", nargs="+", default=[], help="leave out the tools whose names hold one of these")
    parser.add_argument("--max-draws", type=int, default=sys.maxsize, help="for a quick trial: a multiple of 4")
    parser.add_argument("--threads", type=int, default=2, choices=(1, 2, 4))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if unknown := set(options.only) - {*PARTS, *CASES}:
        parser.error(f"{unknown.pop()} is neither a part nor a case")
    return options


def main() -> int:
    """Exits 1 if a run of cutstan did not count."""
    options, records = read_options(), []
    parts, cases = set(options.only) & set(PARTS) or PARTS, set(options.only) & set(CASES) or CASES
    # pip compiles what it installs, but a checkout may have no bytecode yet.
    compileall.compile_dir(os.path.dirname(find_spec("cutstan").origin), quiet=1)
    with tempfile.TemporaryDirectory() as temp_directory:
        bench = BenchmarkRunner(Path(temp_directory), options.threads, options.seed)
        for part, case, draws, tools in PEER_COMPARISONS:
            requested = [tool for tool in tools if tool.startswith(tuple(options.tools))]
            selected_tools = {tool: tools[tool] for tool in requested if not any(word in tool for word in options.skip)}
            if part in parts and case in cases and selected_tools:
                records.append(report_row(bench, case, min(draws, options.max_draws), selected_tools))
        print()
        for part, case, title, *jobs in SCALING_COMPARISONS:
            if part in parts and case in cases and all(job["draws"] <= options.max_draws for job in jobs):
                records.append(report_pair(bench, case, title, *jobs))
    if options.json:
        options.json.write_text(json.dumps(records, indent=1), encoding="utf-8")
    return 0 if all(record["passed"] for record in records) else 1


if __name__ == "__main__":
    sys.exit(main())
