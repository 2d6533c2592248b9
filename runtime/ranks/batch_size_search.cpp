#include <muster/partial_state.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/layout/operand_check.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"
#include "runtime/ranks/job.h"

namespace muster {
namespace {

/// By text too, since the autograd engine and CUDA's libraries do not keep to one type.
bool means_no_memory(const std::exception& error) {
  constexpr std::array<std::string_view, 4> kSigns = {" out of memory", "can't allocate memory",
                                                      "_STATUS_ALLOC_FAILED",
                                                      "CUDNN_STATUS_NOT_SUPPORTED."};
  const std::string message = core::plain_message(error);
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         std::ranges::any_of(kSigns, [&](std::string_view sign) {
           return message.find(sign) != std::string::npos;
         });
}

/// The message, if memory ran out.
std::optional<std::string> try_size(const std::function<void(std::size_t)>& body,
                                    std::size_t size) {
  try {
    body(size);
    return std::nullopt;
  } catch (const std::exception& error) {
    if (!means_no_memory(error)) throw;
    return core::plain_message(error);
  }
}

/// Collective. The message of the lowest rank that ran out, if any did.
std::optional<std::string> first_shortage(core::ProcessGroup& process_group, std::size_t size,
                                          const std::optional<std::string>& own) {
  const std::string tag =
      fmt::format("find_executable_batch_size(), having ended or given up its try of {}", size);
  const std::string text = own ? fmt::format("rank {}: {}", process_group.rank(), *own) : "";
  try {
    for (std::string& message : core::gather_text(process_group, tag, text)) {
      if (!message.empty()) return std::move(message);
    }
    return std::nullopt;
  } catch (const Error& error) {
    if (!own) throw;
    fail(
        "find_executable_batch_size() cannot recover: at a batch size of {}, memory ran out on "
        "rank "
        "{} while another rank went on to communicate; start from a smaller size.\n{}\n{}",
        size, process_group.rank(), *own, error.what());
  }
}

}  // namespace

std::size_t PartialState::find_executable_batch_size(const std::function<void(std::size_t)>& body,
                                                     std::size_t starting_batch_size) {
  core::ProcessGroup& process_group = *job_->world;
  core::require_same(process_group, "the starting batch size",
                     {std::to_string(starting_batch_size)});
  if (starting_batch_size == 0) fail("the starting batch size is 0; it must be at least 1");
  for (std::size_t size = starting_batch_size;; size -= 1 + ((size - 1) / 10)) {
    core::start_spot_checks();
    const auto shortage = first_shortage(process_group, size, try_size(body, size));
    if (!shortage) return size;
    if (size == 1) fail("even a batch size of 1 does not fit in memory, on {}", *shortage);
    core::trim_cpu_allocator();
  }
}

}  // namespace muster
