# Muster for conda-forge's LibTorch on CPUs. scripts/conda-package builds it with rattler-build.
package:
  name: muster
  version: 0.1.0

source:
  path: ../..

build:
  number: 0
  script:
    env:
      JOBS: ${{ env.get("MUSTER_JOBS", default="2") }}
    content:
      - >-
        cmake -S . -B build-conda -G Ninja -DCMAKE_CXX_COMPILER=clang++
        -DCMAKE_INSTALL_PREFIX="$PREFIX"
        -DCMAKE_PREFIX_PATH="$PREFIX" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_BUILD_TYPE=Release
        -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" -DMUSTER_BUILD_TESTS=OFF
        -DMUSTER_WARNINGS_AS_ERRORS=OFF -DMUSTER_TCP=ON -DMUSTER_MPI=ON -DMUSTER_NCCL=OFF
      - cmake --build build-conda --parallel "$JOBS"
      - cmake --install build-conda

requirements:
  build:
    - clangxx 22.*
    - gxx 15.*
    - sysroot_linux-64 2.28.*
    - cmake >=3.25
    - ninja
  host:
    - libtorch ==2.14.1 cpu_mkl*
    - cli11
    - cppzmq
    - fmt 12.1.*
    - libhwloc
    - libsodium
    - nlohmann_json
    - openmpi 5.*
    - tomlplusplus
    - xxhash
    - yaml-cpp
    - zeromq
  run:
    # Its binary interface changes with each release.
    - libtorch ==2.14.1 cpu_mkl*
    - libstdcxx >=15
    - __glibc >=2.28
    # For text and the hub. With pytorch beside them, any model of Transformers can be exported.
    - bash
    - python >=3.11
    - transformers >=5.9,<6
    - jinja2
    - pyarrow-core
    - libparquet
  ignore_run_exports:
    # Only their headers are used.
    from_package: [fmt, tomlplusplus, xxhash]

tests:
  - script:
      - muster test --cpu --num-processes 2

about:
  summary: Distributed training for C++ programs on LibTorch
  license: Apache-2.0
  license_file: LICENSE
