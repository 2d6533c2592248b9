#pragma once

#include <string>

#include "core/comm/process_group.h"
#include "core/layout/layout.h"

namespace muster::core {

/// This rank's part of a tensor. What it does for `local`, it also does for any tensor that is laid
/// out alike, such as a gradient or an optimizer's state.
struct Shard {
  Layout layout;
  /// Flat, or else the tensor itself. Optimizers step it in place of the tensor.
  at::Tensor local;
  /// The ranks that hold one copy, in the order of their parts.
  ProcessGroup* holders = nullptr;

  int part() const {
    return layout.replica_of(holders->members().ranks[holders->rank()]) < 0 ? Layout::kNoPart
                                                                            : holders->rank();
  }
  Range span() const { return layout.span_of(part()); }

  /// Collective among the holders. The whole tensor, flat, of which `values` is this rank's part.
  at::Tensor unshard(const std::string& tag, const at::Tensor& values) const;
  /// This rank's part of a whole tensor, in memory of its own.
  at::Tensor part_of(const at::Tensor& whole) const;

  /// One in which the same ranks have a flat run each, as files hold them.
  Layout flat_layout() const;
  /// Collective among the holders. This rank's part of the same values under `flat_layout`.
  at::Tensor to_flat_layout(const std::string& tag, const at::Tensor& values) const;
};

}  // namespace muster::core
