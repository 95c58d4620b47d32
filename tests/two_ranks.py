"""Runs checks on two real processes. A test file starts `launch`, and its script ends in `serve`."""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def launch(script, folder, **variables):
    """Returns the folder that has the outcomes."""
    for attempt in (folder / "first", folder / "second"):
        attempt.mkdir()
        statuses = _run(script, attempt, variables)
        if -signal.SIGSEGV not in statuses:
            break
        # gloo's own thread has been seen to crash in malloc, rarely, and where valgrind finds no bad access.
        warnings.warn(f"a process of {script} had a segmentation fault", stacklevel=2)
    assert statuses == [0, 0]
    return attempt


def _run(script, folder, variables):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    common = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback, **variables}
    common |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}  # Accelerate reads these
    ranks = [
        subprocess.Popen([sys.executable, script, folder], env={**common, "RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        return [process.wait(900) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def assert_passed(check, folder):
    for rank in range(2):
        outcome = json.loads((folder / f"{rank}.json").read_text())[check.__name__]
        assert outcome == "passed", outcome


def serve(checks):
    """Each check is given a folder that both processes share."""
    faulthandler.enable()
    rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2))
    outcomes = {}
    for check in checks:
        try:
            check(folder / check.__name__)
            outcomes[check.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    os._exit(0)  # gloo may abort in a normal exit
