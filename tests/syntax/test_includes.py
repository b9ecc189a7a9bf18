import pytest

from cutstan.errors import CutstanError
from cutstan.syntax.includes import (
    MAX_CHARACTERS,
    DiskIncludeResolver,
    MemoryIncludeResolver,
    expand_includes,
    read_program,
)
from cutstan.syntax.parser import parse


@pytest.mark.parametrize("directive", ["#include a.stan\n", '#include "a.stan" ', "#include <a.stan> "])
def test_included_statements_keep_their_source_location(directive):
    includes = MemoryIncludeResolver({"a.stan": "\ufeff\r\nf(); // no final newline"})
    included_statement, main_statement = parse(f"model {{\n{directive}g();\n}}", "m.stan", includes).model
    assert included_statement.location == ("a.stan", 2, 1, "f(); // no final newline")
    assert main_statement.location[:2] == ("m.stan", 2 + directive.count("\n"))


def test_include_in_comment_or_string_is_ignored():
    text = '// #include a\n/*\n#include b\n*/ model { print("#include c"); }'
    source, origins = expand_includes(text, "m.stan", MemoryIncludeResolver({}))
    assert source == text
    assert [origin.line for origin in origins.values()] == [1, 2, 3, 4]


def test_search_order_is_include_paths_then_program_directory_then_including_directory(tmp_path):
    files = {
        "lib/a.stan": "a();",
        "m/a.stan": "shadowed();",
        "m/parts/b.stan": "#include c.stan",
        "m/parts/c.stan": "c();",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    text = "model {\n#include a.stan\n#include /parts/b.stan\n}"
    program = parse(text, str(tmp_path / "m/m.stan"), DiskIncludeResolver([tmp_path / "lib"]))
    assert [statement.call.name for statement in program.model] == ["a", "c"]


def test_memory_includes_do_not_read_the_file_system(tmp_path, monkeypatch):
    (tmp_path / "a.stan").write_text("model {}")
    monkeypatch.chdir(tmp_path)
    for name in ("a.stan", tmp_path / "a.stan", f"../{tmp_path.name}/a.stan"):
        assert expand_includes(f"#include {name}")[0].strip() == "model {}"
        with pytest.raises(CutstanError, match="not among the files given"):
            expand_includes(f"#include {name}", includes=MemoryIncludeResolver({}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "m.stan, line 2: the included file f0 is not"),
        ({"f0": "#include f1", "f1": "#include ./f0"}, "f0 -> f1 -> f0"),
        ({"f0": "/* open"}, "f0, line 1.*never closed"),
        ({f"f{i}": f"#include f{i + 1}" for i in range(100)}, "nested more than"),
        ({f"f{i}": f"#include f{i + 1}\n" * 9 for i in range(20)} | {"f20": ""}, "more than 1,000 files"),
        ({"f0": "#include f1\n" * 3, "f1": " " * (MAX_CHARACTERS // 2)}, "longer than"),
    ],
)
def test_invalid_includes_raise(files, message):
    with pytest.raises(CutstanError, match=message):
        expand_includes("\n#include f0\n/* */", "m.stan", MemoryIncludeResolver(files))


def test_invalid_utf8_is_allowed_only_in_comments(tmp_path):
    (tmp_path / "m.stan").write_bytes("// modèle\nmodel { f(); }".encode("latin-1"))
    assert parse(read_program(tmp_path / "m.stan")) == parse("model { f(); }")
    (tmp_path / "m.stan").write_bytes("model { f(); }".encode("utf-16"))
    with pytest.raises(CutstanError, match="Save the file as UTF-8"):
        parse(read_program(tmp_path / "m.stan"))


def test_a_stanfunctions_file_is_read_once():
    files = {
        "twice.stanfunctions": "real twice(real x) { return 2 * x; }",
        "four.stanfunctions": "#include twice.stanfunctions\nreal four(real x) { return twice(twice(x)); }",
    }
    text = "functions {\n#include twice.stanfunctions\n#include four.stanfunctions\n}"
    assert [function.name for function in parse(text, includes=MemoryIncludeResolver(files)).functions] == [
        "twice",
        "four",
    ]
