#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <muster/module_ref.h>

#include <torch/csrc/jit/api/module.h>
#include <compare>
#include <cstdint>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Deciding where the parts of a model are kept. Nothing here moves or reads a weight.
namespace muster {

/// Where weights are kept: on a device or on disk. GPUs sort by number, then the CPU, then the
/// disk.
class Place {
 public:
  /// The CPU.
  Place() = default;
  /// A GPU without a number is the first.
  Place(c10::Device device);
  /// The first device of that type.
  Place(c10::DeviceType type) : Place(c10::Device(type)) {}
  /// The CUDA GPU with this number. It need not exist.
  Place(int gpu);
  /// `cpu`, `disk`, `0`, `cuda:0`, or another of LibTorch's names for a device, in any case.
  Place(std::string_view name);
  Place(const std::string& name) : Place(std::string_view(name)) {}
  Place(const char* name) : Place(std::string_view(name)) {}
  /// Files, from which weights are fetched for each use.
  static Place disk();

  /// True for `disk()` alone.
  bool is_disk() const { return !device_; }
  /// True for the CPU's memory.
  bool is_cpu() const { return device_ && device_->is_cpu(); }
  /// True for every device but the CPU.
  bool is_gpu() const { return device_ && !device_->is_cpu(); }
  /// Throws for the disk.
  c10::Device device() const;
  /// `cuda:0`, `cpu` or `disk`.
  std::string str() const;

  /// Places can be compared, sorted and printed.
  friend bool operator==(const Place& left, const Place& right) = default;
  friend std::strong_ordering operator<=>(const Place& left, const Place& right);
  friend std::ostream& operator<<(std::ostream& stream, const Place& place);

 private:
  std::optional<c10::Device> device_ = c10::Device(c10::kCPU);
};

/// Paths of modules or tensors, with their places. `""` is the whole model. A tensor goes where
/// the longest path that leads to it says.
using DeviceMap = std::map<std::string, Place>;

/// The bytes that weights may take in each place.
using MaxMemory = std::map<Place, std::uint64_t>;

/// Fill it by field name, as in `{.max_memory = {{"cpu", 1 << 30}}}`. Releases may add fields.
struct PlanOptions {
  /// A device that is left out holds no weights. The disk has no limit unless it is given one.
  /// Empty: the free memory of this machine's GPUs and CPU.
  MaxMemory max_memory{};
  /// Classes whose modules stay in one place. Unset: those of the model's repeated blocks.
  std::optional<std::vector<std::string>> no_split_classes{};
  /// What floating-point tensors will be stored as. Unset: each keeps its own type.
  std::optional<c10::ScalarType> dtype{};
  /// Whether buffers will be offloaded with their modules. If not, they stay on the main device.
  bool offload_buffers = false;
};

/// The bytes of each tensor and module, by path. A tied tensor counts under its first name only.
std::map<std::string, std::uint64_t> compute_module_sizes(
    ModuleRef model, std::optional<c10::ScalarType> dtype = {});

/// The names of each set of parameters that share memory.
std::vector<std::vector<std::string>> find_tied_parameters(ModuleRef model);

/// Fills the GPUs in order, then the CPU, then the disk. Throws if no plan fits the budgets.
DeviceMap infer_auto_device_map(ModuleRef model, const PlanOptions& options = {});

/// Budgets under which the GPUs get about equal shares. `low_zero` spares the first GPU.
MaxMemory get_balanced_memory(ModuleRef model, const PlanOptions& options = {},
                              bool low_zero = false);

/// `choice` is `auto`, `balanced`, `balanced_low_0`, `sequential`, one place for the whole model,
/// or a JSON file that holds a map.
DeviceMap make_device_map(ModuleRef model, std::string_view choice,
                          const PlanOptions& options = {});

/// Reads budgets such as `0=10GiB,cpu=700MiB`. Blank text gives none.
MaxMemory parse_max_memory(std::string_view text);

/// For people, or for programs.
enum class PlanFormat : std::uint8_t { kTable, kJson };

/// What the map puts in each place, and how much memory that takes.
std::string describe_plan(ModuleRef model, const DeviceMap& map, const PlanOptions& options = {},
                          PlanFormat format = PlanFormat::kTable);

}  // namespace muster
