#pragma once

#include <torch/torch.h>

// Datasets whose examples tell their own index.
namespace muster::test {

inline torch::data::Example<> example_number(std::size_t index) {
  const torch::Tensor number = torch::tensor(static_cast<std::int64_t>(index));
  return {number, -number};
}

struct Numbers : torch::data::Dataset<Numbers> {
  explicit Numbers(std::size_t examples, std::size_t from = 0) : count(examples), first(from) {}
  torch::data::Example<> get(std::size_t index) override { return example_number(first + index); }
  std::optional<std::size_t> size() const override { return count; }

  std::size_t count;
  std::size_t first;
};

struct NumberStream {
  std::optional<torch::data::Example<>> next() {
    return given < count ? std::optional(example_number(first + given++)) : std::nullopt;
  }
  void reset() { given = 0; }

  std::size_t count = 0;
  std::size_t first = 0;
  std::size_t given = 0;
};

using Ids = std::vector<std::int64_t>;

inline Ids ids_of(const torch::Tensor& tensor) {
  const torch::Tensor host = tensor.cpu().contiguous();
  return {host.const_data_ptr<std::int64_t>(), host.const_data_ptr<std::int64_t>() + host.numel()};
}

inline Ids ids_below(std::size_t end, std::size_t first = 0) {
  Ids ids;
  for (std::size_t id = first; id < end; ++id) ids.push_back(static_cast<std::int64_t>(id));
  return ids;
}

}  // namespace muster::test
