#include "core/comm/store/client.h"

#include <fmt/ranges.h>
#include <poll.h>

#include <algorithm>

#include "base/fail.h"
#include "core/comm/waiting.h"

namespace muster::core::store {
namespace {

/// Sleeps until there is something to read, but not so long that `Deadline` would miss the time.
void await_bytes(const Connection& connection) {
  pollfd readable{connection.socket().get(), POLLIN, 0};
  ::poll(&readable, 1, 100);
}

[[noreturn]] void fail_gone(const std::string& cause) {
  C10_THROW_ERROR(DistNetworkError, "lost the store that rank 0 serves: " + cause);
}

}  // namespace

void fail_unanswered(Seconds timeout) {
  fail(
      "the store where the ranks meet has not answered for {} s; rank 0 is suspended, or its "
      "machine is down",
      timeout.count());
}

Client::Client(const Address& address, Secret secret, Seconds timeout)
    : Store(std::chrono::ceil<std::chrono::milliseconds>(timeout)),
      address_(address),
      secret_(std::move(secret)),
      deadline_(timeout),
      connection_(connect()) {}

Connection Client::connect() const {
  // Again while the port is crowded, or others push this one out of the gate.
  for (Deadline deadline(deadline_); !deadline.has_run_out(); deadline.nap(Seconds(0.1))) {
    Descriptor socket = address_.try_connect(Seconds(0.4));
    if (!socket && errno == ETIMEDOUT) continue;
    if (!socket) fail_gone(errno_text());
    Connection connection(std::move(socket), Connection::Role::kClient, secret_, deadline_);
    while (!connection.shake_hands() && connection.loss().empty() && !deadline.has_run_out()) {
      await_bytes(connection);
    }
    if (connection.is_trusted()) return connection;
    if (connection.fault() == Connection::Fault::kWrongSecret ||
        connection.fault() == Connection::Fault::kForeign) {
      fail_refused(connection);
    }
  }
  fail_unanswered(deadline_);
}

void Client::fail_refused(const Connection& connection) const {
  std::string remedy = "If the port is another job's, choose another MASTER_PORT";
  if (connection.fault() == Connection::Fault::kWrongSecret && !secret_.file().empty()) {
    remedy = fmt::format(
        "Make {} on {} a copy of rank 0's secret file, or name a shared one with "
        "MUSTER_SECRET_FILE. {}",
        secret_.file(), host_name(), remedy);
  }
  fail("cannot join the ranks at {} port {}: {}. {}", address_.host(), address_.port(),
       connection.loss(), remedy);
}

void Client::tell(const Request& request) {
  const std::scoped_lock lock(mutex_);
  if (!connection_.loss().empty()) fail_gone(connection_.loss());
  connection_.send(request.encode());
}

std::string Client::ask(const Request& request) {
  const std::scoped_lock lock(mutex_);
  connection_.send(request.encode());
  for (Deadline deadline(deadline_); !has_timed_out_; has_timed_out_ = deadline.has_run_out()) {
    if (!connection_.loss().empty()) fail_gone(connection_.loss());
    await_bytes(connection_);
    if (auto reply = connection_.receive()) return std::move(*reply);
  }
  fail_unanswered(deadline_);
}

std::optional<Bytes> Client::find(const std::string& key) {
  const std::string reply = ask({Operation::kFind, key});
  if (reply.empty()) return std::nullopt;
  return to_bytes(std::string_view(reply).substr(1));
}

c10::intrusive_ptr<c10d::Store> Client::clone() {
  return c10::make_intrusive<Client>(address_, secret_, deadline_);
}

void Client::set(const std::string& key, const Bytes& value) {
  tell({Operation::kSet, key, value});
}

void Client::append(const std::string& key, const Bytes& value) {
  tell({Operation::kAppend, key, value});
}

Bytes Client::compareSet(const std::string& key, const Bytes& expected, const Bytes& value) {
  return to_bytes(ask({Operation::kCompareSet, key, value, expected}));
}

Bytes Client::get(const std::string& key) {
  std::optional<Bytes> value;
  while (!(value = find(key))) wait({key});
  return std::move(*value);
}

std::int64_t Client::add(const std::string& key, std::int64_t value) {
  return std::stoll(ask({Operation::kAdd, key, to_bytes(std::to_string(value))}));
}

bool Client::deleteKey(const std::string& key) { return ask({Operation::kDelete, key}) == "1"; }

bool Client::check(const std::vector<std::string>& keys) {
  return std::ranges::all_of(keys, [&](const std::string& key) { return find(key).has_value(); });
}

std::int64_t Client::getNumKeys() { return std::stoll(ask({Operation::kCount})); }

void Client::wait(const std::vector<std::string>& keys) { wait(keys, timeout_); }

void Client::wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& timeout) {
  Deadline deadline(timeout == kNoTimeout ? deadline_ : Seconds(timeout));
  for (; !check(keys); deadline.nap(Seconds(0.1))) {
    if (!deadline.has_run_out()) continue;
    C10_THROW_ERROR(DistStoreError, fmt::format("no rank has stored {} within {:.0f} s",
                                                fmt::join(keys, ", "), deadline.waited().count()));
  }
}

}  // namespace muster::core::store
