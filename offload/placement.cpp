#include "offload/placement.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "core/model/match.h"
#include "core/tensor/adapter.h"
#include "core/text.h"
#include "offload/plan/blocks.h"
#include "offload/plan/places.h"

namespace muster::offload {
namespace {

void require_present(const Place& place) {
  if (!place.is_gpu()) return;
  const c10::Device device = place.device();
  const int count = !device.is_meta() && c10::impl::hasDeviceGuardImpl(device.type())
                        ? c10::impl::getDeviceGuardImpl(device.type())->deviceCount()
                        : 0;
  if (device.index() < count) return;
  fail("the model is to use {}, but LibTorch finds {} of that kind here; change the device map",
       place.str(), count);
}

void check_dtypes(const core::NamedTensors& named_tensors, const DispatchOptions& options) {
  if (const auto dtype = options.storage_dtype; dtype && !at::isFloatingType(*dtype)) {
    fail("storage_dtype is {}, but it must be a floating-point type", core::dtype_text(*dtype));
  }
  if (const auto dtype = options.compute_dtype;
      dtype && (!at::isFloatingType(*dtype) || c10::elementSize(*dtype) < 2)) {
    fail("compute_dtype is {}, but it must be a floating-point type of 16 bits or more",
         core::dtype_text(*dtype));
  }
  for (const std::string& pattern : options.keep_dtype) {
    const auto matches = [&](const core::ModelTensor& entry) {
      return entry.is_parameter && core::has_name_like({pattern}, entry);
    };
    if (std::ranges::none_of(named_tensors.tensors, matches)) {
      fail("'{}' in keep_dtype matches no parameter; write a module as '{}.*'", pattern, pattern);
    }
  }
}

Placement placement_of(const core::ModelTensor& entry, const Place& place, const Place& main,
                       const DispatchOptions& options) {
  const at::Tensor& tensor = entry.tensor;
  const bool is_away = place.is_disk() || (place.is_cpu() && main.is_gpu());
  Placement placement{.device = (is_away ? main : place).device(), .dtype = tensor.scalar_type()};
  if (tensor.is_floating_point()) placement.dtype = options.compute_dtype.value_or(placement.dtype);
  // An adapter is small, and in no checkpoint that it could be read from.
  if (tensor.numel() == 0 || core::is_adapter_parameter(tensor)) return placement;

  if (tensor.is_floating_point() && entry.is_parameter &&
      options.storage_dtype != placement.dtype && !core::has_name_like(options.keep_dtype, entry)) {
    placement.storage_dtype = options.storage_dtype;
  }
  if (is_away && (entry.is_parameter || options.offload_buffers)) {
    placement.rest = place.is_disk() ? Placement::Rest::kOnDisk : Placement::Rest::kOnHost;
  } else if (placement.storage_dtype) {
    placement.rest = Placement::Rest::kRecast;
  }
  return placement;
}

}  // namespace

std::vector<Placement> decide_placements(ModuleRef model, const core::NamedTensors& named_tensors,
                                         const DeviceMap& map, const DispatchOptions& options) {
  check_dtypes(named_tensors, options);
  if (options.no_split_classes) named_classes(core::ModuleTree(model), *options.no_split_classes);
  const std::vector<std::vector<Place>> places = places_of(model, named_tensors, map);
  const Place main = options.main_device ? Place(*options.main_device) : main_place(map);
  require_present(main);
  for (const auto& [path, place] : map) require_present(place);

  std::vector<Placement> placements;
  placements.reserve(named_tensors.tensors.size());
  // A weight that is tied across places stays in the best of them, and its operators come to it.
  for (const core::ModelTensor& entry : named_tensors.tensors) {
    placements.push_back(placement_of(entry, places[entry.index].front(), main, options));
  }
  return placements;
}

std::size_t room_on(c10::Device device, ModuleRef model, const core::NamedTensors& named_tensors,
                    const std::vector<Placement>& placements, const DispatchOptions& options) {
  const Survey survey(model, std::nullopt);
  const ClassNames whole =
      named_classes(survey.tree(), options.no_split_classes.value_or(std::vector<std::string>()));
  std::size_t room = 0;
  for (const Part* layer : layers_in(survey.root(), whole)) {
    std::set<std::size_t> seen;
    std::size_t bytes = 0;
    walk(*layer, [&](const Part& part) {
      if (!part.tensor || !seen.insert(*part.tensor).second) return;
      const Placement& placement = placements[*part.tensor];
      if (!placement.is_fetched() || placement.device != device) return;
      bytes +=
          named_tensors.tensors[*part.tensor].tensor.numel() * c10::elementSize(placement.dtype);
    });
    room = std::max(room, bytes);
  }
  return room;
}

}  // namespace muster::offload
