"""The mathematics, written once for every back end and front end. Nothing here imports a framework."""

from .adaptive import Adam, Adamax
from .base import Array, Clock, Hyper, Moment, Rule, State
from .momentum import Momentum
from .rmsprop import RMSprop

__all__ = ["Adam", "Adamax", "Array", "Clock", "Hyper", "Moment", "Momentum", "RMSprop", "Rule", "State"]
