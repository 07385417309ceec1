"""A user's two tests, of which the second fails. Each rank runs them, into pytestRANK.txt."""

import contextlib
import os
import time

import pytest
import shardiff
import torch.distributed as dist
from tiny import batch, make_net


@pytest.mark.parametrize("reduces", [True, False])
def test_data_parallel(reduces):
    x, rank = batch(0)[0], dist.get_rank()
    whole, replica = make_net(), make_net()
    with shardiff.capture(whole, "full", sharded=False):
        whole(x).square().sum().backward()
    with shardiff.capture(replica, "sharded"):
        replica(x.chunk(2)[rank]).square().sum().backward()
        for parameter in replica.parameters() if reduces else ():
            dist.all_reduce(parameter.grad)
        time.sleep(rank)  # rank 0 must wait for this one's file, and not judge the last test's
    shardiff.assert_same("full", "sharded")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with open(f"pytest{os.environ['RANK']}.txt", "w") as log, contextlib.redirect_stdout(log):
        pytest.main([__file__, "-p", "no:cacheprovider", "--capture=no"])
    dist.destroy_process_group()
