import pytest
import torch
from backends import using


@pytest.fixture(params=["cpu", "plain", "gpu"])
def backend(request):
    with using(request.param, request.config.getoption("--gpu")) as chosen:
        yield chosen


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
