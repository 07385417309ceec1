# One library that stands in for the driver, cuBLAS, cuBLASLt and NCCL. The tests link to it under
# each of their names.
stand_in = shared_module(
  'stand_in',
  files('cublas.cpp', 'driver.cpp', 'gemm.cpp') + (has_nccl ? files('nccl.cpp') : []),
  dependencies: core,
  link_args: '-Wl,-Bsymbolic',
  override_options: ['optimization=0'],
  build_by_default: false,
)
programs += stand_in
environment.set('SHARDIFF_STAND_IN', stand_in.full_path())
