"""Decides from the results of random snippets which statement forms are verified."""

import re
from collections import Counter

from cutstan.engines.stanli.forms import VARYING
from differential.runners import Outcome

MIN_AGREEMENTS = 5  # snippets

# Forms whose cause of failure is known, as a pattern and the contexts. Any other that fails is found by its frequency.
FAULTY_FORMS = [
    ("^(For|Tilde|Increment) statement|tuple|side effect|varying size|slice with varying", "DMmGgC"),
    ("varying control may replace|real function of a conditional integer", "MmGgC"),
    ("read of a conditional initialized integer array", "MmC"),
    ("read of a conditional initialized real container|reset of a conditional integer", "MmGgC"),
    ("read of a conditional initialized differentiable real container", "Gg"),
    ("break and continue in one", "mgC"),
    ("for loop that assigns a variable of its bounds|return of a .* from a (while|for) loop", "DMmGgC"),
    ("(call of .*|random number) in (a loop bound|a while condition)", "MmGgC"),
    ("(_lp function|_rng function|random number) in (a condition|an index|an arm|the right operand)", "MmGgC"),
    ("unnormalized density in an expression", "DMmGgC"),
    ("unnormalized density in a function|recursive call|function with a loop in", "mgC"),
]


def is_statement_form(form):
    return not form.arguments and " " in form.name and not form.name.endswith(VARYING)


def is_admissible(form, context):
    """Whether snippets are to be run with this form, to see if it can be verified."""
    is_faulty = any(context in contexts and re.search(pattern, form.name) for pattern, contexts in FAULTY_FORMS)
    return is_statement_form(form) and not is_faulty


def select_statement_forms(results):
    """Excludes the form with the highest rate of failure until no failure is left, and verifies the frequent others."""
    outcomes = {}
    results = [result for result in results if result.outcome is not Outcome.REFUSED]
    while failures := [result for result in results if result.outcome is Outcome.DIFFERS]:
        failed = Counter(use for result in failures for use in result.unverified)
        total = Counter(use for result in results for use in result.unverified)
        if not failed:
            raise SystemExit(f"Snippet {failures[0].seed} differs in {failures[0].placement} with no statement form.")
        worst = max(failed, key=lambda use: (failed[use] / (total[use] + 1), use))
        seeds = [(result.seed, result.placement) for result in failures if worst in result.unverified]
        print(f"  {failed[worst]} of {total[worst]} differ in {worst[1]}: {worst[0].name}, as in {seeds[:3]}")
        outcomes[worst] = Outcome.DIFFERS
        results = [result for result in results if worst not in result.unverified]
    counts = Counter(use for use, _ in {(use, result.seed) for result in results for use in result.unverified})
    return outcomes | {
        use: Outcome.AGREES if count >= MIN_AGREEMENTS else Outcome.REFUSED for use, count in counts.items()
    }
