"""Run this folder by itself: `python -m pytest tests/device`. The device stays in the process.

Each test runs in a fork. An error on the device's backward thread can abort its process, and a
process that has run a backward pass cannot fork ranks.
"""

import gc
import os
from functools import partial

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
import torch

pytest.register_assert_rewrite("comparing")

# These take seconds to import, which each fork would otherwise spend again.
import shardiff.api  # noqa: E402, F401
import torch._dynamo  # noqa: E402
import torch.distributed.tensor.parallel  # noqa: E402
from forks import RANK_SECONDS, Failed, run_forked  # noqa: E402

torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each fork's collector would touch, and so copy, every page


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    torch.manual_seed(0)
    try:
        run_forked(partial(pyfuncitem.obj, **arguments), seconds=3 * RANK_SECONDS)
    except Failed as failure:
        message = str(failure)
    else:
        return True
    return pytest.fail(message, pytrace=False)
