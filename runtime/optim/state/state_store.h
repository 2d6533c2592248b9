#pragma once

#include <functional>

#include "base/settings.h"
#include "core/range.h"
#include "runtime/optim/state/state_file.h"

namespace muster::detail {

/// Keeps the state of an accelerator's optimizers as the settings say: in bf16, on disk, or both. A
/// step gets it a piece at a time, in the type and on the device of its weights.
class StateStore {
 public:
  /// What is rounded depends on these alone. So replicas stay alike, and so does a resumed run.
  struct Draws {
    std::uint64_t step = 0;
    /// The parameter's place in its optimizer.
    std::uint64_t parameter = 0;
    /// Where the stepped tensor starts in the parameter.
    std::int64_t first = 0;
  };
  /// It changes or replaces the flat pieces, and may define those that are undefined.
  using Update = std::function<void(core::Range range, std::vector<at::Tensor>& pieces)>;

  explicit StateStore(const Settings& settings);

  /// Whether the state is left as LibTorch keeps it.
  bool is_plain() const { return !is_bf16_ && folder_.empty(); }
  bool is_on_disk() const { return !folder_.empty(); }

  /// What one tensor of state for `stepped` takes on disk.
  std::size_t disk_bytes_for(const at::Tensor& stepped) const;
  /// See `StateFile::reserve`.
  void reserve(std::size_t bytes) { file().reserve(bytes); }
  /// One tensor of state for `stepped`, with no values yet.
  at::Tensor blank_for(const at::Tensor& stepped);

  /// Calls `update` for each piece of `stepped`, and at least once. `fields` are its state.
  void update(const at::Tensor& stepped, const std::vector<at::Tensor*>& fields, const Draws& draws,
              const Update& update);

 private:
  at::ScalarType type_for(const at::Tensor& stepped) const;
  StateFile& file();
  bool is_as_kept(const at::Tensor& field, const at::Tensor& stepped) const;
  /// `values` are of the field's type.
  void store(at::Tensor& field, core::Range range, const at::Tensor& values);

  bool is_bf16_;
  std::string folder_;
  std::shared_ptr<StateFile> file_;
  /// Once it has, state that is in memory stays there.
  bool has_disk_failed_ = false;
};

/// See `core::loops::round_stochastically`, whose bits it gives on any device. `values` is flat.
at::Tensor round_to_bf16(const at::Tensor& values, std::int64_t first, std::uint32_t seed);

}  // namespace muster::detail
