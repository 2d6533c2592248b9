#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

// The parameters that any accelerator of the process has prepared. Any thread may ask.
namespace muster::detail {

/// They count for as long as the result is held.
std::shared_ptr<void> list_as_prepared(const std::vector<at::Tensor>& parameters);

bool any_prepared_parameter();
/// A view of one counts too.
bool is_prepared_parameter(const at::Tensor& tensor);

}  // namespace muster::detail
