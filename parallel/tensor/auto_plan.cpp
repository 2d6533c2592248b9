// Finds a plan for a model that comes with none. A wrong guess costs time, and never the result.

#include <torch/nn/modules/activation.h>

#include <set>

#include <map>
#include "parallel/tensor/plan.h"

namespace muster::tp {
namespace {

using Names = std::initializer_list<std::string_view>;

bool is_called(const Layer& layer, Names names) {
  const std::string_view path = layer.module->path;
  return std::ranges::find(names, path.substr(path.rfind('.') + 1)) != names.end();
}

/// A module does not tell how wide its heads are. Published ones are nearly all 64 or 128 wide.
std::int64_t key_blocks(std::int64_t key_features, int ranks, std::int64_t head_width) {
  if (head_width > 0 && key_features % head_width == 0) return key_features / head_width;
  if (key_features % (std::int64_t{64} * ranks) == 0) return ranks;
  for (const std::int64_t width : {128, 64}) {
    if (key_features % width == 0 && key_features > width) return key_features / width;
  }
  for (std::int64_t blocks = ranks; blocks >= 2; --blocks) {
    if (key_features % blocks == 0) return blocks;
  }
  std::int64_t blocks = ranks;
  while (blocks < key_features && key_features % blocks != 0) ++blocks;
  return blocks < key_features ? blocks : 1;
}

class StyleFinder {
 public:
  StyleFinder(const torch::nn::Module& model, int ranks, std::int64_t head_width)
      : ranks_(ranks), head_width_(head_width) {
    for (const auto& item : model.named_modules("", /*include_self=*/false)) {
      if (const auto* attention = item.value()->as<torch::nn::MultiheadAttention>()) {
        stock_heads_[item.key()] = attention->options.num_heads();
      }
    }
    const core::ModuleTree tree(model);
    add_vocabulary(tree, model);
    for (const core::ModuleTree* module : tree.modules()) {
      std::vector<Layer> layers;
      for (const core::ModuleTree& child : module->children) {
        const auto layer = Layer::of(child);
        if (layer && !layer->is_stock_attention && !child.class_name.starts_with("Embedding")) {
          layers.push_back(*layer);
        }
      }
      add_attention(*module, layers);
      std::erase_if(layers, [&](const Layer& layer) { return taken_.contains(layer.module); });
      add_feed_forward(layers);
    }
  }

  std::vector<ModuleStyle> styles() && { return std::move(styles_); }

 private:
  void add(const Layer& layer, TensorStyle style, std::int64_t blocks = 0,
           std::vector<std::int64_t> segments = {}) {
    if (taken_.insert(layer.module).second) {
      styles_.push_back({layer.module->path, style, std::move(segments), blocks});
    }
  }

  void add_vocabulary(const core::ModuleTree& tree, const torch::nn::Module& model) {
    std::int64_t total = 0;
    for (const at::Tensor& parameter : model.parameters()) total += parameter.numel();
    std::set<std::int64_t> sizes;
    for (const core::ModuleTree* module : tree.modules()) {
      const auto layer = Layer::of(*module);
      // A small table, as of positions, is not worth its all-reduce.
      if (!layer || module->class_name != "Embedding" || layer->weight.size(0) < ranks_ ||
          layer->weight.numel() < total / 100) {
        continue;
      }
      add(*layer, TensorStyle::kVocabulary);
      sizes.insert(layer->weight.size(0));
    }
    for (const core::ModuleTree* module : tree.modules()) {
      const auto layer = Layer::of(*module);
      if (layer && layer->output_dim == 0 && sizes.contains(layer->outputs()) &&
          is_called(*layer, {"lm_head", "head", "output", "embed_out", "decoder"})) {
        add(*layer, TensorStyle::kVocabulary);
      }
    }
  }

  void add_attention(const core::ModuleTree& module, const std::vector<Layer>& layers) {
    const auto find = [&](Names names) {
      const auto found =
          std::ranges::find_if(layers, [&](const Layer& layer) { return is_called(layer, names); });
      return found != layers.end() ? &*found : nullptr;
    };
    const Layer* out = find({"o_proj", "o", "wo", "out_proj", "c_proj", "proj", "dense", "to_out"});
    if (out == nullptr) return;
    const std::int64_t inner = out->inputs();
    const auto stock = Layer::of(module);
    const bool is_stock = stock && stock_heads_.contains(module.path);
    const Layer* fused =
        is_stock ? &*stock : find({"c_attn", "qkv", "qkv_proj", "Wqkv", "in_proj"});
    const Layer* query = find({"q_proj", "q", "wq", "query", "to_q"});
    const Layer* key = find({"k_proj", "k", "wk", "key", "to_k"});
    const Layer* value = find({"v_proj", "v", "wv", "value", "to_v"});
    const bool are_apart = query != nullptr && key != nullptr && value != nullptr &&
                           query->outputs() == inner && key->outputs() == value->outputs();
    if (!are_apart && fused == nullptr) return;
    const std::int64_t keys = are_apart ? key->outputs() : (fused->outputs() - inner) / 2;
    if (keys <= 0 || inner % keys != 0 || (!are_apart && inner + (2 * keys) != fused->outputs())) {
      return;
    }
    const std::int64_t blocks =
        is_stock ? stock_heads_.at(module.path) : key_blocks(keys, ranks_, head_width_);
    if (blocks < 2) return;
    if (are_apart) {
      for (const Layer* layer : {query, key, value}) add(*layer, TensorStyle::kColumnwise, blocks);
    } else {
      add(*fused, TensorStyle::kColumnwise, blocks, {inner / keys, 1, 1});
    }
    add(*out, TensorStyle::kRowwise, blocks);
  }

  /// One or two layers widen their input, and another narrows it again.
  void add_feed_forward(const std::vector<Layer>& layers) {
    constexpr std::int64_t kMaxWidening = 16;
    for (auto up = layers.begin(); up != layers.end(); ++up) {
      const std::int64_t width = up->inputs();
      const auto narrows = [&](const Layer& layer) {
        const std::int64_t inner = layer.inputs();
        return layer.outputs() == width && inner > width && inner <= kMaxWidening * width &&
               (up->outputs() == inner || up->outputs() == 2 * inner) &&
               !taken_.contains(layer.module);
      };
      const auto end = up + std::min<std::ptrdiff_t>(3, layers.end() - up);
      const auto down = std::find_if(up + 1, end, narrows);
      if (taken_.contains(up->module) || down == end) continue;
      const bool is_fused = up->outputs() != down->inputs();
      add(*up, TensorStyle::kColumnwise, 0,
          is_fused ? std::vector<std::int64_t>{1, 1} : std::vector<std::int64_t>());
      // A gate may be registered before or after the narrowing layer.
      for (auto gate = up + 1; !is_fused && gate != end; ++gate) {
        const bool is_next_block = gate > down && gate + 1 != layers.end();
        if (gate->weight.sizes() == up->weight.sizes() && gate != down && !is_next_block) {
          add(*gate, TensorStyle::kColumnwise);
        }
      }
      add(*down, TensorStyle::kRowwise);
    }
  }

  int ranks_;
  std::int64_t head_width_;
  /// By path.
  std::map<std::string, std::int64_t> stock_heads_;
  std::set<const core::ModuleTree*> taken_;
  std::vector<ModuleStyle> styles_;
};

}  // namespace

std::vector<ModuleStyle> find_styles(const torch::nn::Module& model, int ranks,
                                     std::int64_t head_width) {
  return StyleFinder(model, ranks, head_width).styles();
}

}  // namespace muster::tp
