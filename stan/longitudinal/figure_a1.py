"""Redraws Figure A1 of Liu and Goudie: the cut and full Bayes when the link between time points is wrong by delta.

    python stan/longitudinal/figure_a1.py [--output figure_a1.png] [--draws 1000]

The data were simulated with theta[t] = 10 sin(t) and no bias in the link.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cutstan import CutModel

HERE = Path(__file__).parent
COLOURS = {"cut": "#0072b2", "full Bayes": "#e69f00"}
SCENARIOS = {-2: "link biased by -2", 0: "link not biased", 2: "link biased by +2"}


def estimate(draws: int) -> pd.DataFrame:
    """A row per link, method and time point, with the truth and the posterior's mean and sd."""
    data = json.loads((HERE / "data.json").read_text())
    truth = 10 * np.sin(np.arange(1, data["T"] + 1))
    models = {
        "cut": CutModel(stan_file=HERE / "model.stan", cut=HERE / "cut.toml"),
        "full Bayes": CutModel(stan_file=HERE / "model.stan", cut={"all": ["X"]}),
    }
    parts = []
    for delta in SCENARIOS:
        for method, model in models.items():
            theta = model.sample(data={**data, "delta": delta}, draws=draws, seed=1).stan_variable("theta")
            columns = {"truth": truth, "mean": theta.mean(axis=0), "sd": theta.std(axis=0)}
            parts.append(pd.DataFrame({"delta": delta, "method": method, **columns}))
    return pd.concat(parts, ignore_index=True).eval("bias = mean - truth")


def tabulate(estimates: pd.DataFrame) -> pd.DataFrame:
    return estimates.groupby(["delta", "method"])["bias"].agg(
        mean_bias="mean", se="sem", sd="std", share_too_high=lambda bias: (bias > 0).mean()
    )


def draw(estimates: pd.DataFrame) -> Figure:
    """The boxes show each method's biases divided by their own sd."""
    figure = Figure(figsize=(8.5, 9.5), layout="constrained")
    for (delta, title), (scatter, boxes) in zip(SCENARIOS.items(), figure.subplots(3, 2), strict=True):
        scatter.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        boxes.axhline(0, color="grey", linewidth=0.8)
        for index, (method, colour) in enumerate(COLOURS.items()):
            rows = estimates[(estimates["delta"] == delta) & (estimates["method"] == method)]
            scatter.scatter(rows["truth"], rows["mean"], s=10, color=colour, label=method)
            style = {"patch_artist": True, "boxprops": {"facecolor": colour}, "medianprops": {"color": "black"}}
            boxes.boxplot(rows["bias"] / rows["bias"].std(), positions=[index], widths=0.5, **style)
        scatter.set(title=title, xlabel="true theta[t]", ylabel="posterior mean")
        scatter.legend(frameon=False)
        boxes.set(title=title, ylabel="bias / its sd", xticks=range(len(COLOURS)), xticklabels=list(COLOURS))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", default="figure_a1.png")
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    estimates = estimate(options.draws)
    print(tabulate(estimates).round(3).to_string())
    draw(estimates).savefig(options.output, dpi=120)


if __name__ == "__main__":
    main()
