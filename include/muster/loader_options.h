#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace muster {

/// Fill it by field name. It must be the same on all ranks.
struct LoaderOptions {
  /// Examples per rank and batch; with `split_batches`, of all ranks together.
  std::size_t batch_size = 1;
  /// A new order for each epoch, the same on all ranks and at any rank count. Not for streams.
  bool shuffle = false;
  /// The seed of that order, and of what the dataset draws. Empty: LibTorch's seed on rank 0.
  std::optional<std::uint64_t> seed{};
  /// Whether to drop the examples that do not fill a batch on every rank.
  bool drop_last = false;
  /// Whether several ranks fill the last batches from the start of the epoch. In a loop that
  /// trains, only ranks with no example left do, and that batch does not count. If it is off, some
  /// ranks may get one batch less.
  bool even_batches = true;
  /// Whether `batch_size` is divided among the ranks.
  bool split_batches = false;
  /// Whether rank 0 alone reads, and sends each rank its batch. Empty: only for streams.
  std::optional<bool> dispatch_batches{};
  /// Turn it off if each rank has data of its own. It then reads all of that, with no filling.
  bool shard = true;
  /// Threads that read and collate ahead of the loop. With 0, the loop's own thread does it.
  std::size_t num_workers = 0;
  /// How many batches per worker may be ready or under way.
  std::size_t prefetch_factor = 2;
  /// Whether batches go to a GPU through page-locked memory, so that the host need not wait.
  bool pin_memory = true;
  /// In place of `batch_size`: the examples of all ranks' batches together, which are then the same
  /// at any rank count. Shares may differ by one, and a rank that has none gets a filler.
  std::optional<std::size_t> global_batch_size{};
};

}  // namespace muster
