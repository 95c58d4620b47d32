"""Keras fixes its back end on import, so the other one gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

from keras_front.driver import BACK_END


def test_this_folder_passes_on_the_other_back_end():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--ignore",
        __file__,
        Path(__file__).parent,
    ]
    environment = {**os.environ, "KERAS_BACKEND": "jax" if BACK_END == "torch" else "torch"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
