#pragma once

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

// LibTorch's archives, which hold what an optimizer's own `save` writes.
namespace muster::state {

/// As bytes.
at::Tensor archive_of(const torch::optim::Optimizer& optimizer);

/// Its tensors go to where the optimizer's parameters are.
torch::serialize::InputArchive open_archive(const at::Tensor& bytes,
                                            const torch::optim::Optimizer& optimizer);

/// The same for an optimizer that has whole parameters, from the archives of the ranks on which it
/// had flat shards. Throws if their tensors do not make up those of the parameters.
torch::serialize::InputArchive join_archives(const std::vector<at::Tensor>& bytes,
                                             const torch::optim::Optimizer& optimizer);

}  // namespace muster::state
