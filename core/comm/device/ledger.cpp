#include "core/comm/device/ledger.h"

#include <fmt/format.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "core/comm/waiting.h"

namespace muster::core::device {
namespace {

std::string position_key(int rank) { return fmt::format("rank/{}", rank); }
std::string call_key(std::uint64_t number) { return fmt::format("call/{}", number); }

}  // namespace

Ledger::Ledger(const Rendezvous& rendezvous, int rank, int size)
    : store_(rendezvous.open_part("ledger")), rank_(rank), size_(size) {}

Ledger::~Ledger() = default;

void Ledger::enter(std::uint64_t number, const std::string& description) {
  store_->set(position_key(rank_), std::to_string(number));
  const std::string first =
      store_->compareSet(call_key(number), "", fmt::format("{} {}", rank_, description));
  const std::string theirs = first.substr(first.find(' ') + 1);
  if (theirs != description) fail_out_of_step({{std::stoi(first), theirs}, {rank_, description}});
}

void Ledger::leave(std::uint64_t calls) try {
  store_->set(position_key(rank_), fmt::format("{} left", calls));
  store_->check({position_key(rank_)});  // It has a reply, so the entry is there before we go.
} catch (const c10::Error&) {
  return;  // The store has left with rank 0, so nobody can ask any more.
}

void Ledger::forget_up_to(std::uint64_t number) {
  while (forgotten_ < number) store_->deleteKey(call_key(++forgotten_));
}

std::vector<Ledger::Position> Ledger::positions() {
  std::vector<Position> all(static_cast<std::size_t>(size_));
  for (int rank = 0; rank < size_; ++rank) {
    if (!store_->check({position_key(rank)})) continue;
    const std::string text = store_->get_to_str(position_key(rank));
    all[static_cast<std::size_t>(rank)] = {std::stoull(text), text.ends_with("left")};
  }
  return all;
}

}  // namespace muster::core::device
