root: README
subtrees:
  - caption: Learn
    entries:
      - file: docs/tutorial
      - file: docs/fine-tuning
      - file: docs/concepts
      - file: docs/meshes
  - caption: How to
    entries:
      - file: docs/building
      - file: docs/porting
      - file: docs/exported
      - file: docs/lora
      - file: docs/embedding
      - file: docs/from-accelerate
      - file: docs/launching
      - file: docs/configuration
      - file: docs/planning
      - file: docs/memory
      - file: docs/clusters
      - file: docs/elastic
      - file: docs/gpus
      - file: docs/checkpoints
      - file: docs/big-models
      - file: docs/troubleshooting
  - caption: Reference
    entries:
      - file: docs/training
      - file: docs/replicas
      - file: docs/fsdp
      - file: docs/tensor-parallelism
      - file: docs/pipelines
      - file: docs/context-parallelism
      - file: docs/process-groups
      - file: docs/data
      - file: docs/ranks
      - file: docs/trackers
      - file: docs/weights
      - file: docs/device-maps
      - file: docs/checkpoint-format
      - file: docs/muster-train
      - file: docs/muster-infer
      - file: docs/site/cpp-api
      - file: docs/site/c-api
      - file: docs/performance
      - file: CHANGELOG
  - caption: Develop
    entries:
      - file: CONTRIBUTING
      - file: docs/architecture
