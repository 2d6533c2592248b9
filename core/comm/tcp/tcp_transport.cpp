#include "core/comm/tcp/tcp_transport.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "core/comm/host_transport.h"
#include "core/comm/rendezvous.h"
#include "core/comm/shm/exchange.h"
#include "core/comm/shm/tensor_heap.h"
#include "core/comm/tcp/exchange.h"

namespace muster::core {
namespace {

/// What a rank tells the others of itself.
struct Card {
  std::string machine;
  std::string segment;
  /// Empty: that at which they reach rank 0.
  std::string host;
  int port = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Card, machine, segment, host, port)

class TcpTransport final : public HostTransport {
 public:
  TcpTransport(const Membership& membership, Seconds timeout)
      : HostTransport(membership.rank, membership.size) {
    const Address meeting = meeting_place(membership);
    // Rank 0's machine may take its own name for loopback, and so not know how others reach it.
    const bool knows_address =
        !meeting.is_loopback() || Address::for_serving(membership.host, 0).is_loopback();
    const Address here = knows_address ? meeting.route_from_here() : meeting.all_interfaces();
    channel_ =
        std::make_unique<tcp::Channel>(membership.rank, here, job_secret(membership), timeout);
    shm::Segment segment = shm::Segment::create(membership.local_size);
    // Each launcher counts as a machine, since its ranks may have a network of their own.
    const Card own{shm::machine_identity() + " " + membership.launcher, segment.card(),
                   knows_address ? here.host() : "", channel_->port()};
    const Rendezvous rendezvous(membership, "tcp", nlohmann::json(own).dump(), std::identity(),
                                timeout);

    std::vector<std::string> segments;
    std::map<std::string, int> machines;
    for (const std::string& text : rendezvous.summary()) {
      const auto card = nlohmann::json::parse(text).get<Card>();
      const auto rank = static_cast<int>(segments.size());
      machine_of_rank_.push_back(machines.try_emplace(card.machine, rank).first->second);
      segments.push_back(card.machine == own.machine ? card.segment : "");
      if (card.machine == own.machine) continue;
      channel_->connect(rank, card.host.empty() ? meeting.with_port(card.port)
                                                : Address::resolve(card.host, card.port));
    }
    memory_ = std::make_shared<shm::TensorHeap>(
        shm::Peers(membership.rank, std::move(segment), segments, timeout),
        tcp::staging_bytes(membership.size));
    tcp::begin(*channel_, memory_->peers(), topology_of(world().members()), kMeetingCall);
  }
  ~TcpTransport() override { stop_worker(); }

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    return memory_->allocate(count, dtype);
  }

  // What this rank has sent may still be in its queues.
  void leave() override {
    try {
      worker().run([&] {
        memory_->peers().own().give_up();
        channel_->leave(topology_of(world().members()).remote);
        channel_.reset();
      });
    } catch (const Error&) {
      channel_.reset();  // A call has failed before, and the program knows.
    }
  }

 private:
  void disconnect(bool after_error) override {
    if (!after_error) leave();
    stop_worker();
    channel_.reset();
    memory_->peers().own().give_up();
    memory_.reset();
  }

  const tcp::Topology& topology_of(const Members& members) {
    return topologies_.try_emplace(&members, members, machine_of_rank_).first->second;
  }

  void exchange(const Members& members, const Collective& op) override {
    if (!channel_) fail("{}: the ranks have parted, since the program is ending", op.describe());
    const tcp::Topology& topology = topology_of(members);
    if (topology.remote.empty()) {
      shm::exchange(memory_->peers(), members, op);
    } else {
      tcp::exchange(*channel_, memory_->peers(), members, topology, op);
    }
  }

  std::unique_ptr<tcp::Channel> channel_;
  std::shared_ptr<shm::TensorHeap> memory_;
  /// The lowest rank on each rank's machine.
  std::vector<int> machine_of_rank_;
  std::map<const Members*, tcp::Topology> topologies_;
};

}  // namespace

std::unique_ptr<Transport> make_tcp_transport(const Membership& membership, Seconds timeout) {
  return std::make_unique<TcpTransport>(membership, timeout);
}

}  // namespace muster::core
