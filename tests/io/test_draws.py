import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from cutstan.errors import CutstanError
from cutstan.io.draws import align_draws, read_draws

LABELS = ["s", "m[1,1]", "m[2,1]"]
VALUES = np.array([[0.5, 1.25, -2], [0.25, 1e-5, 3], [0.125, 2, 4], [7, 8, 9]])
FRAME = pd.DataFrame(VALUES, columns=LABELS).assign(**{".chain": [1, 1, 2, 2]})
CSV = FRAME.to_csv(index=False)
STAN_CSV_HEADER = (
    "# method = sample (Default)\n#     num_warmup = 1\n#     save_warmup = true\nlp__,s,m.1.1,m.2.1\n0,99,99,99\n"
)


def write_file(tmp_path, text, name="draws.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        FRAME.to_csv(),
        FRAME.to_csv(sep="\t", index=False),
        FRAME.to_csv(sep=";", decimal=",", index=False),
        FRAME.to_csv(decimal=",", index=False),
        FRAME.set_axis([1, 2, 3, 4]).to_csv(sep=" ", index_label=False),
        FRAME.iloc[[0, 2, 1, 3], ::-1].to_csv(index=False),
        FRAME.to_csv(sep=";", index=False).replace("0.25", "0,25").replace("0.125", "0,125"),
        CSV.replace('"', ""),
        CSV.replace('"m[1,1]","m[2,1]"', "m.1.1.,m.2.1."),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "Draws of 2026,,,\n,,,\n" + CSV + ",,,\n",
    ],
)
def test_csv_dialects_parse_to_same_draws(tmp_path, text):
    draws = read_draws(write_file(tmp_path, text))
    assert (draws.chain_count, set(draws.variables)) == (2, {"s", "m"})
    assert_array_equal(draws.read_columns(LABELS), VALUES)


@pytest.mark.parametrize("marker", ["# Adaptation terminated\n# 1, 1\n", ""])
def test_stan_csv_files_are_sorted_numerically_and_warmup_is_dropped(tmp_path, marker):
    for file_number, rows in ((2, VALUES[:2]), (10, VALUES[2:])):
        write_file(
            tmp_path,
            STAN_CSV_HEADER + marker + "".join(f"0,{a},{b},{c}\n" for a, b, c in rows),
            f"fit_{file_number}.csv",
        )
    for source in (tmp_path, str(tmp_path / "fit_*.csv"), [tmp_path / "fit_2.csv", tmp_path / "fit_10.csv"]):
        assert read_draws(source).chain_count == 2
        assert_array_equal(read_draws(source).read_columns(LABELS), VALUES)


