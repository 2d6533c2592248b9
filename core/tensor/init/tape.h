#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace muster::core {

/// The operators that would have filled some storages, kept so that any one of those storages can
/// be computed later, alone. A storage is a "cell" here, and holds zeros until it is written.
class Tape {
 public:
  /// A tensor as a place in a cell.
  struct View {
    std::size_t cell = 0;
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    std::int64_t offset = 0;
    at::ScalarType dtype{};

    static View of(std::size_t cell, const at::Tensor& tensor);
  };

  struct Step {
    c10::OperatorHandle op;
    /// Tensors in `arguments` that are placeholders, in order of appearance; empty for a real one.
    std::vector<std::optional<View>> tensors;
    std::vector<c10::IValue> arguments;
    /// Where the results go. Empty if the operator changes its first argument instead.
    std::vector<View> results;
    /// Whether that argument's whole cell is set without being read.
    bool overwrites = false;
    /// A random step has a seed of its own, so that it can run without the steps before it.
    std::optional<std::uint64_t> seed;
  };

  std::size_t add_cell(std::size_t bytes);
  void add_step(Step step);
  /// Runs the steps that the cell's present contents depend on.
  c10::Storage replay(std::size_t cell) const;

 private:
  struct Cell {
    std::size_t bytes = 0;
    std::vector<std::size_t> writers;
  };

  std::vector<std::size_t> steps_behind(std::size_t cell) const;

  std::vector<Cell> cells_;
  std::vector<Step> steps_;
};

}  // namespace muster::core
