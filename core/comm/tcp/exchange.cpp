#include "core/comm/tcp/exchange.h"

#include <bit>

#include "core/comm/reduce_kernel.h"
#include "core/comm/shm/exchange.h"
#include "core/trace.h"

// Note [A byte crosses the network once]
// Each rank owns one part of the data, and has a delegate on every other machine. To reduce, the
// delegate combines its neighbours' values of that part in shared memory, and sends the owner one
// partial result. To gather, the owner sends its part to its delegates, whose neighbours copy it.
//
// The parts go a piece at a time. A rank receives each piece a few rounds after it was sent, so the
// link stays busy while ranks copy and add.
namespace muster::core::tcp {
namespace {

using Kind = Collective::Kind;

/// Smaller messages would waste the network.
constexpr std::size_t kSmallestPieceBytes = std::size_t{64} << 10;
/// The rounds between sending a piece and receiving it.
constexpr std::size_t kWindow = 4;

class Exchange {
 public:
  Exchange(Channel& channel, shm::Peers& peers, const Members& members, const Topology& topology,
           const Collective& op)
      : channel_(channel),
        peers_(peers),
        members_(members),
        topology_(topology),
        op_(op),
        own_(members.own),
        neighbours_(topology.machines[topology.home]),
        piece_bytes_(std::max(kSmallestPieceBytes,
                              std::bit_floor(shm::kStagingBytes / members.ranks.size()))),
        part_bytes_(part_bytes(op.data, members.ranks.size())) {}

  void reduce_or_gather() {
    const bool reduces = op_.kind != Kind::kAllGather;
    const bool gathers = op_.kind != Kind::kReduceScatter;
    const SplitReduction reduction(op_.data.scalar_type(), op_.reduction, members_.ranks.size(),
                                   op_.may_round);
    const auto first = [&](std::size_t start) {
      if (reduces) send_partials(reduction, start);
    };
    const auto second = [&](std::size_t start) {
      if (reduces) finish_own_piece(reduction, start);
      for (std::size_t machine = 0; gathers && machine < topology_.machines.size(); ++machine) {
        if (machine != topology_.home) send(topology_.delegate(machine, own_), piece(own_, start));
      }
    };
    const auto third = [&](std::size_t start) {
      if (gathers) collect_pieces(start);
    };
    in_rounds(part_bytes_, {first, second, third});
  }

  /// One rank of each machine gets it over the network: a large tensor down a chain of them.
  void broadcast() {
    const Bytes data = bytes_in(op_.data);
    const std::size_t count = topology_.machines.size();
    const std::size_t origin = topology_.machine_of[op_.source];
    const std::size_t distance = (topology_.home + count - origin) % count;
    const auto head = [&](std::size_t hops) {
      return topology_.delegate((origin + hops) % count, op_.source);
    };
    const auto parent = [&](std::size_t hops) {
      return head(data.size() > kSmallestPieceBytes ? hops - 1 : 0);
    };
    for (std::size_t start = 0; start < data.size(); start += piece_bytes_) {
      const Bytes chunk = clipped(data, start, piece_bytes_);
      if (own_ == head(distance)) {
        if (distance > 0) receive(parent(distance), chunk);
        for (std::size_t hops = distance + 1; hops < count; ++hops) {
          if (parent(hops) == own_) send(head(hops), chunk);
        }
      }
      pass_to_neighbours(head(distance), chunk, /*takes=*/true);
    }
  }

  void transfer() {
    const Bytes data = bytes_in(op_.data);
    const std::size_t origin = topology_.machine_of[op_.source];
    for (std::size_t start = 0; start < data.size(); start += piece_bytes_) {
      const Bytes chunk = clipped(data, start, piece_bytes_);
      if (origin != topology_.machine_of[op_.destination]) {
        if (own_ == op_.source) send(op_.destination, chunk);
        if (own_ == op_.destination) receive(op_.source, chunk);
      } else if (origin == topology_.home) {
        pass_to_neighbours(op_.source, chunk, own_ == op_.destination);
      }
    }
  }

