#pragma once

#include <optional>

#include "core/io/stored_tensor.h"
#include "core/model/named_tensors.h"

// Tensors that are different views of one storage, once a device map has parted them.
namespace muster::offload {

/// Where the values of `view` are, given that a checkpoint has `owner` as `stored`. Empty if the
/// two do not overlap. Throws if they do, but the view cannot be read from there.
std::optional<core::StoredTensor> locate_view(const core::ModelTensor& view,
                                              const core::ModelTensor& owner,
                                              const core::StoredTensor& stored);

/// For a storage whose weight has been loaded into another. Views that no module registered stay on
/// it, and would go on with the constructor's values; this makes using them an error.
void abandon(const c10::Storage& storage, const std::string& name);

}  // namespace muster::offload
