"""Repeats each launch of a Triton kernel on the twins, with every floating type as fp64."""
