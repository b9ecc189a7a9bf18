"""Tests Liu and Goudie's rules on DAGs without a Stan program."""

import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
from hypothesis import assume, given, settings
from support.gaussian_dag import GaussianDag, flatten_moments, get_data_nodes, partitioned_dags

from cutstan.errors import CutstanError
from cutstan.graph import Structure, factorise
from cutstan.graph.dag import cut_distribution, modules, order, split

property_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)
HPV = nx.DiGraph([("phi", "Z"), ("phi", "Y"), ("theta", "Y")])


def make_sharing_dag(**modules_by_parameter):
    """Each keyword is a parameter, and each letter of its value is a module that observes y<letter>."""
    names = sorted(set("".join(modules_by_parameter.values())))
    dag = nx.DiGraph(
        (parameter, f"y{name}") for parameter, module_letters in modules_by_parameter.items() for name in module_letters
    )
    return dag, {name: [f"y{name}"] for name in names}


def format_reduced_edges(order_graph):
    return " ".join(sorted(parent + child for parent, child in nx.transitive_reduction(order_graph).edges))


def test_a_module_stops_at_other_modules_data():
    dag = nx.DiGraph([("a", "W"), ("W", "b"), ("b", "X"), ("c", "X"), ("c", "unused")])
    subgraphs = modules(dag, {"one": ["W"], "two": ["X"]})
    assert dict(subgraphs["one"].nodes(data="role")) == {"a": "parameter", "W": "observed"}
    assert dict(subgraphs["two"].nodes(data="role")) == {
        "W": "covariate",
        "b": "parameter",
        "c": "parameter",
        "X": "observed",
    }
    assert set(subgraphs["two"].edges) == {("W", "b"), ("b", "X"), ("c", "X")}


@property_settings
@given(partitioned_dags())
def test_modules_follow_rule_1_and_first_containing_module_infers_each_parameter(case):
    dag, partition = case
    subgraphs, reporting_factors = modules(dag, partition), cut_distribution(dag, partition).reporting_factors
    for name, data in partition.items():
        pruned = dag.copy()
        pruned.remove_edges_from(list(dag.in_edges(set(get_data_nodes(partition)) - set(data))))
        assert set(subgraphs[name]) == set(data).union(*(nx.ancestors(pruned, node) for node in data))
    for node in set(dag) - set(get_data_nodes(partition)):
        assert reporting_factors[node] == next((name for name in partition if node in subgraphs[name]), "rest")


@property_settings
@given(partitioned_dags(max_modules=2))
def test_two_modules_are_ordered_by_rule_2(case):
    dag, partition = case
    first_nodes, second_nodes = (set(module) for module in modules(dag, partition).values())
    has_forward_edge, has_backward_edge = (
        any(parent in first_nodes & second_nodes and child in exclusive_nodes for parent, child in dag.edges)
        for exclusive_nodes in (second_nodes - first_nodes, first_nodes - second_nodes)
    )
    order_graph = order(dag, partition)
    if not first_nodes & second_nodes:
        assert not order_graph.edges
    if has_forward_edge and not has_backward_edge:
        assert order_graph.edges["m0", "m1"]["fixed"]
    else:
        assert not any(fixed for *_, fixed in order_graph.edges(data="fixed"))
    assert any("against" in note for note in order_graph.graph["notes"]) == (has_backward_edge and not has_forward_edge)


def test_the_formula_is_rule_4():
    assert cut_distribution(HPV, {"a": ["Z"], "b": ["Y"]}).formula() == "p(phi | Z) p(theta | phi, Y)"
    assert cut_distribution(HPV, {"b": ["Y"], "a": ["Z"]}).formula() == "p(phi, theta | Y)"
    assert "Z (module a) inform nothing" in cut_distribution(HPV, {"b": ["Y"], "a": ["Z"]}).notes[0]


@pytest.mark.parametrize(
    ("modules_by_parameter", "module_order", "expected_edges", "expected_formula"),
    [
        ({"a": "AB", "b": "BC", "c": "C"}, "ABC", "AB BC", "p(a | yA) p(b | a, yB) p(c | b, yC)"),
        ({"a": "AC", "b": "B", "c": "BC"}, "ACB", "AC CB", "p(a | yA) p(c | a, yC) p(b | c, yB)"),
        ({"a": "ABC", "b": "B", "c": "C"}, "ABC", "AB AC", "p(a | yA) p(b | a, yB) p(c | a, yC)"),
        ({"a": "AC", "b": "BC", "c": "C"}, "ABC", "AC BC", "p(a | yA) p(b | yB) p(c | a, b, yC)"),
        ({"a": "A", "b": "BC", "c": "C"}, "ABC", "BC", "p(a | yA) p(b | yB) p(c | b, yC)"),
        ({"a": "A", "b": "B", "c": "C"}, "ABC", "", "p(a | yA) p(b | yB) p(c | yC)"),
    ],
)
def test_the_six_orders_of_definition_5(modules_by_parameter, module_order, expected_edges, expected_formula):
    dag, partition = make_sharing_dag(**modules_by_parameter)
    partition = {name: partition[name] for name in module_order}
    assert format_reduced_edges(order(dag, partition)) == expected_edges
    assert cut_distribution(dag, partition).formula() == expected_formula


