#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/comm/collective.h"
#include "core/comm/work.h"

// Note [The order of collectives]
// Only a group's members take part in its collectives. Any two ranks must start those that they
// both take part in, of whichever groups, in the same order: NCCL demands that, and the other back
// ends check it too. A difference, a rank that ends and a time-out are all errors, after which
// every call fails.
namespace muster::core {

class Transport;

/// The ranks of a process group.
struct Members {
  /// Their numbers in the job, in the group's order.
  std::vector<int> ranks;
  /// This rank's place among them.
  int own = 0;
  /// Short, and different for each list of ranks. Empty for the whole job.
  std::string name;

  int size() const { return static_cast<int>(ranks.size()); }
  /// Everything about a call that must be equal on all members, in words.
  std::string describe(const Collective& op) const;
};

/// Some ranks of the job, this one among them, that exchange tensors. Its transport owns it. Ranks
/// count within the group. See Note [The order of collectives].
class ProcessGroup {
 public:
  ProcessGroup(Transport& transport, Members members, std::string label)
      : transport_(transport), members_(std::move(members)), label_(std::move(label)) {}
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;

  int rank() const { return members_.own; }
  int size() const { return members_.size(); }
  const Members& members() const { return members_; }
  const std::string& label() const { return label_; }
  /// The same for all groups of one job.
  const Transport& transport() const { return transport_; }
  /// Where this rank computes.
  c10::Device device() const;

  /// A flat tensor that collectives can use without copying it. Any other tensor on the device or
  /// on the CPU works too.
  at::Tensor allocate(std::int64_t count, at::ScalarType dtype);
  /// The tensors must be left alone until the work has been waited for.
  Work start(Collective op);
  /// Returns when it is done.
  void run(Collective op);
  /// The same, but on a device it is the current stream that waits, and not the host.
  void run_in_stream(Collective op);

  /// For a series of collectives that only some ranks of the job take part in. All of them call
  /// this instead, so what must precede a collective is done here, and not while the result lives.
  [[nodiscard]] std::shared_ptr<void> announce_series();

  // Each is matched by the other on the peer, and involves no third rank. They are to be waited for
  // as a collective is.
  Work send(std::string tag, at::Tensor data, int destination);
  Work receive(std::string tag, at::Tensor data, int source);

  /// The group of these ranks, in this order. It takes no communication.
  ProcessGroup& subgroup(const std::vector<int>& ranks);
  /// Collective. The group of the ranks that give the same `color`, ordered by `key` and then by
  /// rank.
  ProcessGroup& split(int color, int key);
  /// The same ranks, with `label` added to the tag of each collective, also in subgroups. Two
  /// models can have units of one name and size, which ranks must not take for the same.
  ProcessGroup& labelled(const std::string& label);

 private:
  void admit(Collective& op) const;
  Work start_with_peer(std::string tag, at::Tensor data, int peer, bool sends);

  Transport& transport_;
  Members members_;
  std::string label_;
};

}  // namespace muster::core
