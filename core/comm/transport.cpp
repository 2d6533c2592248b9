#include "core/comm/transport.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/fail.h"

namespace muster::core {
namespace {

class LocalTransport final : public Transport {
 public:
  explicit LocalTransport(c10::Device device) : Transport(0, 1, device) {}

  Work start(const Members& /*members*/, Collective op) override {
    fail("{}: a job of one rank has nobody to exchange with", op.describe());
  }
};

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::string name_of_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t kMaxListed = 8;
  const std::string all = fmt::format("{}", fmt::join(ranks, ", "));
  if (ranks.size() <= kMaxListed) return "ranks " + all;
  return fmt::format("ranks {}, {}, ... {} ({:x})", ranks[0], ranks[1], ranks.back(),
                     std::hash<std::string>{}(all));
}

}  // namespace

Transport::Transport(int rank, int size, c10::Device device)
    : rank_(rank), size_(size), device_(device), world_(&group_of(all_ranks(size), "")) {}

ProcessGroup& Transport::group_of(const std::vector<int>& ranks, const std::string& label) {
  const std::scoped_lock lock(mutex_);
  const std::pair key(ranks, label);
  if (const auto found = groups_.find(key); found != groups_.end()) return found->second;
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) fail("rank {} is not in the group of {}", rank_, name_of_ranks(ranks));
  Members members{.ranks = ranks,
                  .own = static_cast<int>(own - ranks.begin()),
                  .name = ranks == all_ranks(size_) ? "" : name_of_ranks(ranks)};
  return groups_.try_emplace(key, *this, std::move(members), label).first->second;
}

void Transport::close(bool after_error) {
  if (!is_closed_.exchange(true)) disconnect(after_error);
}

void Transport::require_open() const {
  if (!is_closed_) return;
  fail(
      "the ranks of this muster::World have parted; keep it, or its Accelerator, for as long as "
      "its models, loaders and groups are used");
}

at::Tensor Transport::allocate(std::int64_t count, at::ScalarType dtype) {
  return at::empty({count}, at::device(device_).dtype(dtype));
}

std::unique_ptr<Transport> make_local_transport(c10::Device device) {
  return std::make_unique<LocalTransport>(device);
}

}  // namespace muster::core
