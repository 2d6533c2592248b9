# llama.cpp, for the benchmark of quantised weights.
name: muster-llama-cpp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llama.cpp=9222=cpu_mkl*
  - python=3.13
  - gguf=0.17
