#include "fsdp/requests.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "core/autograd/backward_hooks.h"
#include "core/tensor/operator_call.h"

namespace muster::fsdp {

std::int64_t Requests::add(Server& server) {
  servers_.emplace(added_, &server);
  return added_++;
}

void Requests::open_for(const std::function<void()>& body) {
  if (is_open_ || servers_.empty()) {
    body();
    return;
  }
  is_open_ = true;
  const auto close = c10::make_scope_exit([&] {
    is_open_ = false;
    for (const auto& [number, server] : servers_) server->start_afresh();
  });
  body();
  serve_until_all_are_done();
}

void Requests::ask(std::int64_t server, Kind kind, std::size_t unit) {
  Request own{.server = server,
              .kind = static_cast<std::int64_t>(kind),
              .unit = static_cast<std::int64_t>(unit)};
  // Inside `run_uneven`, ranks have no common order to fall back into.
  if (!is_open_) own.turn = core::in_backward_pass() ? own.kind - (2 * own.unit) : own.unit;
  while (std::ranges::count(play_round(own), own) == 0) {
  }
}

bool Requests::may_skip_units() const {
  return std::ranges::any_of(servers_,
                             [](const auto& entry) { return entry.second->may_skip_units(); });
}

void Requests::let_others_catch_up() {
  if (!is_in_round_ && may_skip_units()) serve_until_all_are_done();
}

void Requests::pause() {
  is_open_ ? serve_until_all_are_done(/*only_pauses=*/true) : let_others_catch_up();
}

void Requests::serve_until_all_are_done(bool only_pauses) {
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_grad;
  const core::NoInterception own_operators;
  while (!play_round({.server = only_pauses ? kPausing : -1}).empty() ||
         (has_seen_pause_ && !only_pauses)) {
  }
}

std::vector<Requests::Request> Requests::play_round(const Request& own) {
  is_in_round_ = true;
  const auto end = c10::make_scope_exit([&] { is_in_round_ = false; });
  core::ProcessGroup& ranks = ranks_();
  std::vector<Request> requests(static_cast<std::size_t>(ranks.size()), own);
  const auto bytes = static_cast<std::int64_t>(requests.size() * sizeof(Request));
  ranks.run(
      core::all_gather(is_open_ ? "asking for weights in run_uneven()" : "asking for FSDP units",
                       at::from_blob(requests.data(), {bytes}, at::kByte)));
  has_seen_pause_ = std::ranges::count(requests, kPausing, &Request::server) > 0;
  std::erase_if(requests, [](const Request& request) { return request.server < 0; });
  std::ranges::sort(requests);
  const auto is_later = [&](const Request& request) {
    return request.turn > requests.front().turn;
  };
  requests.erase(std::ranges::find_if(requests, is_later), requests.end());
  requests.erase(std::ranges::unique(requests).begin(), requests.end());
  for (const Request& request : requests) {
    servers_.at(request.server)
        ->serve(static_cast<Kind>(request.kind), static_cast<std::size_t>(request.unit),
                request == own);
  }
  return requests;
}

}  // namespace muster::fsdp
