add_library(muster-core STATIC)
muster_torch_target(muster-core)
target_link_libraries(muster-core
  PUBLIC muster-settings
  PRIVATE Threads::Threads $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
          $<BUILD_INTERFACE:xxHash::headers>)

# The files of a group are compiled together.
set_target_properties(muster-core PROPERTIES UNITY_BUILD_MODE GROUP)
function(core_group group)
  target_sources(muster-core PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${group})
endfunction()

core_group(torch
  text.cpp trace.cpp
  torch/autocast.cpp torch/backward_hooks.cpp torch/cpu_allocator.cpp torch/data_calls.cpp
  torch/engine.cpp
  torch/gradient_factor.cpp torch/gradient_guard.cpp torch/model_autocast.cpp
  torch/interceptor.cpp torch/operator_call.cpp torch/recast.cpp
  torch/routing.cpp torch/scheduler_fields.cpp torch/stamp.cpp torch/storage.cpp
  torch/default_generators.cpp torch/observer.cpp torch/samplers.cpp torch/tie_weights.cpp
  torch/views.cpp
  init/deferred.cpp init/recorder.cpp init/tape.cpp)
core_group(recompute
  torch/recompute.cpp torch/recompute/block_call.cpp torch/recompute/draws.cpp
  torch/recompute/provenance.cpp torch/recompute/replaced_state.cpp torch/recompute/undo_log.cpp)
core_group(kernels
  kernels/attention.cpp kernels/chunked_loss.cpp kernels/cpu_kernels.cpp kernels/gelu.cpp
  kernels/gemm.cpp kernels/gemm_rule.cpp kernels/linear_cross_entropy.cpp kernels/matmul.cpp
  kernels/parallel_for.cpp kernels/processor.cpp kernels/widening.cpp)
core_group(comm
  comm/agreement.cpp comm/collective.cpp comm/mesh.cpp comm/membership.cpp
  comm/process_group.cpp comm/transport.cpp
  comm/copies.cpp comm/memory_file.cpp comm/rendezvous.cpp comm/waiting.cpp comm/worker.cpp
  comm/store/client.cpp comm/store/protocol.cpp comm/store/server.cpp comm/store/torchrun.cpp
  comm/shm/exchange.cpp comm/shm/peers.cpp comm/shm/segment.cpp comm/shm/shm_transport.cpp)
core_group(weights
  weights/checksum.cpp weights/manifest_checksums.cpp
  weights/bad_file.cpp weights/checkpoint.cpp weights/file.cpp weights/mapping.cpp
  weights/safetensors.cpp weights/stored_tensor.cpp weights/tensor_file.cpp weights/writer.cpp
  model/inventory.cpp model/loader.cpp model/match.cpp model/module_tree.cpp
  model/placer.cpp model/saver.cpp)
core_group(kernels
  tensor/layout.cpp tensor/operand_check.cpp tensor/partition.cpp tensor/shard.cpp tensor/sliced_storage.cpp
  tensor/sliced_tensor.cpp)
core_group(pytorch
  weights/pytorch/byte_reader.cpp weights/pytorch/globals.cpp weights/pytorch/pickle.cpp
  weights/pytorch/state_dict.cpp weights/pytorch/torch_file.cpp weights/pytorch/zip.cpp)
core_group(backends
  comm/device/backends.cpp comm/device/copy_stream.cpp comm/device/device_transport.cpp
  comm/device/host_reducer.cpp comm/device/launch.cpp comm/device/sequence_check.cpp
  comm/device/nccl_setup.cpp comm/device/watchdog.cpp)

if(MUSTER_HAS_MPI)
  core_group(backends comm/mpi/channel.cpp comm/mpi/exchange.cpp comm/mpi/mpi_transport.cpp)
  # Its compiler flags would not fit the precompiled header.
  target_link_libraries(muster-core PRIVATE $<LINK_ONLY:MPI::MPI_CXX>)
  target_include_directories(muster-core SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(muster-core PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
else()
  core_group(backends comm/mpi/no_mpi.cpp)
endif()

if(MUSTER_HAS_NCCL)
  target_sources(muster-core PRIVATE comm/device/nccl.cpp)
  target_link_libraries(muster-core PRIVATE LibTorch::Cuda)
else()
  core_group(backends comm/device/no_nccl.cpp)
endif()

# Their loops must be vectorised.
target_sources(muster-core PRIVATE
  comm/fingerprint.cpp comm/reduce_kernel.cpp kernels/loops.cpp weights/crc32.cpp)
set_source_files_properties(kernels/loops.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-trapping-math;-ffp-contract=fast")
set_source_files_properties(comm/fingerprint.cpp comm/reduce_kernel.cpp weights/crc32.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
