#include <muster/tie_weights.h>

#include "core/text.h"
#include "settings/fail.h"

namespace muster {
namespace {

/// LibTorch lets only subclasses replace a registered parameter.
struct Registry : torch::nn::Module {
  static auto& of(torch::nn::Module& module) { return module.*(&Registry::parameters_); }
};

}  // namespace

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
