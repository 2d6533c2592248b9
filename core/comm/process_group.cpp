#include "core/comm/process_group.h"

#include <algorithm>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/comm/transport.h"

namespace muster::core {
namespace {

void run_in_group_of_one(const Collective& op) {
  if (op.prelude) op.prelude();
  if (!op.result.defined()) return;
  const at::Tensor part = op.data.view(op.result.sizes());
  op.accumulate ? op.result.add_(part) : op.result.copy_(part);
}

}  // namespace

std::string Members::describe(const Collective& op) const {
  return name.empty() ? op.describe() : fmt::format("{} in the group of {}", op.describe(), name);
}

c10::Device ProcessGroup::device() const { return transport_.device(); }

at::Tensor ProcessGroup::allocate(std::int64_t count, at::ScalarType dtype) {
  transport_.require_open();
  return transport_.allocate(count, dtype);
}

void ProcessGroup::admit(Collective& op) const {
  transport_.require_open();
  op.tag += label_;
  op.check(rank(), size(), device());
}

Work ProcessGroup::start(Collective op) {
  admit(op);
  transport_.announce_collective(members_);
  if (size() > 1) return transport_.start(members_, std::move(op));
  run_in_group_of_one(op);
  return {};
}

void ProcessGroup::run(Collective op) {
  admit(op);
  transport_.announce_collective(members_);
  size() > 1 ? transport_.run(members_, std::move(op)) : run_in_group_of_one(op);
}

void ProcessGroup::run_in_stream(Collective op) {
  device().is_cpu() ? run(std::move(op)) : start(std::move(op)).wait();
}

std::shared_ptr<void> ProcessGroup::announce_series() {
  return transport_.announce_series(members_);
}

Work ProcessGroup::send(std::string tag, at::Tensor data, int destination) {
  return start_with_peer(std::move(tag), std::move(data), destination, /*sends=*/true);
}

Work ProcessGroup::receive(std::string tag, at::Tensor data, int source) {
  return start_with_peer(std::move(tag), std::move(data), source, /*sends=*/false);
}

// A broadcast in the group of the two, so it has all checks of a collective.
Work ProcessGroup::start_with_peer(std::string tag, at::Tensor data, int peer, bool sends) {
  if (peer < 0 || peer >= size() || peer == rank()) {
    fail("{}: rank {} of a group of {} cannot {} rank {}; name another of its ranks", tag, rank(),
         size(), sends ? "send to" : "receive from", peer);
  }
  // In the job's order, so that the two agree whatever groups they call it on.
  std::vector<int> both = {rank(), peer};
  std::ranges::sort(both, {}, [&](int one) { return members_.ranks[one]; });
  const ProcessGroup& pair = subgroup(both);
  Collective op = broadcast(std::move(tag), std::move(data), sends ? pair.rank() : 1 - pair.rank());
  pair.admit(op);
  return transport_.start(pair.members_, std::move(op));
}

ProcessGroup& ProcessGroup::subgroup(const std::vector<int>& ranks) {
  std::vector<int> in_job;
  in_job.reserve(ranks.size());
  for (const int one : ranks) in_job.push_back(members_.ranks.at(one));
  return transport_.group_of(in_job, label_);
}

ProcessGroup& ProcessGroup::split(int color, int key) {
  const auto all = gather_numbers(*this, "splitting a process group",
                                  {static_cast<std::size_t>(color), static_cast<std::size_t>(key)});
  std::vector<int> ranks;
  for (int other = 0; other < size(); ++other) {
    if (all[0][other] == all[0][rank()]) ranks.push_back(other);
  }
  std::ranges::stable_sort(ranks, {}, [&](int one) { return static_cast<int>(all[1][one]); });
  return subgroup(ranks);
}

ProcessGroup& ProcessGroup::labelled(const std::string& label) {
  return transport_.group_of(members_.ranks, label);
}

}  // namespace muster::core
