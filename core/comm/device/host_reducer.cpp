#include "core/comm/device/host_reducer.h"

#include <ATen/ops/empty.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "core/comm/reduce_kernel.h"
#include "core/comm/waiting.h"

namespace muster::core::device {
namespace {

// A group's keys serve every round: no rank starts one before the last is published, and none is
// published before all ranks have read the last.

/// Records of a rank and its values.
constexpr const char* kPartsKey = "parts/";
constexpr const char* kArrivalsKey = "arrivals/";
/// One record of the round and its result.
constexpr const char* kResultKey = "result/";

using Record = std::vector<std::uint8_t>;
constexpr std::size_t kLabelBytes = sizeof(std::int64_t);

Record record_of(std::int64_t label, const at::Tensor& values) {
  Record record(kLabelBytes + values.nbytes());
  std::memcpy(record.data(), &label, kLabelBytes);
  std::copy_n(static_cast<const std::uint8_t*>(values.const_data_ptr()), values.nbytes(),
              record.begin() + kLabelBytes);
  return record;
}

std::int64_t label_of(const std::uint8_t* record) {
  std::int64_t label = 0;
  std::memcpy(&label, record, kLabelBytes);
  return label;
}

/// A key that is not there reads as the label 0. `get` would wait for it on the store's own clock,
/// and take two round trips.
Record read_key(c10d::Store& store, const std::string& key) {
  const Record nothing(kLabelBytes);
  return store.compareSet(key, nothing, nothing);
}

}  // namespace

HostReducer::HostReducer(const Rendezvous& rendezvous) : store_(rendezvous.open_part("hosts")) {}

HostReducer::~HostReducer() = default;

void HostReducer::all_reduce(const Members& members, const Collective& op,
                             const std::function<void()>& check) {
  const std::int64_t round = ++rounds_[members.name];
  store_->append(kPartsKey + members.name, record_of(members.own, op.data));
  if (store_->add(kArrivalsKey + members.name, 1) == round * members.size()) {
    publish(members, op, round);
  }
  for (Deadline deadline(Seconds::max()); !deadline.has_run_out();
       deadline.nap(std::chrono::milliseconds(20))) {
    check();
    const Record result = read_key(*store_, kResultKey + members.name);
    if (label_of(result.data()) != round) continue;
    std::copy_n(result.data() + kLabelBytes, op.data.nbytes(),
                static_cast<std::uint8_t*>(op.data.mutable_data_ptr()));
    return;
  }
}

void HostReducer::publish(const Members& members, const Collective& op, std::int64_t round) {
  Record parts = read_key(*store_, kPartsKey + members.name);
  store_->set(kPartsKey + members.name, Record());
  const std::size_t bytes = op.data.nbytes();
  // In the order of the ranks and not of their arrival, so that sums have the same bits each time.
  std::vector<std::byte*> sources(members.ranks.size());
  for (std::size_t start = 0; start < parts.size(); start += kLabelBytes + bytes) {
    sources.at(static_cast<std::size_t>(label_of(&parts[start]))) =
        reinterpret_cast<std::byte*>(parts.data() + start + kLabelBytes);
  }
  const at::Tensor result = at::empty({op.data.numel()}, op.data.options());
  auto* destination = static_cast<std::byte*>(result.mutable_data_ptr());
  reduce_buffers({&destination, 1}, sources, bytes, op.data.scalar_type(), op.reduction,
                 /*accumulate=*/false);
  store_->set(kResultKey + members.name, record_of(round, result));
}

}  // namespace muster::core::device
