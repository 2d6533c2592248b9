name: muster-ssh
channels:
  - conda-forge
  - nodefaults
dependencies:
  - openssh=10
