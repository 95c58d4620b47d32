import os

os.environ.setdefault("KERAS_BACKEND", "jax")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the Triton kernels on a GPU, not in the interpreter")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, when it is first imported
