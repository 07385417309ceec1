# nvcc only makes a fat binary, which the driver loads at run time. Nothing of CUDA is linked.
fs = import('fs')
cuda_root = fs.parent(fs.parent(run_command('realpath', nvcc.full_path(), check: true).stdout().strip()))
cuda_include = ''
foreach folder : ['include', 'targets' / host_machine.cpu_family() + '-linux/include', '../../include']
  if cuda_include == '' and fs.exists(cuda_root / folder / 'cublasLt.h')
    cuda_include = cuda_root / folder
  endif
endforeach
if cuda_include == ''
  error('nvcc was found, but not cublasLt.h: install cuBLAS\'s headers, or build with -Dcuda=disabled')
endif
cuda_headers = declare_dependency(compile_args: ['-isystem', cuda_include])
libraries += cuda_headers
has_nccl = cpp.has_header('nccl.h', dependencies: cuda_headers)

# Machine code for each family that this nvcc knows, and PTX of the newest for later ones.
known = run_command(nvcc, '--list-gpu-arch', check: true).stdout().split()
targets = []
foreach number : ['70', '75', '80', '90', '100']
  if 'compute_' + number in known
    targets += '-gencode=arch=compute_@0@,code=sm_@0@'.format(number)
    newest = number
  endif
endforeach
targets += '-gencode=arch=compute_@0@,code=compute_@0@'.format(newest)

compile_kernels = [
  nvcc, '-ccbin', cpp.cmd_array()[-1], '-std=c++20', '-O3', '--fmad=false',
  '-Wno-deprecated-gpu-targets', get_option('werror') ? ['-Werror', 'all-warnings'] : [],
  '-I', meson.project_source_root() / 'include', '-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@',
]
# For a test to read.
kernels_ptx = custom_target(
  'kernels.ptx',
  input: 'kernels.cu',
  output: 'kernels.ptx',
  depfile: 'kernels-ptx.d',
  command: [compile_kernels, '--ptx', '-arch=compute_' + newest],
  build_by_default: false,
)
fatbin = custom_target(
  'kernels.fatbin',
  input: 'kernels.cu',
  output: 'kernels.fatbin',
  depfile: 'kernels.d',
  command: [compile_kernels, '--fatbin', targets],
)
generated += custom_target(
  'kernels.o',
  input: fatbin,
  output: 'kernels.o',
  command: [embed, '-DSYMBOL=shardiff_kernels'],
)

generated += custom_target(
  'cublaslt_names.inc',
  input: cuda_include / 'cublasLt.h',
  output: 'cublaslt_names.inc',
  capture: true,
  command: ['sed', '-n', '-E', '-f', files('cublaslt_names.sed'), '@INPUT@'],
)
