#pragma once

#include <muster/big_model.h>

#include "core/model/named_tensors.h"

// What dispatching will do with each tensor. Nothing here changes the model.
namespace muster::offload {

struct Placement {
  enum class Rest : std::uint8_t {
    /// It is an ordinary tensor on its device.
    kResident,
    /// It is on its device, but in another type.
    kRecast,
    kOnHost,
    kOnDisk,
  };

  Rest rest = Rest::kResident;
  /// As operators see it.
  c10::Device device = c10::kCPU;
  at::ScalarType dtype{};
  /// Empty if it is `dtype`.
  std::optional<at::ScalarType> storage_dtype;

  bool is_fetched() const { return rest != Rest::kResident; }
};

/// By `ModelTensor::index`. Throws if the map or the options are wrong, or a device is not there.
std::vector<Placement> decide_placements(ModuleRef model, const core::NamedTensors& named_tensors,
                                         const DeviceMap& map, const DispatchOptions& options);

/// The size of the largest layer's weights that are fetched to `device`.
std::size_t room_on(c10::Device device, ModuleRef model, const core::NamedTensors& named_tensors,
                    const std::vector<Placement>& placements, const DispatchOptions& options);

}  // namespace muster::offload
