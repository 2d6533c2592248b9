#pragma once

#include <memory>
#include <string>

#include "core/comm/process_group.h"

// Note [Shards in common memory]
// CPU ranks on one machine keep a flat parameter's shards end to end in one buffer that all map. To
// unshard it they only meet, and then each reads the whole where it lies. That must behave as a
// gathered copy does:
// - What a rank writes to the whole is its own, since that is mapped copy-on-write.
// - A rank that changes its shard while others may be reading first moves it to memory of its own,
//   and puts it back when they next meet for it. After a backward pass nobody is reading, so an
//   optimizer steps in place.
// Their gradients lie in such a buffer too, into which each rank adds its own.
namespace muster::fsdp {

/// One buffer for all CPU ranks of a group on one machine. Each keeps its own part in it, and can
/// read the whole without a copy.
class CommonMemory : public std::enable_shared_from_this<CommonMemory> {
 public:
  /// Collective. Null on all ranks unless all can have it.
  static std::shared_ptr<CommonMemory> create(core::ProcessGroup& process_group,
                                              const std::string& unit, std::int64_t count,
                                              at::ScalarType dtype);

  CommonMemory(int file, std::int64_t count, at::ScalarType dtype);

  /// What is written to it is seen by all.
  at::Tensor part(std::int64_t first, std::int64_t count);
  /// What is written to it is seen by this rank only, and lasts until the next call, or as long as
  /// the tensor.
  at::Tensor whole();
  /// The same memory as the parts.
  std::byte* data() const { return shared_.get(); }
  /// Those bytes no longer count as this rank's memory, until it uses them again.
  void unmap(std::size_t first_byte, std::size_t bytes) const;
  /// Gives them back to the system. Their values are lost.
  void discard(std::size_t first_byte, std::size_t bytes) const;

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* start) const;
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  Mapping map(int file, int access, int sharing) const;

  std::int64_t count_;
  at::ScalarType dtype_;
  std::size_t bytes_;
  Mapping shared_;
  /// Closed between uses, so that it counts against no limit on the size of data.
  Mapping private_;
  /// Alive while that is open.
  std::weak_ptr<void> opening_;
};

}  // namespace muster::fsdp
