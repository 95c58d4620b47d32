"""The CPU back end: a graph as SIMD code, compiled by Numba's code generator and run on several threads."""

from .batch import Batch
from .compiler import supports_float16
from .threads import Team, openmp_team, python_team

__all__ = ["Batch", "Team", "openmp_team", "python_team", "supports_float16"]
