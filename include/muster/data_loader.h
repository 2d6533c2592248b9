#pragma once

#include <muster/loader_options.h>

#include <iterator>
#include <memory>
#include <utility>

namespace muster {
namespace detail {
class Loader;
class Loop;
/// The loop's next batch, or null at its end.
std::shared_ptr<void> next_batch(Loop& loop);
}  // namespace detail

/// How far a loader has come. It holds at any rank count and batch size.
struct LoaderState {
  /// Of the shuffled order, and of what the dataset draws.
  std::uint64_t seed = 0;
  /// The first is 0.
  std::uint64_t epoch = 0;
  /// Those of the epoch that have been handed out: by all ranks, or by each if `shard` is off.
  std::uint64_t examples = 0;

  bool operator==(const LoaderState&) const = default;
};

/// About one batch of this rank.
struct BatchInfo {
  /// All that it holds.
  std::size_t examples = 0;
  /// They come first. The rest repeat other examples, to keep the ranks even.
  std::size_t real_examples = 0;
  /// Whether it is the last of this rank's loop.
  bool is_last = false;

  /// Whether the whole batch is only there to keep the ranks even.
  bool is_filler() const { return real_examples == 0; }
};

/// What all loaders have, whatever their batches are. Nothing here is collective. A copy is another
/// handle to the same loader.
class DataLoaderBase {
 public:
  /// This rank's batches in a whole epoch, less those skipped. Throws for a stream with no size.
  std::size_t size() const;
  /// That of the running loop, or else of the next. The first is 0.
  std::uint64_t epoch() const;
  /// On all ranks alike. Makes the next loop that epoch. A place in it that was loaded or set is
  /// kept.
  void set_epoch(std::uint64_t epoch);
  /// The place after the batch that was handed out last.
  LoaderState state() const;
  /// On all ranks alike. Makes the next loop start at that place.
  void set_state(const LoaderState& state);
  /// About the running loop's present batch. Throws if there is none.
  BatchInfo batch_info() const;

 protected:
  explicit DataLoaderBase(std::shared_ptr<detail::Loader> loader) : loader_(std::move(loader)) {}
  std::shared_ptr<detail::Loop> start() const;

 private:
  friend class PartialState;
  std::shared_ptr<detail::Loader> loader_;
  std::size_t skipped_batches_ = 0;
  bool is_joined_ = false;
};

/// This rank's share of a dataset, in batches whose tensors are on the accelerator's device. Each
/// loop is a new epoch, and ends the one before. Loops that are dispatched or joined are
/// collective.
template <typename Batch>
class DataLoader : public DataLoaderBase {
 public:
  /// An input iterator over the batches of one loop.
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch& operator*() const { return *operator->(); }
    Batch* operator->() const { return static_cast<Batch*>(batch_.get()); }
    Iterator& operator++() {
      batch_.reset();
      batch_ = detail::next_batch(*loop_);
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch_; }

   private:
    friend class DataLoader;
    explicit Iterator(std::shared_ptr<detail::Loop> loop) : loop_(std::move(loop)) { ++*this; }

    std::shared_ptr<detail::Loop> loop_;
    std::shared_ptr<void> batch_;
  };

  /// Starts a loop.
  Iterator begin() const { return Iterator(start()); }
  /// The end of any loop.
  std::default_sentinel_t end() const { return {}; }

 private:
  friend class PartialState;
  explicit DataLoader(std::shared_ptr<detail::Loader> loader) : DataLoaderBase(std::move(loader)) {}
};

}  // namespace muster
