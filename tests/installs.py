"""Installs the package into empty environments and tries it as a new user would: make test-install"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REPRODUCE = "from nesterov.lab.cli import main; assert not main(['reproduce', '--limit', '300', '--epochs', '1'])"
TRIALS = {
    "": "import numpy, nesterov.numpy as n; n.NAdam([w := numpy.ones(9)]).step([w.copy()]); assert w[0] < 1",
    "scipy": "import scipy.optimize as s, nesterov.numpy as n; "
    "assert s.minimize(lambda x: x @ x, [1.0], method=n.scipy_method(n.SGD, lr=0.1)).success",
    "torch": "import torch, nesterov.torch as n; "
    "w = torch.ones(9); w.grad = w.clone(); n.NAdam([w]).step(); assert w[0] < 1",
    "optax": "import jax, nesterov.optax as n; "
    "w, o = jax.numpy.ones(9), n.nadam(1.0); assert o.update(w, o.init(w), w)[0][0] < 0",
    "keras": "import os; os.environ['KERAS_BACKEND'] = 'jax'; import keras, nesterov.keras as n; "
    "n.Nadam().apply([keras.ops.ones(9)], [w := keras.Variable([1.0] * 9)]); assert w[0] < 1",
    "huggingface": "from nesterov.huggingface import ShipAverage; ShipAverage()",
    "lightning": "from nesterov.lightning import ShipAverage; ShipAverage()",
    "lab": REPRODUCE,
}
MISSING = {extra: f"import nesterov.{extra}" for extra in ("torch", "optax", "keras", "huggingface", "lightning")}


def try_install(requirements, script, is_bare=False):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        python = Path(folder, "env", "bin", "python")
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", *requirements], check=True
        )
        subprocess.run([python, "-c", script], cwd=folder, check=True)
        commands = {extra: [python, "-c", line] for extra, line in MISSING.items()}
        for extra, command in (
            {**commands, "lab": [python.with_name("nesterov"), "reproduce"]}.items() if is_bare else ()
        ):
            message = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
            assert f'pip install ".[{extra}]"' in message.splitlines()[-1], message
    print("works:", *requirements, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dist:
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", dist, ROOT], check=True)
        (wheel,) = Path(dist).iterdir()
        for extra, script in TRIALS.items():
            back_end = ["jax"] if extra == "keras" else []  # Keras leaves that choice to the user
            try_install([f"{wheel}[{extra}]" if extra else str(wheel), *back_end], script, is_bare=not extra)
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips insist on a host
    try_install([f"nesterov[lab] @ {url}"], REPRODUCE)
