# The Python that scripts/test makes for the tests of captures. requirements.txt is the same for pip.
name: shardiff-tests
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
  - jsonschema
  # For the frameworks in frameworks.txt.
  - pip
  - setuptools
  - ninja
  - pydantic
  - einops
  - msgpack-python
  - py-cpuinfo
