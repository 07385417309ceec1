# The linters.
name: shardiff-linters
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - ruff
  - mypy
  - clang-tools=22
  - clang-22
