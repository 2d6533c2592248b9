#pragma once

#include "core/tensor/storage.h"
#include "fsdp/offload_streams.h"

namespace muster::fsdp {

/// Stands behind a rank's part of a flat parameter. It sees the writes that a tensor's version
/// misses: those through `data()`, as LibTorch's SGD makes. It keeps operators from an offloaded
/// part that the device is still reading, and from one that other ranks are reading in place. See
/// Note [Shards in common memory].
class ShardMemory final : public core::Provider {
 public:
  static std::shared_ptr<ShardMemory> watch(const c10::Storage& storage,
                                            std::weak_ptr<OffloadStreams> offload);
  ShardMemory(const c10::Storage& storage, std::weak_ptr<OffloadStreams> offload);

  std::int64_t writes() const { return writes_; }

  /// Whether other ranks may be reading it. That is alike on all of them.
  bool is_read() const { return is_read_; }
  void set_read(bool is_read) { is_read_ = is_read; }
  /// For a write that no operator of the program's makes.
  void before_write();
  /// Whether it has moved to memory of its own.
  bool is_away() const { return static_cast<bool>(away_); }
  /// Only while no other rank is reading.
  void put_back();

  bool take_over(core::OperatorCall& call) override;
  void acquire(const at::Tensor& tensor) override;
  void release(bool was_written) override { writes_ += was_written ? 1 : 0; }

 private:
  /// It owns this provider.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::DataPtr home_;
  c10::DataPtr away_;
  std::weak_ptr<OffloadStreams> offload_;
  std::int64_t writes_ = 0;
  bool is_read_ = false;
};

}  // namespace muster::fsdp
