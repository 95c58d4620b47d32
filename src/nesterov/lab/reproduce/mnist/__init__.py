"""Reads MNIST (LeCun, Cortes and Burges) and data sets stored like it, as `(N, 28, 28)` bytes."""

from nesterov.lab.reproduce.mnist.files import read
from nesterov.lab.reproduce.mnist.pixels import Images
from nesterov.lab.reproduce.mnist.sources import bundled, download

__all__ = ["Images", "bundled", "download", "read"]
