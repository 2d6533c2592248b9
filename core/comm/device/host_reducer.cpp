#include "core/comm/device/host_reducer.h"

#include <ATen/ops/empty.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "core/comm/reduce_kernel.h"
#include "core/comm/waiting.h"

namespace muster::core::device {
namespace {

// The keys serve every round: no rank starts one before the last is published, and none is
// published before all ranks have read the last.

/// Records of a rank and its values.
constexpr const char* kPartsKey = "parts";
constexpr const char* kArrivalsKey = "arrivals";
/// One record of the round and each group's result.
constexpr const char* kResultKey = "result";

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
Record read_key(c10d::Store& store, const char* key) {
  const Record nothing(kLabelBytes);
  return store.compareSet(key, nothing, nothing);
}

std::size_t group_number(Groups groups, int rank) {
  const int number =
      (rank / (groups.size * groups.stride) * groups.stride) + (rank % groups.stride);
  return static_cast<std::size_t>(number);
}

}  // namespace

HostReducer::HostReducer(const Rendezvous& rendezvous, int rank, int size)
    : store_(rendezvous.open_part("hosts")), rank_(rank), size_(size) {}

HostReducer::~HostReducer() = default;

void HostReducer::all_reduce(const Collective& op, const std::function<void()>& check) {
  ++rounds_;
  store_->append(kPartsKey, record_of(rank_, op.data));
  if (store_->add(kArrivalsKey, 1) == rounds_ * size_) publish(op);
  for (Patience patience(Seconds::max()); !patience.has_run_out();
       patience.nap(std::chrono::milliseconds(20))) {
    check();
    const Record result = read_key(*store_, kResultKey);
    if (label_of(result.data()) != rounds_) continue;
    const std::size_t bytes = op.data.nbytes();
    std::copy_n(result.data() + kLabelBytes + (group_number(op.groups_of(size_), rank_) * bytes),
                bytes, static_cast<std::uint8_t*>(op.data.mutable_data_ptr()));
    return;
  }
}

void HostReducer::publish(const Collective& op) {
  Record parts = read_key(*store_, kPartsKey);
  store_->set(kPartsKey, Record());
  const Groups groups = op.groups_of(size_);
  const std::size_t bytes = op.data.nbytes();
  const int group_count = size_ / groups.size;
  // In the order of the ranks and not of their arrival, so that sums have the same bits each time.
  std::vector sources(static_cast<std::size_t>(group_count),
                      std::vector<std::byte*>(static_cast<std::size_t>(groups.size)));
  for (std::size_t start = 0; start < parts.size(); start += kLabelBytes + bytes) {
    const auto rank = static_cast<int>(label_of(&parts[start]));
    sources.at(group_number(groups, rank)).at(static_cast<std::size_t>(groups.position_of(rank))) =
        reinterpret_cast<std::byte*>(parts.data() + start + kLabelBytes);
  }
  const at::Tensor results = at::empty({group_count, op.data.numel()}, op.data.options());
  auto* destination = static_cast<std::byte*>(results.mutable_data_ptr());
  for (const std::vector<std::byte*>& group : sources) {
    reduce_buffers({&destination, 1}, group, bytes, op.data.scalar_type(), op.reduction,
                   /*accumulate=*/false);
    destination += bytes;
  }
  store_->set(kResultKey, record_of(rounds_, results));
}

}  // namespace muster::core::device
