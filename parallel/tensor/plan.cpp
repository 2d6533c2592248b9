#include "parallel/tensor/plan.h"

#include <fmt/ranges.h>

#include <array>
#include <map>
#include <numeric>

#include "base/fail.h"
#include "base/text.h"
#include "core/text.h"

namespace muster::tp {
namespace {

const char* style_name(TensorStyle style) {
  constexpr std::array kNames = {"replicated", "column-wise", "row-wise", "vocabulary-parallel"};
  return kNames.at(static_cast<std::size_t>(style));
}

bool has_path(const core::ModuleTree& module, const ModuleStyle& style) {
  return module.path == style.modules || matches_pattern(style.modules, module.path);
}

void require_modules(const std::vector<const core::ModuleTree*>& modules,
                     const ModuleStyle& style) {
  std::vector<std::string> layers;
  for (const core::ModuleTree* module : modules) {
    const bool is_layer = Layer::of(*module).has_value();
    if (has_path(*module, style) && (is_layer || style.style == TensorStyle::kReplicated)) return;
    if (is_layer && layers.size() < 10) layers.push_back(module->path);
  }
  fail(
      "the plan makes '{}' {}, but no module with a matrix for its weight has such a path; the "
      "model's first ones are: {}",
      style.modules, style_name(style.style), fmt::join(layers, ", "));
}

/// `first_with_extra` is the first rank to get one of the blocks that are left over.
core::Partition owners_for(const Layer& layer, std::int64_t size, const ModuleStyle& style,
                           int ranks, int first_with_extra) {
  const std::vector<std::int64_t> segments =
      style.segments.empty() ? std::vector<std::int64_t>{1} : style.segments;
  const std::int64_t total = std::accumulate(segments.begin(), segments.end(), std::int64_t{0});
  const auto refuse = [&] {
    fail(
        "the plan cuts the {} features of '{}' into the segments {} of {} blocks each, which do "
        "not divide them; correct its segments or its blocks",
        size, layer.module->path, segments, style.blocks);
  };
  if (std::ranges::min(segments) < 1 || style.blocks < 0 || size % total != 0) refuse();
  core::Partition owners;
  for (const std::int64_t share : segments) {
    const std::int64_t length = size / total * share;
    const std::int64_t blocks = style.blocks > 0 ? style.blocks : length;
    if (length % blocks != 0) refuse();
    owners.append(core::Partition::even(blocks, ranks, first_with_extra).scaled(length / blocks));
  }
  return owners;
}

/// The module whose layers feed each other, and so must be cut alike.
std::string block_of(const Layer& layer) {
  const std::string& path = layer.module->path;
  if (layer.is_stock_attention) return path;
  const std::size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

/// Slicing gives a parameter memory of its own, which would part it from others on the same.
bool shares_memory(const core::ModelTensor& entry, const core::NamedTensors& named_tensors) {
  const auto is_neighbour = [&](const core::ModelTensor& other) {
    return other.tensor.storage().unsafeGetStorageImpl() ==
           entry.tensor.storage().unsafeGetStorageImpl();
  };
  return !entry.twins.empty() || std::ranges::count_if(named_tensors.tensors, is_neighbour) > 1;
}

}  // namespace

std::optional<Layer> Layer::of(const core::ModuleTree& module) {
  const auto own = [&](const std::string& name) {
    const std::string path = module.path.empty() ? name : module.path + "." + name;
    const auto found = std::ranges::find(module.parameters, path, &core::ModuleTree::Member::path);
    return found != module.parameters.end() ? found->tensor : at::Tensor();
  };
  const bool is_attention = module.class_name == "MultiheadAttention";
  Layer layer{.module = &module,
              .weight = own(is_attention ? "in_proj_weight" : "weight"),
              .bias = own(is_attention ? "in_proj_bias" : "bias"),
              .is_stock_attention = is_attention};
  const at::Tensor& weight = layer.weight;
  if (!weight.defined() || weight.dim() != 2 || weight.numel() == 0) return std::nullopt;
  // GPT-2's layers have their weights transposed.
  if (module.class_name == "Conv1D" ||
      (layer.bias.defined() && layer.bias.numel() != weight.size(0))) {
    layer.output_dim = 1;
  }
  if (layer.bias.defined() && layer.bias.sizes() != at::IntArrayRef({layer.outputs()})) {
    layer.bias.reset();
  }
  return layer;
}

std::vector<SlicedParameter> slice_parameters(const torch::nn::Module& model,
                                              const core::NamedTensors& named_tensors,
                                              const std::vector<ModuleStyle>& styles, int ranks) {
  const core::ModuleTree tree(model);
  const std::vector<const core::ModuleTree*> modules = tree.modules();
  for (const ModuleStyle& style : styles) require_modules(modules, style);

  std::map<const void*, SlicedParameter> chosen;
  // Blocks take turns in which ranks get more, so that all end up with about as much.
  std::map<std::string, int> first_with_extra;
  std::int64_t extras = 0;
  for (const core::ModuleTree* module : modules) {
    const auto style = std::ranges::find_if(
        styles, [&](const ModuleStyle& one) { return has_path(*module, one); });
    const auto layer = Layer::of(*module);
    if (!layer || style == styles.end() || style->style == TensorStyle::kReplicated) continue;
    const bool is_vocabulary = style->style == TensorStyle::kVocabulary;
    const bool cuts_outputs = style->style != TensorStyle::kRowwise;
    const std::int64_t dim = cuts_outputs ? layer->output_dim : 1 - layer->output_dim;
    const std::int64_t size = layer->weight.size(dim);
    const auto [turn, is_new] =
        first_with_extra.try_emplace(block_of(*layer), static_cast<int>(extras % ranks));
    if (is_new) extras += style->blocks > 0 ? style->blocks : size;
    const core::Partition owners = owners_for(*layer, size, *style, ranks, turn->second);
    chosen.try_emplace(layer->weight.unsafeGetTensorImpl(),
                       SlicedParameter{{}, dim, owners, is_vocabulary});
    if (cuts_outputs && layer->bias.defined()) {
      chosen.try_emplace(layer->bias.unsafeGetTensorImpl(), SlicedParameter{{}, 0, owners});
    }
  }

  std::vector<SlicedParameter> sliced;
  for (const core::ModelTensor& entry : named_tensors.tensors) {
    const auto found = chosen.find(entry.tensor.unsafeGetTensorImpl());
    if (found == chosen.end() || found->second.owners.size() < 2 ||
        shares_memory(entry, named_tensors)) {
      continue;
    }
    sliced.emplace_back(std::move(found->second)).source = entry;
  }
  return sliced;
}

std::vector<std::string> describe_styles(const std::vector<ModuleStyle>& styles) {
  std::vector<std::string> lines;
  for (const ModuleStyle& style : styles) {
    std::vector<std::string> names = split(style.modules, '.');
    for (std::string& name : names) {
      if (name.find_first_not_of("0123456789") == std::string::npos) name = "*";
    }
    std::string line = fmt::format("{}: {}", fmt::join(names, "."), style_name(style.style));
    if (!style.segments.empty()) line += fmt::format(", segments {}", style.segments);
    if (style.blocks > 0) line += fmt::format(", {} blocks", style.blocks);
    if (std::ranges::find(lines, line) == lines.end()) lines.push_back(std::move(line));
  }
  return lines;
}

}  // namespace muster::tp
