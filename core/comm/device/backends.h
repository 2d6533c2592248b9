#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "core/comm/process_group.h"
#include "core/comm/rendezvous.h"

namespace c10d {
class Backend;
}  // namespace c10d

namespace muster::core::device {

/// Connects one group of ranks, which all give the same name. `rank` counts within the group.
using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(
    const Rendezvous& rendezvous, const std::string& name, int rank, int size)>;

/// A back end for each group in which this rank has made a call.
class Backends {
 public:
  Backends(const Rendezvous& rendezvous, MakeBackend make);
  Backends(const Backends&) = delete;
  Backends& operator=(const Backends&) = delete;
  ~Backends();

  /// The first call for a group connects its ranks. For one thread at a time.
  c10d::Backend& of(const Members& members);

  // These are for any thread.
  bool has_lost_a_connection() const;
  void abort() const;
  void shut_down() const;

 private:
  std::vector<c10::intrusive_ptr<c10d::Backend>> all() const;

  const Rendezvous& rendezvous_;
  MakeBackend make_;

  mutable std::mutex mutex_;
  std::map<std::string, c10::intrusive_ptr<c10d::Backend>> groups_;
};

}  // namespace muster::core::device
