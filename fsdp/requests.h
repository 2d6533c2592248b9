#pragma once

#include <functional>
#include <map>

#include "core/comm/process_group.h"

namespace muster::fsdp {

/// Lets ranks use sharded models each in its own way. They meet in rounds: each names the unit that
/// it needs, or none if it has finished, and all take part in gathering each unit that was named.
class Requests {
 public:
  /// One sharded model.
  class Server {
   public:
    Server() = default;
    Server(const Server&) = delete;
    Server& operator=(const Server&) = delete;
    virtual ~Server() = default;

    /// Collective.
    virtual void serve(std::size_t unit, bool is_wanted_here) = 0;
    /// Forgets what this rank has used, so that all ranks are alike again.
    virtual void start_afresh() = 0;
  };

  explicit Requests(core::ProcessGroup& process_group) : process_group_(process_group) {}

  /// Returns its number. All ranks must add theirs in the same order.
  std::int64_t add(Server& server);
  void remove(std::int64_t number) { servers_.erase(number); }

  /// Collective. Runs `body`, and then serves the other ranks until all have finished theirs.
  void open_for(const std::function<void()>& body);
  bool is_open() const { return is_open_; }
  /// Returns once the unit has been served to this rank.
  void ask(std::int64_t server, std::size_t unit);

 private:
  /// A server's number and a unit.
  using Request = std::pair<std::int64_t, std::int64_t>;
  static constexpr Request kFinished = {-1, -1};

  /// Returns whether any rank asked for something.
  bool play_round(Request own);

  core::ProcessGroup& process_group_;
  std::map<std::int64_t, Server*> servers_;
  std::int64_t added_ = 0;
  bool is_open_ = false;
};

}  // namespace muster::fsdp
