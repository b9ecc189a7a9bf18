"""Helpers that inspect a run directory."""

import json


def read_run_files(directory):
    """Returns the bytes of each deterministic file, which excludes timings, journals and the lock."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    deterministic_paths = (
        path for path in paths if path.parent.name != "tuning" and path.name not in ("timing.json", ".lock")
    )
    return {str(path.relative_to(directory)): path.read_bytes() for path in deterministic_paths}


def stat_files(directory, pattern="*"):
    """Returns each file's inode and modification time, which change on a rewrite even with equal content."""
    paths = (path for path in directory.rglob(pattern) if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def list_finished_tasks(directory):
    lines = ((path.name, line) for path in directory.glob("tuning/*") for line in path.read_bytes().splitlines())
    return [(name, json.loads(line)["task"]) for name, line in lines if line.endswith(b"}}")]