  void all_to_all() {
    const int ranks = members_.size();
    const auto is_local = [&](int peer) { return topology_.machine_of[peer] == topology_.home; };
    const auto in = [&](int peer, std::size_t start) {
      return clipped(bytes_in(op_.result, op_.received(peer, own_, ranks)), start, piece_bytes_);
    };
    const auto hand_out = [&](std::size_t start) {
      for (int peer = 0; peer < ranks; ++peer) {
        const Bytes out =
            clipped(bytes_in(op_.data, op_.sent(own_, peer, ranks)), start, piece_bytes_);
        is_local(peer) ? stage(out, peer) : send(peer, out);
      }
      peers_.synchronise();
      for (const int peer : neighbours_) fetch(in(peer, start), peer, own_);
      peers_.synchronise();
    };
    const auto take_in = [&](std::size_t start) {
      for (int peer = 0; peer < ranks; ++peer) {
        if (!is_local(peer)) receive(peer, in(peer, start));
      }
    };
    in_rounds(std::ranges::max(op_.counts) * op_.data.itemsize(), {hand_out, take_in});
  }

 private:
  /// Calls each stage with the start of each piece, a window after the stage before it.
  void in_rounds(std::size_t bytes,
                 const std::vector<std::function<void(std::size_t)>>& stages) const {
    const std::size_t lag = kWindow * piece_bytes_;
    for (std::size_t lead = 0; lead < bytes + ((stages.size() - 1) * lag); lead += piece_bytes_) {
      for (std::size_t stage = 0; stage < stages.size() && stage * lag <= lead; ++stage) {
        if (const std::size_t start = lead - (stage * lag); start < bytes) stages[stage](start);
      }
    }
  }

  Bytes piece(int owner, std::size_t start) const {
    return clipped(clipped(bytes_in(op_.data), owner * part_bytes_, part_bytes_), start,
                   piece_bytes_);
  }

  bool stands_for(int owner) const { return topology_.delegate(topology_.home, owner) == own_; }

  void send_partials(const SplitReduction& reduction, std::size_t start) {
    for (int owner = 0; owner < members_.size(); ++owner) {
      if (!stands_for(owner)) stage(piece(owner, start), owner);
    }
    peers_.synchronise();
    for (int owner = 0; owner < members_.size(); ++owner) {
      if (!stands_for(owner)) continue;
      const Bytes values = piece(owner, start);
      std::vector<std::byte*> sources;
      sources.reserve(neighbours_.size());
      for (const int peer : neighbours_) {
        sources.push_back(peer == own_ ? values.data() : slot(peer, owner));
      }
      std::vector<std::byte> partial(reduction.partial_bytes(values.size()));
      reduction.start(partial.data(), sources, values.size());
      owner == own_ ? own_partials_.push_back(std::move(partial)) : send(owner, partial);
    }
    peers_.synchronise();
  }

  void finish_own_piece(const SplitReduction& reduction, std::size_t start) {
    std::vector<std::byte>& own = own_partials_.front();
    scratch_.resize(own.size() * topology_.machines.size());
    std::vector<std::byte*> partials(topology_.machines.size(), own.data());
    for (std::size_t machine = 0; machine < partials.size(); ++machine) {
      if (machine == topology_.home) continue;
      partials[machine] = scratch_.data() + (machine * own.size());
      receive(topology_.delegate(machine, own_), {partials[machine], own.size()});
    }
    const Bytes result = op_.result.defined() ? clipped(bytes_in(op_.result), start, piece_bytes_)
                                              : piece(own_, start);
    reduction.finish(result.data(), partials, result.size(), op_.accumulate);
    own_partials_.pop_front();
  }

