# The suite 'blas' holds the tests that depend on OpenBLAS's core, for scripts/test-cores, and the
# suite 'quick' those of scripts/test --quick.
# Nothing here is built by default: `meson test` and scripts/test build what they need.
catch2 = dependency('catch2-with-main', required: false, include_type: 'system')
if not catch2.found()
  catch2 = [
    dependency('catch2', required: false, include_type: 'system'),
    cpp.find_library('Catch2WithMain', required: false, disabler: true),
  ]
endif

unit_sources = files(
  'backend/cublas_log_test.cpp',
  'backend/kernels_test.cpp',
  'backend/least_squares_test.cpp',
  'backend/openblas_test.cpp',
  'backend/tensor_core_test.cpp',
  'collective/local_group_test.cpp',
  'config/config_test.cpp',
  'judge/causes_test.cpp',
  'judge/correct_code_test.cpp',
  'judge/jump_test.cpp',
  'judge/new_formula_test.cpp',
  'judge/passes_test.cpp',
  'diff/difference_test.cpp',
  'io/checkpoints_test.cpp',
  'io/readers_test.cpp',
  'mesh/join_test.cpp',
  'numeric/formats_test.cpp',
  'numeric/tensor_test.cpp',
  'ops/reference_test.cpp',
  'study/properties_test.cpp',
  'trace/judge_test.cpp',
  'trace/verdict_test.cpp',
)
environment = environment({'SHARDIFF_TEST_DATA': meson.current_source_dir() / 'data'})
programs = [shardiff]
if nvcc.found()
  unit_sources += files('backend/real_cublas_test.cpp')
  subdir('stand_in')
  programs += kernels_ptx
  environment.set('SHARDIFF_PTX', kernels_ptx.full_path())
endif

unoptimised = ['optimization=0']
unit = executable(
  'unit',
  unit_sources,
  dependencies: [core, catch2],
  include_directories: '../src',
  override_options: unoptimised,
  build_by_default: false,
)
# Catch2's -# tags each test with its file. These files take nearly all of the time.
judging = []
others = '~[slow]'
foreach name : ['causes', 'correct_code', 'jump', 'passes', 'properties']
  judging += '[#@0@_test]~[slow]'.format(name)
  others += '~[#@0@_test]'.format(name)
endforeach
foreach name, tags : {'unit': others, 'judging': ','.join(judging)}
  test(name, unit, args: ['-#', tags], env: environment, suite: ['unit', 'blas', 'quick'], timeout: 900)
endforeach
test('tolerances', unit, args: ['[slow]'], env: environment, suite: 'slow', timeout: 900, priority: 1)

executable(
  'simulator-benchmark',
  '../benchmarks/simulator.cpp',
  dependencies: core,
  override_options: unoptimised,
  build_by_default: false,
)

# The system's Python is the one that has the distribution's jsonschema.
python = find_program('python3', required: false, disabler: true)
foreach candidate : ['python3', '/usr/bin/python3']
  found = find_program(candidate, required: false)
  if found.found() and run_command(found, '-c', 'import jsonschema', check: false).returncode() == 0
    python = found
  endif
endforeach

environment.set('SHARDIFF', shardiff.full_path())
environment.set('PYTHONDONTWRITEBYTECODE', '1')
with_blas = ['run', 'studies', 'shared', 'docs', 'scenarios']
quick = [
  'run', 'files', 'bad_input', 'faults', 'inconclusive', 'show', 'logs', 'cuda', 'all_reduce', 'grad_sync', 'scales',
  'capture_formats', 'completion', 'docs',
]
foreach suite, names : {
  'cli': [
    'run', 'files', 'bad_input', 'faults', 'inconclusive', 'studies', 'show', 'logs', 'cuda', 'mpi', 'shared',
    'all_reduce', 'grad_sync', 'scales', 'capture_formats', 'completion',
  ],
  'slow': ['docs', 'scenarios', 'algos', 'gpu_check'],
  'torch': [
    'steps', 'whole_step', 'implementations', 'frameworks', 'record', 'capture', 'verdicts', 'without_twins',
    'checkpoints', 'verify', 'plain_run',
  ],
  'tutorials': ['tutorials'],
}
  foreach name : names
    test(
      name,
      python,
      args: files('cli/test_@0@.py'.format(name)),
      env: environment,
      depends: programs,
      suite: [suite] + (name in with_blas ? ['blas'] : []) + (name in quick ? ['quick'] : []),
      timeout: 1200,
      priority: suite == 'torch' ? 1 : 0,  # the longest start first
    )
  endforeach
endforeach

# The device stays in its process, so its tests have one to themselves.
foreach name, is_quick : {
  'python/test_capture_folder.py': true,
  'python/test_cut_short.py': false,
  'python/test_raw_writes.py': true,
  'python/test_saved_folders.py': true,
  'python/test_small_tensors.py': false,
  'python/test_graph.py': true,
  'torch/test_mutations.py': false,
  'triton/test_interpreted.py': true,
  'triton/test_compiled.py': false,
  'triton/test_liger.py': false,
  'python/test_wide_forms.py': true,
  'python/test_engines.py': false,
  'python/test_gap.py': true,
  'python/test_large_models.py': false,
  'python/test_captured_gemms.py': true,
  'device': false,
}
  test(
    name.split('test_')[-1].split('.')[0],
    find_program('run-pytest'),
    args: meson.current_source_dir() / name,
    env: environment,
    depends: shardiff,
    suite: ['torch'] + (is_quick ? ['quick'] : []),
    timeout: 900,
  )
endforeach
