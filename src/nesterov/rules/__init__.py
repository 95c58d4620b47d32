"""The language in which every optimizer is written, ours and yours. Nothing here imports a framework."""

from .keywords import BelowOne, Fraction, NonNegative, OfStep, Positive, Range
from .language import Array, Moment, Rule, RuleError, Scalar, rule

__all__ = [
    "Array",
    "BelowOne",
    "Fraction",
    "Moment",
    "NonNegative",
    "OfStep",
    "Positive",
    "Range",
    "Rule",
    "RuleError",
    "Scalar",
    "rule",
]
