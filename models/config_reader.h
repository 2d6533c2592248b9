#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace muster::models {

enum class Activation : std::uint8_t { kGeluTanh, kGelu, kRelu, kSilu };

/// By Transformers' name for it.
std::optional<Activation> activation_named(std::string_view name);

/// Even empty layers take memory and time.
inline constexpr std::int64_t kMaxLayers = 10'000;

/// Reads the keys of one of Transformers' JSON files. For a key that is absent or null, the field
/// keeps its default. A value that cannot be honoured is a `std::invalid_argument` with its key.
class ConfigReader {
 public:
  /// `config` must outlive the reader. `path` goes before the keys in messages.
  explicit ConfigReader(const nlohmann::json& config, std::string path = "");

  void size(const char* key, std::int64_t& field) const;
  /// Unlike a size, it may be 0.
  void count(const char* key, std::int64_t& field) const;
  void layers(const char* key, std::int64_t& field) const;
  void sizes(const char* key, std::vector<std::int64_t>& field) const;
  void fraction(const char* key, double& field) const;
  void positive(const char* key, double& field) const;
  void flag(const char* key, bool& field) const;
  void text(const char* key, std::string& field) const;
  void activation(const char* key, Activation& field) const;
  /// Old configs write -1 for none.
  void token(const char* key, std::int64_t vocab_size, std::optional<std::int64_t>& field) const;
  /// A row of a table, which counts from the end if it is negative.
  void row(const char* key, std::int64_t rows, std::optional<std::int64_t>& field) const;
  /// One or a list.
  void tokens(const char* key, std::vector<std::int64_t>& field) const;

  /// For what is not implemented: the key must be absent, or have the value with no effect.
  void require(const char* key, const nlohmann::json& neutral) const;
  void require_multiple(const char* key, std::int64_t value, const char* divisor_key,
                        std::int64_t divisor) const;

  /// Whether the key is there, and null.
  bool is_null(const char* key) const;
  const nlohmann::json* find(const char* key) const;
  [[noreturn]] void refuse(const char* key, std::string_view expected) const;

 private:
  const nlohmann::json& config_;
  std::string path_;
};

}  // namespace muster::models
