"""The engines that evaluate a stage's Stan program: stanli, in process, and CmdStan, compiled."""

from cutstan.engines._native import csv_text
from cutstan.engines.selection import Engines
from cutstan.engines.stanc import check_program

__all__ = ["Engines", "check_program", "csv_text"]
