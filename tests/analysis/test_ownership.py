"""Tests the attribution of terms and parameters to modules, and the errors for programs that cannot be partitioned."""

import numpy as np
import pytest

from cutstan import CutModel
from cutstan.errors import CutstanError

DATA = {"N1": 3, "N2": 4, "y1": [0.4, 1.1, 0.7], "y2": [1.9, 0.8, 2.6, 1.2], "k": [0, 2, 0, 1], "U": 3.0, "J": 2}
DATA_BLOCK = "data { int N1; int N2; vector[N1] y1; vector[N2] y2; array[N2] int k; real U; int J; }\n"
CUT = {"a": ["y1"], "b": ["y2"]}
PARENT_STATEMENTS = "mu ~ normal(0, 1); s ~ exponential(1); t ~ normal(0, 1); y1 ~ normal(mu, s);\n"


def translate_model(model, cut=CUT, parameters="real mu; real<lower=0> s; real t;", functions_block="", data=DATA):
    code = f"{functions_block}{DATA_BLOCK}parameters {{ {parameters} }}\nmodel {{ {model} }}"
    return CutModel(stan_code=code, cut=cut).plan(data)


def verify_and_get_programs(translation):
    assert translation.verify()
    return [stage.program for stage in translation.plan.stages]


@pytest.mark.parametrize(
    ("child_statements", "child_fragment", "observes"),
    [
        ("target += normal_lpdf(y2 | mu + t, s) - N2 * normal_lccdf(0 | mu + t, s);", "lccdf", ["y2"]),
        ("y2 ~ normal(mu, 2 * s); target += -N2 * normal_lccdf(0 | mu, 2 * s);", "lccdf", ["y2"]),
        ("for (i in 1:N2) { y2[i] ~ normal(mu, 2); target += -normal_lcdf(U | mu, 2); }", "lcdf", ["y2"]),
        ("target += -N2 * log(s); target += -dot_self(y2 - t) / s;", "log(s)", ["y2"]),
        ("for (v in y2) { v ~ normal(mu, s); target += -normal_lcdf(U | mu, s); }", "lcdf", ["y2"]),
        ("for (i in 1:N2) { y2[i] ~ normal(mu + i, s); target += -log(Phi((mu + i) / s)); }", "Phi", ["y2"]),
        ("target += poisson_log_lpmf(k | log(s)) - J * poisson_lccdf(0 | s);", "lccdf", ["k"]),
        ("y2[1:3] - y1 ~ normal(t, 1); y2[4] ~ normal(t, 1);", "y2", ["y2"]),
        ("target += J > 0 ? normal_lpdf(y2 | t, 1) + normal_lpdf(y1 | mu, 9) : 0;", "y2", ["y2"]),
        ("y2 ~ normal(t, 1); target += 2 * normal_lccdf(U | mu, s);", "lccdf", ["y2", "U"]),
        ("target += -0.5 * dot_self((y2 - t) / s) - N2 * log(s);", "log(s)", ["y2"]),
        ("for (i in 1:N2) { target += -log(s); target += -0.5 * square((y2[i] - t) / s); }", "log(s)", ["y2"]),
        ("for (i in 1:N2) { 1 ~ bernoulli_logit(mu); for (j in 1:J) k[i] ~ poisson_log(t); }", "bernoulli", ["k"]),
        ("for (i in 1:N2) if (k[i] == 0) target += log_inv_logit(mu); else k[i] ~ poisson_log(t);", "logit", ["k"]),
        ("for (i in 1:N2) { real p = inv_logit(mu); if (k[i]) p = 1 - p; target += log(p); }", "logit", ["k"]),
        ("for (i in 1:N2) { if (k[i] > 0) continue; target += log_inv_logit(mu + t); }", "logit", ["k"]),
        ("for (v in y2) target += log_mix(0.3, normal_lpdf(v | mu, 1), normal_lpdf(v | t * y1[1], 1));", "mix", ["y2"]),
    ],
)
def test_child_likelihood_terms_are_excluded_from_the_parent_program(child_statements, child_fragment, observes):
    translation = translate_model(PARENT_STATEMENTS + child_statements, {"a": ["y1"], "b": observes})
    assert child_fragment not in verify_and_get_programs(translation)[0]
    assert "observes" in str(translation)


def test_truncation_constant_of_upstream_values_is_attributed_to_its_variate():
    model = PARENT_STATEMENTS + "c ~ normal(3, 1); target += -normal_lcdf(s | 3, 1); y2 ~ normal(c + t, 1);"
    parent, child = verify_and_get_programs(
        translate_model(model, parameters="real mu; real<lower=0> s; real t; real<upper=s> c;")
    )
    assert "lcdf" not in parent and "lcdf" in child


