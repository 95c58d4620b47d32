"""timm's optimizers as oracles. Its own `__init__` imports torchvision, which they do not need."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock


def timm_module(name):
    spec = importlib.util.find_spec("timm")
    if spec is None:
        raise ModuleNotFoundError("needs: pip install --no-deps timm")
    package = ModuleType("timm_optim_package")
    package.__path__ = [str(Path(spec.origin).with_name("optim"))]
    with mock.patch.dict(sys.modules, timm_optim_package=package):
        return importlib.import_module(f"timm_optim_package.{name}")
