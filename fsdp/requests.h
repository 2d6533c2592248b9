#pragma once

#include <functional>
#include <map>

#include "core/comm/process_group.h"

// Note [Units on request]
// Ranks that use different units cannot tell which collective comes next, so they meet in rounds.
// Each names the unit that it wants all-gathered or reduce-scattered, or none, and all take part in
// what was named. A rank that has something else to do first serves the others until they have too.
// That is so inside `run_uneven`, and always for a model whose units may be skipped: while there is
// one, such rounds precede each collective in which all data-parallel ranks meet.
namespace muster::fsdp {

/// The rounds of one job. See Note [Units on request].
class Requests {
 public:
  enum class Kind : std::uint8_t { kAllGather, kReduceScatter };

  /// One sharded model.
  class Server {
   public:
    Server() = default;
    Server(const Server&) = delete;
    Server& operator=(const Server&) = delete;
    virtual ~Server() = default;

    virtual bool may_skip_units() const = 0;
    /// Collective.
    virtual void serve(Kind kind, std::size_t unit, bool is_wanted_here) = 0;
    /// Forgets what this rank has used, so that all ranks are alike again.
    virtual void start_afresh() = 0;
  };

  /// `ranks` gives those that meet in the rounds: in a pipeline one stage's, and else all.
  explicit Requests(std::function<core::ProcessGroup&()> ranks) : ranks_(std::move(ranks)) {}

  /// Returns its number. All ranks must add theirs in the same order.
  std::int64_t add(Server& server);
  void remove(std::int64_t number) { servers_.erase(number); }

  /// Collective. Runs `body`, and then serves the other ranks until all have finished theirs.
  void open_for(const std::function<void()>& body);
  bool is_open() const { return is_open_; }
  /// Returns once the request has been served.
  void ask(std::int64_t server, Kind kind, std::size_t unit);
  bool may_skip_units() const;
  /// Collective if a model may skip units. Serves the other ranks until all have called it.
  void let_others_catch_up();
  /// The same inside `open_for` too, before this rank waits for another stage of its pipeline.
  void pause();

 private:
  /// In place of a server: the rank needs nothing now, but has not finished.
  static constexpr std::int64_t kPausing = -2;

  struct Request {
    /// Only the lowest of a round are served. So a rank that has skipped a unit waits for the
    /// others, and the next is all-gathered once for all.
    std::int64_t turn = 0;
    /// Negative: nothing is asked for.
    std::int64_t server = -1;
    std::int64_t kind = 0;
    std::int64_t unit = 0;

    auto operator<=>(const Request&) const = default;
  };

  void serve_until_all_are_done(bool only_pauses = false);
  /// Returns the requests that were served.
  std::vector<Request> play_round(const Request& own);

  std::function<core::ProcessGroup&()> ranks_;
  /// Whether a rank was pausing in the last round.
  bool has_seen_pause_ = false;
  std::map<std::int64_t, Server*> servers_;
  std::int64_t added_ = 0;
  bool is_open_ = false;
  bool is_in_round_ = false;
};

}  // namespace muster::fsdp
