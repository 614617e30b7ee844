cc = meson.get_compiler('c')

numpy_include = run_command(
  py, '-c', 'import numpy; print(numpy.get_include())', check: true,
).stdout().strip()

libm = cc.find_library('m', required: false)

cython_directives = [
  'language_level=3',
  'boundscheck=' + get_option('bounds_check').to_string('True', 'False'),
  'wraparound=False',
  'cdivision=True',
  'cpow=True',
  # Introspection and pickling would add runtime code to every module.
  'binding=False',
  'auto_pickle=False',
]

c_args = ['-I' + numpy_include, '-DNPY_NO_DEPRECATED_API=NPY_1_23_API_VERSION']
# The error-free transformations of double-double arithmetic need FMA contraction disabled.
c_args += cc.get_supported_arguments('-ffp-contract=off', '-fno-math-errno', '-Wno-psabi')
c_args += cc.get_supported_arguments('-Wno-unused-function')
if cc.get_id() == 'gcc'
  # Register tiles are loops of constant length, which must unroll completely.
  c_args += ['--param=max-completely-peeled-insns=2000']
  # A short loop that clears vectors must not become a string instruction, which is slow to start.
  c_args += ['-fno-tree-loop-distribute-patterns']
  # Keep -O3's loop passes, but inline and clone as -O2 does, and do not vectorize remainder loops.
  # This saves a third of the compile time. Functions that must be inlined return `unrolled`.
  c_args += [
    '--param=early-inlining-insns=6',
    '--param=max-inline-insns-auto=15',
    '--param=max-inline-insns-single=70',
    '--param=vect-epilogues-nomask=0',
    '-fno-ipa-cp-clone',
  ]
endif
# Call Python's C API instead of inlining copies of its internals.
foreach feature : ['PYLIST_INTERNALS', 'PYLONG_INTERNALS', 'TYPE_SLOTS', 'UNICODE_INTERNALS']
  c_args += [f'-DCYTHON_USE_@feature@=0']
endforeach
link_args = []

if get_option('bounds_check')
  # The kernels index raw pointers, which only the sanitizers can check.
  link_args += ['-fsanitize=address,undefined']
  c_args += link_args + ['-fno-sanitize-recover=all', '-O1', '-g1']
endif

# The C flags of each SIMD level, starting with the slowest to compile.
simd_levels = {}
if cc.get_argument_syntax() == 'gcc' and host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mbmi', '-mbmi2']
  avx512 = ['-mavx512f', '-mavx512dq', '-mavx512vl', '-mavx512bw', '-mavx512cd']
  simd_levels += {'avx512': avx2 + avx512 + ['-mprefer-vector-width=512'], 'avx2': avx2}
endif
simd_levels += {'baseline': []}

baseline_args = []
if get_option('baseline_lanes') != 'auto'
  baseline_args = ['-DLANES=' + get_option('baseline_lanes')]
elif 'avx2' in simd_levels
  # Only CPUs without AVX2 run this level, so it omits the code that is slowest to compile.
  baseline_args = ['-DSPECIALIZE_SMALL_FITS=0']
endif

simd_modules = {}
algebra_modules = {}
foreach simd_level, flags : simd_levels
  if 'all' in get_option('simd') or simd_level in get_option('simd')
    level_args = simd_level == 'baseline' ? baseline_args : []
    simd_modules += {'simd_kernels_' + simd_level: flags + level_args}
    algebra_modules += {'moment_algebra_' + simd_level: flags + ['-DLANES=1']}
  endif
endforeach
if simd_modules.keys().length() == 0
  error('The simd option names no SIMD level of this platform: ' + ', '.join(simd_levels.keys()))
endif

# For each source, the C flags of each module that is compiled from it. The longest job is first.
modules_by_source = {
  'simd_kernels': simd_modules,
  # Cython generates this module. It holds the memoryview types, which the others import from it.
  'shared_runtime': {'shared_runtime': cc.get_supported_arguments('-O1')},
  'moment_algebra': algebra_modules,
}
foreach name : [
  'key_encoding', 'time_periods', 'student_t', 'column_table', 'arrow_buffers', 'cpu_features',
]
  modules_by_source += {name: {name: []}}
endforeach

# Garbage collection takes a fifth of Cython's time, and without it Cython needs under 300 MB.
cython = [
  py, '-c', 'import gc, runpy; gc.disable(); runpy.run_module("cython", run_name="__main__")',
  '--fast-fail', '--directive', ','.join(cython_directives),
]

# Cython runs once for each source. A macro gives each module its own initialization function.
foreach source, modules : modules_by_source
  if source == 'shared_runtime'
    c_source = custom_target(output: source + '.c', command: [cython, '--generate-shared=@OUTPUT@'])
  else
    c_source = custom_target(
      input: 'modules' / source + '.pyx',
      output: source + '.c',
      depfile: source + '.c.dep',
      command: [
        cython, '@INPUT@', '--output-file=@OUTPUT@', '--depfile',
        '--include-dir', meson.current_source_dir(),
        '--module-name', 'betahat._ext.' + source,
        '--shared=betahat._ext.shared_runtime',
      ],
    )
  endif
  foreach name, flags : modules
    py.extension_module(
      name,
      c_source,
      c_args: c_args + flags + [f'-DPyInit_@source@=PyInit_@name@'],
      link_args: link_args,
      dependencies: libm,
      install: true,
      subdir: 'betahat/_ext',
    )
  endforeach
endforeach
