#include "runtime/models/quantize.h"

#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "core/model/linear_layers.h"
#include "core/model/named_tensors.h"
#include "core/quant/quantized.h"
#include "runtime/models/torchscript.h"
#include "runtime/optim/owners.h"

namespace muster {

std::vector<detail::QuantizableWeight> detail::quantizable_weights(const torch::nn::Module& model,
                                                                   const QuantizeOptions& options) {
  std::vector<QuantizableWeight> found;
  std::set<std::string> unused(options.keep.begin(), options.keep.end());
  const auto add = [&](const std::string& path, const std::string& name, const at::Tensor& weight,
                       bool is_transposed) {
    std::erase_if(unused, [&](const auto& pattern) { return matches_pattern(pattern, path); });
    if (matches_any(options.keep, path)) return;
    const std::int64_t output_dim = is_transposed ? 1 : 0;
    found.push_back(
        {name,
         weight,
         {options.type, weight.size(output_dim), weight.size(1 - output_dim), is_transposed}});
  };
  for (const auto& [path, layer] : core::linear_layers(model)) {
    if (layer.is_head || layer.is_tied) {
      std::erase_if(unused,
                    [&, &own = path](const auto& one) { return matches_pattern(one, own); });
    } else {
      add(path, path + ".weight", layer.weight, layer.is_transposed);
    }
  }
  // Those of `MultiheadAttention`.
  for (const auto& item : model.named_parameters()) {
    if (!item.key().ends_with("_proj_weight") || item.value().dim() != 2) continue;
    add(item.key().substr(0, item.key().rfind('.')), item.key(), item.value(), false);
  }
  if (!unused.empty()) {
    fail("'{}' in `keep` matches the whole path of no linear layer; write it as in '*.q_proj'",
         *unused.begin());
  }

  // Nothing else may have a part of its memory, and it must come out smaller.
  std::map<const void*, std::set<const void*>> on_storage;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.has_storage()) continue;
      on_storage[tensor.storage().unsafeGetStorageImpl()].insert(tensor.unsafeGetTensorImpl());
    }
  }
  std::erase_if(found, [&](const QuantizableWeight& one) {
    const at::Tensor& weight = one.weight;
    const std::size_t sharers =
        std::exchange(on_storage[weight.storage().unsafeGetStorageImpl()], {}).size();
    return sharers != 1 || !weight.is_floating_point() || weight.is_meta() ||
           !weight.is_contiguous() || !core::fills_its_storage(weight) ||
           std::cmp_greater_equal(one.packing.bytes(), weight.nbytes());
  });
  return found;
}

std::vector<std::string> quantize(ModuleRef model, const QuantizeOptions& options) {
  const std::shared_ptr<torch::nn::Module> mirror =
      model.script() != nullptr ? detail::mirror_of(*model.script()) : nullptr;
  const auto weights = detail::quantizable_weights(mirror ? *mirror : model.get(), options);
  if (weights.empty()) {
    fail(
        "the model has no linear layer that quantising would make smaller: a module with a matrix "
        "called `weight`, other than an embedding or a head; leave the model as it is");
  }
  for (const auto& [name, weight, packing] : weights) {
    if (core::Quantized::of(weight)) fail("'{}' is quantised already", name);
    if (!detail::is_placed(weight)) continue;
    fail("the model is prepared or dispatched already; quantise it before that");
  }
  if (mirror) detail::keep_kernels_unfused(*model.script());
  std::vector<std::string> names;
  names.reserve(weights.size());
  for (const auto& [name, weight, packing] : weights) {
    core::Quantized::convert(weight, packing, name);
    names.push_back(name);
  }
  return names;
}

}  // namespace muster
