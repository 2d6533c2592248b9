#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "core/comm/collective.h"
#include "core/comm/rendezvous.h"

namespace c10d {
class Backend;
}  // namespace c10d

namespace muster::core::device {

/// Connects one group of ranks, which all give the same name. `rank` counts within the group.
using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(
    const Rendezvous& rendezvous, const std::string& name, int rank, int size)>;

/// The back end of all ranks, and one for each smaller group that this rank has been part of.
class Backends {
 public:
  Backends(const Rendezvous& rendezvous, int rank, int size, MakeBackend make);
  Backends(const Backends&) = delete;
  Backends& operator=(const Backends&) = delete;
  ~Backends();

  c10d::Backend& world() const { return *world_; }
  /// The first call for a division connects its groups. For one thread at a time.
  c10d::Backend& of_own_group(Groups groups);

  // These are for any thread.
  bool has_lost_a_connection() const;
  void abort() const;
  void shut_down() const;

 private:
  std::vector<c10::intrusive_ptr<c10d::Backend>> all() const;

  const Rendezvous& rendezvous_;
  MakeBackend make_;
  c10::intrusive_ptr<c10d::Backend> world_;
  mutable std::mutex mutex_;
  std::map<Groups, c10::intrusive_ptr<c10d::Backend>> groups_;
};

}  // namespace muster::core::device
