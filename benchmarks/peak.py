"""Peak memory. On Linux, `ru_maxrss` would start from the peak of the process that launched this one."""

import resource
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter


def get_peak_megabytes() -> float:
    """Returns the peak resident memory of this process."""
    if sys.platform != "linux":
        return _read_max_rss(resource.RUSAGE_SELF)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024e-6


def measure_command(command: Sequence[object]) -> tuple[int, float, float]:
    """Returns the exit status, seconds and peak megabytes of `command`, launched by this file as a small process."""
    launcher = [sys.executable, "-I", "-S", __file__, *map(str, command)]
    status, seconds, megabytes = subprocess.run(launcher, stdout=subprocess.PIPE, check=True).stdout.split()
    return int(status), float(seconds), float(megabytes)


def _read_max_rss(who: int) -> float:
    return resource.getrusage(who).ru_maxrss * (1e-6 if sys.platform == "darwin" else 1024e-6)


if __name__ == "__main__":
    start = perf_counter()
    process = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)
    print(process.returncode, perf_counter() - start, _read_max_rss(resource.RUSAGE_CHILDREN))
