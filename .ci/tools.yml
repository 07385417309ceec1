# What CI needs beyond the build: linters, and PyTorch for the capture tests.
name: shardiff-ci
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - numpy
  - safetensors
  - packaging
  - accelerate=1.13
  - transformers=5.17
  - pytest
  - ruff
  - mypy
  - clang-tools=22
  - clang-22
  # For the frameworks in frameworks.txt.
  - pip
  - setuptools
  - ninja
  - pydantic
  - einops
  - msgpack-python
  - py-cpuinfo
