# The Python peers, for interoperability tests and benchmarks.
name: muster-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - accelerate=1.13
  - transformers=5.9
  - safetensors=0.7
  - pytest=9
  - mypy=1.20
  - pip
  # conda-forge's needs a gRPC that does not go with this PyTorch's Abseil.
  - pip:
      - tensorboard==2.21.*
      # conda-forge has only old ones. TRL brings pyarrow.
      - peft==0.22.*
      - trl==1.21.*