  void collect_pieces(std::size_t start) {
    for (int owner = 0; owner < members_.size(); ++owner) {
      if (!stands_for(owner)) continue;
      if (owner != own_) receive(owner, piece(owner, start));
      if (neighbours_.size() > 1) stage(piece(owner, start), owner);
    }
    peers_.synchronise();
    for (int owner = 0; owner < members_.size(); ++owner) {
      if (stands_for(owner)) continue;
      fetch(piece(owner, start), topology_.delegate(topology_.home, owner), owner);
    }
    peers_.synchronise();
  }

  /// All ranks of the machine call it.
  void pass_to_neighbours(int holder, Bytes chunk, bool takes) {
    if (neighbours_.size() == 1) return;
    if (own_ == holder) stage(chunk, 0);
    peers_.synchronise();
    if (own_ != holder && takes) fetch(chunk, holder, 0);
    peers_.synchronise();
  }

  /// A rank's staging area has room for one piece for each member.
  std::byte* slot(int neighbour, int index) const {
    return peers_.segment(members_.ranks[neighbour]).data() + peers_.header_bytes() +
           (index * piece_bytes_);
  }
  void stage(Bytes bytes, int index) const { std::ranges::copy(bytes, slot(own_, index)); }
  void fetch(Bytes bytes, int neighbour, int index) const {
    std::copy_n(slot(neighbour, index), bytes.size(), bytes.data());
  }

  void send(int member, Bytes bytes) { channel_.send(members_.ranks[member], bytes); }
  void receive(int member, Bytes bytes) { channel_.receive(members_.ranks[member], bytes); }

  Channel& channel_;
  shm::Peers& peers_;
  const Members& members_;
  const Topology& topology_;
  const Collective& op_;
  int own_;
  /// The members on this machine, this one among them.
  const std::vector<int>& neighbours_;
  std::size_t piece_bytes_;
  std::size_t part_bytes_;
  /// This machine's, for the pieces of this rank that are under way.
  std::deque<std::vector<std::byte>> own_partials_;
  std::vector<std::byte> scratch_;
};

}  // namespace

Topology::Topology(const Members& members, const std::vector<int>& machine_of_rank) {
  std::map<int, std::size_t> places;
  for (int member = 0; member < members.size(); ++member) {
    const auto [place, is_new] =
        places.try_emplace(machine_of_rank[members.ranks[member]], machines.size());
    if (is_new) machines.emplace_back();
    machine_of.push_back(place->second);
    local_index.push_back(machines[place->second].size());
    machines[place->second].push_back(member);
  }
  home = machine_of[members.own];
  local.own = static_cast<int>(local_index[members.own]);
  for (int member = 0; member < members.size(); ++member) {
    (machine_of[member] == home ? local.ranks : remote).push_back(members.ranks[member]);
  }
}

std::size_t staging_bytes(int ranks) {
  return std::max(shm::kStagingBytes, ranks * kSmallestPieceBytes);
}

// The others hear from this rank before it waits for a neighbour, so they know who is missing.
void begin(Channel& channel, shm::Peers& peers, const Topology& topology,
           const std::string& description) {
  channel.announce(topology.remote, description);
  peers.begin(topology.local, description, std::nullopt);
  channel.await_announcements(topology.remote, topology.local.ranks);
}

void exchange(Channel& channel, shm::Peers& peers, const Members& members, const Topology& topology,
              const Collective& op) {
  const Traced traced(Activity::kCommunication, op.tag);
  begin(channel, peers, topology, members.describe(op));
  if (op.kind == Kind::kBarrier) return;
  Exchange started(channel, peers, members, topology, op);
  if (op.kind == Kind::kBroadcast) {
    started.broadcast();
  } else if (op.kind == Kind::kTransfer) {
    started.transfer();
  } else if (op.kind == Kind::kAllToAll) {
    started.all_to_all();
  } else {
    started.reduce_or_gather();
  }
}

}  // namespace muster::core::tcp
