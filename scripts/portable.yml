# The toolchain of `scripts/portable --conda`.
name: shardiff-portable
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=13
  - python
  - sysroot_linux-64=2.28
  - cuda-version=12.8
  - cuda-nvcc-tools
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - libcublas-dev
  - nccl
  - meson
  - ninja
  - pkg-config
  - cli11
  - fmt
  - nlohmann_json
  - openblas
  - xxhash
  - libarchive
  - zlib
  - bzip2
  - zstd-static
  - liblzma-static
  - libopenssl-static
