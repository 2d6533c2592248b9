#pragma once

#include <memory>

#include "base/heap.h"
#include "core/comm/shm/peers.h"

namespace muster::core::shm {

/// The same for processes that can open each other's segments. It starts with the machine's name
/// and a space.
std::string machine_identity();

/// Makes tensors in this rank's segment. They keep it alive, so they may outlive their transport.
class TensorHeap : public std::enable_shared_from_this<TensorHeap> {
 public:
  /// It leaves `staging_bytes` free after the segment's header.
  TensorHeap(Peers peers, std::size_t staging_bytes);

  Peers& peers() { return peers_; }
  /// As `Transport::allocate`.
  at::Tensor allocate(std::int64_t count, at::ScalarType dtype);

 private:
  Peers peers_;
  Heap heap_;
};

}  // namespace muster::core::shm
