"""Tests prior_only, decisions and influence against closed-form Gaussian moments."""

import json

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gaussian_dag import GaussianDag, flatten_moments, get_data_nodes, partitioned_dags
from support.reference import case, list_case_names

from cutstan.cut import Decision, read_cut
from cutstan.errors import CutstanError
from cutstan.graph import Structure, factorise
from cutstan.graph.dag import cut_distribution, order

property_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)
FOUR_NODE_MEANS = {
    "W": {"psi": 1},
    "X": {"theta": 1, "W": 0.5},
    "Y": {"theta": 1, "phi": 1, "W": 0.3},
    "Z": {"theta": 1, "phi": -0.5, "W": -0.2},
}
CHAIN_MEANS = {
    "ya": {"theta": 1},
    "yb": {"theta": 1, "b": 1},
    "vb": {"b": 1},
    "yc": {"theta": 1, "b": 0.5, "c": 1},
    "vc": {"c": 1},
}
THREE_MODULES = {"a": ["ya"], "b": ["yb"], "c": ["yc"]}
SHARED_PARAMETER_DAG = nx.DiGraph([("t", "ya"), ("t", "yb"), ("t", "yc"), ("u", "yb"), ("v", "yc")])


@pytest.mark.parametrize("name", list_case_names("decide_*") + list_case_names("influence_*"))
def test_updates_match_their_closed_forms(name):
    data, reference = (json.loads((case(name) / f"{file}.json").read_text()) for file in ("data", "reference"))
    cut, means = read_cut(case(name) / "cut.toml"), FOUR_NODE_MEANS if "W" in data else CHAIN_MEANS
    parameters = list(reference["parameters"])
    forms = {parameter: np.eye(4)[[i]] / 2 for i, parameter in enumerate(parameters)}
    for node, mean in means.items():
        offset = sum(mean[parent] * np.array(data[parent]) for parent in mean if parent in data) - np.array(data[node])
        forms[node] = np.array(
            [[*(mean.get(parameter, 0) for parameter in parameters), row_offset] for row_offset in offset]
        )
    factorisation = cut_distribution(
        nx.DiGraph((parent, node) for node, mean in means.items() for parent in mean),
        {module.name: module.observes for module in cut.modules},
        influence={module.name: module.influence for module in cut.modules},
        decisions=cut.decisions,
    )
    mean, covariance = GaussianDag(parameters, forms).compute_cut_moments(factorisation)
    sd = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(
        [mean, sd],
        [[reference["parameters"][parameter][statistic] for parameter in parameters] for statistic in ("mean", "sd")],
    )
    for first_name, second_name, correlation in reference["correlations"]:
        i, j = parameters.index(first_name), parameters.index(second_name)
        assert covariance[i, j] / sd[i] / sd[j] == pytest.approx(correlation, abs=1e-9)


@property_settings
@given(partitioned_dags())
def test_full_influence_or_one_module_is_full_bayes(case):
    dag, partition = case
    model = GaussianDag.make_random(dag, get_data_nodes(partition))
    for factorisation in (
        cut_distribution(dag, partition, influence=dict.fromkeys(partition, 1)),
        cut_distribution(dag, {"all": get_data_nodes(partition)}),
    ):
        np.testing.assert_allclose(
            flatten_moments(model.compute_cut_moments(factorisation)),
            flatten_moments(model.compute_full_bayes_moments()),
            atol=1e-7,
        )


@property_settings
@given(partitioned_dags(), st.lists(st.sampled_from([0, 0.2, 0.7, 1]), min_size=4, max_size=4))
def test_influence_equals_its_definition_over_all_later_modules(case, powers):
    dag, partition = case
    influence, order_graph = dict(zip(partition, powers, strict=False)), order(dag, partition)
    model, reporting_factors = (
        GaussianDag.make_random(dag, get_data_nodes(partition)),
        cut_distribution(dag, partition).reporting_factors,
    )
    steps, producers = [], {}
    for module_index, name in enumerate([*partition, "rest"]):
        free_nodes = [node for node in model.parameters if node not in producers]
        terms = dict.fromkeys(free_nodes, 1.0)
        for later_module in list(partition)[module_index:]:
            terms.update(
                dict.fromkeys(
                    partition[later_module],
                    influence[later_module] if later_module in nx.descendants(order_graph, name) else 1,
                )
            )
        if free_nodes:
            steps.append((name, free_nodes, terms, dict(producers)))
        producers.update({node: name for node in free_nodes if reporting_factors[node] == name})
    actual = model.compute_cut_moments(cut_distribution(dag, partition, influence=influence))
    np.testing.assert_allclose(
        flatten_moments(actual), flatten_moments(model.compute_moments(steps, reporting_factors)), atol=1e-7
    )


