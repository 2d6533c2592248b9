# What builds the manual's site.
name: muster-docs
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - sphinx=8
  - myst-parser=4
  - breathe=4.36
  - sphinx-external-toc=1
  - furo=2024
  - doxygen=1.13