def test_a_parameter_that_bounds_an_upstream_one_is_upstream():
    model = "top ~ normal(2, 1); mu ~ normal(0, 1); y1 ~ normal(mu, 1); y2 ~ normal(top, 1);"
    assert translate_model(model, parameters="real top; real<upper=top> mu;").inferred_in == ["a", "a"]


def test_child_infers_the_correlation_between_effects_of_two_modules():
    parameters = "vector<lower=0>[2] tau; cholesky_factor_corr[2] L; array[J] vector[2] b;"
    model = """tau ~ exponential(1); L ~ lkj_corr_cholesky(2);
    b ~ multi_normal_cholesky([0, 0]', diag_pre_multiply(tau, L));
    y1 ~ normal(b[1, 2] + b[2, 2], 1); y2 ~ normal(b[1, 1] + b[2, 1], 1);"""
    translation = translate_model(model, parameters=parameters)
    module_by_label = dict(zip(translation.plan.get_labels(), translation.inferred_in, strict=True))
    assert [module_by_label[name] for name in ("tau[1]", "tau[2]", "L[2,1]", "b[1,1]", "b[1,2]")] == [
        "b",
        "a",
        "b",
        "b",
        "a",
    ]
    assert translation.verify()


@pytest.mark.parametrize(
    ("child_statements", "message"),
    [
        ("y2 ~ normal(t, s); target += -U * s;", "no variate"),
        ("y2 ~ normal(mu, s); target += -4 * log(Phi(mu / s));", "no variate"),
        ("y2 ~ normal(mu, s); target += -7 * normal_lccdf(0 | mu, s);", "cannot be divided"),
        ("mu ~ normal(y2, 1);", "no term is a density of its data"),
        ("y2 ~ normal(t, 1); target += normal_lpdf(t | 0, s) - log(Phi(1 / s));", "no variate"),
        ("y2 ~ normal(mu + t, 1); target += normal_lccdf(U | mu, s);", "U, which no module observes"),
        ("y2 ~ normal(t, 1); target += log_mix(0.5, poisson_log_lpmf(k | mu), poisson_log_lpmf(k | t));", "k, which"),
        ("y2[1:3] - y1 ~ normal(t, 1); y2 ~ normal(t, 1);", "cannot be divided between the modules a and b"),
        ("y2 ~ normal(t, 1); target += log1p_exp(target());", "target()"),
        ("y2 ~ normal(t, 1); y2[9] ~ normal(t, 1);", "index 9 is outside 1 to 4"),
        ("y2 ~ normal(t + y1, 1);", "sizes 4 and 3"),
    ],
)
def test_unattributable_term_raises_with_its_line_number(child_statements, message):
    with pytest.raises(CutstanError, match=message.replace("(", r"\(").replace(")", r"\)")) as error_info:
        translate_model(PARENT_STATEMENTS + child_statements)
    assert error_info.value.location.line == 4 and error_info.value.hint


def test_error_names_the_unobserved_elements():
    with pytest.raises(CutstanError, match=r"y2\[3:4\], which no module observes"):
        translate_model(PARENT_STATEMENTS + "y2 ~ normal(t, 1);", {"a": ["y1"], "b": ["y2[1:2]"]})


def test_purely_syntactic_dependence_raises_unless_the_cut_has_a_decision():
    model = "mu ~ normal(0, 1); t ~ normal(0, 1); y1 ~ normal(mu + t - t, 1); y2 ~ normal(mu + t, 1);"
    with pytest.raises(CutstanError, match="does not change with it") as error_info:
        translate_model(model, parameters="real mu; real t;").verify()
    assert 'inferred_in = ["b"]' in error_info.value.hint
    cut = {
        "module": [{"name": name, "observes": observes} for name, observes in CUT.items()],
        "parameter": {"t": {"inferred_in": ["b"]}},
    }
    translation = translate_model(model, cut, "real mu; real t;")
    assert translation.verify() and translation.inferred_in[:2] == ["a", "b"]


def test_a_covariance_matrix_is_divided_only_into_a_block_and_the_rest():
    model = "S ~ inv_wishart(4, identity_matrix(2)); y1 ~ normal(0, S[1, 1] + S[2, 2]); y2 ~ normal(S[1, 2], 1);"
    with pytest.raises(CutstanError, match="cov_matrix cannot be divided"):
        translate_model(model, parameters="cov_matrix[2] S;")


