"""An interrupted and resumed run must be byte-identical to an uninterrupted one."""

import random
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from support.fits import get_case_arguments, load_case_model
from support.reference import case
from support.run_directories import list_finished_tasks, read_run_files, stat_files
from support.servers import CUTSTAN, start_process, wait_until

import cutstan
from cutstan import CutstanError
from cutstan.execution.task import TaskResult
from cutstan.storage.task_store import DiskTaskStore, StageDirectory

DRAW_COUNT = 60_000


def sample_hpv(directory, **settings):
    settings = {"draws": DRAW_COUNT, "seed": 1, **settings}
    return load_case_model("hpv").sample(case("hpv") / "data.json", output_dir=directory, **settings)


def build_command(directory):
    return [
        *CUTSTAN,
        "sample",
        *get_case_arguments("hpv"),
        "--draws",
        str(DRAW_COUNT),
        "--seed",
        "1",
        "--output",
        str(directory),
    ]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    sample_hpv(directory)
    return directory


@pytest.fixture
def run_copy(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "copy")


def count_journal_lines(directory):
    return sum(path.read_bytes().count(b"\n") for path in directory.glob("tuning/*"))


def test_killed_runs_resume_identically_without_recomputing_blocks(reference_run, tmp_path):
    kill_count, total_lines, interrupted_count = 6, count_journal_lines(reference_run), 0
    for attempt in range(kill_count):
        directory, kill_at_line = (
            tmp_path / str(attempt),
            int(total_lines * (attempt + random.Random(attempt).random()) / kill_count),
        )
        with start_process(build_command(directory), stdout=subprocess.DEVNULL) as child:
            wait_until(lambda: (directory / ".lock").exists() and count_journal_lines(directory) >= kill_at_line, 0.001)  # noqa: B023
            child.kill()
        interrupted_count += not (directory / "revision-1" / "result.json").exists()
        stats_before = stat_files(directory, "*.parquet")
        sample_hpv(directory, threads=1 + attempt % 3)
        assert read_run_files(directory) == read_run_files(reference_run)
        assert all(
            stats_before[path] == file_stat
            for path, file_stat in stat_files(directory, "*.parquet").items()
            if path in stats_before
        )
        assert sorted(list_finished_tasks(directory)) == sorted(list_finished_tasks(reference_run))
    assert interrupted_count >= kill_count // 2


def test_interrupted_run_resumes_without_seed(reference_run, tmp_path):
    class InterruptingProgress:
        def update(self, module, phase, done, total):
            if module == "cancer" and done:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sample_hpv(tmp_path, show_progress=InterruptingProgress())
    with pytest.raises(CutstanError, match="has not finished"):
        cutstan.load(tmp_path)
    sample_hpv(tmp_path, seed=None)
    assert read_run_files(tmp_path) == read_run_files(reference_run)


@pytest.mark.parametrize("max_file_bytes", [300, 100_000, 1_000_000])
def test_full_disk_is_reported_and_run_resumes(reference_run, tmp_path, max_file_bytes):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    result = subprocess.run(build_command(tmp_path), preexec_fn=limit_file_size, capture_output=True, text=True)
    assert result.returncode == 2 and "the same command resumes" in result.stderr and "Traceback" not in result.stderr
    sample_hpv(tmp_path)
    assert read_run_files(tmp_path) == read_run_files(reference_run)


def test_second_writer_is_rejected_without_side_effects(reference_run, tmp_path):
    with start_process(build_command(tmp_path), stdout=subprocess.DEVNULL) as first_writer:
        wait_until(lambda: count_journal_lines(tmp_path), 0.001)
        first_writer.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(CutstanError, match="Another process is writing"):
                sample_hpv(tmp_path)
        finally:
            first_writer.send_signal(signal.SIGCONT)
        assert first_writer.wait() == 0
    assert read_run_files(tmp_path) == read_run_files(reference_run)


def flip_bit(content):
    return content[:1000] + bytes([content[1000] ^ 1]) + content[1001:]


