#pragma once

#include <muster/device_map.h>

#include <string>
#include <string_view>
#include <vector>

#include "core/model/module_tree.h"
#include "core/model/named_tensors.h"

// What a device map means for a model.
namespace muster::offload {

/// The entry with the longest key that leads to `path`. Null if there is none.
const DeviceMap::value_type* entry_for(const DeviceMap& map, std::string_view path);

/// The places of each of `named_tensors.tensors`, sorted and never none. Only a tied tensor can
/// have several, and one of its names is enough to place it.
///
/// Throws if a tensor has no place, or if a key names nothing. Such a key passes only where it
/// cannot be a slip, as when Python's model has a dropout module that this one lacks: its parent
/// exists, and the map places everything in that parent by other, equally detailed keys.
std::vector<std::vector<Place>> check_map(const core::ModuleTree& tree,
                                          const core::NamedTensors& named_tensors,
                                          const DeviceMap& map);

/// As `check_map`, and tells the user of the keys that were passed over.
std::vector<std::vector<Place>> places_of(ModuleRef model, const core::NamedTensors& named_tensors,
                                          const DeviceMap& map);

/// Where offloaded modules run: the map's first GPU, else the CPU.
Place main_place(const DeviceMap& map);

}  // namespace muster::offload
