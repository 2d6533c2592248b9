#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/comm/process_group.h"

// Collectives on small values, with which ranks come to one decision.
namespace muster::core {

/// Returns the text that rank `source` gave.
std::string broadcast_text(ProcessGroup& process_group, const std::string& tag, std::string text,
                           int source = 0);

/// Every rank's text, in rank order.
std::vector<std::string> gather_text(ProcessGroup& process_group, const std::string& tag,
                                     const std::string& text);

/// For each of the numbers, what every rank gave.
std::vector<std::vector<std::size_t>> gather_numbers(ProcessGroup& process_group,
                                                     const std::string& tag,
                                                     const std::vector<std::size_t>& numbers);

/// Each flag becomes true if it is true on any rank. It waits for no device.
void any_rank(ProcessGroup& process_group, const std::string& tag,
              std::vector<std::uint8_t>& flags);

/// For each number: whether it differs within `part`, or within that of any other rank of the whole
/// group. It waits for no device.
std::vector<std::uint8_t> find_unequal(ProcessGroup& process_group, const std::string& tag,
                                       ProcessGroup& part,
                                       const std::vector<std::uint64_t>& numbers);

/// Flags and numbers that the ranks compare at no cost, by adding them to an `any_rank` that is
/// made anyway. They are read in the order in which they were added, which is alike on all ranks.
class Rider {
 public:
  /// Forgets all that was added.
  void start();
  void add_flag(bool flag) { bytes_.push_back(flag ? 1 : 0); }
  /// A rank that gives none has no say.
  void add_number(std::optional<std::uint64_t> number);

  /// Collective. An `any_rank` of `flags`, which takes along what has been added.
  void carry(ProcessGroup& process_group, const std::string& tag, std::vector<std::uint8_t>& flags);
  /// Collective. Goes alone, unless it has been carried.
  void arrive(ProcessGroup& process_group, const std::string& tag);

  /// Whether the next flag is true on any rank.
  bool next_flag() { return bytes_.at(read_++) != 0; }
  /// Whether the ranks differ in the next number.
  bool next_differs();

 private:
  std::vector<std::uint8_t> bytes_;
  std::size_t read_ = 0;
  bool is_waiting_ = false;
};

/// Throws on all ranks unless all have the same lines, and shows the first that differs.
void require_same(ProcessGroup& process_group, const std::string& subject,
                  const std::vector<std::string>& lines);

/// Turns an error on one rank into the same error on all, so that none is left waiting.
class SharedFailure {
 public:
  SharedFailure(ProcessGroup& process_group, std::string tag)
      : process_group_(process_group), tag_(std::move(tag)) {}

  /// Runs `body`, which must not communicate, unless an earlier one failed. Keeps what it throws.
  void attempt(const std::function<void()>& body);
  /// Collective. Throws the error of the lowest rank that has one.
  void raise_if_any();
  /// The same, but no rank throws until all have run `clean_up`: the first to throw may end the
  /// job. If the ranks lose each other it is not run, since some may have gone on as if all is
  /// well.
  void raise_if_any(const std::function<void()>& clean_up);
  /// Like the first, but a rank that failed throws its own exception, whose type users may rely on.
  void raise_own_or_any();

 private:
  std::optional<std::string> agreed_message();

  ProcessGroup& process_group_;
  std::string tag_;
  std::optional<std::string> message_;
  std::exception_ptr exception_;
};

}  // namespace muster::core
