#include "core/comm/store/torchrun.h"

#include <c10/util/Logging.h>
#include <c10/util/ScopeExit.h>

#include <charconv>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/fail.h"
#include "core/comm/store/client.h"
#include "core/comm/waiting.h"

namespace muster::core::store {
namespace {

/// The store's time-out does not cover a server that has stopped answering, and nothing can call a
/// thread back out of it. So `ask` runs on one that may be abandoned, and must own all that it
/// uses.
template <std::invocable Ask>
std::invoke_result_t<Ask> answer_to(Ask ask, Seconds timeout) {
  // The store logs a stack dump with each exception that it throws.
  constexpr int kFatalOnly = 3;
  const auto restore_logging =
      c10::make_scope_exit([level = std::exchange(FLAGS_caffe2_log_level, kFatalOnly)] {
        FLAGS_caffe2_log_level = level;
      });
  std::packaged_task<std::invoke_result_t<Ask>()> task(std::move(ask));
  auto answer = task.get_future();
  std::jthread asker(std::move(task));
  for (Deadline deadline(timeout); answer.wait_for(Seconds(0.1)) != std::future_status::ready;) {
    if (!deadline.has_run_out()) continue;
    asker.detach();
    fail_unanswered(timeout);
  }
  return answer.get();
}

}  // namespace

Torchrun::Torchrun(const Membership& membership, Seconds timeout)
    : run_id_(membership.run_id), token_(Secret::random().text()), timeout_(timeout) {
  const std::string host = Address::resolve(membership.host, membership.port).host();
  const c10d::TCPStoreOptions options{
      .port = static_cast<std::uint16_t>(membership.port),
      .waitWorkers = false,
      .timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout)};
  store_ = answer_to(
      [host, options, key = token_key(membership.rank), token = token_] {
        c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::TCPStore>(host, options);
        store->set(key, token);
        return store;
      },
      timeout);
}

Torchrun::~Torchrun() = default;

void Torchrun::tell_port(int rank, int port) const {
  const std::optional<std::string> token = look_up(token_key(rank));
  if (!token) return;
  answer_to([store = store_, token, port] { store->set("muster/" + *token, std::to_string(port)); },
            timeout_);
}

std::optional<int> Torchrun::port() const {
  const std::string text = look_up("muster/" + token_).value_or("");
  std::uint16_t port = 0;
  std::from_chars(text.data(), text.data() + text.size(), port);
  return port == 0 ? std::nullopt : std::optional<int>(port);
}

std::string Torchrun::token_key(int rank) const {
  return fmt::format("muster/{}/token/{}", run_id_, rank);
}

std::optional<std::string> Torchrun::look_up(const std::string& key) const {
  return answer_to(
      [store = store_, key] {
        return store->check({key}) ? std::optional(store->get_to_str(key)) : std::nullopt;
      },
      timeout_);
}

}  // namespace muster::core::store
