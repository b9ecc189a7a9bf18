"""Runs the manual's examples: each page's `python` and `sh` blocks, in order, in a scratch directory that has stan/."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import tools

from cutstan.cli import main
from cutstan.cut import parse_cut

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SETUP_COMMAND_PATTERN = re.compile(r"\b(pip|uv|micromamba|conda|apt-get)\b.* (install|create)\b|\bpytest\b|\.ci/run")
CMDSTAN_USE_PATTERN = re.compile(r"""CmdStanModel|--engine cmdstan|engine=["']cmdstan""")

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_examples(page):
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
    return [
        (language, code)
        for language, code in blocks
        if language == "python" or (language == "sh" and not SETUP_COMMAND_PATTERN.search(code))
    ]


@contextmanager
def start_shell(directory):
    """Yields a function that runs a block in one shared bash process. Background jobs are terminated on exit."""
    script, log = directory / "block.sh", directory / "block.log"
    pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        ["bash", "-eo", "pipefail"], env=tools.build_shell_environment(), start_new_session=True, **pipe_options
    ) as bash:

        def run_block(code):
            script.write_text(code, encoding="utf-8")
            command = f"source {shlex.quote(str(script))} </dev/null >{shlex.quote(str(log))} 2>&1; echo finished"
            print(command, file=bash.stdin, flush=True)
            assert bash.stdout.readline() == "finished\n", f"{code}\n{log.read_text(encoding='utf-8')}"

        try:
            yield run_block
        finally:
            with suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGTERM)
            bash.kill()


@pytest.mark.filterwarnings("error::cutstan.errors.DiagnosticsWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "stan", tmp_path / "root" / "stan").parent)
    namespace = {"__name__": "__main__"}
    with start_shell(tmp_path) as run_block:
        for language, code in extract_examples(page):
            if CMDSTAN_USE_PATTERN.search(code):
                tools.require_cmdstan()
            if language == "sh":
                run_block(code)
            else:
                exec(compile(code, page.name, "exec"), namespace)


def test_failing_example_is_detected(tmp_path):
    with start_shell(tmp_path) as run_block, pytest.raises(AssertionError, match="no command"):
        run_block("cutstan simple | cat\necho carried on")


def test_cut_file_examples_are_valid():
    blocks = [block for page in PAGES for block in CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))]
    cuts = [parse_cut(code) for language, code in blocks if language == "toml" and "[[module]]" in code]
    assert cuts


@parametrize_pages
def test_links_resolve(page):
    prose = CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "code", prose)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_option_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = [main.get_command(None, name) for name in main.list_commands(None)]
    flags = {(parameter.secondary_opts or parameter.opts)[0] for command in commands for parameter in command.params}
    assert [
        flag for flag in sorted(flags) if flag.startswith("--") and not re.search(rf"{flag}(?![\w-])", manual)
    ] == []
