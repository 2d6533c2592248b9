#include "core/comm/agreement.h"

#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "base/fail.h"
#include "core/text.h"

namespace muster::core {
namespace {

template <typename Container>
at::Tensor as_tensor(Container& container) {
  return at::from_blob(container.data(), {std::ssize(container)}, at::kByte);
}

at::Tensor tensor_of(std::int64_t& value) { return at::from_blob(&value, {1}, at::kLong); }

}  // namespace

std::string broadcast_text(ProcessGroup& process_group, const std::string& tag, std::string text,
                           int source) {
  std::int64_t size = std::ssize(text);
  process_group.run(broadcast(tag, tensor_of(size), source));
  text.resize(static_cast<std::size_t>(size));
  process_group.run(broadcast(tag, as_tensor(text), source));
  return text;
}

std::vector<std::string> gather_text(ProcessGroup& process_group, const std::string& tag,
                                     const std::string& text) {
  const std::vector<std::size_t> sizes = gather_numbers(process_group, tag, {text.size()})[0];
  const std::size_t longest = std::ranges::max(sizes);
  std::string all(longest * sizes.size(), '\0');
  text.copy(all.data() + (longest * static_cast<std::size_t>(process_group.rank())), text.size());
  process_group.run(all_gather(tag, as_tensor(all)));
  std::vector<std::string> texts;
  texts.reserve(sizes.size());
  for (const std::size_t size : sizes) texts.push_back(all.substr(longest * texts.size(), size));
  return texts;
}

std::vector<std::vector<std::size_t>> gather_numbers(ProcessGroup& process_group,
                                                     const std::string& tag,
                                                     const std::vector<std::size_t>& numbers) {
  static_assert(sizeof(std::size_t) == sizeof(std::int64_t));
  std::vector<std::size_t> all;
  for (int rank = 0; rank < process_group.size(); ++rank) {
    all.insert(all.end(), numbers.begin(), numbers.end());
  }
  process_group.run(all_gather(tag, at::from_blob(all.data(), {std::ssize(all)}, at::kLong)));
  std::vector<std::vector<std::size_t>> by_number(numbers.size());
  for (std::size_t i = 0; i < all.size(); ++i) by_number[i % numbers.size()].push_back(all[i]);
  return by_number;
}

void any_rank(ProcessGroup& process_group, const std::string& tag,
              std::vector<std::uint8_t>& flags) {
  process_group.run(all_reduce(tag, as_tensor(flags), Reduction::kMax).between_hosts());
}

// The largest of some values is the complement of their largest complement only if all are equal.

std::vector<std::uint8_t> find_unequal(ProcessGroup& process_group, const std::string& tag,
                                       ProcessGroup& part,
                                       const std::vector<std::uint64_t>& numbers) {
  if (numbers.empty()) return {};
  std::vector<std::uint64_t> both;
  for (const std::uint64_t number : numbers) both.insert(both.end(), {number, ~number});
  const at::Tensor largest = at::from_blob(both.data(), {std::ssize(both)}, at::kLong);
  part.run(all_reduce(tag, largest, Reduction::kMax).between_hosts());
  std::vector<std::uint8_t> unequal;
  unequal.reserve(numbers.size());
  for (std::size_t i = 0; i < both.size(); i += 2) unequal.push_back(both[i] != ~both[i + 1]);
  if (part.size() < process_group.size()) any_rank(process_group, tag, unequal);
  return unequal;
}

void Rider::start() {
  bytes_.clear();
  read_ = 0;
  is_waiting_ = true;
}

void Rider::add_number(std::optional<std::uint64_t> number) {
  for (std::size_t i = 0; i < sizeof(std::uint64_t); ++i) {
    bytes_.push_back(number ? static_cast<std::uint8_t>(*number >> (8 * i)) : 0);
    bytes_.push_back(number ? static_cast<std::uint8_t>(~*number >> (8 * i)) : 0);
  }
}

bool Rider::next_differs() {
  bool differs = false;
  for (std::size_t i = 0; i < sizeof(std::uint64_t); ++i, read_ += 2) {
    differs |= bytes_.at(read_) + bytes_.at(read_ + 1) > UINT8_MAX;
  }
  return differs;
}

void Rider::carry(ProcessGroup& process_group, const std::string& tag,
                  std::vector<std::uint8_t>& flags) {
  const bool rides = std::exchange(is_waiting_, false);
  const std::size_t own = flags.size();
  if (rides) flags.insert(flags.end(), bytes_.begin(), bytes_.end());
  if (!flags.empty()) any_rank(process_group, tag, flags);
  if (rides) std::ranges::copy(std::span(flags).subspan(own), bytes_.begin());
  flags.resize(own);
}

void Rider::arrive(ProcessGroup& process_group, const std::string& tag) {
  std::vector<std::uint8_t> none;
  carry(process_group, tag, none);
}

void require_same(ProcessGroup& process_group, const std::string& subject,
                  const std::vector<std::string>& lines) {
  const std::string tag = "comparing " + subject;
  const std::string own = fmt::format("{}\nnothing more", fmt::join(lines, "\n"));
  const std::string first = broadcast_text(process_group, tag, own);
  SharedFailure failure(process_group, tag);
  failure.attempt([&] {
    if (own == first) return;
    std::istringstream here(own);
    std::istringstream there(first);
    std::string ours;
    std::string theirs;
    while (ours == theirs && std::getline(here, ours) && std::getline(there, theirs)) {
    }
    fail("{} must be the same on all ranks, but rank 0 has {} where rank {} has {}", subject,
         theirs, process_group.rank(), ours);
  });
  failure.raise_if_any();
}

void SharedFailure::attempt(const std::function<void()>& body) {
  if (message_) return;
  try {
    body();
  } catch (const std::exception& error) {
    message_ = plain_message(error);
    exception_ = std::current_exception();
  }
}

std::optional<std::string> SharedFailure::agreed_message() {
  std::int64_t lowest = message_ ? process_group_.rank() : process_group_.size();
  process_group_.run(all_reduce(tag_, tensor_of(lowest), Reduction::kMin));
  if (lowest == process_group_.size()) return std::nullopt;
  return broadcast_text(process_group_, tag_, message_.value_or(""), static_cast<int>(lowest));
}

void SharedFailure::raise_if_any() {
  if (const auto message = agreed_message()) throw Error(*message);
}

void SharedFailure::raise_if_any(const std::function<void()>& clean_up) {
  const auto message = agreed_message();
  if (!message) return;
  clean_up();
  try {
    process_group_.run(barrier(tag_));
  } catch (const Error& error) {
    fail("{}; after that, {}", *message, error.what());
  }
  throw Error(*message);
}

void SharedFailure::raise_own_or_any() {
  try {
    raise_if_any();
  } catch (const Error&) {
    if (exception_) std::rethrow_exception(exception_);
    throw;
  }
}

}  // namespace muster::core
