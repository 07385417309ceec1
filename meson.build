project(
  'shardiff',
  'cpp',
  version: '0.2.0',
  meson_version: '>=0.61',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2', 'unity=on', 'unity_size=29'],
)

cpp = meson.get_compiler('cpp')
portable = get_option('portable')

add_project_arguments(
  # The order of floating-point operations is part of the contract. The other two change no
  # value: they let loops with a square root or a selection vectorise.
  '-ffp-contract=off',
  '-fno-math-errno',
  '-fno-trapping-math',
  '-Wshadow',
  '-Wno-missing-field-initializers',
  # GCC 12 reports these falsely, inside fmt and std::optional.
  cpp.get_supported_arguments('-Wno-stringop-overflow', '-Wno-maybe-uninitialized'),
  '-DFMT_HEADER_ONLY',
  '-DSHARDIFF_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp',
)

libraries = [dependency('threads'), cpp.find_library('dl', required: false)]
foreach name : ['CLI11', 'fmt', 'nlohmann_json', 'libxxhash']
  libraries += dependency(name, include_type: 'system').partial_dependency(compile_args: true, includes: true)
endforeach

link_arguments = []
foreach name : ['openblas', 'libarchive']
  library = dependency(name, include_type: 'system')
  libraries += portable ? library.partial_dependency(compile_args: true, includes: true) : library
endforeach
if portable
  link_arguments = ['-static-libstdc++', '-static-libgcc', '-s']
  libraries += [cpp.find_library('openblas', static: true), cpp.find_library('archive', static: true)]
  # Which of these libarchive's zip reader needs depends on how it was built.
  foreach name : ['z', 'bz2', 'zstd', 'lzma', 'nettle', 'crypto', 'iconv']
    libraries += cpp.find_library(name, static: true, required: false)
  endforeach
endif

mpi = dependency('', required: false)
if not portable and not get_option('mpi').disabled()
  # The C interface is enough, and has a pkg-config file in every MPI.
  mpi = dependency('ompi-c', 'mpich', required: get_option('mpi'), include_type: 'system')
endif

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
headers = include_directories('include')

data_dir = get_option('datadir') / 'shardiff'
package_dir = data_dir
if get_option('wheel')
  # In a wheel, datadir is the environment's root.
  data_dir = get_option('datadir') / 'share' / 'shardiff'
  package_dir = import('python').find_installation().get_install_dir(pure: true)
endif

subdir('src')
shardiff = executable(
  'shardiff',
  commands + [capture_script, sitecustomize],
  dependencies: core,
  link_args: link_arguments,
  override_options: lightly,
  install: true,
)
caches = []
foreach folder : ['', 'follow', 'format', 'frameworks', 'launch', 'record', 'rendezvous', 'shadow', 'shadow/references']
  caches += folder / '__pycache__'
endforeach
install_subdir('python/shardiff', install_dir: package_dir, exclude_directories: caches)
install_data('docs/report.schema.json', 'docs/capture.schema.json', install_dir: data_dir)
install_subdir('configs', install_dir: data_dir)

if get_option('tests')
  subdir('tests')
endif

summary({'CUDA': nvcc.found(), 'NCCL': has_nccl, 'MPI': mpi.found(), 'portable': portable}, bool_yn: true)
