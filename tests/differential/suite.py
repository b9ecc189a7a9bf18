"""Runs each part of the comparison on several processes, and reads and writes the table of verified forms."""

import gc
import re
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from cutstan.engines.form_table import FormTable, format_table
from cutstan.engines.stanc import try_compile
from cutstan.engines.stanli import variants
from cutstan.engines.stanli.forms import VARYING, Context
from cutstan.engines.stanli.v0_24 import VERIFIED_FORMS
from differential.declaration_checks import check_declarations, list_declarations
from differential.probe_checks import check_group
from differential.probe_reference import ProbeReference
from differential.probes import list_probes
from differential.runners import Outcome
from differential.snippet_checks import check_snippets, compile_snippets
from differential.solver_probes import iterate_solver_probes
from differential.statement_forms import is_admissible

SNIPPETS_PER_TASK = 50
# Stan Math takes seconds for one derivative of these. They stay unverified.
SLOW_FUNCTIONS = "beta_(neg_)?binomial_l?c?cdf|wiener_l.*_unnorm"
_tasks = []


def _run_task(index):
    return _tasks[index]()


def _run_tasks(tasks, jobs):
    """The workers are forked, so a task need not be picklable."""
    gc.freeze()  # so that a collection in a worker copies no page
    try_compile("model { }")  # loads stanli once
    _tasks[:] = tasks
    with ProcessPoolExecutor(jobs, get_context("fork")) as pool:
        yield from pool.map(_run_task, range(len(tasks)))


def run_probes(seed, load, jobs=1, pattern="", probes=None):
    """The outcome for each form and context. Prints an example of each function's first difference."""
    probes = probes or [*list_probes(), *iterate_solver_probes()]
    reference, groups = ProbeReference(probes, jobs), defaultdict(list)
    for probe in probes:
        if re.search(pattern, probe.form.name) and not re.search(SLOW_FUNCTIONS, probe.form.name):
            is_split = probe.form.name in ("index", "indexed assignment") or probe.functions
            groups[probe.form.name, probe.form.arguments[0] if is_split else ""].append(probe)
    tasks = [lambda group=group: check_group(reference, group, seed, load) for group in groups.values()]
    outcomes, total = {}, 0
    for (name, _), (group_outcomes, differences, count) in zip(groups, _run_tasks(tasks, jobs), strict=True):
        outcomes |= group_outcomes
        total += count
        if not group_outcomes:
            print(f"  no valid input: {name}", flush=True)
        if differences:
            contexts = "".join(context for context in Context if any(context == code for _, code in differences))
            setting, form, case = next(iter(differences.values()))
            with np.printoptions(precision=3, threshold=9, edgeitems=1, linewidth=10_000):
                values = " ".join("; ".join(map(str, case.values)).split())
                example = f"{form} in {tuple(setting)} at {values}"
            print(f"  {len(differences)} differ in {contexts}: {example}", flush=True)
    print(f"{total} comparisons of probes")
    return add_interpreted_outcomes(outcomes)


def add_interpreted_outcomes(outcomes):
    """Outputs that stanli cannot compile go to its interpreter, to which a varying integer is like any other."""
    return outcomes | {
        (form, code): outcomes.get((form._replace(name=form.name.removesuffix(VARYING)), code), outcome)
        for (form, code), outcome in outcomes.items()
        if code in "Gg" and outcome is Outcome.REFUSED
    }


def run_declarations(seed, load, jobs=1, pattern=""):
    declarations = [item for item in list_declarations() if re.search(pattern, f"{item.role} {item.kind}")]
    outcomes = check_declarations(declarations, seed, load, jobs)
    for (form, context), outcome in outcomes.items():
        if outcome is Outcome.DIFFERS:
            print(f"  differs in {context}: {form}")
    return outcomes


def run_snippets(seeds, jobs=1, admits_statement_forms=False):
    libraries = list(compile_snippets(seeds, jobs).items())
    admits = is_admissible if admits_statement_forms else lambda *_: False
    groups = [
        dict(libraries[start : start + SNIPPETS_PER_TASK]) for start in range(0, len(libraries), SNIPPETS_PER_TASK)
    ]
    tasks = [lambda group=group: check_snippets(group, admits) for group in groups]
    return [result for results in _run_tasks(tasks, jobs) for result in results]


def read_table():
    """Each verified form with each of its contexts."""
    return {(form, code) for form, codes in FormTable(VERIFIED_FORMS.path).read_all().items() for code in codes}


def update_table(outcomes):
    outcomes = dict.fromkeys(read_table(), Outcome.AGREES) | outcomes
    contexts = defaultdict(set)
    for (form, code), outcome in outcomes.items():
        if outcome is Outcome.AGREES:
            contexts[form].add(code)
    entries = {form: "".join(code for code in Context if code in codes) for form, codes in contexts.items()}
    heading = (
        "The contexts in which stanli agrees with CmdStan (see forms.Context). tests/differential writes this file."
    )
    VERIFIED_FORMS.path.write_text(format_table(heading, entries), encoding="utf-8")
    VERIFIED_FORMS.__dict__.pop("_text", None)
    VERIFIED_FORMS.__init__(VERIFIED_FORMS.path)
    variants.is_verified.cache_clear()
