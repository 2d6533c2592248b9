#include "core/comm/device/backends.h"

#include <algorithm>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "core/text.h"

namespace muster::core::device {

Backends::Backends(const Rendezvous& rendezvous, MakeBackend make)
    : rendezvous_(rendezvous), make_(std::move(make)) {}

Backends::~Backends() = default;

c10d::Backend& Backends::of(const Members& members) {
  if (const auto found = groups_.find(members.name); found != groups_.end()) return *found->second;
  auto backend = make_(rendezvous_, members.name.empty() ? "world" : members.name, members.own,
                       members.size());
  const std::scoped_lock lock(mutex_);
  return *groups_.emplace(members.name, std::move(backend)).first->second;
}

bool Backends::has_lost_a_connection() const {
  return std::ranges::any_of(all(), [](const auto& backend) {
    return backend->getError() == c10d::ErrorType::COMM_ERROR;
  });
}

void Backends::abort() const {
  // At the same time, because one's end may wait for a collective of another on the same stream.
  std::vector<std::jthread> threads;
  for (const auto& backend : all()) {
    threads.emplace_back([backend] {
      try {
        backend->abort();
      } catch (const std::exception& error) {
        // What made us abort is the error to report.
        warn("could not abort the collectives: " + plain_message(error));
      }
    });
  }
}

void Backends::shut_down() const {
  for (const auto& backend : all()) backend->shutdown();
}

std::vector<c10::intrusive_ptr<c10d::Backend>> Backends::all() const {
  const std::scoped_lock lock(mutex_);
  std::vector<c10::intrusive_ptr<c10d::Backend>> backends;
  backends.reserve(groups_.size());
  for (const auto& [name, backend] : groups_) backends.push_back(backend);

  return backends;
}

}  // namespace muster::core::device
