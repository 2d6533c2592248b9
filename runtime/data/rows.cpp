#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <muster/detail/batch_source.h>

#include "base/fail.h"
#include "core/text.h"

namespace muster::detail {
namespace {

std::string part_name(const std::string& path) { return path.empty() ? "the value" : path; }

}  // namespace

void require_examples(std::size_t count) {
  if (count == 0) fail("the dataset's get_batch() gave no examples for indices within its size()");
}

void own_memory(at::Tensor& tensor) {
  // Only LibTorch's own allocations can be resized, and not what `from_blob` was given.
  const bool is_alone = tensor.use_count() == 1 && tensor.has_storage() &&
                        tensor.storage().use_count() == 1 && tensor.storage().resizable();
  if (!is_alone) tensor = tensor.clone();
}

void require_same_parts(const std::vector<std::vector<Part>>& values) {
  const std::vector<Part>& first = values.front();
  for (const std::vector<Part>& other : values) {
    const auto [ours, theirs] = std::ranges::mismatch(first, other, {}, &Part::path, &Part::path);
    if (ours == first.end() && theirs == other.end()) continue;
    fail(
        "the examples of a batch must have the same parts, but one has {} where another has {}; "
        "give prepare() a collate function for such examples",
        ours == first.end() ? "nothing" : part_name(ours->path),
        theirs == other.end() ? "nothing" : part_name(theirs->path));
  }
}

std::size_t common_rows(const std::vector<RowCount>& counts, const std::string& subject) {
  for (const RowCount& count : counts) {
    if (!count.rows) {
      fail("{} must have rows, but {} is a tensor with no dimension", subject,
           part_name(count.path));
    }
    if (count.rows != counts.front().rows) {
      fail("{} must have equally many rows in all parts, but {} has {} and {} has {}", subject,
           counts.front().path, *counts.front().rows, count.path, *count.rows);
    }
  }
  return counts.empty() ? 0 : *counts.front().rows;
}

at::Tensor join_column(const std::vector<const at::Tensor*>& columns,
                       const std::vector<RowRange>& ranges, const std::string& path) {
  std::vector<at::Tensor> parts;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    if (columns[i]->sizes().slice(1) != columns[0]->sizes().slice(1)) {
      fail(
          "rows of two of the stream's batches must be joined, but {} is {} in one and {} in the "
          "other; let the stream give a vector of examples, and pad in a collate function",
          part_name(path), core::shape_text(columns[0]->sizes()),
          core::shape_text(columns[i]->sizes()));
    }
    parts.push_back(columns[i]->narrow(0, static_cast<std::int64_t>(ranges[i].first),
                                       static_cast<std::int64_t>(ranges[i].count)));
  }
  return at::cat(parts);
}

at::Tensor stack_examples(const std::vector<const at::Tensor*>& tensors, const std::string& path) {
  std::vector<at::Tensor> examples;
  for (const at::Tensor* tensor : tensors) {
    if (tensor->sizes() != tensors.front()->sizes()) {
      fail(
          "the examples of a batch cannot be stacked: {} is {} in one and {} in another; give "
          "prepare() a collate function that pads them",
          part_name(path), core::shape_text(tensors.front()->sizes()),
          core::shape_text(tensor->sizes()));
    }
    examples.push_back(*tensor);
  }
  return at::stack(examples);
}

}  // namespace muster::detail
