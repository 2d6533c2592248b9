#pragma once

#include <muster/options.h>
#include <torch/data/transforms/stack.h>

#include <concepts>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace muster {

struct LoaderOptions {
  /// Examples per rank and batch.
  std::size_t batch_size = 1;
  /// A new order for each epoch, the same on all ranks and at any rank count.
  bool shuffle = false;
  /// The seed of that order. Empty: LibTorch's seed on rank 0.
  std::optional<std::uint64_t> seed{};
  /// Whether to drop examples that do not fill a batch on every rank. Otherwise several ranks fill
  /// it from the start of the epoch, and a lone process gets a short batch.
  bool drop_last = false;
};

/// A LibTorch dataset that has a size and is read by index.
template <typename Dataset>
concept IndexedDataset = requires(Dataset dataset, c10::ArrayRef<std::size_t> indices) {
  dataset.get_batch(indices);
  { dataset.size() } -> std::same_as<std::optional<std::size_t>>;
};

namespace detail {

/// Which examples one rank reads.
struct BatchPlan {
  std::size_t examples = 0;
  std::size_t batch_size = 1;
  std::size_t rank = 0;
  std::size_t ranks = 1;
  std::optional<std::uint64_t> shuffle_seed{};
  bool drop_last = false;

  std::size_t batch_count() const;
  /// This rank's indices for an epoch, one batch after another.
  std::vector<std::size_t> indices(std::uint64_t epoch) const;
};

struct LoopPosition;
/// Tells `present_loop` how many examples a loop has left, the present batch's included.
void report_loop(std::shared_ptr<LoopPosition>& loop, std::size_t left, std::size_t batch_size);

template <typename Batch>
Batch collate(Batch batch) {
  return batch;
}
inline torch::data::Example<> collate(std::vector<torch::data::Example<>> batch) {
  return torch::data::transforms::Stack<>().apply_batch(std::move(batch));
}
inline torch::data::TensorExample collate(std::vector<torch::data::TensorExample> batch) {
  return torch::data::transforms::Stack<torch::data::TensorExample>().apply_batch(std::move(batch));
}

template <typename Batch>
void send_to(c10::Device /*device*/, Batch& /*batch*/) {}
inline void send_to(c10::Device device, at::Tensor& batch) {
  if (batch.defined()) batch = batch.to(device);
}
template <typename Data, typename Target>
void send_to(c10::Device device, torch::data::Example<Data, Target>& batch) {
  send_to(device, batch.data);
  if constexpr (requires { batch.target; }) send_to(device, batch.target);
}

}  // namespace detail

/// This rank's share of a dataset, in batches. Each loop over it is a new epoch. Examples of
/// tensors are stacked, and they and plain tensors come on the accelerator's device. Any other
/// batch comes as the dataset's `get_batch` returns it.
template <IndexedDataset Dataset>
class DataLoader {
 public:
  using Batch = decltype(detail::collate(
      std::declval<Dataset&>().get_batch(std::declval<c10::ArrayRef<std::size_t>>())));

  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch& operator*() const {
      if (!batch_) {
        const std::size_t size = std::min(loader_->plan_.batch_size, indices_.size() - position_);
        const auto request = c10::ArrayRef<std::size_t>(indices_).slice(position_, size);
        batch_.emplace(detail::collate(loader_->dataset_.get_batch(request)));
        detail::send_to(loader_->device_, *batch_);
      }
      return *batch_;
    }
    Batch* operator->() const { return &**this; }
    Iterator& operator++() {
      position_ += loader_->plan_.batch_size;
      batch_.reset();
      report();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return position_ >= indices_.size(); }

   private:
    friend class DataLoader;
    Iterator(DataLoader& loader, std::vector<std::size_t> indices)
        : loader_(&loader), indices_(std::move(indices)) {
      report();
    }
    void report() {
      detail::report_loop(loop_, indices_.size() - std::min(position_, indices_.size()),
                          loader_->plan_.batch_size);
    }

    std::shared_ptr<detail::LoopPosition> loop_;
    DataLoader* loader_;
    std::vector<std::size_t> indices_;
    std::size_t position_ = 0;
    mutable std::optional<Batch> batch_;
  };

  Iterator begin() { return {*this, plan_.indices(next_epoch_++)}; }
  std::default_sentinel_t end() const { return {}; }
  /// Batches per epoch, the same on all ranks.
  std::size_t size() const { return plan_.batch_count(); }
  /// Sets the epoch of the next loop. The first is 0.
  void set_epoch(std::uint64_t epoch) { next_epoch_ = epoch; }

 private:
  friend class PartialState;
  DataLoader(Dataset dataset, const detail::BatchPlan& plan, c10::Device device)
      : dataset_(std::move(dataset)), plan_(plan), device_(device) {}

  Dataset dataset_;
  detail::BatchPlan plan_;
  c10::Device device_;
  std::uint64_t next_epoch_ = 0;
};

}  // namespace muster
