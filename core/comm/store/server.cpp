#include "core/comm/store/server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <stdexcept>

#include "base/fail.h"

namespace muster::core::store {
namespace {

/// There are several connections for each rank, and the usual soft limit is 1024.
void allow_many_connections() {
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, rlim_t{1} << 16));
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }
}

}  // namespace

Server::Server(const Address& address, const Secret& secret, Seconds timeout)
    : gate_(address.listen(), secret, timeout),
      port_(gate_.address().port()),
      stop_(::eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) fail("cannot serve the store where the ranks meet: {}", errno_text());
  allow_many_connections();
  thread_ = std::jthread([this] {
    while (serve()) {
    }
  });
}

Server::~Server() { ::eventfd_write(stop_.get(), 1); }

bool Server::serve() {
  std::vector<pollfd> watched = {{stop_.get(), POLLIN, 0}};
  for (const Connection& client : clients_) watched.push_back({client.socket().get(), POLLIN, 0});
  for (const int fd : gate_.descriptors()) watched.push_back({fd, POLLIN, 0});
  ::poll(watched.data(), watched.size(), -1);

  const auto is_ready = [](const pollfd& entry) { return entry.revents != 0; };
  auto entry = watched.begin();
  if (is_ready(*entry++)) return false;
  for (Connection& client : clients_) {
    if (is_ready(*entry++)) hear(client);
  }
  clients_.remove_if([](const Connection& client) { return !client.loss().empty(); });
  if (std::any_of(entry, watched.end(), is_ready)) {
    for (Connection& client : gate_.admit().trusted) clients_.push_back(std::move(client));
  }
  return true;
}

// One request, so that a client that polls cannot keep the others waiting.
void Server::hear(Connection& client) try {
  const std::optional<std::string> request = client.receive();
  if (!request) return;
  if (const auto reply = carry_out(Request::decode(*request))) client.send(*reply);
} catch (const std::logic_error&) {
  client.drop_as_foreign();
}

std::optional<std::string> Server::carry_out(Request request) {
  const auto found = values_.find(request.key);
  const bool is_there = found != values_.end();
  switch (request.operation) {
    case Operation::kSet:
      values_[request.key] = std::move(request.value);
      return std::nullopt;
    case Operation::kAppend: {
      Bytes& value = values_[request.key];
      value.insert(value.end(), request.value.begin(), request.value.end());
      return std::nullopt;
    }
    case Operation::kCompareSet:
      if (is_there ? found->second == request.expected : request.expected.empty()) {
        return to_text(values_[request.key] = std::move(request.value));
      }
      return to_text(is_there ? found->second : request.expected);
    case Operation::kFind:
      return is_there ? "+" + to_text(found->second) : "";
    case Operation::kAdd: {
      const std::int64_t before = is_there ? std::stoll(to_text(found->second)) : 0;
      std::string sum = std::to_string(before + std::stoll(to_text(request.value)));
      values_[request.key] = to_bytes(sum);
      return sum;
    }
    case Operation::kDelete:
      return std::to_string(values_.erase(request.key));
    case Operation::kCount:
      return std::to_string(values_.size());
  }
  throw std::invalid_argument("there is no such operation");
}

}  // namespace muster::core::store
