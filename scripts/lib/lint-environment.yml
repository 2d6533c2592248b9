# The linters. They are kept apart so that building Muster does not download them.
name: muster-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22
  - clang=22
  - ruff=0.16
  - shellcheck=0.11
