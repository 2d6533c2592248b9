#pragma once

#include "core/layout/sliced_tensor.h"

// Embeddings and heads whose rows are divided among the ranks. Their results are whole, and so
// would their gradients be, since no rule sees an operator that has no sliced argument. So these
// few operators are also seen above autograd, where their backward passes can be told of the
// slices.
namespace muster::tp {

void install_vocabulary_kernels();

/// Some ids, as indices of this rank's rows.
struct OwnIds {
  OwnIds(const at::Tensor& all, core::Range rows);

  /// 0 for those of other ranks.
  at::Tensor ids;
  at::Tensor is_foreign;
};

}  // namespace muster::tp
