#pragma once

#include <memory>
#include <string>

#include "core/comm/process_group.h"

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
  /// What is written to it is seen by this rank only, and lasts as long as the tensor. Only one may
  /// exist at a time, and only while no rank changes its part.
  at::Tensor whole();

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
};

}  // namespace muster::fsdp
