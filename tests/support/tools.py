"""External tools that some tests require."""

import os
import shutil
import sys
from pathlib import Path

import pytest


def require_tool(path, tool_name):
    """Returns `path`. If it is None, skips the test, or fails it when CUTSTAN_REQUIRE_TOOLS is set."""
    if not path:
        (pytest.fail if os.environ.get("CUTSTAN_REQUIRE_TOOLS") else pytest.skip)(f"{tool_name} is not installed")
    return path


def require_cmdstan() -> Path:
    from cmdstanpy import cmdstan_path

    try:
        return Path(cmdstan_path())
    except ValueError:
        return require_tool(None, "CmdStan")


def require_chromium() -> str:
    return require_tool(
        next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None), "Chromium"
    )


def build_shell_environment() -> dict[str, str]:
    """Returns an environment whose `cutstan` and `python` are those under test."""
    return {**os.environ, "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
