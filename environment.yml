# The default set-up: everything needed to build and test Muster for CPUs.
name: muster
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Left unpinned, the newest fmt drags LibTorch back by several releases.
  - libtorch=2.14.1=cpu_mkl*
  # Clang keeps LibTorch's instantiated templates in a precompiled header, and so builds three times
  # as fast as GCC, whose standard library it uses.
  - clangxx=22
  - gxx=15
  - lld=22
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - cli11=2.7
  - fmt=12.1
  - libhwloc=2.13
  - libsodium=1.0
  - nlohmann_json=3.12
  - tomlplusplus=3.3
  - xxhash=0.8
  - yaml-cpp=0.8
  - gtest=1.18
  - openmpi=5.0
  - zeromq=4.3
  - cppzmq=4.11
