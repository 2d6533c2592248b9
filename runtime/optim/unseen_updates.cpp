#include "runtime/optim/unseen_updates.h"

#include <c10/core/GradMode.h>

#include <bit>

#include "core/comm/agreement.h"
#include "runtime/step/gradient_kernels.h"

namespace muster::detail {
namespace {

/// A tensor that has lived on is looked at once in this many steps, as a GPU's host waits for it.
constexpr std::uint64_t kStepsBetweenLooks = 4;

/// A number that any update changes.
at::Tensor size_of(const std::vector<at::Tensor>& tensors) {
  const c10::NoGradGuard no_grad;
  return norm_power(tensors, /*norm_type=*/2, tensors.front().device());
}

/// By their bits, as a NaN equals nothing.
bool have_same_bits(const at::Tensor& first, const at::Tensor& second) {
  return std::bit_cast<std::uint64_t>(first.item<double>()) ==
         std::bit_cast<std::uint64_t>(second.item<double>());
}

}  // namespace

WeightProbe::WeightProbe(std::vector<at::Tensor> weights) : weights_(std::move(weights)) {
  if (!weights_.empty()) size_ = size_of(weights_);
}

bool WeightProbe::sees_change() const {
  return !weights_.empty() && !have_same_bits(size_, size_of(weights_));
}

std::vector<at::Tensor> StrayLeaves::note(const std::vector<at::Tensor>& leaves,
                                          std::uint64_t time) {
  std::erase_if(seen_, [](const auto& entry) { return entry.second.tensor.expired(); });
  std::vector<at::Tensor> changed;
  for (const at::Tensor& leaf : leaves) {
    const Seen first_sight{decltype(Seen::tensor)(leaf.getIntrusivePtr()), time + 1};
    Seen& seen = seen_.try_emplace(leaf.unsafeGetTensorImpl(), first_sight).first->second;
    if (time < seen.due) continue;
    const at::Tensor before = std::exchange(seen.size, size_of({leaf}));
    seen.due = time + (before.defined() ? kStepsBetweenLooks : 1);
    if (before.defined() && !have_same_bits(before, seen.size)) changed.push_back(leaf);
  }
  return changed;
}

std::vector<at::Tensor> StrayLeaves::lasting() const {
  std::vector<at::Tensor> found;
  for (const auto& [address, seen] : seen_) {
    const at::Tensor leaf(seen.tensor.lock());
    if (leaf.defined() && seen.size.defined()) found.push_back(leaf);
  }
  return found;
}

bool is_same_on_all_ranks(core::ProcessGroup& process_group, const at::Tensor& tensor) {
  const auto bits = std::bit_cast<std::size_t>(size_of({tensor}).item<double>());
  const std::vector<std::size_t> all =
      core::gather_numbers(process_group, "comparing a tensor of no prepared model", {bits})
          .front();
  return std::ranges::count(all, bits) == std::ssize(all);
}

}  // namespace muster::detail
