"""fp64 forms of kernels that take no fp64."""
