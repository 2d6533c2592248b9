#include "runtime/replicas/drift.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <cfloat>

#include "core/comm/agreement.h"
#include "core/comm/copies.h"
#include "core/comm/fingerprint.h"

namespace muster::detail {
namespace {

/// As a part of a tensor's largest element: what a few steps can gather of errors in the last
/// place.
double rounding_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return 16 * DBL_EPSILON;
    case at::kFloat:
      return 16 * FLT_EPSILON;
    case at::kHalf:
      return 0x1p-10;
    case at::kBFloat16:
      return 0x1p-7;
    default:
      return 0;
  }
}

}  // namespace

std::vector<std::size_t> find_different(core::ProcessGroup& process_group,
                                        core::ProcessGroup& replicas,
                                        const std::vector<Replicated>& tensors) {
  std::vector<core::Fingerprint> fingerprints;
  fingerprints.reserve(tensors.size());
  for (const Replicated& entry : tensors) fingerprints.emplace_back(std::vector{entry.tensor});
  std::vector<std::uint64_t> numbers;
  numbers.reserve(tensors.size());
  for (const core::Fingerprint& fingerprint : fingerprints) numbers.push_back(fingerprint.get());
  const auto unequal =
      core::find_unequal(process_group, "comparing the replicas", replicas, numbers);
  std::vector<std::size_t> different;
  for (std::size_t i = 0; i < unequal.size(); ++i) {
    if (unequal[i] != 0) different.push_back(i);
  }
  return different;
}

bool remove_rounding(core::ProcessGroup& process_group, core::ProcessGroup& replicas,
                     const Replicated& replicated) {
  const std::string tag = "comparing the replicas of " + replicated.name;
  at::Tensor own = replicated.tensor.defined() ? replicated.tensor.detach() : at::zeros({0});
  if (own.is_complex()) own = at::view_as_real(own);
  // A rank may lack what the others have.
  const at::Tensor longest = at::scalar_tensor(own.numel(), at::kLong);
  replicas.run(core::all_reduce(tag, longest, Reduction::kMax).between_hosts());
  // The largest of each element, and of its negative.
  const at::Tensor bounds = at::zeros({2, std::max<std::int64_t>(longest.item<std::int64_t>(), 1)},
                                      at::device(process_group.device()).dtype(at::kDouble));
  bounds[0].narrow(0, 0, own.numel()).copy_(own.to_dense().reshape(-1));
  bounds[1].sub_(bounds[0]);
  replicas.run(core::all_reduce(tag, bounds, Reduction::kMax));

  const double limit = rounding_of(own.scalar_type()) * bounds.max().item<double>();
  const at::Tensor gaps = bounds[0] + bounds[1];
  // A whole step may be within a half's last place. But fp16 and bf16 are computed in float32, so
  // rounding reaches few of them.
  const bool is_rare = !at::isReducedFloatingType(own.scalar_type()) ||
                       gaps.count_nonzero().item<std::int64_t>() <= gaps.numel() / 100;
  const bool is_close = is_rare && gaps.max().item<double>() <= limit;
  std::vector<std::uint8_t> is_fault = {!is_close || own.layout() != at::kStrided};
  core::any_rank(process_group, tag, is_fault);
  if (is_fault.front() != 0) return false;
  core::overwrite(own, bounds[0].narrow(0, 0, own.numel()).view(own.sizes()));
  return true;
}

}  // namespace muster::detail