@pytest.mark.parametrize("module", ["prevalence", "cancer"])
@pytest.mark.parametrize("corrupt", [lambda content: content[: len(content) // 2], lambda content: b"", flip_bit, None])
def test_corrupt_block_is_detected_and_only_it_is_recomputed(reference_run, run_copy, module, corrupt):
    block = sorted(run_copy.glob(f"draws/{module}-*/*.parquet"))[1]
    block.write_bytes(corrupt(block.read_bytes())) if corrupt else block.unlink()
    with pytest.raises(CutstanError, match="missing or damaged"):
        cutstan.load(run_copy).draws()
    stats_before = stat_files(run_copy, "*.parquet")
    sample_hpv(run_copy)
    assert read_run_files(run_copy) == read_run_files(reference_run)
    assert [
        path for path, file_stat in stat_files(run_copy, "*.parquet").items() if stats_before.get(path) != file_stat
    ] == [block]


@pytest.mark.parametrize("content", [b"", b'{"settings": ', b"{}", None])
@pytest.mark.parametrize(
    "name",
    ["../run.json", "plan.json", "inputs.json", "result.json", "timing.json", "data.json", "model.stan", "cut.toml"],
)
def test_resuming_repairs_corrupt_metadata_without_sampling(reference_run, run_copy, name, content):
    path = run_copy / "revision-1" / name
    path.unlink() if content is None else path.write_bytes(content)
    if name.endswith(".json") and name != "data.json":
        with pytest.raises(CutstanError, match="epeat the command"):
            cutstan.load(run_copy)
    stats_before = stat_files(run_copy, "*.parquet")
    sample_hpv(run_copy)
    assert (
        read_run_files(run_copy) == read_run_files(reference_run) and stat_files(run_copy, "*.parquet") == stats_before
    )
    assert cutstan.load(run_copy).diagnostics()["seconds"].notna().all()


def test_corrupt_inputs_file_is_not_replaced_by_different_inputs(run_copy):
    (run_copy / "revision-1" / "inputs.json").write_bytes(b"")
    stats_before = stat_files(run_copy)
    with pytest.raises(CutstanError, match="do not match these inputs"):
        sample_hpv(run_copy, seed=2)
    assert stat_files(run_copy) == stats_before


def test_misplaced_block_is_detected(run_copy):
    first_block, second_block = sorted(run_copy.glob("draws/cancer-*/*.parquet"))[:2]
    shutil.copy(first_block, second_block)
    with pytest.raises(CutstanError, match="not this block"):
        cutstan.load(run_copy).draws("theta")


def test_corrupt_journal_entries_are_recomputed(reference_run, run_copy):
    for journal in run_copy.glob("tuning/*"):
        journal.write_bytes(flip_bit(journal.read_bytes())[:-20])
    sample_hpv(run_copy)
    assert read_run_files(run_copy) == read_run_files(reference_run)
    stats_before = stat_files(run_copy)
    sample_hpv(run_copy)
    assert stat_files(run_copy) == stats_before


def test_resuming_without_journals_overwrites_no_block(reference_run, run_copy):
    shutil.rmtree(run_copy / "tuning")
    stats_before = stat_files(run_copy)
    sample_hpv(run_copy)
    assert stats_before.items() <= stat_files(run_copy).items() and read_run_files(run_copy) == read_run_files(
        reference_run
    )


@pytest.mark.parametrize("deleted_directory", ["draws", "tuning"])
def test_recomputed_block_with_different_draws_is_rejected(tmp_path, deleted_directory):
    stages = {"abc": StageDirectory.from_stage("stage", "abc", ["x"])}
    DiskTaskStore(tmp_path, stages).put("abc/draws-0", TaskResult({}, draws=np.ones((1, 5))))
    shutil.rmtree(tmp_path / deleted_directory)
    with pytest.raises(CutstanError, match="recomputed block differs"):
        DiskTaskStore(tmp_path, stages).put("abc/draws-0", TaskResult({}, draws=np.nextafter(np.ones((1, 5)), 2)))
