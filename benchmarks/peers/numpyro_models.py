"""The Stan programs under cases/, rewritten for NumPyro with the same terms and parameterisation.

A model takes one dict. A child's `derive` plays the part of Stan's transformed data block: it runs
once per parent draw, outside the gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.custom_batching import sequential_vmap
from jax.experimental.ode import odeint
from numpyro import deterministic, factor, sample

Values = dict[str, jax.Array]


class Models(NamedTuple):
    parent: Callable[[Values], None] | None
    derive: Callable[[Values], Values]
    child: Callable[[Values], None]


def poisson_log(name: str, log_rate: jax.Array, counts: jax.Array) -> None:
    """As in Stan: no logarithm of an exponential, and no constant term."""
    factor(name, counts * log_rate - jnp.exp(log_rate))


def prevalence_model(data: Values) -> None:
    phi = sample("phi", dist.Uniform().expand(data["nhpv"].shape))
    sample("nhpv", dist.Binomial(data["Npart"], phi), obs=data["nhpv"])


def derive_cancer(data: Values) -> Values:
    return data | {"log_exposure": jnp.log(data["Npop"] / 1000)}


def cancer_model(data: Values) -> None:
    theta = sample("theta", dist.Normal(0, 1000**0.5).expand([2]))
    poisson_log("ncases", data["log_exposure"] + theta[0] + theta[1] * data["phi"], data["ncases"])


def treatment_model(data: Values) -> None:
    alpha = sample("alpha", dist.Normal(0, 2.5))
    gamma = sample("gamma", dist.Normal(0, 2.5).expand(data["x"].shape[1:]))
    sample("treated", dist.Bernoulli(logits=alpha + data["x"] @ gamma), obs=data["treated"])


def derive_outcome(data: Values) -> Values:
    return data | {"e": jax.nn.sigmoid(data["alpha"] + data["x"] @ data["gamma"]) - 0.5}


def outcome_model(data: Values) -> None:
    beta = sample("beta", dist.Normal(0, 10).expand([5]))
    sigma = sample("sigma", dist.Exponential(1))
    w, e = data["treated"], data["e"]
    mean = beta[0] + beta[1] * w + beta[2] * e + beta[3] * e**2 + beta[4] * w * e
    sample("y", dist.Normal(mean, sigma), obs=data["y"])


def compute_concentration(data: Values, time: jax.Array, subject: jax.Array) -> jax.Array:
    dose, clearance, volume = (data[name][subject - 1] for name in ("dose", "CL", "V"))
    ka, ke = data["ka"], clearance / volume
    return dose * ka / (volume * (ka - ke)) * (jnp.exp(-ke * time) - jnp.exp(-ka * time))


def sample_subject_effects(name: str, prior: dist.Distribution, data: Values) -> jax.Array:
    """A log-normal random effect, non-centred."""
    typical = sample(f"{name}_pop", prior)
    omega = sample(f"omega_{name}", dist.HalfNormal(0.5))
    z = sample(f"z_{name}", dist.Normal().expand(data["dose"].shape))
    return deterministic(name, typical * jnp.exp(omega * z))


def pk_model(data: Values) -> None:
    parameters = {
        "ka": sample("ka", dist.LogNormal(jnp.log(1.2), 0.3)),
        "CL": sample_subject_effects("CL", dist.LogNormal(jnp.log(4), 0.5), data),
        "V": sample_subject_effects("V", dist.LogNormal(jnp.log(30), 0.5), data),
    }
    sigma = sample("sigma_pk", dist.LogNormal(jnp.log(0.25), 0.3))
    sample(
        "conc",
        dist.LogNormal(jnp.log(compute_concentration(data | parameters, data["time_pk"], data["id_pk"])), sigma),
        obs=data["conc"],
    )


def derive_pd(data: Values) -> Values:
    return data | {"c_pd": compute_concentration(data, data["time_pd"], data["id_pd"])}


def pd_model(data: Values) -> None:
    e0 = sample("E0", dist.Normal(20, 10))
    emax = sample("Emax", dist.LogNormal(jnp.log(60), 0.5))
    ec50 = sample_subject_effects("EC50", dist.LogNormal(jnp.log(2), 1), data)
    sigma = sample("sigma_pd", dist.HalfNormal(10))
    sample(
        "effect",
        dist.Normal(e0 + emax * data["c_pd"] / (ec50[data["id_pd"] - 1] + data["c_pd"]), sigma),
        obs=data["effect"],
    )


def make_regression_model(x: str, y: str) -> Callable[[Values], None]:
    def model(data: Values) -> None:
        line = sample("line", dist.Normal(0, 2).expand([2]))
        sample(y, dist.Normal(line[0] + line[1] * data[x], sample("sigma", dist.Exponential(1))), obs=data[y])

    return model


def make_linear_predictor(x: str) -> Callable[[Values], Values]:
    return lambda data: data | {"predicted": data["line"][0] + data["line"][1] * data[x]}


def dose_response_model(data: Values) -> None:
    beta = sample("beta", dist.Normal(0, 3).expand([2]))
    sample("dead", dist.Binomial(data["tested"], logits=beta[0] + beta[1] * data["predicted"]), obs=data["dead"])


def disease_map_model(data: Values) -> None:
    beta = sample("beta", dist.Normal().expand([2]))
    effects = sample("tau", dist.HalfNormal(0.5)) * sample("z", dist.Normal().expand(data["cases"].shape))
    poisson_log("cases", data["log_expected"] + beta[0] + beta[1] * data["predicted"] + effects, data["cases"])


def compute_covariance(data: Values, coordinates: jax.Array) -> jax.Array:
    return data["amplitude"] ** 2 * jnp.exp(-jnp.abs(coordinates[:, None] - coordinates) / data["range"])


def kernel_model(data: Values) -> None:
    parameters = {
        "amplitude": sample("amplitude", dist.LogNormal(-0.5, 0.3)),
        "range": sample("range", dist.LogNormal(0, 0.3)),
    }
    noisy_covariance = compute_covariance(parameters, data["s"]) + 0.05 * jnp.eye(len(data["s"]))
    sample("y", dist.MultivariateNormal(covariance_matrix=noisy_covariance), obs=data["y"])


def derive_factor(data: Values) -> Values:
    # One matrix at a time: a batch waits for threads that the other devices hold, and never ends.
    return data | {"L": sequential_vmap(jnp.linalg.cholesky)(compute_covariance(data, data["t"]))}


def smoothed_counts_model(data: Values) -> None:
    level, z = sample("level", dist.Normal(0, 2)), sample("z", dist.Normal().expand(data["count"].shape))
    poisson_log("count", level + data["L"] @ z, data["count"])


def enzyme_model(data: Values) -> None:
    vmax, km = sample("Vmax", dist.LogNormal(0, 1)), sample("Km", dist.LogNormal(1, 1))
    sample("rate", dist.LogNormal(jnp.log(vmax * data["substrate"] / (km + data["substrate"])), 0.2), obs=data["rate"])


def derive_level(data: Values) -> Values:
    def kinetics(amount: jax.Array, _: jax.Array) -> jax.Array:
        return jnp.stack([-amount[0], amount[0] - data["Vmax"] * amount[1] / (data["Km"] + amount[1])])

    path = odeint(kinetics, jnp.array([data["dose"], 0.0]), jnp.append(0.0, data["time"]), rtol=1e-6, atol=1e-6)
    return data | {"level": path[1:, 1]}


def emax_model(data: Values) -> None:
    mean = (
        sample("Emax", dist.LogNormal(2, 0.5))
        * data["level"]
        / (sample("EC50", dist.LogNormal(1, 0.5)) + data["level"])
    )
    sample("effect", dist.Normal(mean, sample("sigma", dist.Exponential(1))), obs=data["effect"])


def survey_model(data: Values) -> None:
    prior = dist.Normal(sample("mu", dist.Normal(0, 2)), sample("tau", dist.HalfNormal()))
    log_odds = sample("log_odds", prior.expand(data["tested"].shape))
    sample("positive", dist.Binomial(data["tested"], logits=log_odds), obs=data["positive"])


def mortality_model(data: Values) -> None:
    beta = sample("beta", dist.Normal(0, 3).expand([2]))
    poisson_log("deaths", beta[0] + beta[1] * data["prevalence"], data["deaths"])


def validation_model(data: Values) -> None:
    mean = data["x_validation"] @ sample("gamma", dist.Normal(0, 2).expand(data["x"].shape[1:]))
    sample("measured", dist.Normal(mean, sample("sigma", dist.Exponential(1))), obs=data["measured"])


def cohort_model(data: Values) -> None:
    beta = sample("beta", dist.Normal(0, 2).expand([2]))
    sample("event", dist.Bernoulli(logits=beta[0] + beta[1] * data["score"]), obs=data["event"])


def derive_step(data: Values) -> Values:
    return data | {"carried": jnp.where(data["t"] == 1, 0, data["Q_t"] * (data["theta_prev"] + data["delta"]))}


def step_model(data: Values) -> None:
    mean = sample("a_t", dist.Normal()) + data["P_t"] * sample("theta_t", dist.Normal()) + data["carried"]
    sample("X_t", dist.Normal(mean, 1), obs=data["X_t"])


def assay_model(data: Values) -> None:
    sample("detected", dist.Binomial(200, sample("sensitivity", dist.Uniform())), obs=data["detected"])
    sample("cleared", dist.Binomial(400, sample("specificity", dist.Uniform())), obs=data["cleared"])


def corrected_survey_model(data: Values) -> None:
    beta = sample("beta", dist.Normal(0, 2).expand([2]))
    true_prevalence = jax.nn.sigmoid(beta[0] + beta[1] * data["age"])
    apparent = 1 - data["specificity"] + (data["sensitivity"] + data["specificity"] - 1) * true_prevalence
    sample("positive", dist.Binomial(data["tested"], apparent), obs=data["positive"])


def scale_error_model(data: Values) -> None:
    error = dist.Normal(sample("bias", dist.Normal()), sample("noise", dist.Exponential(1)))
    sample("repeated", error, obs=data["repeated"])


def growth_model(data: Values) -> None:
    beta, tau = sample("beta", dist.Normal(0, 5).expand([2])), sample("tau", dist.HalfNormal().expand([2]))
    level, rate = (
        sample(name, dist.Normal().expand([int(data["J"])]))[data["child"] - 1] for name in ("z_level", "z_rate")
    )
    mean = data["bias"] + beta[0] + tau[0] * level + (beta[1] + tau[1] * rate) * data["age"]
    sample("weight", dist.Normal(mean, data["noise"]), obs=data["weight"])


def compute_rbf_covariance(coordinates: jax.Array, length: jax.Array, nugget: float) -> jax.Array:
    return jnp.exp(-((coordinates[:, None] - coordinates) ** 2).sum(axis=2) / (2 * length**2)) + nugget * jnp.eye(
        len(coordinates)
    )


def soil_model(data: Values) -> None:
    noisy_covariance = compute_rbf_covariance(data["site"], sample("range", dist.LogNormal(0, 0.3)), 0.2)
    sample("moisture", dist.MultivariateNormal(covariance_matrix=noisy_covariance), obs=data["moisture"])


def derive_map(data: Values) -> Values:
    return data | {
        "L": sequential_vmap(jnp.linalg.cholesky)(compute_rbf_covariance(data["village"], data["range"], 0.05))
    }


def village_model(data: Values) -> None:
    level, amplitude = sample("level", dist.Normal(0, 2)), sample("amplitude", dist.LogNormal(-0.5, 0.3))
    random_field = data["L"] @ sample("z", dist.Normal().expand(data["infected"].shape))
    sample("infected", dist.Binomial(15, logits=level + amplitude * random_field), obs=data["infected"])


def tracing_model(data: Values) -> None:
    sample("days_ill", dist.Exponential(sample("recovery", dist.LogNormal(-1.5, 1))), obs=data["days_ill"])
    poisson_log(
        "secondary", jnp.log(sample("contact", dist.LogNormal(-1, 1))) + jnp.log(data["days_ill"]), data["secondary"]
    )


def derive_course(data: Values) -> Values:
    def compute_sir_derivatives(y: jax.Array, _: jax.Array) -> jax.Array:
        return jnp.stack([-data["contact"] * y[0] * y[1], (data["contact"] * y[0] - data["recovery"]) * y[1]])

    return data | {
        "ill": odeint(
            compute_sir_derivatives, jnp.array([0.99, 0.01]), jnp.append(0.0, data["day"]), rtol=1e-6, atol=1e-6
        )[1:, 1]
    }


def hospital_model(data: Values) -> None:
    mean = sample("background", dist.LogNormal(1, 1)) + sample("rate", dist.LogNormal(5, 1)) * data["ill"]
    sample("admitted", dist.NegativeBinomial2(mean, sample("dispersion", dist.Gamma(4, 0.4))), obs=data["admitted"])


def questionnaire_model(data: Values) -> None:
    ability = sample("ability", dist.Normal().expand(data["income"].shape))
    difficulty = sample("difficulty", dist.Normal(0, 2).expand([int(data["K"])]))
    sample(
        "correct",
        dist.Bernoulli(logits=ability[data["person"] - 1] - difficulty[data["item"] - 1]),
        obs=data["correct"],
    )


def earnings_model(data: Values) -> None:
    beta, sigma = sample("beta", dist.Normal(0, 3).expand([2])), sample("sigma", dist.Exponential(1))
    sample("income", dist.StudentT(5, beta[0] + beta[1] * data["ability"], sigma), obs=data["income"])


def first_stage_model(data: Values) -> None:
    mean = data["instrument"] @ sample("gamma", dist.Normal().expand(data["instrument"].shape[1:]))
    sample("exposure", dist.Normal(mean, sample("spread", dist.Exponential(1))), obs=data["exposure"])


def second_stage_model(data: Values) -> None:
    beta, sigma = sample("beta", dist.Normal(0, 2).expand([3])), sample("sigma", dist.Exponential(1))
    sample(
        "outcome",
        dist.Normal(beta[0] + beta[1] * data["predicted"] + beta[2] * data["age"], sigma),
        obs=data["outcome"],
    )


def week_model(data: Values) -> None:
    slope, risk = sample("a_t", dist.Normal(0, 0.5)), sample("theta_t", dist.Normal(0.9 * data["theta_prev"], 0.4))
    poisson_log("count_t", 1 + risk + slope * data["density"], data["count_t"])


MODELS = {
    "hpv": Models(prevalence_model, derive_cancer, cancer_model),
    "propensity": Models(treatment_model, derive_outcome, outcome_model),
    "pkpd": Models(pk_model, derive_pd, pd_model),
    "small_child": Models(
        make_regression_model("signal", "standard"), make_linear_predictor("reading"), dose_response_model
    ),
    "large_child": Models(
        make_regression_model("modelled_at_monitor", "measured"), make_linear_predictor("modelled"), disease_map_model
    ),
    "gaussian_process": Models(kernel_model, derive_factor, smoothed_counts_model),
    "ode": Models(enzyme_model, derive_level, emax_model),
    "large_parent": Models(
        survey_model, lambda data: data | {"prevalence": jax.nn.sigmoid(data["log_odds"])}, mortality_model
    ),
    "observations": Models(validation_model, lambda data: data | {"score": data["x"] @ data["gamma"]}, cohort_model),
    "longitudinal": Models(None, derive_step, step_model),
    "misclassification": Models(assay_model, dict, corrected_survey_model),
    "growth": Models(scale_error_model, dict, growth_model),
    "spatial": Models(soil_model, derive_map, village_model),
    "epidemic": Models(tracing_model, derive_course, hospital_model),
    "item_response": Models(questionnaire_model, dict, earnings_model),
    "instruments": Models(
        first_stage_model, lambda data: data | {"predicted": data["instrument"] @ data["gamma"]}, second_stage_model
    ),
    "surveillance": Models(None, dict, week_model),
}
