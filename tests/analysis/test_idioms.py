"""One linear-Gaussian model, written in many ways. Each must give the same closed-form cut."""

import numpy as np
import pytest
from support.exact import assert_cut_is, compute_exact_cut

SOURCE = np.array([2, 1, 2, 2, 1, 1, 2, 1, 2])
Y = np.array([3.1, 0.4, 2.2, 2.9, -0.3, 1.1, 3.6, 0.2, 2.4])
FIRST_ROWS, SECOND_ROWS = np.flatnonzero(SOURCE == 1), np.flatnonzero(SOURCE == 2)
X = np.column_stack([np.ones(9), SOURCE == 2])
SD = np.array([1, 0.7])
DATA = {
    **{
        "N": 9,
        "N1": 4,
        "N2": 5,
        "y": Y,
        "y1": Y[FIRST_ROWS],
        "y2": Y[SECOND_ROWS],
        "ys": np.concatenate([Y[FIRST_ROWS], Y[SECOND_ROWS]]),
    },
    **{"source": SOURCE, "X": X, "s": SD, "i1": FIRST_ROWS + 1, "i2": SECOND_ROWS + 1, "n": [4, 5], "on": 1, "off": 0},
    "wide": [[*Y[FIRST_ROWS], np.nan], Y[SECOND_ROWS]],
}
DATA_BLOCK = """data { int N; int N1; int N2; vector[N] y; vector[N1] y1; vector[N2] y2; vector[N] ys;
array[N] int source; matrix[N, 2] X; vector[2] s; array[N1] int i1; array[N2] int i2; array[2] int n;
int on; int off; matrix[2, 5] wide; }"""
EXPECTED_CUT = compute_exact_cut(
    ["phi", "theta"],
    [0.5, 0],
    np.diag([0.36, 0.16]),
    [(["phi"], X[FIRST_ROWS], 1, Y[FIRST_ROWS]), (["theta"], X[SECOND_ROWS], 0.7, Y[SECOND_ROWS])],
)
SEPARATE_CUT, ROW_CUT = (["y1"], ["y2"]), (["y[source == 1]"], ["y[source == 2]"])
SORTED_CUT, WIDE_CUT = (["ys[1:N1]"], ["ys[(N1 + 1):]"]), (["wide[1]"], ["wide[2, :]"])
PRIORS = "phi ~ normal(0.5, 0.6); theta ~ normal(0, 0.4);"
LIKELIHOODS = "y1 ~ normal(phi, 1); y2 ~ normal(phi + theta, 0.7);"


def make_program(
    model,
    *,
    priors=PRIORS,
    functions="",
    transformed_data="",
    transformed_parameters="",
    parameters="real phi; real theta;",
):
    return f"""functions {{ {functions} }} {DATA_BLOCK}
    transformed data {{ {transformed_data} }} parameters {{ {parameters} }}
    transformed parameters {{ {transformed_parameters} }} model {{ {model} {priors} }}"""


