# The oldest Python and PyTorch that the package supports. CI installs the wheel on top of them.
name: shardiff-oldest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.10
  - pytorch-cpu=2.6
