"""Our types against stanc's, and the table format that holds Stan's signatures."""

import pytest
from differential.random_programs import generate_snippet
from differential.snippet_checks import PLACEMENTS, format_placement
from hypothesis import given, settings
from hypothesis import strategies as st

from cutstan.engines.expression_types import ExpressionTypes, format_type, promote_type
from cutstan.engines.form_table import Form, FormTable, format_table
from cutstan.engines.stanc import try_compile
from cutstan.engines.unique_names import make_names_unique
from cutstan.syntax.ast import Argument, Declaration, For
from cutstan.syntax.parser import parse
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.traversal import walk

FORMS = st.builds(
    Form, st.sampled_from(["f", "f g", "operator or"]), st.lists(st.sampled_from("abc"), max_size=3).map(tuple)
)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(FORMS, st.sampled_from(["x", "y"])), FORMS)
def test_a_table_holds_exactly_its_entries(tmp_path_factory, entries, query):
    path = tmp_path_factory.mktemp("table") / "table.txt"
    path.write_text(format_table("heading", entries))
    assert FormTable(path).read_all() == entries
    assert FormTable(path).get_value(query) == entries.get(query)


@pytest.mark.parametrize("seed", range(60))
def test_names_become_unique_and_each_initial_value_fits_its_declaration(seed):
    snippet = generate_snippet(seed)
    program = make_names_unique(parse(format_placement(snippet, PLACEMENTS[snippet.kind][0])))
    assert try_compile(format_stan_program(program)[0])
    variables = [node for node in walk(program) if type(node) in (Declaration, Argument, For)]
    assert len({getattr(node, "name", None) or node.variable for node in variables}) == len(variables)
    types = ExpressionTypes(program)
    for node in variables:
        if getattr(node, "value", None) is not None:
            assert format_type(node.type) in (types.get_type(node.value), promote_type(types.get_type(node.value)))
