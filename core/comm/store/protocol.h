#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Muster's own key-value store. It does the work of c10d's `TCPStore`, which lets anyone in.
namespace muster::core::store {

using Bytes = std::vector<std::uint8_t>;

/// As the methods of `c10d::Store`, but none waits for a key. The first two have no reply.
enum class Operation : std::uint8_t {
  kSet,
  kAppend,
  kCompareSet,
  /// The reply is empty for a key that is not there, and else a byte and the value.
  kFind,
  kAdd,
  kDelete,
  kCount
};

struct Request {
  Operation operation = Operation::kCount;
  std::string key;
  Bytes value;
  Bytes expected;

  std::string encode() const;
  /// Throws if the bytes end too soon.
  static Request decode(std::string_view bytes);
};

inline Bytes to_bytes(std::string_view text) { return {text.begin(), text.end()}; }
inline std::string to_text(const Bytes& bytes) { return {bytes.begin(), bytes.end()}; }

}  // namespace muster::core::store
