#pragma once

#include <c10/util/intrusive_ptr.h>

#include <optional>
#include <string>

#include "base/seconds.h"
#include "core/comm/membership.h"

namespace c10d {
class Store;
}  // namespace c10d

// Note [A store that outlives its ranks]
// Under torchrun, `MASTER_PORT` is taken by a `TCPStore`. Anyone can write to that, so the ranks
// use it only to learn the port of their own. It keeps the keys of ranks that torchrun has
// restarted, and each agent counts restarts for itself, so no variable tells one attempt from the
// last. Therefore each rank leaves a random token, and finds the port under that.
namespace muster::core::store {

/// torchrun's own store, which must be listening.
class Torchrun {
 public:
  Torchrun(const Membership& membership, Seconds timeout);
  Torchrun(const Torchrun&) = delete;
  Torchrun& operator=(const Torchrun&) = delete;
  ~Torchrun();

  /// For rank 0. It has an effect only once that rank has come, so call it until it has.
  void tell_port(int rank, int port) const;
  /// For the others. Empty until they have been told.
  std::optional<int> port() const;

 private:
  std::string token_key(int rank) const;
  std::optional<std::string> look_up(const std::string& key) const;

  std::string run_id_;
  std::string token_;
  Seconds timeout_;
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace muster::core::store
