name: muster-packaging
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rattler-build