def test_child_infers_its_row_of_a_correlation_cholesky_factor():
    model = "L ~ lkj_corr_cholesky(2); b ~ multi_normal_cholesky([0, 0, 0]', L);"
    model += "y1 ~ normal(b[1] + b[2], 1); y2 ~ normal(b[3], 1);"
    translation = translate_model(model, parameters="vector[3] b; cholesky_factor_corr[3] L;")
    module_by_label = dict(zip(translation.plan.get_labels(), translation.inferred_in, strict=True))
    assert translation.verify() and [module_by_label[f"L[{indices}]"] for indices in ("2,1", "3,1", "3,2")] == [
        "a",
        "b",
        "b",
    ]


def test_either_triangle_of_a_symmetric_matrix_reaches_the_child():
    model = "to_vector(R) ~ normal(0, 2); y1 ~ normal(R[1, 2], 1); y2 ~ normal(R[1, 2] + t, 1);"
    assert translate_model(model, parameters="corr_matrix[3] R; real t;").verify()


def test_verification_detects_an_incorrect_partition():
    translation = translate_model(PARENT_STATEMENTS + "y2 ~ normal(mu + t, 1);")
    translation.dependence.likelihood_rows[1] = translation.dependence.likelihood_rows[1][1:]
    with pytest.raises(CutstanError, match="not partitioned correctly"):
        translation.verify()


def test_explain_lists_the_dependency_lines_of_a_parameter():
    model = "\ntop ~ normal(0, 1);\nmu ~ normal(top, 1);\nreal m = 2 * mu;\ny1 ~ normal(m, 1);\ny2 ~ normal(top, 1);"
    lines = translate_model(model, parameters="real top; real mu;").explain("top").splitlines()
    assert "inferred in a" in lines[0] and "given to b" in lines[-1]
    assert [line.split(": ")[1] for line in lines[1:-1]] == model.splitlines()[2:5]


def test_a_random_number_in_transformed_data_follows_the_seed_and_is_the_same_in_every_module():
    code = f"""{DATA_BLOCK} transformed data {{ real unused = normal_rng(0, 1); real r = normal_rng(0, 1); }}
    parameters {{ real mu; real t; }} model {{ y1 ~ normal(mu + r, 1); y2 ~ normal(mu + t + r, 1); }}
    generated quantities {{ real seen = r; }}"""
    model = CutModel(stan_code=code, cut=CUT)
    values = [{float(stage.data["r"]) for stage in model.plan(DATA, seed=seed).plan.stages} for seed in (1, 2)]
    assert [len(distinct_values) for distinct_values in values] == [1, 1] and values[0] != values[1]
    assert model.plan(DATA).verify()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y1": [1.0, 2.0]}, r"y1 is declared with size \[3\], from \[N1\], but the data give size \[2\]"),
        ({"k": [0, 1.5, 0, 1]}, r"k\[2\] is 1.5, but must be a whole number"),
        ({"U": [1.0, 2.0]}, "U is declared with a single number"),
    ],
)
def test_invalid_data_are_reported_at_their_declaration(overrides, message):
    with pytest.raises(CutstanError, match=message) as error_info:
        translate_model(PARENT_STATEMENTS + "y2 ~ normal(t, 1);", data=DATA | overrides)
    assert error_info.value.location.line == 1


def test_data_changed_in_place_are_analysed_again():
    code = f"{DATA_BLOCK} parameters {{ real mu; real t; }} model {{ y1 ~ normal(mu + U * t, 1); y2 ~ normal(t, 1); }}"
    model, data = CutModel(stan_code=code, cut=CUT), DATA | {"U": np.array(1.0)}
    assert model.plan(data).inferred_in == ["a", "a"]
    data["U"][...] = 0
    assert model.plan(data).inferred_in == ["a", "b"]


def test_plan_without_data_treats_each_container_as_one_node():
    model = PARENT_STATEMENTS + "for (i in 1:N2) { real m = mu + t; y2[i] ~ normal(m, 1); }"
    assert translate_model(model, data=None).factorisation.formula() == "p(mu, s | y1) p(t | mu, y2)"


def test_censored_parameter_is_inferred_by_the_module_that_observes_its_bound():
    model = PARENT_STATEMENTS + "c ~ normal(mu, s); y2 ~ normal(mu + t, 1);"
    parameters = "real mu; real<lower=0> s; real t; real<lower=U> c;"
    assert translate_model(model, {"a": ["y1", "U"], "b": ["y2"]}, parameters).inferred_in == ["a", "a", "b", "a"]
    assert translate_model(model, {"all": ["y1", "y2"]}, parameters).inferred_in == ["all"] * 4
    with pytest.raises(CutstanError, match="censored at U"):
        translate_model(model, CUT, parameters)


