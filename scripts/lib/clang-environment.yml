# For the sanitizers and libFuzzer. It compiles against the libraries of environment.yml.
name: muster-clang
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22
  - compiler-rt=22
