#pragma once

#include <muster/device_map.h>
#include <muster/options.h>
#include <muster/scope.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// Running a model that is spread over devices, or larger than their memory. Each function changes
// the model in place, and what it sets up lasts as long as the model's tensors do.
namespace muster {

/// Fill it by field name, as in `{.offload_folder = "offload"}`. Releases may add fields.
struct DispatchOptions {
  /// For weights that go to disk and have no checkpoint to be read from. Nothing that is in it is
  /// read, and nothing stays in it.
  std::filesystem::path offload_folder{};
  /// Whether buffers are offloaded with their modules. If not, they stay on the main device.
  bool offload_buffers = false;
  /// Where offloaded weights are used. Unset: the map's first GPU, else the CPU. If it is a GPU,
  /// `cpu` in the map means kept on the CPU and used here.
  std::optional<c10::Device> main_device{};
  /// The type that floating-point tensors have for operators. Unset: each keeps its own.
  std::optional<c10::ScalarType> compute_dtype{};
  /// The type that floating-point parameters have between uses. Unset: the same.
  std::optional<c10::ScalarType> storage_dtype{};
  /// Parameters that `storage_dtype` leaves alone, as shell patterns (`*.norm.*`).
  std::vector<std::string> keep_dtype{};
  /// Fetched weights stay within the size of the largest offloaded module of these classes, as a
  /// plan with them allows. Unset: within that of the largest one without children.
  std::optional<std::vector<std::string>> no_split_classes{};
  /// Whether the weights that are expected next are read while the present ones are in use.
  bool prefetch = true;
  /// Whether weights that rest on the CPU for a GPU are pinned: faster, but never swapped out.
  bool pin_memory = true;
};

/// Puts the model's weights where the map says. With one device in the map this is a plain move.
/// Otherwise operators fetch the weights that they use, and tensors move to where they are needed.
void dispatch_model(ModuleRef model, const DeviceMap& map, const DispatchOptions& options = {});

/// The same, with the values from `checkpoint.weights`. Those on disk are read from it in place.
/// It involves no other rank, so `load_mode` and `broadcast_buffers` do not apply.
void load_checkpoint_and_dispatch(ModuleRef model, const DeviceMap& map,
                                  const PrepareOptions& checkpoint,
                                  const DispatchOptions& options = {});

/// Keeps all weights on the CPU, and uses them on `main_device`.
void cpu_offload(ModuleRef model, c10::Device main_device, DispatchOptions options = {});

/// Keeps all weights on disk. By default they are used on the device of the first parameter.
void disk_offload(ModuleRef model, const std::filesystem::path& offload_folder,
                  DispatchOptions options = {});

/// Like `torch::jit::load` for the CPU, but parameters and buffers stay in the file until they are
/// dispatched or used. Those that go to disk are read from it in place.
torch::jit::Module load_torchscript(const std::filesystem::path& file);

/// Keeps a module's weights in memory, for `data_ptr()`, saving or changing them. An offloaded one
/// that has changed by the end of the scope is kept in the CPU's memory from then on. For a sharded
/// model this is `Accelerator::full_weights`, and collective.
Scope hold_weights(ModuleRef module);

}  // namespace muster
