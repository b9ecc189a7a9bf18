"""The exact distribution of a plan whose stages are Gaussian, read off the engine's gradients without sampling."""

import numpy as np

from cutstan import CutModel
from cutstan.engines import Engines


def compute_plan_moments(plan, engine="stanli"):
    """The mean and covariance of the table's columns. Generated quantities are left at zero."""
    engines, mean, loadings = Engines(engine), np.zeros(plan.column_count), np.zeros((plan.column_count, 0))
    for stage in (stage for stage in plan.stages if stage.kind == "sample"):
        target = engines.target(stage)
        model, size = target.borrow(), target.dimension

        def evaluate(inputs, q, model=model):
            assert model.bind(inputs), model.failure()
            return np.concatenate([model.log_density(q)[1], model.write(q, 0)])

        inputs = mean[stage.input_columns]
        base = evaluate(inputs, np.zeros(size))
        point_jacobian = np.transpose([evaluate(inputs, step) - base for step in np.eye(size)])
        input_jacobian = np.reshape(
            [evaluate(inputs + step, np.zeros(size)) - base for step in np.eye(len(inputs))], (-1, len(base))
        ).T
        covariance, output_jacobian = np.linalg.inv(-point_jacobian[:size]), point_jacobian[size:]
        gain = output_jacobian @ covariance
        mean[stage.output_columns] = base[size:] + gain @ base[:size]
        loadings[stage.output_columns] = (input_jacobian[size:] + gain @ input_jacobian[:size]) @ loadings[
            stage.input_columns
        ]
        noise = np.zeros((plan.column_count, size))
        noise[stage.output_columns] = output_jacobian @ np.linalg.cholesky(covariance)
        loadings = np.hstack([loadings, noise])
    return mean, loadings @ loadings.T


def compute_exact_cut(labels, prior_mean, prior_covariance, modules):
    """The cut of a linear-Gaussian model. A module is (the labels that it infers, design, sds, observations).

    Each takes the prior's conditional for what it infers, given what is inferred already, times its own likelihood.
    """
    prior_mean, prior = np.array(prior_mean, float), np.array(prior_covariance, float)
    mean, covariance, inferred = np.zeros(len(labels)), np.zeros((len(labels),) * 2), []
    for names, design, sds, observed in modules:
        indices = [labels.index(name) for name in names]
        design = np.reshape(design, (-1, len(labels))) / np.reshape(sds, (-1, 1))
        coefficients = np.linalg.solve(prior[np.ix_(inferred, inferred)], prior[np.ix_(inferred, indices)]).T
        precision = np.linalg.inv(prior[np.ix_(indices, indices)] - coefficients @ prior[np.ix_(inferred, indices)])
        posterior_covariance = np.linalg.inv(precision + design[:, indices].T @ design[:, indices])
        gain = posterior_covariance @ (precision @ coefficients - design[:, indices].T @ design[:, inferred])
        information = precision @ (prior_mean[indices] - coefficients @ prior_mean[inferred]) + design[:, indices].T @ (
            np.array(observed) / sds
        )
        mean[indices] = posterior_covariance @ information + gain @ mean[inferred]
        covariance[np.ix_(indices, inferred)] = gain @ covariance[np.ix_(inferred, inferred)]
        covariance[np.ix_(inferred, indices)] = covariance[np.ix_(indices, inferred)].T
        covariance[np.ix_(indices, indices)] = posterior_covariance + covariance[np.ix_(indices, inferred)] @ gain.T
        inferred += indices
    return mean, covariance


def assert_cut_is(code, cut, data, labels, expected, tolerance=1e-7):
    translation = CutModel(stan_code=code, cut=cut).plan(data)
    assert translation.verify()
    mean, covariance = compute_plan_moments(translation.plan)
    columns = [translation.plan.get_labels().index(label) for label in labels]
    np.testing.assert_allclose(mean[columns], expected[0], atol=tolerance)
    np.testing.assert_allclose(covariance[np.ix_(columns, columns)], expected[1], atol=tolerance)
    return translation
