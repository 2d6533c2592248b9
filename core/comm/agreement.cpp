#include "core/comm/agreement.h"

#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

#include <sstream>

#include "core/text.h"
#include "settings/fail.h"

namespace muster::core {
namespace {

template <typename Container>
at::Tensor as_tensor(Container& container) {
  return at::from_blob(container.data(), {std::ssize(container)}, at::kByte);
}

at::Tensor tensor_of(std::int64_t& value) { return at::from_blob(&value, {1}, at::kLong); }

}  // namespace

std::string broadcast_text(Communicator& communicator, const std::string& purpose, std::string text,
                           int source) {
  std::int64_t size = std::ssize(text);
  communicator.run(broadcast(purpose, tensor_of(size), source));
  text.resize(static_cast<std::size_t>(size));
  communicator.run(broadcast(purpose, as_tensor(text), source));
  return text;
}

void any_rank(Communicator& communicator, const std::string& purpose,
              std::vector<std::uint8_t>& flags) {
  communicator.run(all_reduce(purpose, as_tensor(flags), Reduction::kMax));
}

void require_same(Communicator& communicator, const std::string& subject,
                  const std::vector<std::string>& lines) {
  const std::string purpose = "comparing " + subject;
  const std::string own = fmt::format("{}\nnothing more", fmt::join(lines, "\n"));
  const std::string first = broadcast_text(communicator, purpose, own);
  SharedFailure failure(communicator, purpose);
  failure.attempt([&] {
    if (own == first) return;
    std::istringstream here(own);
    std::istringstream there(first);
    std::string ours;
    std::string theirs;
    while (ours == theirs && std::getline(here, ours) && std::getline(there, theirs)) {
    }
    fail("{} must be the same on all ranks, but rank 0 has {} where rank {} has {}", subject,
         theirs, communicator.rank(), ours);
  });
  failure.raise_if_any();
}

void SharedFailure::attempt(const std::function<void()>& body) {
  if (message_) return;
  try {
    body();
  } catch (const std::exception& error) {
    message_ = plain_message(error);
  }
}

void SharedFailure::raise_if_any() {
  std::int64_t lowest = message_ ? communicator_.rank() : communicator_.size();
  communicator_.run(all_reduce(purpose_, tensor_of(lowest), Reduction::kMin));
  if (lowest == communicator_.size()) return;
  throw Error(
      broadcast_text(communicator_, purpose_, message_.value_or(""), static_cast<int>(lowest)));
}

}  // namespace muster::core