IDIOMS = {
    "indicator times parameter": (ROW_CUT, make_program("y ~ normal(phi + theta * X[:, 2], s[source]);")),
    "indicator in a loop": (
        ROW_CUT,
        make_program("for (i in 1:N) y[i] ~ normal(phi + theta * (source[i] == 2), s[source[i]]);"),
    ),
    "conditional operator": (
        ROW_CUT,
        make_program("for (i in 1:N) y[i] ~ normal(source[i] == 1 ? phi : phi + theta, s[source[i]]);"),
    ),
    "index arrays": (ROW_CUT, make_program("y[i1] ~ normal(phi, 1); y[i2] ~ normal(phi + theta, 0.7);")),
    "indexed means": (ROW_CUT, make_program("vector[2] m = [phi, phi + theta]'; y ~ normal(m[source], s[source]);")),
    "means filled in a loop": (
        ROW_CUT,
        make_program(
            "y ~ normal(m, s[source]);",
            transformed_parameters="vector[N] m; for (i in 1:N) { m[i] = phi; if (source[i] == 2) m[i] += theta; }",
        ),
    ),
    "means scattered": (
        ROW_CUT,
        make_program("vector[N] m = rep_vector(phi, N); m[i2] += theta; y ~ normal(m, s[source]);"),
    ),
    "glm with zeros": (ROW_CUT, make_program("y ~ normal_id_glm(X[:, 2:2], phi, [theta]', s[source]);")),
    "sparse matrix": (
        ROW_CUT,
        make_program(
            "y ~ normal(csr_matrix_times_vector(N, 2, w, v, u, [phi, theta]'), s[source]);",
            transformed_data="vector[14] w = csr_extract_w(X); array[14] int v = csr_extract_v(X);"
            "array[N + 1] int u = csr_extract_u(X);",
        ),
    ),
    "rows dot product": (
        ROW_CUT,
        make_program("for (i in 1:N) y[i] ~ normal(dot_product(X[i], [phi, theta]), s[source[i]]);"),
    ),
    "residuals as the variate": (
        ROW_CUT,
        make_program("vector[N] r = (y - X * [phi, theta]') ./ s[source]; r ~ std_normal();"),
    ),
    "explicit sum of squares": (
        ROW_CUT,
        make_program("target += -0.5 * dot_self((y - X * [phi, theta]') ./ s[source]);"),
    ),
    "elementwise target": (ROW_CUT, make_program("target += -0.5 * square((y - X * [phi, theta]') ./ s[source]);")),
    "pointwise log likelihood": (
        ROW_CUT,
        make_program(
            "target += sum(ll);",
            transformed_parameters="vector[N] ll; "
            "for (i in 1:N) ll[i] = normal_lpdf(y[i] | X[i] * [phi, theta]', s[source[i]]);",
        ),
    ),
    "weighted pointwise terms": (
        ROW_CUT,
        make_program(
            "vector[N] ll; for (i in 1:N) ll[i] = normal_lpdf(y[i] | X[i] * [phi, theta]', 1);"
            "target += dot_product(inv_square(s[source]), ll);"
        ),
    ),
    "continue": (
        ROW_CUT,
        make_program(
            "for (i in 1:N) { if (source[i] == 1) { y[i] ~ normal(phi, 1); continue; }"
            "y[i] ~ normal(phi + theta, 0.7); }"
        ),
    ),
    "while": (
        ROW_CUT,
        make_program(
            "int i = 0; while (1) { i += 1; if (i > N) break; y[i] ~ normal(X[i] * [phi, theta]', s[source[i]]); }"
        ),
    ),
    "for each": (
        ROW_CUT,
        make_program("for (i in i1) y[i] ~ normal(phi, 1); for (v in y[i2]) v ~ normal(phi + theta, 0.7);"),
    ),
    "rows sorted in transformed data": (
        ROW_CUT,
        make_program(
            "a ~ normal(phi, 1); b ~ normal(phi + theta, 0.7);",
            transformed_data="vector[N1] a; vector[N2] b; { int j = 1; int k = 1; for (i in 1:N) "
            "if (source[i] == 1) { a[j] = y[i]; j += 1; } else { b[k] = y[i]; k += 1; } }",
        ),
    ),
    "sort order from Stan": (
        ROW_CUT,
        make_program(
            "y[order[:N1]] ~ normal(phi, 1); y[order[N1 + 1:]] ~ normal(phi + theta, 0.7);",
            transformed_data="array[N] int order = sort_indices_asc(source);",
        ),
    ),
    "user density over both": (
        ROW_CUT,
        make_program(
            "y ~ mine(X * [phi, theta]', s[source]);",
            functions="real mine_lpdf(vector v, vector m, vector sd) { real lp = 0; "
            "for (i in 1:rows(v)) lp += normal_lpdf(v[i] | m[i], sd[i]); return lp; }",
        ),
    ),
    "reduce_sum over the data": (
        ROW_CUT,
        make_program(
            "target += reduce_sum(part_lupdf, to_array_1d(y), 1, X * [phi, theta]', s[source]);",
            functions="real part_lpdf(array[] real v, int a, int b, vector m, vector sd) "
            "{ return normal_lupdf(v | m[a:b], sd[a:b]); }",
        ),
    ),
    "reduce_sum over indices": (
        ROW_CUT,
        make_program(
            "target += reduce_sum(part_lpmf, linspaced_int_array(N, 1, N), 1, y, source, s, phi, theta);",
            functions="real part_lpmf(array[] int seq, int a, int b, vector v, array[] int g, "
            "vector sd, real p, real t) "
            "{ real lp = 0; for (i in 1:(b - a + 1)) { int k = i + a - 1; "
            "lp += normal_lpdf(v[k] | p + (g[k] - 1) * t, sd[g[k]]); } return lp; }",
        ),
    ),
    "ragged segments": (
        SORTED_CUT,
        make_program(
            "int at = 1; for (k in 1:2) { segment(ys, at, n[k]) ~ normal(phi + (k - 1) * theta, s[k]); at += n[k]; }"
        ),
    ),
    "nested ragged loops": (
        SORTED_CUT,
        make_program(
            "int at = 0; for (k in 1:2) for (j in 1:n[k]) { at += 1; ys[at] ~ normal(phi + (k - 1) * theta, s[k]); }"
        ),
    ),
    "head and tail": (
        SORTED_CUT,
        make_program("head(ys, N1) ~ normal(phi, 1); tail(ys, N2) ~ normal(phi + theta, 0.7);"),
    ),
    "chunks that span both modules": (
        SORTED_CUT,
        make_program(
            "vector[N] m = append_row(rep_vector(phi, N1), rep_vector(phi + theta, N2));"
            "for (k in 1:3) ys[3 * k - 2:3 * k] ~ normal(m[3 * k - 2:3 * k], sd[3 * k - 2:3 * k]);",
            transformed_data="vector[N] sd = append_row(rep_vector(1, N1), rep_vector(0.7, N2));",
        ),
    ),
    "missing values as NaN": (
        WIDE_CUT,
        make_program(
            "for (j in 1:5) for (k in 1:2) if (!is_nan(wide[k, j])) wide[k, j] ~ normal(phi + (k - 1) * theta, s[k]);"
        ),
    ),
    "stacked data": (
        SEPARATE_CUT,
        make_program(
            "append_row(y1, y2) ~ normal(X[append_array(i1, i2)] * [phi, theta]', s[source[append_array(i1, i2)]]);"
        ),
    ),
    "brms lprior": (
        SEPARATE_CUT,
        make_program(
            "if (!off) { target += normal_lpdf(y1 | phi, 1); target += normal_lpdf(y2 | phi + theta, 0.7); }",
            priors="target += lprior;",
            transformed_parameters="real lprior = 0; lprior += normal_lpdf(phi | 0.5, 0.6); "
            "lprior += normal_lpdf(theta | 0, 0.4);",
        ),
    ),
    "accumulators chained and scaled": (
        SEPARATE_CUT,
        make_program(
            "real a = normal_lpdf(y1 | phi + 9 * theta, 1); real b; a = normal_lpdf(y1 | phi, 1); "
            "b = 2 * a + 2 * normal_lpdf(y2 | phi + theta, 0.7); target += on * b / 2;"
        ),
    ),
    "term with zero weight": (SEPARATE_CUT, make_program(LIKELIHOODS + "target += off * normal_lpdf(y1 | theta, 1);")),
    "a function that returns both likelihoods": (
        SEPARATE_CUT,
        make_program(
            "target += both(y1, y2, phi, theta);",
            functions="real both(vector a, vector b, real p, real t) "
            "{ if (rows(a) == 0) return 0; return normal_lpdf(a | p, 1) + normal_lpdf(b | p + t, 0.7); }",
        ),
    ),
    "one density for both priors": (
        SEPARATE_CUT,
        make_program(
            LIKELIHOODS,
            priors="phi ~ pair(theta);",
            functions="real pair_lpdf(real p, real t) { return normal_lpdf(p | 0.5, 0.6) + normal_lpdf(t | 0, 0.4); }",
        ),
    ),
    "_lp function with a value": (
        SEPARATE_CUT,
        make_program(
            "y1 ~ normal(phi, 1); y2 ~ normal(m, 0.7);",
            priors="",
            transformed_parameters="real m = shifted_lp(phi, theta);",
            functions="real shifted_lp(real p, real t) { p ~ normal(0.5, 0.6); t ~ normal(0, 0.4); return p + t; }",
        ),
    ),
    "_lp function that returns from a loop": (
        SEPARATE_CUT,
        make_program(
            "y1 ~ normal(phi, 1); real count = late_lp(y2, phi + theta);",
            functions="real late_lp(vector v, real m) { for (i in 1:rows(v)) { v[i] ~ normal(m, 0.7); "
            "if (i == rows(v)) return i; } return 0; }",
        ),
    ),
    "jacobian statement": (
        SEPARATE_CUT,
        make_program(
            LIKELIHOODS,
            priors="phi ~ normal(0.5, 0.6);",
            transformed_parameters="jacobian += -0.5 * square(theta / 0.4);",
        ),
    ),
    "explicit log densities": (
        SEPARATE_CUT,
        make_program(
            "target += -0.5 * dot_self(y1 - phi); target += -0.5 * dot_self(y2 - phi - theta) / 0.49 - N2 * log(0.7);",
            priors="target += -0.5 * square((phi - 0.5) / 0.6); target += -0.5 * square(theta / 0.4);",
        ),
    ),
    "sufficient statistics": (
        SEPARATE_CUT,
        make_program(
            "mean(y1) ~ normal(phi, 1 / sqrt(N1)); m2 ~ normal(phi + theta, 0.7 / sqrt(N2));",
            transformed_data="real m2 = mean(y2);",
        ),
    ),
    "centred on the first module's data": (
        SEPARATE_CUT,
        make_program(
            "y1 ~ normal(phi, 1); z ~ normal(phi + theta - mean(y1), 0.7);",
            transformed_data="vector[N2] z = y2 - mean(y1);",
        ),
    ),
    "a function's vector result": (
        SEPARATE_CUT,
        make_program(
            "vector[2] m = means(phi, theta); y1 ~ normal(m[1], 1); y2 ~ normal(m[2], 0.7);",
            functions="vector means(real p, real t) { vector[2] m; m[1] = p; m[2] = m[1] + t; return m; }",
        ),
    ),
    "cumulative sum": (
        SEPARATE_CUT,
        make_program("vector[2] m = cumulative_sum([phi, theta]'); y1 ~ normal(m[1], 1); y2 ~ normal(m[2], 0.7);"),
    ),
    "triangular matrix exponential": (
        SEPARATE_CUT,
        make_program(
            "vector[2] m = matrix_exp([[0, 0], [theta, 0]]) * [1, phi]';"
            "y1 ~ normal(m[1] * phi, 1); y2 ~ normal(m[2], 0.7);"
        ),
    ),
    "one ODE for both": (
        SEPARATE_CUT,
        make_program(
            "array[1] vector[2] m = ode_rk45(drift, [0, 0]', 0, {1.0}, {phi, theta});"
            "y1 ~ normal(m[1, 1], 1); y2 ~ normal(m[1, 2], 0.7);",
            functions="vector drift(real t, vector x, array[] real p) { return [p[1], 2 * x[1] + p[2]]'; }",
        ),
    ),
    "parameter-dependent branch": (
        SEPARATE_CUT,
        make_program(
            "real m; for (k in 1:2) { if (phi > 0.2) m = phi + (k - 1) * theta; else m = (k - 1) * theta + phi;"
            "if (k == 1) y1 ~ normal(m, 1); else y2 ~ normal(m, 0.7); }"
        ),
    ),
    "an expensive function in a loop": (
        SEPARATE_CUT,
        make_program(
            "y1 ~ normal(phi, 1); for (i in 1:N2) { real c = slow(phi, i); y2[i] ~ normal(c - i + theta, 0.7); }",
            functions="real slow(real p, int i) { return p + i; }",
        ),
    ),
    "profile and print": (SEPARATE_CUT, make_program('profile("all") { print(target()); ' + LIKELIHOODS + "}")),
    "a constrained transformed parameter": (
        SEPARATE_CUT,
        make_program(LIKELIHOODS, transformed_parameters="real<lower=0> e = exp(phi + theta);"),
    ),
    "offset from upstream": (
        SEPARATE_CUT,
        make_program(LIKELIHOODS, parameters="real phi; real<offset=phi, multiplier=2> theta;"),
    ),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_every_idiom_gives_the_closed_form_cut(name):
    (parent_data, child_data), code = IDIOMS[name]
    assert_cut_is(
        code, {"a": parent_data, "b": child_data}, DATA, ["phi", "theta"], EXPECTED_CUT, 1e-5 if "ODE" in name else 1e-7
    )


CONTAINERS = {
    "vector[2] b;": ("b[1]", "b[2]", "b ~ normal([0.5, 0], [0.6, 0.4]);"),
    "row_vector[2] b;": ("b[1]", "b[2]", "b ~ multi_normal([0.5, 0], [[0.36, 0], [0, 0.16]]);"),
    "array[2] real b;": ("b[2]", "b[1]", "for (k in 1:2) b[k] ~ normal(0.5 * (k - 1), 0.2 + 0.2 * k);"),
    "matrix[2, 2] b;": ("b[1,2]", "b[2,1]", "to_vector(b) ~ normal([0, 0, 0.5, 0], [1, 0.4, 0.6, 1]);"),
    "array[2] vector[2] b;": ("b[2,1]", "b[1,2]", "b[1] ~ normal(0, 0.4); b[2] ~ normal(0.5, 0.6);"),
    "vector<offset=s, multiplier=s>[2] b;": ("b[1]", "b[2]", "b ~ normal([0.5, 0], [0.6, 0.4]);"),
    "vector[2] b; real<offset=b[1]> c;": ("b[1]", "b[2]", "b ~ normal([0.5, 0], [0.6, 0.4]); c ~ normal(0, 1);"),
}


@pytest.mark.parametrize("declaration", CONTAINERS)
def test_container_elements_are_assigned_to_different_modules(declaration):
    phi, theta, priors = CONTAINERS[declaration]
    model = f"y1 ~ normal({phi}, 1); y2 ~ normal({phi} + {theta}, 0.7);"
    code = make_program(model, priors=priors, parameters=declaration)
    assert_cut_is(code, {"a": ["y1"], "b": ["y2"]}, DATA, [phi, theta], EXPECTED_CUT)


JOINT_PRIORS = {
    "multi_normal": "[phi, theta] ~ multi_normal([0.5, 0.25], [[0.36, 0.18], [0.18, 0.25]]);",
    "cholesky": "[phi, theta]' ~ multi_normal_cholesky([0.5, 0.25]', [[0.6, 0], [0.3, 0.4]]);",
    "conditional": "phi ~ normal(0.5, 0.6); theta ~ normal(0.5 * phi, 0.4);",
    "difference": "phi ~ normal(0.5, 0.6); theta - 0.5 * phi ~ normal(0, 0.4);",
    "explicit log density": "phi ~ normal(0.5, 0.6); target += -0.5 * square((theta - 0.5 * phi) / 0.4);",
}


@pytest.mark.parametrize("name", JOINT_PRIORS)
def test_joint_prior_splits_into_parent_marginal_and_child_conditional(name):
    modules = [(["phi"], X[FIRST_ROWS], 1, Y[FIRST_ROWS]), (["theta"], X[SECOND_ROWS], 0.7, Y[SECOND_ROWS])]
    expected = compute_exact_cut(["phi", "theta"], [0.5, 0.25], [[0.36, 0.18], [0.18, 0.25]], modules)
    code = make_program(LIKELIHOODS, priors=JOINT_PRIORS[name])
    assert_cut_is(code, {"a": ["y1"], "b": ["y2"]}, DATA, ["phi", "theta"], expected)


def test_prior_mean_of_a_child_element_is_assigned_to_the_child():
    priors = "m ~ normal(0, 1); b ~ multi_normal(m, [[0.36, 0.18], [0.18, 0.25]]);"
    code = make_program(
        "y1 ~ normal(b[1], 1); y2 ~ normal(b[2], 0.7);", priors=priors, parameters="vector[2] m; vector[2] b;"
    )
    labels, identity = ["m[1]", "m[2]", "b[1]", "b[2]"], np.eye(2)
    prior = np.block([[identity, identity], [identity, identity + np.array([[0.36, 0.18], [0.18, 0.25]])]])
    modules = [
        (["m[1]", "b[1]"], [[0, 0, 1, 0]] * 4, 1, Y[FIRST_ROWS]),
        (["m[2]", "b[2]"], [[0, 0, 0, 1]] * 5, 0.7, Y[SECOND_ROWS]),
    ]
    assert_cut_is(
        code, {"a": ["y1"], "b": ["y2"]}, DATA, labels, compute_exact_cut(labels, np.zeros(4), prior, modules)
    )


STEP_LIKELIHOODS = {
    "matrix rows": ("for (t in 1:T) Z[t] ~ normal(x[t], 1);", "Z[t]"),
    "inner loop over time": ("for (j in 1:2) for (t in 1:T) Z[t, j] ~ normal(x[t], 1);", "Z[t, 1:2]"),
    "columns": ("for (j in 1:2) Z[:, j] ~ normal(x, 1);", "Z[t]"),
    "long form": ("z ~ normal(x[time], 1);", "z[time == t]"),
    "long form in a loop": ("for (i in 1:(2 * T)) z[i] ~ normal(x[time[i]], 1);", "z[time == t]"),
    "ranges": ("for (t in 1:T) z[(2 * t - 1):(2 * t)] ~ normal(x[t], 1);", "z[(2 * t - 1):(2 * t)]"),
    "means filled first": ("vector[T] m; for (t in 1:T) m[t] = x[t]; for (t in 1:T) Z[t] ~ normal(m[t], 1);", "Z[t]"),
}


@pytest.mark.parametrize("name", STEP_LIKELIHOODS)
def test_steps_condition_on_their_predecessor_and_the_first_infers_shared_parameters(name):
    step_count, (likelihood, observes) = 5, STEP_LIKELIHOODS[name]
    code = f"""data {{ int T; matrix[T, 2] Z; vector[2 * T] z; array[2 * T] int time; }}
    parameters {{ real c; vector[T] x; }}
    model {{ c ~ normal(0, 1); x[1] ~ normal(c, 1); for (t in 2:T) x[t] ~ normal(x[t - 1] + c, 1); {likelihood} }}"""
    z = np.sin(np.arange(2 * step_count)) * 3
    data = {"T": step_count, "Z": z.reshape(-1, 2), "z": z, "time": np.repeat(np.arange(step_count) + 1, 2)}
    labels = ["c", *(f"x[{t + 1}]" for t in range(step_count))]
    loadings = np.tri(step_count + 1)
    loadings[1:, 0] = np.arange(step_count) + 1
    modules = [
        (["c"] * (t == 0) + [labels[t + 1]], [np.eye(step_count + 1)[t + 1]] * 2, 1, data["Z"][t])
        for t in range(step_count)
    ]
    cut = {"module": [{"name": "step", "each": "t in 1:T", "observes": [observes]}]}
    plan = assert_cut_is(
        code, cut, data, labels, compute_exact_cut(labels, np.zeros(step_count + 1), loadings @ loadings.T, modules)
    ).plan
    assert len({stage.program for stage in plan.stages[1:]}) == 1
