#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <unordered_map>

// What an operator returns, found without running it.
namespace muster::core {

struct ResultLayout {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  at::ScalarType dtype;
};

struct ResultLayouts {
  /// Empty if a tensor is not strided, or a result is a value that was read from one.
  static std::optional<ResultLayouts> of(const c10::Stack& results);

  /// With a placeholder for each of the tensors.
  c10::Stack results;
  std::vector<ResultLayout> tensors;
};

/// Calls with the same operator, layouts and scalars have the same.
class LayoutCache {
 public:
  /// By a rule or on the `meta` device. Null if neither tells.
  const ResultLayouts* find(const c10::OperatorHandle& op, const c10::Stack& arguments);
  /// From a real run. Nothing is kept if the shapes depend on values.
  void remember(const c10::OperatorHandle& op, const c10::Stack& arguments, ResultLayouts layouts);

 private:
  std::unordered_map<std::string, std::optional<ResultLayouts>> known_;
};

}  // namespace muster::core
