#include "core/comm/shm/shm_transport.h"

#include "base/fail.h"
#include "core/comm/host_transport.h"
#include "core/comm/shm/exchange.h"
#include "core/comm/shm/tensor_heap.h"

namespace muster::core {
namespace {

/// Each card is a machine's identity, and on its second line a segment's card. Returns the latter.
std::vector<std::string> segments_of_one_machine(std::vector<std::string> cards) {
  const std::string first = cards.front().substr(0, cards.front().find('\n') + 1);
  for (std::size_t rank = 0; rank < cards.size(); ++rank) {
    if (!cards[rank].starts_with(first)) {
      fail(
          "rank 0 is on {} and rank {} on another machine or in another container, {}, but the shm "
          "back end is for one machine; use --backend tcp",
          first.substr(0, first.find(' ')), rank, cards[rank].substr(0, cards[rank].find(' ')));
    }
    cards[rank].erase(0, first.size());
  }
  return cards;
}

class ShmTransport final : public HostTransport {
 public:
  ShmTransport(const Membership& membership, Seconds timeout)
      : HostTransport(membership.rank, membership.size) {
    shm::Segment own = shm::Segment::create(membership.size);
    const Rendezvous rendezvous(membership, "shm", shm::machine_identity() + "\n" + own.card(),
                                segments_of_one_machine, timeout);
    memory_ = std::make_shared<shm::TensorHeap>(
        shm::Peers(membership.rank, std::move(own), rendezvous.summary(), timeout),
        shm::kStagingBytes);
    memory_->peers().begin(world().members(), kMeetingCall, std::nullopt);
  }
  ~ShmTransport() override { stop_worker(); }

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    return memory_->allocate(count, dtype);
  }

 private:
  void disconnect(bool /*after_error*/) override {
    stop_worker();
    memory_->peers().own().give_up();
    memory_.reset();
  }

  void exchange(const Members& members, const Collective& op) override {
    shm::exchange(memory_->peers(), members, op);
  }

  std::shared_ptr<shm::TensorHeap> memory_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(const Membership& membership, Seconds timeout) {
  return std::make_unique<ShmTransport>(membership, timeout);
}

}  // namespace muster::core
