project(
  'betahat',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.13',
  default_options: ['buildtype=release', 'b_ndebug=if-release', 'c_std=gnu11,c11'],
)

py = import('python').find_installation(pure: false)

subdir('ext')

install_subdir(
  'src/betahat',
  install_dir: py.get_install_dir(),
  install_tag: 'python-runtime',
)
