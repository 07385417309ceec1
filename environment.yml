# The toolchain for machines without root. scripts/setup creates it in .env.
name: shardiff
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=14
  - meson
  - ninja
  - pkg-config
  - cli11
  - fmt
  - nlohmann_json
  - catch2
  - openblas
  - xxhash
  - libarchive
  - python
  - jsonschema
