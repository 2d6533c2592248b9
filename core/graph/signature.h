#pragma once

#include <muster/exported.h>

#include <mutex>

#include "core/graph/expression.h"
#include "core/graph/schema.h"

namespace muster::core::graph {

/// How tuples, lists and dicts nest the values that a graph takes or gives one by one.
struct Nesting {
  enum class Kind : std::uint8_t { kLeaf, kTuple, kList, kDict };

  Kind kind = Kind::kLeaf;
  /// For a dict, one for each child.
  std::vector<std::string> keys{};
  std::vector<Nesting> children{};

  std::size_t leaves() const;
  /// Takes its leaves from the front of `values`.
  c10::IValue nest(std::span<const c10::IValue>& values) const;
};

/// What the model's `forward` takes and gives, and the guards that its export holds under.
class Signature {
 public:
  /// `inputs` are the graph's own `Argument`s for those of `forward`.
  Signature(const Json& program, const std::vector<const Json*>& inputs, std::size_t outputs);

  std::vector<ExportedInput> tensor_inputs() const;
  /// Each gives a value for each of those inputs, or throws if they break a guard.
  std::vector<c10::IValue> flatten(const std::vector<c10::IValue>& arguments,
                                   const Keywords& keywords) const;
  std::vector<c10::IValue> flatten(const TensorMap& batch) const;
  c10::IValue nest(std::span<const c10::IValue> results) const { return result_.nest(results); }

 private:
  struct Input {
    /// As in `boxes.0`.
    std::string name;
    /// What guards may call it, as `L['boxes'][0]`.
    std::vector<std::string> sources;
    /// Set if the export has baked its value in.
    std::optional<c10::IValue> constant{};
    /// Unset for a number.
    std::optional<ValueInfo> tensor{};
    /// A tensor's sizes, or a whole number itself.
    std::vector<Expression> sizes{};
  };

  struct Range {
    std::int64_t lowest;
    std::int64_t highest;
  };

  using Given = std::vector<std::optional<c10::IValue>>;

  void name_inputs(const Nesting& nesting, const std::string& name,
                   const std::vector<std::string>& sources);
  void flatten(const Nesting& nesting, const c10::IValue* value, const std::string& name,
               Given& given) const;
  std::vector<c10::IValue> checked(const Given& given) const;
  void check_size(const Input& input, std::size_t dim, std::int64_t size,
                  Expression::Variables& known) const;

  /// Its keys are the names of the arguments.
  Nesting arguments_;
  Nesting result_;
  std::vector<Input> inputs_;
  std::map<std::string, Range> ranges_;
  std::vector<std::pair<std::string, Expression>> guards_;
  mutable std::mutex mutex_;
  /// A model may have hundreds of long guards, and the next batch mostly has the same sizes.
  mutable std::optional<Expression::Variables> last_admitted_;
};

}  // namespace muster::core::graph
