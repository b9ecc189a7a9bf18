"""Random linear-Gaussian DAGs, and the exact moments of a factorisation of one."""

from dataclasses import dataclass

import networkx as nx
import numpy as np
from hypothesis import strategies as st


@dataclass
class GaussianDag:
    """Each node's density is exp(-|forms @ (nodes..., 1)|^2 / 2), over the parameters in `parameters`."""

    parameters: list
    forms: dict

    @classmethod
    def make_random(cls, dag, data, seed=0):
        rng = np.random.default_rng(seed)
        parameters = [node for node in dag if node not in data]
        forms = {}
        for node in dag:
            scope = np.array([parameter == node or dag.has_edge(parameter, node) for parameter in parameters] + [True])
            shape = (len(scope) if node in data else 1, len(scope))
            forms[node] = rng.uniform(0.6, 1.4, shape) * rng.choice([-1, 1], shape) * scope
        return cls(parameters, forms)

    def compute_moments(self, steps, reporting_factors):
        """Returns the mean and covariance of the reported parameters.

        Each of `steps` is (name, free nodes, {term: power}, {given node: producer}). `reporting_factors` maps each
        parameter to the step that produces its reported version.
        """
        parameter_count = len(self.parameters)
        constant = np.eye(1 + parameter_count * len(steps))[0]
        versions = {}  # each version is an affine function of independent standard normals
        for step_index, (name, free_nodes, terms, given_versions) in enumerate(steps):
            precision = sum(power * self.forms[term].T @ self.forms[term] for term, power in terms.items())
            rows = [self.parameters.index(node) for node in free_nodes]
            conditioning_coefficients = np.zeros((parameter_count + 1, len(constant)))
            conditioning_coefficients[parameter_count] = constant
            for node, producer in given_versions.items():
                conditioning_coefficients[self.parameters.index(node)] = versions[node, producer]
            unavailable_indices = [
                i for i, node in enumerate(self.parameters) if node not in free_nodes and node not in given_versions
            ]
            assert not precision[np.ix_(rows, unavailable_indices)].any(), (
                "a term reads a node that is neither free nor given"
            )
            covariance = np.linalg.inv(precision[np.ix_(rows, rows)])
            free_coefficients = -covariance @ precision[rows] @ conditioning_coefficients
            free_coefficients[:, 1 + step_index * parameter_count :][:, : len(rows)] += np.linalg.cholesky(covariance)
            versions.update({(node, name): row for node, row in zip(free_nodes, free_coefficients, strict=True)})
        coefficients = np.array([versions[node, reporting_factors[node]] for node in self.parameters])
        return coefficients[:, 0], coefficients[:, 1:] @ coefficients[:, 1:].T

    def compute_cut_moments(self, factorisation):
        """Returns the mean and covariance of the cut distribution `factorisation`."""
        steps = []
        for factor in factorisation.factors:
            if factor.infers:
                terms = dict.fromkeys(factor.infers + factor.auxiliary + factor.informing, 1.0)
                for module, power in factor.powers.items():
                    terms.update(dict.fromkeys(factorisation.structure.observes[module], power))
                steps.append((factor.name, factor.infers + factor.auxiliary, terms, factor.given))
        return self.compute_moments(steps, factorisation.reporting_factors)

    def compute_full_bayes_moments(self):
        step = ("all", self.parameters, dict.fromkeys(self.forms, 1.0), {})
        return self.compute_moments([step], dict.fromkeys(self.parameters, "all"))


def flatten_moments(moments):
    return np.concatenate([moments[0], moments[1].ravel()])


@st.composite
def partitioned_dags(draw, max_parameters=6, max_modules=4):
    """Generates a DAG in which data may also be parents, and a partition of its data in arbitrary order."""
    rng = draw(st.randoms(use_true_random=True))
    module_count = rng.randint(2, max_modules)
    parameters = [f"p{i}" for i in range(rng.randint(1, max_parameters))]
    data = [f"y{i}" for i in range(module_count + rng.randint(0, 2))]
    nodes = sorted(parameters + data, key=lambda node: rng.random() + 0.7 * (node in data))
    dag = nx.DiGraph()
    dag.add_nodes_from(nodes)
    dag.add_edges_from(
        (parent, child)
        for i, child in enumerate(nodes)
        for parent in nodes[:i]
        if rng.random() < 0.2 + 0.3 * (parent < "y")
    )
    return dag, {f"m{i}": data[i::module_count] for i in range(module_count)}


def get_data_nodes(partition):
    return [node for data in partition.values() for node in data]
