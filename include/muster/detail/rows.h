#pragma once

#include <muster/detail/walk.h>

// Counting, cutting and joining the rows of nested values. `Test` tells which parts have rows.
namespace muster::detail {

struct RowRange {
  std::size_t first = 0;
  std::size_t count = 0;
};

struct RowCount {
  std::string path;
  /// Empty for a tensor with no dimension.
  std::optional<std::size_t> rows;
};

/// The count that all have. Throws if they differ.
std::size_t common_rows(const std::vector<RowCount>& counts, const std::string& subject);

template <template <typename> class Test, typename T>
std::vector<RowCount> row_counts(T& value) {
  std::vector<RowCount> counts;
  walk<Test>(value, [&]<typename Leaf>(Leaf& leaf, const std::string& path) {
    if constexpr (IsTensor<Leaf>::value) {
      counts.push_back({path, std::nullopt});
      if (leaf.dim() > 0) counts.back().rows = static_cast<std::size_t>(leaf.size(0));
    } else {
      counts.push_back({path, leaf.size()});
    }
  });
  return counts;
}

at::Tensor join_column(const std::vector<const at::Tensor*>& columns,
                       const std::vector<RowRange>& ranges, const std::string& path);

template <typename Element>
std::vector<Element> join_column(const std::vector<const std::vector<Element>*>& columns,
                                 const std::vector<RowRange>& ranges, const std::string& /*path*/) {
  std::vector<Element> joined;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const auto first = columns[i]->begin() + static_cast<std::ptrdiff_t>(ranges[i].first);
    joined.insert(joined.end(), first, first + static_cast<std::ptrdiff_t>(ranges[i].count));
  }
  return joined;
}

/// A copy of one range of rows from each value, end to end.
template <template <typename> class Test, typename T>
T join_rows(const std::vector<T*>& values, const std::vector<RowRange>& ranges) {
  return zip<Test>(values, [&](const auto& columns, const std::string& path) {
    return join_column(columns, ranges, path);
  });
}

at::Tensor stack_examples(const std::vector<const at::Tensor*>& tensors, const std::string& path);

/// Stacks a vector of examples that hold only tensors, and leaves anything else as it is.
struct DefaultCollate {
  template <typename Batch>
  Batch operator()(Batch batch) const {
    return batch;
  }
  template <OnlyTensors Example>
  Example operator()(std::vector<Example> examples) const {
    std::vector<Example*> each;
    each.reserve(examples.size());
    for (Example& example : examples) each.push_back(&example);
    return zip<IsTensor>(each, stack_examples);
  }
};

}  // namespace muster::detail
