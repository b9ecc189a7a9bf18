import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from cutstan.errors import CutstanError
from cutstan.io.data import ConvertedData, parse_data, read_data, to_numeric_array


def test_json_accepts_all_non_finite_spellings():
    data = parse_data('{"y": [NaN, Inf, -Inf, Infinity, "NaN", "-inf", "+Infinity", 1], "note": "Inf and NaN"}')
    assert_array_equal(data["y"], [np.nan, np.inf, -np.inf, np.inf, np.nan, -np.inf, np.inf, 1])
    assert data["note"] == "Inf and NaN"


def test_json_with_bom_and_crlf_preserves_dtypes(tmp_path):
    path = tmp_path / "données.json"
    path.write_text('{\n"N": 2,\n"x": [[1.5, 2], [3, 4]]\n}', encoding="utf-8-sig", newline="\r\n")
    data = read_data(path)
    assert (data["N"].dtype, data["N"].shape, data["x"].dtype) == (np.int64, (), np.float64)
    assert data["x"][0, 1] == 2


def test_rdump_syntax_is_parsed():
    text = """# a comment <- 1
    "N" <- 3L; up <- 1:3
    down = 2:-1
    y <-
    c(1.5, -2e-1,
      Inf, NaN)
    m <- structure(c(1, 2, 3, 4, 5, 6), .Dim = c(2, 3))
    `r4` <- structure(1:6, dim = 2:3, dimnames = list(NULL, c("a", "b#", "c")))
    named <- c(a = 1, b = 2)
    none <- integer(0)
    flags <- c(TRUE, FALSE)
    """
    expected = {"N": 3, "up": [1, 2, 3], "down": [2, 1, 0, -1], "y": [1.5, -0.2, np.inf, np.nan], "none": []}
    expected |= {"m": [[1, 3, 5], [2, 4, 6]], "r4": [[1, 3, 5], [2, 4, 6]], "named": [1, 2], "flags": [1, 0]}
    data = parse_data(text, "data.R")
    assert data.keys() == expected.keys()
    for name, value in expected.items():
        assert_array_equal(data[name], value)
    assert data["m"].dtype == np.int64


def test_numpy_and_pandas_values_are_copied_to_arrays():
    frame = pd.DataFrame({"k": pd.array([1, 2], dtype="Int64"), "x": [0.5, 1.5], "b": [True, False]})
    original = np.array([1.0, 2.0])
    data = read_data({"k": frame.k, "X": frame[["k", "x"]], "b": frame.b, "r": range(2), "z": 1 + 2j, "v": original})
    original[0] = 9
    assert {name: value.tolist() for name, value in data.items()} == {
        "k": [1, 2], "X": [[1, 0.5], [2, 1.5]], "b": [1, 0], "r": [0, 1], "z": [1, 2], "v": [1, 2],
    }  # fmt: skip
    assert data["k"].dtype == data["b"].dtype == np.int64


def test_converted_data_are_not_converted_again():
    data = read_data({"y": [1.0, 2.0]})
    assert read_data(ConvertedData(data))["y"] is data["y"]
    assert read_data(data)["y"] is not data["y"]


def test_tuples_are_dicts_from_json_and_from_python():
    expected = {"t": {"1": 1, "2": 2.5}, "a": [{"1": 3, "2": 4}]}
    assert read_data({"t": (1, 2.5), "a": [(3, 4)]}) == expected
    assert parse_data('{"t": {"1": 1, "2": 2.5}, "a": [{"1": 3, "2": 4}]}') == expected


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ([[1], [1, 2]], "v is ragged"),
        ([1, None], r"v\[2\] is missing"),
        ([[1, 2], ["NA", 3]], r"v\[2,1\] is missing"),
        (["1,5"], "not a number"),
        (pd.Series(["a", "b"], dtype="category"), "not a number"),
        (pd.to_datetime(["2020-01-01"]), "dates"),
        (np.ma.masked_array([1, 2], [0, 1]), "masked"),
        ({"0": 1, "1": 2}, "table of named values"),
    ],
)
def test_non_numeric_value_is_rejected_only_on_use(value, expected_message):
    data = read_data({"v": value})
    with pytest.raises(CutstanError, match=expected_message):
        to_numeric_array("v", data["v"])


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"1": x}, lambda x: [0, x, x]])
def test_deeply_nested_python_values_are_rejected(wrap):
    value = 1
    for _ in range(2000):
        value = wrap(value)
    with pytest.raises(CutstanError, match="y is nested too deeply"):
        read_data({"y": value})


def test_cyclic_list_is_rejected():
    value = []
    value += [value, value]
    with pytest.raises(CutstanError, match="y is nested too deeply"):
        read_data({"y": value})


@pytest.mark.parametrize(
    ("file", "text", "line", "expected_message"),
    [
        ("d.json", '{"N": 1,\n"N": 2}', 2, "N is given twice"),
        ("d.json", '{"a": Inf,\n"N": 1 "M": 2}', 2, "Not valid JSON"),
        ("d.json", "[1, 2]", 0, "one JSON object"),
        ("d.json", "[" * 100_000, 0, "nested too deeply"),
        ("d.json", '{"y": ' + "[" * 500 + "]" * 500 + "}", 0, "y is nested too deeply"),
        ("d.json", '{"y": [1, ' + '{"1": ' * 400 + "1" + "}" * 400 + "]}", 0, "y is nested too deeply"),
        ("d.R", "y <- " + "c(" * 5000 + "1" + ")" * 5000, 0, "nested too deeply"),
        ("d.R", "y <- structure(1, .Dim = c(1" + ", 1" * 40 + "))", 0, "y is nested too deeply"),
        ("d.R", "N <- 1\nN <- 2", 2, "N is given twice"),
        ("d.R", "N <- 1\ny <- rnorm(3)", 2, "R code"),
        ("d.R", "N <- 1 + 2", 1, "Not valid Rdump"),
        ("d.R", "m <- structure(c(1, 2, 3), .Dim = c(2, 2))", 1, "do not fill"),
        ("d.R", "y <- 1:99999999999", 1, "more than"),
        ("d.csv", "N,y\n1,2", 1, "JSON or Rdump"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_has_line_number(file, text, line, expected_message):
    with pytest.raises(CutstanError, match=expected_message) as error_info:
        parse_data(text, file)
    assert error_info.value.location[:2] == (file, line)