def test_frames_arrays_parquet_and_arviz_parse_to_same_draws(tmp_path):
    import xarray

    matrix_draws = VALUES[:, 1:].reshape(2, 2, 2, 1)
    posterior = xarray.Dataset(
        {"s": (("draw", "chain"), VALUES[:, 0].reshape(2, 2).T), "m": (("chain", "draw", "i", "j"), matrix_draws)}
    )
    posterior.to_netcdf(tmp_path / "fit.nc", group="posterior")
    FRAME.to_parquet(tmp_path / "fit.parquet")
    tree = xarray.DataTree.from_dict({"posterior": posterior})
    for source in (FRAME, FRAME.set_index(".chain"), tree, tmp_path / "fit.nc", tmp_path / "fit.parquet"):
        assert read_draws(source).chain_count == 2
        assert_array_equal(read_draws(source).read_columns(LABELS), VALUES)
    matrices = np.arange(12).reshape(2, 2, 3)
    assert read_draws({"m": matrices}).read_columns(["m[1,3]", "m[2,1]"]).tolist() == [[2, 3], [8, 9]]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("phi[1],phi[2],phi[3]\n1,2,3\n", "size 3 in the draws, but 2 in the program"),
        ("phi[1]\n1\n2\n", "size 1 in the draws, but 2"),
        ("phi[0],phi[1],phi[2]\n1,2,3\n", "counts from 0"),
        ("Phi[1],Phi[2]\n1,2\n", "no draws of phi.\nThere are draws of Phi"),
        ("phi[1],phi.1,phi[2]\n1,2,3\n", "two columns"),
        ("phi[1],phi[2]\n1,2\n3,NA\n", r"line 3: phi\[2\] is 'NA'"),
        ("phi[1],phi[2]\n1,2\n3,nan\n", "missing .* in draw 2"),
        ("phi[1],phi[2]\n1,2\n1,2\n3\n", "line 4: This row has 1 values"),
        ("phi[1];phi[2]\n1,234;2\n", "decimal mark"),
        ("phi[1];phi[2]\n1.234;2,5\n", "decimal mark"),
        (",phi[1],phi[2]\n1,1,2\n2,1,2\nMean,1,2\n", "line 4: This row is a summary"),
        ("phi[1],phi[2],.chain\n1,2,1\n1,2,1\n1,2,2\n", "differ in length"),
        ("phi[1],phi[2],.log_weight\n1,2,0\n1,2,-1\n", "weighted"),
        ("phi[1],phi[2]\n1,2\n#DIV/0!,2\n1,2\n", "line 3: .* is '#DIV/0!'"),
        ("phi[1],phi[2]\n#N/A,2\n1,2\n", "line 2: .* is '#N/A'"),
        ("1,2\n3,4\n", "header row"),
        ("phi[1],phi[2]\n", "no draws"),
    ],
)
def test_invalid_draws_are_rejected_with_cause(tmp_path, text, expected_message):
    with pytest.raises(CutstanError, match=expected_message):
        read_draws(write_file(tmp_path, text)).read_columns(["phi[1]", "phi[2]"])


def test_part_of_a_variable_is_checked_against_its_declared_shape():
    assert read_draws(FRAME).read_columns(["m[1,1]"], {"m": (2, 1)})[0, 0] == 1.25
    with pytest.raises(CutstanError, match="size 2 x 1 in the draws, but 1 x 2"):
        read_draws(FRAME).read_columns(["m[1,1]"], {"m": (1, 2)})


def test_resize_keeps_chain_prefixes_and_never_repeats_draws():
    draws = read_draws(FRAME)
    assert_array_equal(draws.resize(2).read_columns(LABELS), VALUES[[0, 2]])
    assert_array_equal(draws.resize(chains=4).read_columns(LABELS), VALUES)
    with pytest.raises(CutstanError, match="4 upstream draws, but 6"):
        draws.resize(6)
    with pytest.raises(CutstanError, match="2 chains, but 3"):
        draws.resize(chains=3)


def test_sources_must_have_equal_size_unless_size_is_requested():
    sources = {"a": read_draws(FRAME), "b": read_draws({"x": np.arange(6)})}
    with pytest.raises(CutstanError, match="a has 4, b has 6"):
        align_draws(sources, None, None)
    assert [(source.draw_count, source.chain_count) for source in align_draws(sources, 4, None).values()] == [
        (4, 2),
        (4, 2),
    ]


@pytest.mark.cmdstan
def test_generated_quantities_include_parameters_and_optimum_is_rejected(tmp_path):
    from cmdstanpy import CmdStanModel

    text = "parameters { real s; } model { s ~ std_normal(); } generated quantities { real twice = 2 * s; }"
    model = CmdStanModel(stan_file=write_file(tmp_path, text, "parent.stan"))
    fit = model.sample(chains=2, iter_sampling=20, seed=1, show_progress=False)
    draws = read_draws(model.generate_quantities(data={}, previous_fit=fit, seed=1))
    assert (draws.chain_count, set(draws.variables)) == (2, {"s", "twice"})
    with pytest.raises(CutstanError, match="an optimum, not draws"):
        read_draws(model.optimize(seed=1))
