#pragma once

#include <cstddef>
#include <string>

#include "base/descriptor.h"

namespace muster::core::shm {

/// One rank's shared memory, mapped by every rank.
///
/// It is a file with no name, so it does not count against /dev/shm and it vanishes with its last
/// user, however they end. It is as large as the machine's memory, but only touched pages exist.
/// Under `ulimit -v` or `ulimit -f` it is smaller.
class Segment {
 public:
  /// `ranks` counts the segments that this process will map.
  static Segment create(int ranks);
  /// Maps the segment whose `card` another process published.
  static Segment open(const std::string& card, int rank);

  Segment(Segment&& other) noexcept;
  Segment& operator=(Segment&&) = delete;
  ~Segment();

  std::string card() const;
  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  /// Whether a `ulimit` has made it smaller than the machine's memory.
  bool is_limited() const;
  /// For this process's own. The others take it for ended, though tensors may still lie here.
  void give_up() const;
  /// For another process's segment: whether that process still has it.
  bool owner_is_alive() const;

 private:
  Segment(Descriptor file, std::size_t size);

  Descriptor file_;
  std::size_t size_;
  std::byte* data_;
};

}  // namespace muster::core::shm
