#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

// Fill these structs by field name. Releases may add fields.
namespace muster {

/// How tensor parallelism divides a module's `weight` and `bias`. Any choice gives the right
/// result; a poor one only communicates more.
enum class TensorStyle : std::uint8_t {
  kReplicated,
  /// Each rank computes some of a linear layer's outputs.
  kColumnwise,
  /// Each rank takes some of its inputs, and the results are all-reduced.
  kRowwise,
  /// Each rank has some rows of an embedding or of a head, whose result is whole.
  kVocabulary,
};

/// The style of some modules.
struct ModuleStyle {
  /// A shell pattern for their whole paths, as in `layers.*.mlp.up_proj`.
  std::string modules;
  /// How they are divided.
  TensorStyle style = TensorStyle::kReplicated;
  /// For a layer that is several in one: their relative sizes, as `{1, 1, 1}` for a fused query,
  /// key and value. Each is divided by itself.
  std::vector<std::int64_t> segments{};
  /// Each segment is this many equal blocks, which stay whole. For the four layers of an attention,
  /// give its number of key heads. 0: it may be cut anywhere.
  std::int64_t blocks = 0;

  /// Field by field.
  bool operator==(const ModuleStyle&) const = default;
};

/// How one model is spread over the ranks. What is left empty follows the launcher's settings.
struct ParallelPlan {
  /// For `dp_shard_size`: all data-parallel ranks.
  static constexpr int kAllRanks = 0;

  /// How many data-parallel ranks divide one copy of the model among them. 1 is DDP, `kAllRanks` is
  /// FSDP, and a number in between is hybrid sharding.
  std::optional<int> dp_shard_size{};
  /// Under FSDP: whether ranks may use different units, as in a mixture of experts. They then agree
  /// on each all-gather, and prefetch nothing. Empty: if all parameters of a unit have "expert"
  /// in their names.
  std::optional<bool> may_skip_units{};
  /// Under `--tp-size`: the first that matches a module counts, and other modules are replicated.
  /// Empty: Muster looks for transformer blocks, and prints what it has chosen.
  std::optional<std::vector<ModuleStyle>> tensor_styles{};
  /// The width of an attention head, for Muster's own choice. 0: it is guessed.
  std::int64_t head_width = 0;

  /// Plans can be compared, and printed with a line for each field and style.
  bool operator==(const ParallelPlan&) const = default;
  friend std::ostream& operator<<(std::ostream& stream, const ParallelPlan& plan);
};

}  // namespace muster
