import runpy

import numpy as np
import pytest
from support.fits import get_case_fit, load_case_model
from support.reference import case

from cutstan.explore import sweep
from cutstan.report import plot_audit, plot_comparison, plot_graph, plot_influence, plot_order, save_plots
from cutstan.report.figures import RED


def plan_case(name, cut=None):
    return load_case_model(name, cut).plan(case(name) / "data.json")


def get_labels(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def count_cut_edges(figure):
    return sum(line.get_color() == RED for line in figure.axes[0].lines) / 2


@pytest.mark.parametrize(("influence", "cut_edge_count", "has_label"), [(0, 1, False), (0.25, 0, True), (1, 0, False)])
def test_the_graph_marks_the_edges_that_are_cut(influence, cut_edge_count, has_label):
    figure = plot_graph(plan_case("hpv", {"a": ["nhpv"], "b": {"observes": ["ncases"], "influence": influence}}))
    assert {"a", "b", "phi", "theta", "nhpv", "ncases"} <= set(get_labels(figure))
    assert (count_cut_edges(figure), "0.25" in get_labels(figure)) == (cut_edge_count, has_label)


def test_long_step_sequences_are_collapsed():
    plan = plan_case("longitudinal")
    for figure in (plot_graph(plan), plot_order(plan)):
        assert {"step[1]", "step[4]\nto\nstep[99]", "step[100]"} <= set(get_labels(figure))
        assert figure.get_figwidth() < 14


def test_parameters_with_the_same_neighbours_are_grouped():
    figure = plot_graph(plan_case("pkpd"))
    assert count_cut_edges(figure) == 1 and "sigma_pk" in get_labels(figure)


def test_unordered_modules_share_an_x_coordinate():
    x = {text.get_text(): text.get_position()[0] for text in plot_order(plan_case("slice_diamond")).axes[0].texts}
    assert x["top"] < x["left"] == x["right"] < x["bottom"]


def test_dollar_signs_are_not_parsed_as_mathtext(tmp_path):
    paths = save_plots(plan_case("hpv", {"$\\oops{$": ["nhpv"], "癌": ["ncases"]}), tmp_path)
    assert [path.read_bytes()[:4] for path in paths] == [b"\x89PNG"] * 2


def test_overlaid_densities_have_the_draws_mass_and_mean():
    cut = get_case_fit("hpv")
    full = load_case_model("hpv", {"all": ["nhpv", "ncases"]}).sample(data=case("hpv") / "data.json", seed=1)
    (panel,) = plot_comparison({"cut": cut, "full": full}, "theta[2]").axes
    for line, fit in zip(panel.lines, (cut, full), strict=True):
        x, y = line.get_data()
        assert np.trapezoid(y, x) == pytest.approx(1, abs=0.01)
        assert np.trapezoid(x * y, x) == pytest.approx(fit.theta[:, 1].mean(), rel=0.02)


def test_the_influence_path_shows_the_scores_and_the_variables_of_the_sweep():
    model, data = load_case_model("biased_normal"), case("biased_normal") / "data.json"
    result = sweep(model, data, [0, 0.5, 1], predict="reliable", folds=2, vars="phi", draws=1000, seed=1)
    score, path = plot_influence(result).axes
    assert (score.get_title(), path.get_title()) == ("Score of reliable", "phi")
    assert list(score.lines[0].get_ydata()) == result.scores["elpd"].tolist()
    assert list(path.lines[0].get_ydata()) == pytest.approx(result.path["q50"].tolist())


def test_plot_audit_shows_each_childs_bias_bound():
    figure, report = plot_audit(get_case_fit("hpv")), get_case_fit("hpv").run.reports["cancer"]
    assert [panel.get_title() for panel in figure.axes] == ["cancer"]
    assert list(figure.axes[0].lines[0].get_ydata()) == report["audits"][0]["bias"]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_figure_a1_shows_full_bayes_biased_and_the_cut_centred():
    script = runpy.run_path(case("longitudinal") / "figure_a1.py")
    estimates = script["estimate"](1000)
    table = script["tabulate"](estimates)
    assert (
        table.loc[(-2, "full Bayes"), "share_too_high"] > 0.95 > 0.05 > table.loc[(2, "full Bayes"), "share_too_high"]
    )
    cut = table.xs("cut", level="method")
    assert (cut["mean_bias"].abs() < 3 * cut["se"]).all()
    assert len(script["draw"](estimates).axes) == 6