@pytest.mark.parametrize(
    ("a", "b", "c", "expected_edges"),
    [
        ("ABC", "BD", "CD", "AB AC BD CD"),
        ("ABC", "B", "CD", "AB AC CD"),
        ("AB", "BD", "CD", "AB BD CD"),
        ("AB", "B", "CD", "AB CD"),
        ("AB", "BD", "C", "AB BD"),
        ("AC", "BC", "CD", "AC BC CD"),
        ("AB", "BC", "CD", "AB BC CD"),
        ("AB", "BCD", "C", "AB BC BD"),
    ],
    ids=list("bcdefghi"),
)
def test_the_four_module_orders_of_figure_6(a, b, c, expected_edges):
    dag, _ = make_sharing_dag(a=a, b=b, c=c, d="D")
    original_partition = {"A": ["yA"], "T": ["yB", "yC"], "D": ["yD"]}
    split_partition = split(original_partition, "T", {"B": ["yB"], "C": ["yC"]})
    assert format_reduced_edges(order(dag, original_partition)) == "AT TD"
    assert format_reduced_edges(order(dag, split_partition)) == expected_edges
    for factor in cut_distribution(dag, split_partition).factors:
        parameter_name = factor.name.lower()
        assert factor.infers == (parameter_name,)
        assert factor.given == {
            parameter: parameter.upper()
            for parameter, module_letters in zip("abc", (a, b, c), strict=True)
            if factor.name in module_letters[1:]
        }


@property_settings
@given(partitioned_dags())
def test_splitting_a_module_leaves_the_other_factors_unchanged(case):
    """Liu and Goudie, Definition 5."""
    dag, partition = case
    assume(splittable_modules := [name for name, data in partition.items() if len(data) > 1])
    name = splittable_modules[-1]
    parts = {"first": partition[name][:1], "second": partition[name][1:]}
    original_cut, split_cut = cut_distribution(dag, partition), cut_distribution(dag, split(partition, name, parts))
    terms = {factor.name: split_cut.format_factor(factor) for factor in split_cut.factors if factor.name not in parts}
    assert terms == {
        factor.name: original_cut.format_factor(factor) for factor in original_cut.factors if factor.name != name
    }


@property_settings
@given(partitioned_dags())
def test_every_topological_order_gives_the_same_posterior(case):
    dag, partition = case
    model = GaussianDag.make_random(dag, get_data_nodes(partition))
    expected = flatten_moments(model.compute_cut_moments(cut_distribution(dag, partition)))
    for module_order in nx.all_topological_sorts(order(dag, partition)):
        reordered_cut = cut_distribution(dag, {name: partition[name] for name in module_order})
        np.testing.assert_allclose(flatten_moments(model.compute_cut_moments(reordered_cut)), expected, atol=1e-7)


def test_nodes_need_not_be_strings():
    assert cut_distribution(nx.DiGraph([(0, 1), (0, (2, 3))]), {"a": [1], "b": [(2, 3)]}).formula() == "p(0 | 1)"


@pytest.mark.parametrize(
    ("dag", "partition", "message"),
    [
        (nx.DiGraph([("a", "b"), ("b", "a")]), {"m": ["a"]}, "cycle: a -> b -> a"),
        (nx.Graph([("a", "b")]), {"m": ["a"]}, "DiGraph"),
        (HPV, {"m": ["thetta"]}, "Did you mean theta"),
        (HPV, {"m": ["Y"], "n": ["Y", "Z"]}, "both m and n"),
        (HPV, {"m": []}, "observes nothing"),
    ],
)
def test_invalid_graph_or_partition_raises(dag, partition, message):
    with pytest.raises(CutstanError, match=message):
        order(dag, partition)


def test_split_requires_a_partition_of_the_module_data():
    with pytest.raises(CutstanError, match="exactly one"):
        split({"a": ["Y", "Z"]}, "a", {"b": ["Y"], "c": ["Y"]})


def test_factorising_a_long_chain_takes_linear_time():
    class CountingDict(dict):
        read_count = 0

        def __getitem__(self, node):
            self.read_count += 1
            return super().__getitem__(node)

    steps = range(1, 3001)
    parents = CountingDict({"s": [], "x0": []} | {f"x{t}": [f"x{t - 1}", "s"] for t in steps})
    parents.update({f"y{t}": [f"x{t}"] for t in steps})
    cut = factorise(Structure(parents, {f"step[{t}]": [f"y{t}"] for t in steps}))
    assert cut.factors[-1].given == {"s": "step[1]", "x2999": "step[2999]"}
    assert len(cut.edges) == 2 * 3000 - 3
    assert cut.notes == ()
    assert len(cut.formula()) < 500
    assert parents.read_count < 20 * len(parents)


def test_graph_package_does_not_import_networkx():
    code = "import sys, cutstan.graph; sys.exit('networkx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
