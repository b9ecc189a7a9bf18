"""Compares stanli with CmdStan on every signature, index, declaration and solver, and on random programs.

    PYTHONPATH=tests python -m differential                 checks the table of verified forms
    PYTHONPATH=tests python -m differential --write-table   measures it again, as after an upgrade of stanli

It needs CmdStan. With CXX=clang++ the reference compiles about three times faster than with g++.
"""

import argparse
import sys
from collections import Counter

from cutstan.engines.expression_types import SIGNATURES
from cutstan.engines.form_table import format_table
from cutstan.engines.stanli.v0_24 import VERIFIED_FORMS
from differential import suite
from differential.probes import list_stan_signatures
from differential.runners import Outcome, load_product, load_raw_stanli
from differential.statement_forms import is_statement_form, select_statement_forms

PARTS = ("probes", "declarations", "snippets")


def print_outcomes(title, outcomes):
    counts = Counter(outcomes)
    print(f"{title}: " + ", ".join(f"{counts[outcome]} {outcome.name.lower()}" for outcome in Outcome), flush=True)
    return counts[Outcome.DIFFERS]


def check_part(part, options):
    """The number of silent differences through the product's own path."""
    if part == "snippets":
        results = suite.run_snippets(options.seeds, options.jobs)
        for result in results:
            if result.outcome is Outcome.DIFFERS:
                print(f"  differs: seed {result.seed} in {result.placement}")
        compared = {result.seed for result in results if result.outcome is not Outcome.REFUSED}
        print(f"{len(compared)} of {len(options.seeds)} snippets ran on stanli in at least one block")
        return print_outcomes("placements of snippets", [result.outcome for result in results])
    run = suite.run_probes if part == "probes" else suite.run_declarations
    outcomes = run(options.seeds[0], load_product, options.jobs, options.only)
    return print_outcomes(f"{part}, by form and context", outcomes.values())


def write_part(part, options):
    """Replaces this part's entries in the table."""
    if part == "snippets":
        suite.update_table({use: Outcome.REFUSED for use in suite.read_table() if is_statement_form(use[0])})
        outcomes = select_statement_forms(suite.run_snippets(options.seeds, options.jobs, admits_statement_forms=True))
    else:
        if part == "probes":
            heading = "Stan's functions and operators on real and integer values. tests/differential writes this file."
            SIGNATURES.path.write_text(format_table(heading, list_stan_signatures()), encoding="utf-8")
        run = suite.run_probes if part == "probes" else suite.run_declarations
        outcomes = run(options.seeds[0], load_raw_stanli, options.jobs, options.only)
    suite.update_table(outcomes)
    print_outcomes(f"{part}, by form and context", outcomes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write-table", action="store_true", help=f"write {VERIFIED_FORMS.path.name}")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", help="a regular expression for the names of the forms to probe")
    parser.add_argument("--seed", type=int, help="the first seed; by default not one that the table was written with")
    parser.add_argument("--snippets", type=int, default=5000, help="how many random snippets to generate")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    first_seed = options.seed if options.seed is not None else 0 if options.write_table else 1_000_000
    options.seeds = range(first_seed, first_seed + options.snippets)
    run_part = write_part if options.write_table else check_part
    return 1 if any([run_part(part, options) for part in options.parts]) else 0  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
