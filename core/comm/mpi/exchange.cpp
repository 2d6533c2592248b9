#include "core/comm/mpi/exchange.h"

#include <algorithm>
#include <bit>

#include "core/comm/bytes.h"
#include "core/comm/reduce_kernel.h"
#include "core/trace.h"

namespace muster::core::mpi {
namespace {

/// What a rank receives in one round. It bounds the scratch memory, and keeps every count far
/// below MPI's limit of 2^31.
constexpr std::size_t kRoundBytes = std::size_t{4} << 20;
/// In a large job the rounds grow instead, because smaller messages would waste the network.
constexpr std::size_t kSmallestMessageBytes = std::size_t{64} << 10;

/// The most that one rank sends another in a round.
std::size_t message_bytes(const Channel& channel) {
  return std::max(kSmallestMessageBytes,
                  std::bit_floor(kRoundBytes / static_cast<std::size_t>(channel.size())));
}

/// Each rank owns one part of the data. Reducing sends each part to its owner, and gathering sends
/// it back, so each byte crosses the network as few times as it can.
class Parts {
 public:
  Parts(Channel& channel, const Collective& op, std::vector<std::byte>& scratch)
      : channel_(channel),
        op_(op),
        scratch_(scratch),
        data_(bytes_in(op.data)),
        position_(channel.rank()),
        ranks_(static_cast<std::size_t>(channel.size())),
        part_bytes_(part_bytes(op.data, ranks_)),
        piece_bytes_(message_bytes(channel)) {}

  void exchange() {
    for (std::size_t start = 0; start < part_bytes_; start += piece_bytes_) {
      if (op_.kind == Collective::Kind::kReduceScatter) {
        reduce(start, bytes_in(op_.result).subspan(start).data());
        continue;
      }
      if (op_.kind == Collective::Kind::kAllReduce) {
        reduce(start, piece(position_, start).data());
      }
      gather(start);
    }
  }

 private:
  Bytes piece(int owner, std::size_t start) const {
    return clipped(clipped(data_, static_cast<std::size_t>(owner) * part_bytes_, part_bytes_),
                   start, piece_bytes_);
  }

  /// Each rank starts at its neighbour, so that they do not all send to one at once.
  template <typename Body>
  void with_each_peer(const Body& body) {
    for (int step = 1; step < channel_.size(); ++step) body((position_ + step) % channel_.size());
    channel_.finish_round();
  }

  void reduce(std::size_t start, std::byte* destination) {
    const Bytes own = piece(position_, start);
    scratch_.resize(std::max(scratch_.size(), ranks_ * own.size()));
    std::vector<std::byte*> sources(ranks_, own.data());
    with_each_peer([&](int peer) {
      const Bytes theirs =
          Bytes(scratch_).subspan(static_cast<std::size_t>(peer) * own.size(), own.size());
      sources[static_cast<std::size_t>(peer)] = theirs.data();
      channel_.receive(peer, theirs);
      channel_.send(peer, piece(peer, start));
    });
    reduce_buffers({&destination, 1}, sources, own.size(), op_.data.scalar_type(), op_.reduction,
                   op_.accumulate);
  }

  void gather(std::size_t start) {
    with_each_peer([&](int peer) {
      channel_.receive(peer, piece(peer, start));
      channel_.send(peer, piece(position_, start));
    });
  }

  Channel& channel_;
  const Collective& op_;
  std::vector<std::byte>& scratch_;
  Bytes data_;

  int position_;
  std::size_t ranks_;
  std::size_t part_bytes_;
  std::size_t piece_bytes_;
};

/// The ranks that have it double in each round. MPI's own broadcast could not be cancelled.
void spread(Channel& channel, int source, Bytes piece) {
  const int size = channel.size();
  const int position = (channel.rank() - source + size) % size;
  for (int holders = 1; holders < size; holders *= 2) {
    if (position < holders && position + holders < size) {
      channel.send((channel.rank() + holders) % size, piece);
    } else if (position >= holders && position < 2 * holders) {
      channel.receive((channel.rank() - holders + size) % size, piece);
    }
    channel.finish_round();
  }
}

void copy_from_source(Channel& channel, const Collective& op) {
  const Bytes data = bytes_in(op.data);
  for (std::size_t start = 0; start < data.size(); start += kRoundBytes) {
    const Bytes piece = clipped(data, start, kRoundBytes);
    if (op.kind == Collective::Kind::kBroadcast) {
      spread(channel, op.source, piece);
    } else if (op.source != op.destination) {
      if (channel.rank() == op.source) channel.send(op.destination, piece);
      if (channel.rank() == op.destination) channel.receive(op.source, piece);
    }
    channel.finish_round();
  }
}

void exchange_with_all(Channel& channel, const Collective& op) {
  const int own = channel.rank();
  const int ranks = channel.size();
  const std::size_t item = op.data.itemsize();
  const std::size_t step = message_bytes(channel);
  for (std::size_t start = 0; start < std::ranges::max(op.counts) * item; start += step) {
    const auto piece = [&](const at::Tensor& tensor, Range message) {
      return clipped(bytes_in(tensor, message), start, step);
    };
    for (int peer = 0; peer < ranks; ++peer) {
      const Bytes out = piece(op.data, op.sent(own, peer, ranks));
      const Bytes in = piece(op.result, op.received(peer, own, ranks));
      if (peer == own) std::ranges::copy(out, in.begin());
      if (peer != own && !in.empty()) channel.receive(peer, in);
      if (peer != own && !out.empty()) channel.send(peer, out);
    }
    channel.finish_round();
  }
}

}  // namespace

void exchange(Channel& channel, const Members& members, const Collective& op,
              std::vector<std::byte>& scratch) {
  const Traced traced(Activity::kCommunication, op.tag);
  channel.begin(members, members.describe(op));
  if (op.kind == Collective::Kind::kBroadcast || op.kind == Collective::Kind::kTransfer) {
    copy_from_source(channel, op);
  } else if (op.kind == Collective::Kind::kAllToAll) {
    exchange_with_all(channel, op);
  } else if (op.kind != Collective::Kind::kBarrier) {
    Parts(channel, op, scratch).exchange();
  }
}

}  // namespace muster::core::mpi
