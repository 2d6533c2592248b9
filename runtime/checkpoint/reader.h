#pragma once

#include <set>

#include "core/comm/process_group.h"
#include "core/layout/shard.h"
#include "runtime/checkpoint/manifest.h"

namespace muster::state {

/// What the ranks need of one saved tensor.
struct Want {
  const SavedTensor* saved = nullptr;
  std::function<core::Range(int rank)> range_on;
  /// Flat and contiguous, for this rank's range. It may be of another type.
  at::Tensor target;
  /// If it is given, `target` has only this rank's part of that range.
  const core::Shard* shard = nullptr;
};

/// One checkpoint, whose files may lie on the disks of several machines. A rank reads what it can
/// see by itself, and is sent the rest. All calls are collective, with the same wants on all ranks.
class Reader {
 public:
  /// `folder` is empty on a rank that sees none of it.
  Reader(core::ProcessGroup& process_group, Manifest manifest, std::filesystem::path folder);

  const Manifest& manifest() const { return manifest_; }
  /// Checks all bytes that `read` would read. Throws `Damaged` on all ranks.
  void verify(const std::vector<Want>& wants);
  void read(const std::vector<Want>& wants);

 private:
  /// The rank that sends the piece to those who want it and cannot see it. Empty if there are none.
  std::optional<int> sender_of(const Want& want, const Piece& piece) const;
  bool sees(int rank, const Piece& piece) const { return seen_by_.at(piece.file).contains(rank); }
  void read_from(const SavedTensor& saved, const Piece& piece, std::int64_t first,
                 const at::Tensor& out) const;
  void verify_blocks(const std::string& name, const std::set<std::uint64_t>& blocks) const;

  core::ProcessGroup& process_group_;
  Manifest manifest_;
  std::filesystem::path folder_;
  std::map<std::string, std::set<int>> seen_by_;
};

}  // namespace muster::state
