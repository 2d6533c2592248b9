#include "core/comm/rendezvous.h"

#include <c10/util/Logging.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "core/text.h"
#include "settings/port.h"

namespace muster::core {
namespace {

using Clock = std::chrono::steady_clock;

/// Returns false if the time ran out.
template <typename Condition>
bool poll_until(const Condition& condition, Seconds timeout) {
  const auto start = Clock::now();
  while (!condition()) {
    const auto waited = Clock::now() - start;
    if (waited > timeout) return false;
    std::this_thread::sleep_for(std::clamp<Clock::duration>(
        waited / 16, std::chrono::milliseconds(1), std::chrono::milliseconds(100)));
  }
  return true;
}

[[noreturn]] void fail_absent(const std::vector<std::size_t>& ranks, Seconds timeout) {
  fail(
      "rank {} did not arrive within {} s; every rank must make a muster::Accelerator. If it is "
      "only slow, raise --timeout",
      fmt::join(ranks, ", "), timeout.count());
}

bool is_listening(int port) {
  const Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address = loopback_address(port);
  return ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

c10::intrusive_ptr<c10d::Store> open_store(const Membership& membership, Seconds timeout) {
  c10d::TCPStoreOptions options{.port = static_cast<std::uint16_t>(membership.port),
                                .waitWorkers = false,
                                .timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout)};
  if (!membership.store_host.empty()) {
    return c10::make_intrusive<c10d::TCPStore>(membership.store_host, options);
  }
  if (membership.rank == 0) {
    // Left to bind a socket itself, the store would listen on every interface.
    options.isServer = true;
    options.masterListenFd = bind_loopback(membership.port).release();
  } else if (!poll_until([&] { return is_listening(membership.port); }, timeout)) {
    // Polled here, because the store's own retries are up to a second apart.
    fail_absent({0}, timeout);
  }
  return c10::make_intrusive<c10d::TCPStore>(kLoopback, options);
}

}  // namespace

Rendezvous::Rendezvous(const Membership& membership, const std::string& card, Seconds timeout)
    : cards_(static_cast<std::size_t>(membership.size)) {
  // The store logs a stack dump with each exception that it throws.
  constexpr int kFatalOnly = 3;
  const auto restore_logging =
      c10::make_scope_exit([level = std::exchange(FLAGS_caffe2_log_level, kFatalOnly)] {
        FLAGS_caffe2_log_level = level;
      });
  const auto key = [&](std::size_t rank) {
    return fmt::format("muster/{}/{}", membership.run_id, rank);
  };
  std::vector<std::size_t> absent(cards_.size());
  std::iota(absent.begin(), absent.end(), 0);
  const auto all_arrived = [&] {
    std::erase_if(absent, [&](std::size_t rank) {
      if (!store_->check({key(rank)})) return false;
      cards_[rank] = store_->get_to_str(key(rank));
      return true;
    });
    return absent.empty();
  };

  try {
    store_ = open_store(membership, timeout);
    store_->set(key(static_cast<std::size_t>(membership.rank)), card);
    if (!poll_until(all_arrived, timeout)) fail_absent(absent, timeout);
  } catch (const c10::Error& error) {
    std::this_thread::sleep_for(kBystanderDelay);
    fail("rank {} could not meet the other ranks on port {}: {}", membership.rank, membership.port,
         plain_message(error));
  }
}

Rendezvous::~Rendezvous() = default;

}  // namespace muster::core
