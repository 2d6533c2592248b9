#include "core/tensor/tie_weights.h"

#include <muster/tie_weights.h>
#include <torch/nn/modules.h>

#include "base/fail.h"
#include "core/text.h"

namespace muster {
namespace {

/// LibTorch lets only subclasses replace a registered parameter.
struct Registry : torch::nn::Module {
  static auto& of(torch::nn::Module& module) { return module.*(&Registry::parameters_); }
};

// Its buffers are private, but an explicit instantiation may name them.
torch::OrderedDict<std::string, at::Tensor>& registered_buffers(torch::nn::Module& module);
template <auto Buffers>
struct ExposeBuffers {
  friend torch::OrderedDict<std::string, at::Tensor>& registered_buffers(
      torch::nn::Module& module) {
    return module.*Buffers;
  }
};
template struct ExposeBuffers<&torch::nn::Module::buffers_>;

/// Each under the name with which its module registers it.
using StockMembers = std::vector<std::pair<const char*, at::Tensor>>;

/// Calls `visit` with the module as each of these types that it is.
template <typename... Types, typename Visit>
void visit_as(const torch::nn::Module& module, const Visit& visit) {
  const auto visit_one = [&](const auto* typed) {
    if (typed != nullptr) visit(*typed);
  };
  (visit_one(dynamic_cast<const Types*>(&module)), ...);
}

StockMembers stock_members(const torch::nn::Module& module) {
  namespace nn = torch::nn;
  StockMembers members;
  visit_as<nn::EmbeddingImpl, nn::EmbeddingBagImpl, nn::PReLUImpl>(
      module, [&](const auto& layer) { members = {{"weight", layer.weight}}; });
  visit_as<nn::LinearImpl, nn::BilinearImpl, nn::Conv1dImpl, nn::Conv2dImpl, nn::Conv3dImpl,
           nn::ConvTranspose1dImpl, nn::ConvTranspose2dImpl, nn::ConvTranspose3dImpl,
           nn::LayerNormImpl, nn::GroupNormImpl>(module, [&](const auto& layer) {
    members = {{"weight", layer.weight}, {"bias", layer.bias}};
  });
  visit_as<nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl, nn::InstanceNorm1dImpl,
           nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl>(module, [&](const auto& layer) {
    members = {{"weight", layer.weight},
               {"bias", layer.bias},
               {"running_mean", layer.running_mean},
               {"running_var", layer.running_var},
               {"num_batches_tracked", layer.num_batches_tracked}};
  });
  visit_as<nn::RNNCellImpl, nn::LSTMCellImpl, nn::GRUCellImpl>(module, [&](const auto& layer) {
    members = {{"weight_ih", layer.weight_ih},
               {"weight_hh", layer.weight_hh},
               {"bias_ih", layer.bias_ih},
               {"bias_hh", layer.bias_hh}};
  });
  visit_as<nn::MultiheadAttentionImpl>(module, [&](const auto& layer) {
    members = {{"in_proj_weight", layer.in_proj_weight},
               {"in_proj_bias", layer.in_proj_bias},
               {"bias_k", layer.bias_k},
               {"bias_v", layer.bias_v},
               {"q_proj_weight", layer.q_proj_weight},
               {"k_proj_weight", layer.k_proj_weight},
               {"v_proj_weight", layer.v_proj_weight}};
  });
  return members;
}

void adopt_members(torch::nn::Module& module, std::vector<core::AssignedTie>& ties) {
  for (const auto& [name, member] : stock_members(module)) {
    // One that is computed from parameters, as for a weight norm, is no parameter itself.
    if (!member.defined() || !member.is_leaf()) continue;
    if (at::Tensor* buffer = registered_buffers(module).find(name)) *buffer = member;
    at::Tensor* registered = Registry::of(module).find(name);
    if (registered == nullptr || registered->is_same(member)) continue;
    // A subclass may keep the registered tensor, and compute the member from it in each pass.
    if (member.is_view() && member._base().is_same(*registered)) continue;
    const at::Tensor orphan = std::exchange(*registered, member);
    if (orphan.defined()) ties.push_back({orphan, member});
  }
  for (const auto& child : module.children()) adopt_members(*child, ties);
}

}  // namespace

std::vector<core::AssignedTie> core::adopt_assigned_ties(const torch::nn::Module& model) {
  std::vector<AssignedTie> ties;
  // Modules are given as constant so that temporary holders will do.
  adopt_members(const_cast<torch::nn::Module&>(model), ties);
  return ties;
}

void tie_weights(torch::nn::Module& owner, at::Tensor& parameter, const at::Tensor& source) {
  for (auto& registered : Registry::of(owner)) {
    if (!parameter.defined() || !registered.value().is_same(parameter)) continue;
    if (parameter.sizes() != source.sizes()) {
      fail("cannot tie '{}' of {}, which has shape {}, to a tensor of shape {}", registered.key(),
           owner.name(), core::shape_text(parameter.sizes()), core::shape_text(source.sizes()));
    }
    registered.value() = source;
    parameter = source;
    return;
  }
  fail(
      "tie_weights was given a tensor that {} has not registered itself; pass the module that owns "
      "it, and do not assign to it first",
      owner.name());
}

}  // namespace muster
