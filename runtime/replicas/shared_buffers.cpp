#include "runtime/replicas/shared_buffers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_set>

#include "core/comm/copies.h"
#include "core/comm/fingerprint.h"
#include "core/tensor/storage.h"
#include "core/text.h"

namespace muster::detail {

SharedBuffers::SharedBuffers(core::ProcessGroup& process_group, const torch::nn::Module& model)
    : process_group_(process_group) {
  if (const auto owned = model.weak_from_this(); !owned.expired()) {
    modules_.emplace_back("", owned);
  } else {
    for (const auto& item : model.named_buffers(/*recurse=*/false)) {
      fixed_.push_back({item.key(), item.value()});
    }
    for (const auto& child : model.named_children()) {
      modules_.emplace_back(child.key() + ".", child.value());
    }
  }
}

void SharedBuffers::find_buffers() {
  buffers_ = fixed_;
  for (const auto& [path, weak] : modules_) {
    const auto module = weak.lock();
    if (!module) continue;
    for (const auto& item : module->named_buffers()) {
      buffers_.push_back({path + item.key(), item.value()});
    }
  }
  // Ranks may have registered them in different orders.
  std::ranges::sort(buffers_, {}, &Replicated::name);
  std::unordered_set<const void*> seen;
  std::erase_if(buffers_, [&](const Replicated& buffer) {
    const at::Tensor& tensor = buffer.tensor;
    const bool is_repeated = !seen.insert(tensor.unsafeGetTensorImpl()).second;
    return is_repeated || own_names_.contains(buffer.name) || tensor.layout() != at::kStrided ||
           tensor.is_quantized() || tensor.is_meta() || core::provider_of(tensor) != nullptr;
  });
}

std::vector<std::string> SharedBuffers::layout() const {
  std::vector<std::string> lines;
  lines.reserve(buffers_.size());
  for (const auto& [name, tensor] : buffers_) {
    lines.push_back(fmt::format("{} {} {}", name, core::dtype_text(tensor.scalar_type()),
                                core::shape_text(tensor.sizes())));
  }
  return lines;
}

void SharedBuffers::report(core::Rider& rider, bool is_due) {
  if (is_due) find_buffers();
  const auto is_as_shared = [](const core::Stamp& stamp, const Replicated& buffer) {
    return stamp.matches(buffer.tensor);
  };
  rider.add_flag(is_due || !std::ranges::equal(stamps_, buffers_, is_as_shared));
  rider.add_number(core::fingerprint_of(layout()));
}

void SharedBuffers::leave_unlike_ones() {
  const std::vector<std::string> lines = layout();
  const std::vector<std::string> all =
      core::gather_text(process_group_, "comparing the buffers' shapes",
                        fmt::format("\n{}\n", fmt::join(lines, "\n")));
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const auto lacks_it = [line = "\n" + lines[i] + "\n"](const std::string& text) {
      return text.find(line) == std::string::npos;
    };
    if (std::ranges::any_of(all, lacks_it)) own_names_.insert(buffers_[i].name);
  }
  std::erase_if(buffers_,
                [&](const Replicated& buffer) { return own_names_.contains(buffer.name); });
}

void SharedBuffers::settle(core::Rider& rider) {
  const bool is_wanted = rider.next_flag();
  if (rider.next_differs()) leave_unlike_ones();
  if (!is_wanted) return;
  std::vector<at::Tensor> tensors;
  tensors.reserve(buffers_.size());
  for (const Replicated& buffer : buffers_) tensors.push_back(buffer.tensor);
  core::copy_from_rank_0(process_group_, "sharing rank 0's buffers", tensors);
  stamps_ = std::vector<core::Stamp>(tensors.begin(), tensors.end());
}

}  // namespace muster::detail