def test_non_descendant_module_has_likelihood_power_one():
    dag = nx.DiGraph([("p", "ya"), ("q", "yb"), ("p", "yc"), ("q", "yc")])
    factorisation = cut_distribution(dag, THREE_MODULES, influence={"c": 0.5})
    assert factorisation.formula() == "p(p, q~a | ya, yb, yc^0.5) p(q | p, yb, yc^0.5)"
    assert factorisation.factors[2].powers == {"c": 1}
    assert factorisation.notes == ()


def test_prior_only_is_drawn_with_its_ancestors_just_before_it_is_needed():
    dag = nx.DiGraph([("p", "ya"), ("p", "L"), ("m", "L"), ("L", "yb"), ("q", "yb"), ("q", "next")])
    factorisation = cut_distribution(dag, {"prior": ["ya"], "rest": ["yb"]}, prior_only=["L"])
    assert [factor.name for factor in factorisation.factors] == ["prior", "prior_", "rest", "rest_"]
    assert factorisation.formula() == "p(p | ya) p(L, m | p) p(q | L, yb) p(next | q)"
    assert [edge[:3] for edge in factorisation.edges] == [("prior", "rest", ("p",))]
    assert "No data update m either" in factorisation.notes[0]


def test_influence_never_updates_prior_only():
    dag = nx.DiGraph([("p", "ya"), ("p", "yb"), ("L", "yb")])
    options = {"partition": {"a": ["ya"], "b": ["yb"]}, "prior_only": ["L"], "influence": {"b": 0.5}}
    assert cut_distribution(dag, **options).formula() == "p(L) p(p | L, ya, yb^0.5)"
    dag.add_edge("p", "L")
    with pytest.raises(CutstanError, match="cannot be drawn until p is inferred"):
        cut_distribution(dag, **options)


@pytest.mark.parametrize(
    ("decision", "formula"),
    [
        (Decision(("a", "b"), "a"), "p(t | ya) p(t~b, u | yb) p(v | t, yc)"),
        (Decision(("a", "b"), "a", {"c": "b"}), "p(t | ya) p(t~b, u | yb) p(v | t~b, yc)"),
        (Decision(("a", "c"), "c"), "p(t~a | ya) p(u | t~a, yb) p(t, v | yc)"),
        (Decision(("c",), "c"), "p(t~a | ya) p(t~b, u | yb) p(t, v | yc)"),
    ],
)
def test_decision_sets_inferred_kept_and_given_versions(decision, formula):
    assert cut_distribution(SHARED_PARAMETER_DAG, THREE_MODULES, decisions={"t": decision}).formula() == formula


def test_a_given_child_informs_its_parent_when_that_is_inferred_again():
    dag = nx.DiGraph([("mu", "t"), ("t", "ya"), ("t", "yb"), ("mu", "yb")])
    factorisation = cut_distribution(dag, {"a": ["ya"], "b": ["yb"]}, decisions={"mu": Decision(("a", "b"), "b")})
    assert (factorisation.factors[1].informing, factorisation.factors[1].given) == (("t",), {"t": "a"})


def test_a_decision_covers_only_shared_elements_and_every_step_of_a_module():
    parents = {"x1": [], "x2": [], "y1": ["x1", "x2"], "y2": ["x2"], "y3": ["x2"]}
    structure = Structure(parents, {"a": ["y1"], "step[1]": ["y2"], "step[2]": ["y3"]}, {"x1": "x", "x2": "x"})
    factorisation = factorise(structure, decisions={"x": Decision(("step",), "step")})
    assert factorisation.formula() == "p(x1, x2~a | y1) p(x2 | y2) p(x2~step[2] | y3)"


def test_parameters_may_form_a_cycle():
    structure = Structure({"p": ["q"], "q": ["r"], "r": ["p"], "y": ["p"], "z": ["q"]}, {"a": ["y"], "b": ["z"]})
    assert factorise(structure).formula() == "p(p, q, r | y)"
    assert all(structure.contains_node(module, node) for module in "ab" for node in "pqr")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decisions": {"tt": Decision(("a",), "a")}}, "Did you mean t"),
        ({"decisions": {"u": Decision(("a", "b"), "a")}}, "do not depend on u"),
        ({"decisions": {"t": Decision(("a", "c"), "a", {"b": "c"})}}, "c comes later"),
        ({"decisions": {"t": Decision(("a",), "b")}}, "not in inferred_in"),
        ({"decisions": {"t": Decision(("a", "d"), "a")}}, "not a module"),
        ({"decisions": {"t": Decision(("a", "b"), "a")}, "prior_only": ["t"]}, "is prior_only"),
        ({"prior_only": ["ya"]}, "not a parameter"),
        ({"influence": {"b": 2}}, "from 0 to 1"),
        ({"influence": {"d": 1}}, "not a module"),
    ],
)
def test_invalid_update_raises(options, message):
    with pytest.raises(CutstanError, match=message):
        cut_distribution(SHARED_PARAMETER_DAG, THREE_MODULES, **options)
