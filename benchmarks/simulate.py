"""Simulates the data of the cases. Each function is named after its case, and takes `rng` and the child's `size`."""

import numpy as np


def _logistic(x):
    return 1 / (1 + np.exp(-x))


def _sample_field(rng, coordinates, amplitude=0.6, range_=1.0):
    covariance = amplitude**2 * np.exp(-np.abs(coordinates[:, None] - coordinates) / range_)
    return np.linalg.cholesky(covariance) @ rng.normal(size=len(coordinates))


def small_child(rng, size):
    signal, reading, tested = rng.normal(size=15), np.linspace(-2, 2, size), np.full(size, 10)
    standard = 0.2 + 0.9 * signal + 0.4 * rng.normal(size=15)
    dead = rng.binomial(tested, _logistic(-0.5 + 1.5 * (0.2 + 0.9 * reading)))
    return {
        "M": 15,
        "signal": signal,
        "standard": standard,
        "N": size,
        "reading": reading,
        "tested": tested,
        "dead": dead,
    }


def large_child(rng, size):
    at_monitor, modelled, log_expected = rng.normal(size=25), rng.normal(size=size), rng.normal(1.5, 0.5, size)
    risk = log_expected + 0.3 * (0.1 + 0.8 * modelled) + 0.3 * rng.normal(size=size)
    monitors = {"M": 25, "modelled_at_monitor": at_monitor, "measured": rng.normal(0.1 + 0.8 * at_monitor, 0.4)}
    return monitors | {
        "N": size,
        "modelled": modelled,
        "log_expected": log_expected,
        "cases": rng.poisson(np.exp(risk)),
    }


def gaussian_process(rng, size):
    s, t = np.linspace(0, 15, 30), np.linspace(0, 20, size)
    y = _sample_field(rng, s) + 0.05**0.5 * rng.normal(size=30)
    return {"M": 30, "s": s, "y": y, "N": size, "t": t, "count": rng.poisson(np.exp(0.5 + _sample_field(rng, t)))}


def ode(rng, size):
    vmax, km, dose, steps = 1.2, 3.0, 20.0, 1000
    substrate, time = np.geomspace(0.3, 30, 20), np.linspace(0, 24, size + 1)[1:]
    gut_amount, blood_concentration, level = dose, 0.0, []
    for _ in time:  # Euler's method is exact enough to make up data
        for _ in range(steps):
            step = time[0] / steps
            gut_amount, blood_concentration = (
                gut_amount * (1 - step),
                blood_concentration + step * (gut_amount - vmax * blood_concentration / (km + blood_concentration)),
            )
        level.append(blood_concentration)
    rate = vmax * substrate / (km + substrate) * rng.lognormal(0, 0.2, 20)
    effect = rng.normal(8 * np.array(level) / (3 + np.array(level)), 0.6)
    return {"M": 20, "substrate": substrate, "rate": rate, "N": size, "dose": dose, "time": time, "effect": effect}


def large_parent(rng, size):
    prevalence, tested = _logistic(rng.normal(-1, 0.8, size)), rng.integers(30, 120, size)
    deaths = rng.poisson(np.exp(1 + 2 * prevalence))
    return {"N": size, "tested": tested, "positive": rng.binomial(tested, prevalence), "deaths": deaths}


def observations(rng, size):
    gamma, validation = np.array([0.8, -0.5, 0.3]), rng.normal(size=(1000, 3))
    study = {"K": 3, "M": 1000, "x_validation": validation, "measured": rng.normal(validation @ gamma, 1)}
    x = rng.normal(size=(size, 3)).round(3)
    return study | {"N": size, "x": x, "event": rng.binomial(1, _logistic(-1 + 0.7 * x @ gamma))}


def misclassification(rng, size):
    age, tested = np.linspace(-1.5, 1.5, size), rng.integers(60, 140, size)
    positive = rng.binomial(tested, 0.04 + 0.84 * _logistic(-0.8 + 0.7 * age))
    study = {"detected": rng.binomial(200, 0.88), "cleared": rng.binomial(400, 0.96)}
    return study | {"N": size, "age": age, "tested": tested, "positive": positive}


def growth(rng, size):
    children = size // 5
    child, age = np.repeat(np.arange(children), 5), rng.uniform(-1, 1, size)
    mean = 0.2 + rng.normal(3, 0.6, children)[child] + rng.normal(1, 0.4, children)[child] * age
    scale = {"M": 60, "repeated": rng.normal(0.2, 0.5, 60)}
    return scale | {"J": children, "N": size, "child": child + 1, "age": age, "weight": rng.normal(mean, 0.5)}


def spatial(rng, size):
    def sample_field(coordinates, nugget):
        covariance = np.exp(-((coordinates[:, None] - coordinates) ** 2).sum(axis=2) / 2) + nugget * np.eye(
            len(coordinates)
        )
        return np.linalg.cholesky(covariance) @ rng.normal(size=len(coordinates))

    site, village = rng.uniform(0, 6, (40, 2)), rng.uniform(0, 6, (size, 2))
    soil = {"M": 40, "site": site, "moisture": sample_field(site, 0.2)}
    infected = rng.binomial(15, _logistic(-0.5 + 0.6 * sample_field(village, 0.05)))
    return soil | {"N": size, "village": village, "infected": infected}


def epidemic(rng, size):
    contact, recovery, steps = 0.45, 0.2, 100
    days_ill, susceptible, infected_fraction, infected_path = rng.exponential(1 / recovery, 300), 0.99, 0.01, []
    for _ in range(size):
        for _ in range(steps):
            new_infections = contact * susceptible * infected_fraction / steps
            susceptible, infected_fraction = (
                susceptible - new_infections,
                infected_fraction + new_infections - recovery * infected_fraction / steps,
            )
        infected_path.append(infected_fraction)
    admitted = rng.poisson((3 + 150 * np.array(infected_path)) * rng.gamma(10, 0.1, size))
    tracing = {"M": 300, "days_ill": days_ill, "secondary": rng.poisson(contact * days_ill)}
    return tracing | {"N": size, "day": np.arange(1.0, size + 1), "admitted": admitted}


def item_response(rng, size):
    ability, difficulty = rng.normal(size=size), rng.normal(size=12)
    person, item = np.divmod(np.arange(12 * size), 12)
    correct = rng.binomial(1, _logistic(ability[person] - difficulty[item]))
    answers = {"K": 12, "M": 12 * size, "person": person + 1, "item": item + 1, "correct": correct}
    return answers | {"N": size, "income": 1 + 0.5 * ability + 0.7 * rng.standard_t(5, size)}


def instruments(rng, size):
    instrument, age, confounder = rng.normal(size=(size, 3)).round(3), rng.normal(size=size), rng.normal(size=size)
    exposure = rng.normal(instrument @ [0.3, 0.2, -0.1] + confounder, 1)
    outcome = rng.normal(0.5 * exposure + 0.2 * age + confounder, 1)
    measured = {"age": age.round(3), "exposure": exposure.round(3), "outcome": outcome.round(3)}
    return {"K": 3, "N": size, "instrument": instrument} | measured


def surveillance(rng, size):
    density, risk, count = rng.normal(size=8), 0.0, []
    for _ in range(size):
        risk = rng.normal(0.9 * risk, 0.4)
        count.append(rng.poisson(np.exp(1 + risk + rng.normal(0, 0.3) * density)))
    return {"T": size, "n": 8, "density": density, "count": np.array(count)}
