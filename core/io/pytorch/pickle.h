#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "core/io/pytorch/byte_reader.h"
#include "core/io/pytorch/globals.h"

namespace muster::core::pytorch {

/// What a `Value` is, and which of its members hold it.
enum class Kind : std::uint8_t {
  kNone,
  /// `number`. A bool is 0 or 1.
  kInteger,
  /// `text`.
  kText,
  /// A float, bytes or a very large integer, with its encoding in `text`.
  kOpaque,
  /// A tuple, list or set of `items`.
  kSequence,
  /// `items` are keys and values in turn.
  kDict,
  /// `global`.
  kGlobal,
  /// A call that Python would make: `global`, with the sequence of arguments as the one item.
  kCall,
  /// Stands for data outside the pickle, which the one item describes.
  kExternal,
};

/// A Python object, as data.
struct Value {
  Kind kind = Kind::kNone;
  Global global{};
  std::int64_t number = 0;
  std::string text{};
  /// They belong to the `Pickle`, and can repeat or form a cycle.
  std::vector<const Value*> items{};
};

/// Bounds the time and memory that a pickle takes. A tensor needs about 32 steps.
inline constexpr std::uint64_t kMaxPickleSteps = 8'000'000;

/// One pickle of protocol 2 to 5. Calls are noted and never made.
class Pickle {
 public:
  /// Leaves `input` at the end of the pickle.
  explicit Pickle(ByteReader& input);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Value& root() const { return *root_; }
  /// Also those that the root does not lead to.
  const std::deque<Value>& values() const { return values_; }

 private:
  /// Side by side, so that no depth of nesting makes their destruction recurse.
  std::deque<Value> values_;
  const Value* root_;
};

}  // namespace muster::core::pytorch
