#pragma once

#include <muster/detail/packed_object.h>
#include <muster/detail/rows.h>

#include <functional>
#include <memory>

namespace muster::detail {

/// Examples as a dataset gave them, or a batch. Only their `BatchSource` knows the type.
using Erased = std::shared_ptr<void>;

/// A run of examples that a stream gave at once.
struct StreamPiece {
  Erased examples;
  RowRange range;
};

/// Containers claim to be copyable whatever they hold, so they are judged by their parts.
template <typename T>
struct IsCopyable : std::bool_constant<!Container<T> && std::is_copy_constructible_v<T>> {};

/// Throws if a dataset that was asked for examples by index gave none.
void require_examples(std::size_t count);

/// Makes it a copy if whoever gave it may write to its memory again.
void own_memory(at::Tensor& tensor);

/// A dataset and its collate function with their types hidden, so that the loader is no template.
class BatchSource {
 public:
  struct Traits {
    bool is_stream = false;
    /// A stream that has no way to say that it has ended, other than an empty batch.
    bool ends_at_size = false;
    bool can_restart = false;
    bool can_send = false;
  };

  virtual ~BatchSource() = default;

  virtual Traits traits() const = 0;
  virtual std::optional<std::size_t> size() = 0;
  virtual void start_epoch(std::uint64_t epoch) = 0;

  /// Not for streams.
  virtual Erased read(const std::vector<std::size_t>& indices) = 0;
  /// For streams. The range is empty at the end.
  virtual StreamPiece read_next(std::size_t count) = 0;
  virtual Erased join(const std::vector<StreamPiece>& pieces) const = 0;

  /// Turns examples, which it uses up, into a batch.
  virtual Erased collate(const Erased& examples) = 0;
  virtual void for_each_tensor(const Erased& batch,
                               const std::function<void(at::Tensor&)>& visit) const = 0;
  /// Shares the tensors. Null if batches cannot be copied.
  virtual Erased copy(const Erased& batch) const = 0;
  /// Only if `can_send`.
  virtual PackedObject pack(const Erased& batch) const = 0;
  virtual Erased unpack(PackedObject packed) const = 0;
};

}  // namespace muster::detail
