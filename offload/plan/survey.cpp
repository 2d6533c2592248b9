#include "offload/plan/survey.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "core/text.h"

namespace muster::offload {
namespace {

using TensorIndex = std::map<std::string, std::size_t>;

Part part_of(const core::ModuleTree& module, const TensorIndex& index_of) {
  Part part{.path = module.path,
            .class_name = module.class_name,
            .parameter_count = module.parameters.size(),
            .child_count = module.children.size()};
  const auto add = [&](const core::ModuleTree::Member& member) {
    part.parts.push_back({.path = member.path, .tensor = index_of.at(member.path)});
  };
  std::ranges::for_each(module.parameters, add);
  for (const core::ModuleTree& child : module.children) {
    part.parts.push_back(part_of(child, index_of));
  }
  std::ranges::for_each(module.buffers, add);
  return part;
}

}  // namespace

void walk(const Part& part, const std::function<void(const Part&)>& visit) {
  visit(part);
  for (const Part& inner : part.parts) walk(inner, visit);
}

std::vector<const Part*> layers_in(const Part& part, const ClassNames& whole) {
  if (part.is_layer(whole)) return {&part};
  std::vector<const Part*> layers;
  for (const Part& inner : part.parts) {
    std::ranges::copy(layers_in(inner, whole), std::back_inserter(layers));
  }
  return layers;
}

bool is_within(std::string_view path, std::string_view ancestor) {
  return ancestor.empty() || path == ancestor ||
         (path.starts_with(ancestor) && path[ancestor.size()] == '.');
}

std::vector<std::string> prefixes_of(const std::string& path) {
  std::vector<std::string> prefixes{""};
  for (std::size_t end = 1; end <= path.size(); ++end) {
    if (end == path.size() || path[end] == '.') prefixes.push_back(path.substr(0, end));
  }
  return prefixes;
}

Survey::Survey(ModuleRef model, std::optional<c10::ScalarType> dtype)
    : tree_(model), named_tensors_(tree_), dtype_(dtype) {
  if (dtype && !c10::isFloatingType(*dtype)) {
    fail("cannot plan for weights stored as {}; give a floating-point dtype, or none",
         core::dtype_text(*dtype));
  }
  TensorIndex index_of;
  std::map<const void*, std::size_t> number_of;
  for (const core::ModelTensor& entry : named_tensors_.tensors) {
    for (const std::string& name : entry.names) index_of[name] = entry.index;
    const c10::Storage& storage = entry.tensor.storage();
    const auto [known, is_new] = number_of.emplace(storage.unsafeGetStorageImpl(), storage_count());
    storage_of_.push_back(known->second);
    if (!is_new) continue;
    const bool is_cast = dtype && entry.tensor.is_floating_point();
    storage_bytes_.push_back(is_cast ? storage.nbytes() / entry.tensor.itemsize() *
                                           c10::elementSize(*dtype)
                                     : storage.nbytes());
  }
  root_ = part_of(tree_, index_of);
}

std::uint64_t Survey::bytes_in(const Part& part) const {
  std::set<std::size_t> seen;
  std::uint64_t bytes = 0;
  walk(part, [&](const Part& inner) {
    if (inner.tensor && seen.insert(storage_of(*inner.tensor)).second) {
      bytes += storage_bytes(storage_of(*inner.tensor));
    }
  });
  return bytes;
}

}  // namespace muster::offload

namespace muster {

std::map<std::string, std::uint64_t> compute_module_sizes(ModuleRef model,
                                                          std::optional<c10::ScalarType> dtype) {
  const offload::Survey survey(model, dtype);
  std::map<std::string, std::uint64_t> sizes;
  offload::walk(survey.root(), [&](const offload::Part& part) { sizes[part.path] = 0; });
  std::set<std::size_t> seen;
  for (const core::ModelTensor& entry : survey.named_tensors().tensors) {
    const std::size_t storage = survey.storage_of(entry.index);
    if (!seen.insert(storage).second) continue;
    for (const std::string& path : offload::prefixes_of(entry.name())) {
      sizes[path] += survey.storage_bytes(storage);
    }
  }
  return sizes;
}

std::vector<std::vector<std::string>> find_tied_parameters(ModuleRef model) {
  const offload::Survey survey(model, std::nullopt);
  std::vector<std::vector<std::string>> groups(survey.storage_count());
  for (const core::ModelTensor& entry : survey.named_tensors().tensors) {
    if (!entry.is_parameter) continue;
    std::ranges::copy(entry.names, std::back_inserter(groups[survey.storage_of(entry.index)]));
  }
  std::erase_if(groups, [](const auto& names) { return names.size() < 2; });
  return groups;
}

}  // namespace muster
