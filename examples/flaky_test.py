"""A test of a row-parallel layer that fails now and then. docs/tutorial-tolerance.md repairs it.

Run as a script, it counts the seeds on which the test fails.
"""

import torch

TOKENS, IN, OUT, RANKS = 1, 512, 8, 2


def test_row_parallel() -> None:
    x = torch.randn(TOKENS, IN).bfloat16()
    weight = (torch.randn(OUT, IN) / IN**0.5).bfloat16()
    expected = x @ weight.T
    actual = torch.zeros_like(expected)
    for x_shard, weight_shard in zip(x.chunk(RANKS, 1), weight.chunk(RANKS, 1), strict=True):
        actual += x_shard @ weight_shard.T  # as an all-reduce adds the ranks' results
    torch.testing.assert_close(actual, expected)


if __name__ == "__main__":
    failures = 0
    for seed in range(1000):
        torch.manual_seed(seed)
        try:
            test_row_parallel()
        except AssertionError:
            failures += 1
    print(f"fails on {failures} of 1000 seeds" if failures else "passes on every seed")
