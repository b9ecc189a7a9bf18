"""The resource limits of a server."""

from dataclasses import dataclass

MEGABYTE = 1_000_000


@dataclass(frozen=True)
class Limits:
    cores: int = 1  # shared by the jobs that are running
    max_body_megabytes: int = 64
    max_draws: int = 10_000_000
    max_values: int = 2_000_000_000  # draws times columns; bounds a job's disk usage
    max_memory_megabytes: int = 8_000  # per worker process
    job_timeout_seconds: int = 86_400  # restarts with each attempt
    plan_timeout_seconds: int = 120  # for a plan, a translation or a report
    max_queue_length: int = 1_000  # applies separately to jobs and to synchronous requests