@pytest.mark.parametrize("prior", ["target += -0.5 * dot_self(z - mu);", "(z - mu) ~ std_normal();"])
def test_mean_of_a_prior_without_a_bare_variate_is_an_ancestor(prior):
    model = f"mu ~ normal(0, 1); {prior} y1 ~ normal(z[1], 1); y2 ~ normal(z[2] + mu, 1);"
    assert translate_model(model, parameters="real mu; vector[2] z;").inferred_in == ["a", "a", "b"]


def test_shared_truncation_constant_makes_the_parent_sample_the_entire_vector():
    model = "mu ~ normal(0, 1); z ~ normal(mu, 1); target += -J * normal_lccdf(0 | mu, 1);"
    model += "y1 ~ normal(z[1], 1); y2 ~ normal(z[2], 1);"
    translation = translate_model(model, parameters="real mu; vector<lower=0>[J] z;")
    assert "z ~ normal(mu, 1)" in verify_and_get_programs(translation)[0] and translation.inferred_in == ["a", "a", "b"]


def test_threshold_creates_a_dependence_but_offset_does_not():
    model = "[t, z, c] ~ normal(0, 1); y1 ~ normal(c > 0.3 ? z : 0, 1); y2 ~ normal(t + c, 1);"
    translation = translate_model(model, parameters="real t; real<offset=t> z; real c;")
    assert translation.verify() and translation.inferred_in == ["b", "a", "a"]


def test_prior_only_takes_the_marginal_of_one_element_of_a_joint_prior():
    model = "z ~ multi_normal([0, 0]', [[1, 0.8], [0.8, 1]]); y1 ~ normal(sum(z), 1);"
    assert translate_model(model, {"a": ["y1"], "prior_only": ["z[2]"]}, "vector[2] z;").inferred_in == ["a", "prior"]


def test_a_rejection_inside_a_function_is_kept():
    check = 'functions { void check(real a) { if (a < 0) reject("negative"); } }'
    parent, child = verify_and_get_programs(
        translate_model(PARENT_STATEMENTS + "check(t); y2 ~ normal(t, 1);", functions_block=check)
    )
    assert "check(t)" in child and "check" not in parent


def test_all_of_a_matrix_is_computed_before_it_is_factorised():
    model = """matrix[N2, N2] K; for (i in 1:N2) for (j in 1:N2) K[i, j] = exp(-abs(i - j) / s);
    vector[N2] f = cholesky_decompose(K) * z; z ~ std_normal(); s ~ exponential(1); y2 ~ normal(f, 1);"""
    translation = translate_model(model, {"a": ["y2[:2]"], "b": ["y2[3:]"]}, "real<lower=0> s; vector[N2] z;")
    assert translation.verify() and translation.inferred_in == ["a", "a", "a", "b", "b"]


def test_a_later_modules_part_of_a_shared_computation_does_not_silently_truncate_the_parent():
    code = """data { real y1; real y2; } parameters { real mu; real<lower=1> z; }
    model { vector[2] m = [mu, sqrt(z - mu)]'; z ~ normal(10, 1); y1 ~ normal(m[1], 0.5); y2 ~ normal(m[2], 1); }"""
    with pytest.raises(CutstanError, match="would be truncated"):
        CutModel(stan_code=code, cut=CUT).sample({"y1": 2, "y2": 3}, seed=1, draws=400)


def test_zero_multinomial_count_creates_a_dependence_but_zero_binomial_trials_do_not():
    multinomial_translation = translate_model(
        "k ~ multinomial(p); y2 ~ normal(p, 1);", {"a": ["k"], "b": ["y2"]}, "simplex[N2] p;"
    )
    assert multinomial_translation.verify() and multinomial_translation.inferred_in == ["a"] * 4
    binomial_translation = translate_model(
        "k ~ binomial_logit(k, p); y2 ~ normal(p, 1);", {"a": ["k"], "b": ["y2"]}, "vector[N2] p;"
    )
    assert binomial_translation.verify() and binomial_translation.inferred_in == ["b", "a", "b", "a"]


def test_stage_without_placeholders_skips_the_support_boundary_check():
    model = "vector[N2] m = t * mu * y2; " + PARENT_STATEMENTS + "k ~ poisson_log(m);"
    translation = translate_model(model, {"a": ["y1"], "b": ["k"]})
    assert translation.verify()
    translation.verify_draws(lambda count: pytest.fail("the draws were read"))


def test_analysis_is_cached_for_validated_data_but_not_for_different_values():
    model = CutModel(
        stan_code=f"{DATA_BLOCK}parameters {{ real t; }} model {{ y1 ~ normal(t, U); }}", cut={"a": ["y1"]}
    )
    translation = model.plan(DATA | {"U": 3, "J": 2.0})
    assert model.plan(translation.data).writer is translation.writer
    assert model.plan(DATA | {"U": 3.5}).writer is not translation.writer
