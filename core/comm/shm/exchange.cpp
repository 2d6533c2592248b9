#include "core/comm/shm/exchange.h"

#include <algorithm>
#include <cstring>

#include <span>
#include "core/comm/reduce_kernel.h"
#include "core/trace.h"

namespace muster::core::shm {
namespace {

using Kind = Collective::Kind;

/// A multiple of every element size, and of a cache line.
constexpr std::size_t kGrain = 64;

std::byte* bytes_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<std::byte*>(tensor.mutable_data_ptr()) : nullptr;
}

std::optional<std::size_t> offset_in(const Segment& segment, const std::byte* address) {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(segment.data());
  return offset < segment.size() ? std::optional(offset) : std::nullopt;
}

/// If the tensors that ranks read from each other are all in shared memory, each rank works
/// straight on them. Otherwise those tensors pass through the staging areas, a chunk at a time.
class Exchange {
 public:
  Exchange(Peers& peers, const Members& members, const Collective& op)
      : peers_(peers),
        op_(op),
        rank_(static_cast<std::size_t>(members.own)),
        ranks_(members.ranks.size()),
        data_(bytes_of(op.data)) {
    const auto offsets = peers.begin(members, members.describe(op),
                                     offset_in(peers.segment(members.ranks[rank_]), data_));
    const bool has_one_source = op.kind == Kind::kBroadcast || op.kind == Kind::kTransfer;
    direct_ = has_one_source ? offsets[static_cast<std::size_t>(op.source)].has_value()
                             : std::ranges::all_of(offsets, &std::optional<std::size_t>::has_value);
    for (std::size_t peer = 0; peer < ranks_; ++peer) {
      shared_.push_back(peers.segment(members.ranks[peer]).data() +
                        (direct_ ? offsets[peer].value_or(0) : peers.header_bytes()));
    }
  }

  void copy_from_source() {
    const auto source = static_cast<std::size_t>(op_.source);
    const bool receives =
        rank_ != source && (op_.kind == Kind::kBroadcast || std::cmp_equal(rank_, op_.destination));
    in_chunks(op_.data.nbytes(), kStagingBytes, [&](std::size_t start, std::size_t size) {
      stage([&] {
        if (rank_ == source) std::memcpy(shared_[rank_], data_ + start, size);
      });
      if (receives) std::memcpy(data_ + start, shared_[source], size);
      peers_.synchronise();
    });
  }

  void all_gather() {
    const std::size_t part = op_.data.nbytes() / ranks_;
    in_chunks(part, kStagingBytes, [&](std::size_t start, std::size_t size) {
      stage([&] { std::memcpy(shared_[rank_], data_ + (rank_ * part) + start, size); });
      for (std::size_t step = 1; step < ranks_; ++step) {
        const std::size_t peer = (rank_ + step) % ranks_;
        std::memcpy(data_ + (peer * part) + start, shared_[peer] + (direct_ ? peer * part : 0),
                    size);
      }
      peers_.synchronise();
    });
  }

  /// Each rank reduces one slice, and writes it back to everyone.
  void all_reduce() {
    in_chunks(op_.data.nbytes(), kStagingBytes, [&](std::size_t start, std::size_t size) {
      stage([&] { std::memcpy(shared_[rank_], data_ + start, size); });
      const std::size_t slice = ((size / ranks_ / kGrain) + 1) * kGrain;
      const std::size_t first = std::min(size, rank_ * slice);
      const std::vector<std::byte*> slices = shared_from(first);
      reduce(slices, slices, std::min(slice, size - first));
      peers_.synchronise();
      if (!direct_) std::memcpy(data_ + start, shared_[rank_], size);
    });
  }

  void reduce_scatter() {
    const std::size_t part = op_.result.nbytes();
    const std::size_t chunk = kStagingBytes / ranks_ / kGrain * kGrain;
    in_chunks(part, chunk, [&](std::size_t start, std::size_t size) {
      stage([&] {
        for (std::size_t peer = 0; peer < ranks_; ++peer) {
          std::memcpy(shared_[rank_] + (peer * size), data_ + (peer * part) + start, size);
        }
      });
      reduce({bytes_of(op_.result) + start}, shared_from(rank_ * size), size);
      peers_.synchronise();
    });
  }

  void all_to_all() {
    const auto own = static_cast<int>(rank_);
    const auto ranks = static_cast<int>(ranks_);
    const std::size_t item = op_.data.itemsize();
    const std::size_t chunk = kStagingBytes / ranks_ / kGrain * kGrain;
    in_chunks(std::ranges::max(op_.counts) * item, chunk, [&](std::size_t start, std::size_t size) {
      // This chunk's part of a message that lies there in the buffer.
      const auto piece = [&](std::byte* buffer, Range message) {
        const std::span whole(buffer + (message.first * item), message.count * item);
        const auto rest = whole.subspan(std::min(start, whole.size()));
        return rest.first(std::min(size, rest.size()));
      };
      stage([&] {
        for (int peer = 0; peer < ranks; ++peer) {
          std::ranges::copy(piece(data_, op_.sent(own, peer, ranks)),
                            shared_[rank_] + (peer * size));
        }
      });
      for (int peer = 0; peer < ranks; ++peer) {
        const auto target = piece(bytes_of(op_.result), op_.received(peer, own, ranks));
        const std::size_t offset = direct_ ? op_.sent(peer, own, ranks).first * item : rank_ * size;
        std::copy_n(shared_[peer] + offset, target.size(), target.data());
      }
      peers_.synchronise();
    });
  }

 private:
  /// Working directly, there is one chunk.
  template <typename Body>
  void in_chunks(std::size_t total, std::size_t staged_chunk, const Body& body) const {
    const std::size_t chunk = direct_ ? total : staged_chunk;
    for (std::size_t start = 0; start < total; start += chunk) {
      body(start, std::min(chunk, total - start));
    }
  }

  template <typename Copy>
  void stage(const Copy& copy) {
    if (direct_) return;
    copy();
    peers_.synchronise();
  }

  std::vector<std::byte*> shared_from(std::size_t offset) const {
    std::vector<std::byte*> addresses = shared_;
    for (std::byte*& address : addresses) address += offset;
    return addresses;
  }

  void reduce(const std::vector<std::byte*>& destinations, const std::vector<std::byte*>& sources,
              std::size_t bytes) const {
    reduce_buffers(destinations, sources, bytes, op_.data.scalar_type(), op_.reduction,
                   op_.accumulate);
  }

  Peers& peers_;
  const Collective& op_;
  /// This and the next count within the rank's group.
  std::size_t rank_;
  std::size_t ranks_;
  std::byte* data_;
  bool direct_ = false;
  /// By rank: its tensor, or its staging area.
  std::vector<std::byte*> shared_;
};

}  // namespace

void exchange(Peers& peers, const Members& members, const Collective& op) {
  const Traced traced(Activity::kCommunication, op.tag);
  Exchange started(peers, members, op);
  switch (op.kind) {
    case Kind::kBarrier:
      break;
    case Kind::kBroadcast:
    case Kind::kTransfer:
      started.copy_from_source();
      break;
    case Kind::kAllGather:
      started.all_gather();
      break;
    case Kind::kAllReduce:
      started.all_reduce();
      break;
    case Kind::kReduceScatter:
      started.reduce_scatter();
      break;
    case Kind::kAllToAll:
      started.all_to_all();
      break;
  }
}

}  // namespace muster::core::shm
