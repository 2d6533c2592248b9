#include "core/model/named_tensors.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "base/fail.h"
#include "core/quant/quantized.h"
#include "core/text.h"

// Note [Assigned ties]
// After `weight = other.weight` in a module of the user's type, the registered tensor is an orphan,
// and the member cannot be seen. But holders can be counted: the orphan has lost one, and another
// parameter of its shape has gained one. One that is only used through `named_parameters()` has
// lost as much, but no other has gained. Optimizers and lists hold all parameters alike.
namespace muster::core {
namespace {

[[noreturn]] void refuse_kind(const std::string& name, const at::Tensor& tensor) {
  fail(
      "'{}' is a {}, but Muster works on dense tensors. For a model without memory, use "
      "muster::init_empty_weights",
      name, tensor.toString());
}

/// See Note [Assigned ties]. `of_own_types` has the parameters of modules of the user's types.
void suspect_ties(std::vector<ModelTensor>& tensors, const std::set<const void*>& of_own_types) {
  std::vector<ModelTensor*> counted;
  std::size_t fewest = std::numeric_limits<std::size_t>::max();
  for (ModelTensor& entry : tensors) {
    // A graph holds only those that it uses.
    if (!entry.is_parameter || entry.names.size() > 1 || entry.quantized.defined() ||
        torch::autograd::impl::try_get_grad_accumulator(entry.tensor)) {
      continue;
    }
    counted.push_back(&entry);
    fewest = std::min<std::size_t>(fewest, entry.tensor.use_count());
  }
  std::vector<ModelTensor*> sources = counted;
  std::erase_if(sources,
                [&](const ModelTensor* entry) { return entry->tensor.use_count() < fewest + 2; });
  for (ModelTensor* entry : counted) {
    const at::Tensor& tensor = entry->tensor;
    if (tensor.use_count() > fewest || !of_own_types.contains(tensor.unsafeGetTensorImpl())) {
      continue;
    }
    for (const ModelTensor* source : sources) {
      if (source->tensor.sizes() == tensor.sizes() &&
          source->tensor.requires_grad() == tensor.requires_grad()) {
        entry->suspected_ties.push_back(source->index);
      }
    }
  }
}

}  // namespace

NamedTensors::NamedTensors(ModuleRef model) : NamedTensors(ModuleTree(model)) {
  for (const ModelTensor& entry : tensors) {
    if (entry.tensor.is_meta()) refuse_kind(entry.name(), entry.tensor);
  }
}

NamedTensors::NamedTensors(const ModuleTree& tree) {
  using Sizes = std::vector<std::int64_t>;
  using ViewKey = std::tuple<const void*, std::int64_t, Sizes, Sizes, at::ScalarType>;
  std::map<ViewKey, std::size_t> index_of;
  const auto add = [&](const std::string& name, const at::Tensor& shown, bool is_parameter) {
    const at::Tensor tensor = Quantized::stored_form(shown);
    if (tensor.layout() != at::kStrided || tensor.is_quantized()) refuse_kind(name, tensor);
    const ViewKey layout{tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
                         tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type()};
    const auto [entry, is_new] = index_of.emplace(layout, tensors.size());
    if (is_new) {
      tensors.push_back({.index = entry->second, .tensor = tensor, .is_parameter = is_parameter});
      tensors.back().first_shape = tensor.sizes().vec();
      if (!tensor.is_same(shown)) tensors.back().quantized = shown;
    }
    ModelTensor& found = tensors[entry->second];
    found.names.push_back(name);
    if (!found.tensor.is_same(tensor)) found.twins.push_back(tensor);
  };

  std::set<const void*> seen;
  std::set<const void*> of_own_types;
  const std::vector<const ModuleTree*> modules = tree.modules();
  for (const ModuleTree* module : modules) {
    for (const auto& [path, tensor] : module->parameters) {
      add(path, tensor, true);
      if (seen.insert(tensor.unsafeGetTensorImpl()).second) {
        parameters.push_back(Quantized::stored_form(tensor));
      }
      if (module->has_unseen_members) of_own_types.insert(tensor.unsafeGetTensorImpl());
    }
  }
  for (const ModuleTree* module : modules) {
    for (const auto& [path, tensor] : module->buffers) add(path, tensor, false);
  }
  suspect_ties(tensors, of_own_types);
}

std::vector<std::string> NamedTensors::describe() const {
  std::vector<std::string> lines;
  lines.reserve(tensors.size());
  for (const ModelTensor& entry : tensors) {
    lines.push_back(
        fmt::format("{} {} {}{}", entry.name(), dtype_text(entry.tensor.scalar_type()),
                    shape_text(entry.tensor.sizes()),
                    entry.is_parameter && !entry.tensor.requires_grad() ? " frozen" : ""));
    if (entry.quantized.defined()) {
      lines.back() += ", in " + Quantized::of(entry.quantized)->packing().describe();
    }
  }
  return lines;
}

}  // namespace muster::core
