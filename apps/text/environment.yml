# What the text helper needs, as in requirements.txt. PyTorch shares its files with the build's LibTorch.
name: muster-text
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - transformers=5.9
  - jinja2=3
  - pyarrow-core
  - libparquet
  - pip
  # conda-forge's needs another Abseil than this PyTorch.
  - pip:
      - sentencepiece==0.2.*
      - protobuf
