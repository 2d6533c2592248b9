#include "fsdp/requests.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "core/torch/operator_call.h"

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
  const core::NoInterception own_operators;
  while (play_round(kFinished)) {
  }
}

void Requests::ask(std::int64_t server, std::size_t unit) {
  play_round({server, static_cast<std::int64_t>(unit)});
}

bool Requests::play_round(Request own) {
  std::vector<std::int64_t> numbers;
  for (int rank = 0; rank < process_group_.size(); ++rank) {
    numbers.insert(numbers.end(), {own.first, own.second});
  }
  process_group_.run(
      core::all_gather("asking for weights in run_uneven()",
                       at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong)));
  std::set<Request> requests;
  for (std::size_t i = 0; i < numbers.size(); i += 2) requests.emplace(numbers[i], numbers[i + 1]);
  requests.erase(kFinished);
  for (const Request& request : requests) {
    servers_.at(request.first)->serve(static_cast<std::size_t>(request.second), request == own);
  }
  return !requests.empty();
}

}  // namespace muster::fsdp
