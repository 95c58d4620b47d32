"""The CPU back end: a graph as SIMD code, compiled by LLVM and run on several threads."""

from .batch import CpuBatch, ScatteredBatch
from .collecting import Collector
from .compiler import supports_float16
from .scattered import Piece
from .threads import PYTHON_TEAM, Team, openmp_team

__all__ = ["PYTHON_TEAM", "Collector", "CpuBatch", "Piece", "ScatteredBatch", "Team", "openmp_team", "supports_float16"]
