#pragma once

#include <muster/lora.h>

#include <memory>
#include <optional>

// Note [Adapters follow the weight]
// A C++ module has no hook round its `forward`, so the weight of an adapted layer carries a
// dispatch key. A product with it adds the adapter's two thin products to its result. Its transpose
// and its casts are adapted too, and an einsum gets the weight with the adapter merged in. Any
// other operator sees the plain weight: that is how it is loaded, sharded and saved, and how a tied
// embedding stays as it is.
namespace muster::core {

struct Adapter {
  /// [rank, inputs] and [outputs, rank].
  at::Tensor down;
  at::Tensor up;
  double alpha = 0;
  /// Whether the weight is [inputs, outputs].
  bool is_transposed = false;
  /// Its mode switches the dropout.
  std::weak_ptr<torch::nn::Module> layer;
  /// For the dropout, and for what PEFT's config says of the whole model.
  std::shared_ptr<const LoraOptions> options;

  double scale() const { return alpha / static_cast<double>(down.size(0)); }
  /// What it adds to the weight.
  at::Tensor difference() const;
};

/// It lasts as long as the weight and the adapter's parameters do, and keeps none of them alive.
void attach_adapter(const at::Tensor& weight, Adapter adapter);
std::optional<Adapter> adapter_of(const at::Tensor& weight);
/// Whether it is the A or the B of an adapter.
bool is_adapter_parameter(const at::Tensor& tensor);

/// The weight with its adapter merged in, for autograd too. One with none is returned as it is.
at::Tensor with_adapter(const at::Tensor& weight);

}  // namespace muster::core
