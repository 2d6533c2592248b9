#include "core/layout/operand_check.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <atomic>

#include "base/fail.h"
#include "core/text.h"

namespace muster::core {
namespace {

constexpr std::uint64_t kCheckedAtFirst = 32;
/// Primes, so that the checks go round all products of a step. On a device each is a wait.
constexpr std::uint64_t kIntervalOnCpu = 61;
constexpr std::uint64_t kIntervalOnDevice = 1021;

std::atomic<std::uint64_t> operands_seen = 0;

}  // namespace

bool is_alike(const at::Tensor& whole, ProcessGroup& ranks) {
  constexpr const char* kTag = "comparing the operands of model-parallel ranks";
  if (whole.numel() == 0 || whole.is_complex()) return true;
  // Unlike processors may round differently, so it compares sums and not bits.
  const bool is_exact = !whole.is_floating_point();
  const at::Tensor table = whole.reshape({-1, whole.dim() > 0 ? whole.size(-1) : 1});
  const at::ScalarType wide =
      is_exact ? at::kDouble : at::promoteTypes(whole.scalar_type(), at::kFloat);
  const at::Tensor sums =
      at::cat({table.sum(0, false, wide), table.sum(1, false, wide)}).nan_to_num(0, 0, 0);
  const at::Tensor bounds = at::stack({sums, sums.neg()});
  ranks.run(all_reduce(kTag, bounds, Reduction::kMax));
  // Sums can cancel, so the scale is that of the elements.
  const at::Tensor scale = (is_exact ? sums : table).abs().max().to(wide).nan_to_num(0, 0, 0);
  ranks.run(all_reduce(kTag, scale, Reduction::kMax));
  const double share = at::isReducedFloatingType(whole.scalar_type()) ? 0.1 : 1e-2;
  return (bounds[0] + bounds[1]).max().le(scale * (is_exact ? 0 : share)).item<bool>();
}

void require_same_on_all_ranks(const at::Tensor& whole, const SlicedStorage& user) {
  if (is_alike(whole, user.group())) return;
  fail(
      "the ranks of a {}-parallel group have different values in a tensor of shape {}{}. They "
      "must read the same rows and draw the same random numbers: take batches from a prepared "
      "loader or divide them by data_parallel_group().rank(), and seed and draw on all ranks alike",
      user.axis == SliceAxis::kTensor ? "tensor" : "context", shape_text(whole.sizes()),
      user.name.empty() ? "" : fmt::format(" that is used with '{}'", user.name));
}

void spot_check_operand(const at::Tensor& whole, const SlicedStorage& user) {
  const std::uint64_t number = operands_seen++;
  if (number < kCheckedAtFirst ||
      number % (whole.is_cpu() ? kIntervalOnCpu : kIntervalOnDevice) == 0) {
    require_same_on_all_ranks(whole, user);
  }
}

void start_spot_checks() { operands_seen = 0; }

}  // namespace muster::core
