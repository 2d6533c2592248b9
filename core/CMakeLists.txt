add_library(muster-core STATIC)
muster_torch_target(muster-core)
target_link_libraries(muster-core
  PUBLIC muster-base
  PRIVATE Threads::Threads ${CMAKE_DL_LIBS} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
          $<BUILD_INTERFACE:xxHash::headers>)

muster_source_group(muster-core torch
  text.cpp trace.cpp torch/autocast.cpp torch/cpu_allocator.cpp torch/default_generators.cpp
  torch/model_autocast.cpp torch/page_arena.cpp torch/samplers.cpp torch/scheduler_fields.cpp tensor/adapter.cpp
  tensor/data_calls.cpp
  tensor/interceptor.cpp tensor/observer.cpp tensor/operator_call.cpp tensor/recast.cpp
  tensor/routing.cpp tensor/stamp.cpp tensor/storage.cpp tensor/tie_weights.cpp tensor/views.cpp
  tensor/init/deferred.cpp tensor/init/recorder.cpp tensor/init/tape.cpp autograd/backward_hooks.cpp
  autograd/engine.cpp autograd/gradient_factor.cpp autograd/gradient_guard.cpp
  autograd/tied_embeddings.cpp)
muster_source_group(muster-core torch
  autograd/recompute.cpp autograd/recompute/block_call.cpp autograd/recompute/draws.cpp
  autograd/recompute/provenance.cpp autograd/recompute/replaced_state.cpp
  autograd/recompute/undo_log.cpp)
muster_source_group(muster-core kernels
  kernels/attention.cpp kernels/chunked_loss.cpp kernels/cpu_kernels.cpp kernels/gelu.cpp
  kernels/gemm.cpp kernels/gemm_rule.cpp kernels/linear_cross_entropy.cpp kernels/matmul.cpp
  kernels/parallel_for.cpp kernels/processor.cpp kernels/widening.cpp
  layout/layout.cpp layout/operand_check.cpp layout/partition.cpp layout/shard.cpp
  layout/shard_gradients.cpp layout/sliced_storage.cpp layout/sliced_tensor.cpp)
muster_source_group(muster-core quant quant/packing.cpp quant/quantized.cpp)
muster_source_group(muster-core dataless
  tensor/below_autograd.cpp tensor/dataless/dataless.cpp tensor/dataless/layouts.cpp)
muster_source_group(muster-core comm
  comm/agreement.cpp comm/build_info.cpp comm/collective.cpp comm/mesh.cpp comm/membership.cpp
  comm/process_group.cpp comm/transport.cpp
  comm/copies.cpp comm/memory_file.cpp comm/rendezvous.cpp comm/waiting.cpp comm/worker.cpp
  comm/store/client.cpp comm/store/protocol.cpp comm/store/server.cpp comm/store/torchrun.cpp
  comm/shm/exchange.cpp comm/shm/peers.cpp comm/shm/segment.cpp comm/shm/shm_transport.cpp
  comm/shm/tensor_heap.cpp)
muster_source_group(muster-core io
  io/archived.cpp io/bad_file.cpp io/checkpoint.cpp io/checksum.cpp io/manifest_checksums.cpp
  io/mapping.cpp io/peft.cpp io/safetensors.cpp io/stored_tensor.cpp io/tensor_file.cpp io/writer.cpp
  model/blocks.cpp model/linear_layers.cpp model/loader.cpp model/match.cpp model/module_tree.cpp model/named_tensors.cpp
  model/placer.cpp model/adapted_layers.cpp model/saver.cpp model/training_mode.cpp)
muster_source_group(muster-core graph
  graph/archive.cpp graph/arithmetic.cpp graph/expression.cpp graph/functions.cpp graph/fusion.cpp
  graph/graph.cpp graph/graph_reader.cpp graph/interpreter.cpp graph/loss_kind.cpp
  graph/model_state.cpp graph/modes.cpp graph/operators.cpp graph/passes.cpp graph/program.cpp
  graph/program_layers.cpp graph/schema.cpp graph/sections.cpp graph/signature.cpp)
muster_source_group(muster-core io
  io/pytorch/byte_reader.cpp io/pytorch/globals.cpp io/pytorch/pickle.cpp io/pytorch/state_dict.cpp
  io/pytorch/torch_file.cpp io/pytorch/zip.cpp)
muster_source_group(muster-core comm
  comm/device/backends.cpp comm/device/copy_stream.cpp comm/device/device_transport.cpp
  comm/device/host_reducer.cpp comm/device/launch.cpp comm/device/sequence_check.cpp
  comm/device/nccl_setup.cpp comm/device/watchdog.cpp)

target_compile_definitions(muster-core PRIVATE
  MUSTER_HAS_MPI=$<IF:$<BOOL:${MUSTER_HAS_MPI}>,true,false>
  MUSTER_HAS_TCP=$<IF:$<BOOL:${MUSTER_HAS_TCP}>,true,false>
  MUSTER_HAS_NCCL=$<IF:$<BOOL:${MUSTER_HAS_NCCL}>,true,false>)
if(MUSTER_HAS_MPI)
  muster_source_group(muster-core comm comm/mpi/channel.cpp comm/mpi/exchange.cpp comm/mpi/membership.cpp comm/mpi/mpi_transport.cpp)
  # Its compiler flags would not fit the precompiled header.
  target_link_libraries(muster-core PRIVATE $<LINK_ONLY:MPI::MPI_CXX>)
  target_include_directories(muster-core SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(muster-core PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
else()
  muster_source_group(muster-core comm comm/mpi/no_mpi.cpp)
endif()

if(MUSTER_HAS_TCP)
  muster_source_group(muster-core tcp
    comm/tcp/channel.cpp comm/tcp/exchange.cpp comm/tcp/sockets.cpp comm/tcp/tcp_transport.cpp)
  target_link_libraries(muster-core PRIVATE ZeroMQ::ZeroMQ)
  target_include_directories(muster-core SYSTEM PRIVATE "${CPPZMQ_INCLUDE_DIR}")
else()
  muster_source_group(muster-core comm comm/tcp/no_tcp.cpp)
endif()

if(MUSTER_HAS_NCCL)
  muster_source_group(muster-core cuda
    comm/device/nccl.cpp kernels/gpu/kernels.cpp kernels/gpu/nvrtc.cpp kernels/gpu/operators.cpp)
  # NVRTC compiles it at run time, so it goes in as a string.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels/gpu/kernels.cu)
  file(READ kernels/gpu/kernels.cu source)
  file(CONFIGURE OUTPUT generated/gpu_kernels.inc CONTENT "R\"cuda(@source@)cuda\"" @ONLY)
  target_include_directories(muster-core PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
  target_link_libraries(muster-core PRIVATE LibTorch::Cuda)
else()
  muster_source_group(muster-core comm comm/device/no_nccl.cpp kernels/gpu/no_kernels.cpp)
endif()

# Their loops must be vectorised.
target_sources(muster-core PRIVATE
  comm/fingerprint.cpp comm/reduce_kernel.cpp kernels/loops.cpp io/crc32.cpp)
set_source_files_properties(kernels/loops.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-trapping-math;-ffp-contract=fast")
set_source_files_properties(comm/fingerprint.cpp comm/reduce_kernel.cpp io/crc32.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
