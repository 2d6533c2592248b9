#include "core/graph/model_state.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "core/graph/passes.h"
#include "core/model/named_tensors.h"
#include "core/tensor/init/deferred.h"

namespace muster::core::graph {
namespace {

constexpr std::size_t kMaxModuleDepth = 64;

std::string parent_of(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

/// Calls `visit(slot, node)` for each input of the outermost graph that an operator reads.
/// `outer` has the slots there for this graph's inputs.
void for_each_read(const Graph& graph, const std::vector<Slot>& outer,
                   const std::function<void(Slot, const Node&)>& visit) {
  const auto outermost = [&](Slot slot) {
    return slot >= 0 && slot < std::ssize(outer) ? outer[slot] : kNoSlot;
  };
  for (const Node& node : graph.nodes) {
    for (const Graph& inner : node.graphs) {
      std::vector<Slot> slots;
      for (const Operand& operand : std::span(node.operands).last(inner.inputs)) {
        slots.push_back(outermost(operand.slot));
      }
      for_each_read(inner, slots, visit);
    }
    for_each_slot(node.operands, [&](Slot slot) {
      if (node.graphs.empty() && outermost(slot) != kNoSlot) visit(outermost(slot), node);
    });
  }
}

}  // namespace

std::string home_device(const Json& graph) {
  for (const Json& input : read_array(graph.at("inputs"))) {
    if (!input.contains("as_tensor")) continue;
    const Json& meta = graph.at("tensor_values").at(read_string(input.at("as_tensor").at("name")));
    return read_string(meta.at("device").at("type"));
  }
  return "cpu";
}

ModelState::ModelState(torch::nn::Module& root, Archive& archive, Graph& graph,
                       std::vector<ModuleCall>& calls)
    : modules_{&root}, module_places_{{"", 0}} {
  const Json& module = archive.program().at("graph_module");
  add_modules(module.at("module_call_graph"), calls);
  const std::string home = home_device(module.at("graph"));
  const std::vector<int> reads = count_reads(graph);
  const std::vector<bool> is_changed = changed_inputs(graph);
  std::vector<std::string> valueless;
  Tensors tensors;
  for (const Json& spec : read_array(module.at("signature").at("input_specs"))) {
    const auto [field, inner] = read_union(spec);
    if (field == "user_input" || field == "constant_input") break;
    if (field != "parameter" && field != "buffer" && field != "tensor_constant") {
      fail("it has an input of the kind '{:.60}'; export the model with tensors alone", field);
    }
    const std::string& path = read_string(inner.at(field + "_name"));
    if (members_.size() == graph.inputs || !slots_.emplace(path, members_.size()).second) {
      fail("its signature does not fit its graph");
    }
    ValueInfo& info = graph.values[members_.size()];
    info.is_state = true;
    info.is_buffer = field == "buffer";
    Member& member = members_.emplace_back(Member{path, field == "parameter"});
    tensors.push_back(archive.tensor(path));
    info.is_trained_parameter = member.is_parameter && tensors.back().requires_grad();
    info.is_frozen_parameter = member.is_parameter && !info.is_trained_parameter;
    if (archive.is_saved(path)) {
      member.module = add_module(parent_of(path));
    } else if (is_changed[members_.size() - 1] && archive.has_values(path)) {
      member.module = add_module(parent_of(path));
      member.path += kNonPersistent;
      info.is_buffer = true;
    } else if (!archive.has_values(path)) {
      // No checkpoint of the model has it either.
      if (reads[members_.size() - 1] > 0) valueless.push_back(path);
      member.is_registered = false;
      member.constant = at::empty({0});
    } else {
      materialise(tensors.back(), /*keep_values=*/true);
      member.is_registered = false;
      member.constant = tensors.back();
      member.stays_on_cpu = archive.device_of(path) == "cpu" && home != "cpu" && home != "meta";
    }
  }
  if (!valueless.empty()) {
    fail(
        "{:.300} are not in state_dict(), and were exported from the meta device, so nothing has "
        "their values; export the model with fake parameters on the CPU, as export.py --no-weights "
        "does",
        fmt::to_string(fmt::join(valueless, ", ")));
  }
  restore_ties(archive, graph, calls, tensors);
  for (std::size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    if (!member.is_registered) continue;
    torch::nn::Module& owner = *modules_[member.module];
    if (member.is_parameter) {
      owner.register_parameter(member.name(), tensors[i], tensors[i].requires_grad());
    } else {
      owner.register_buffer(member.name(), tensors[i]);
    }
  }
}

void ModelState::add_modules(const Json& module_calls, std::vector<ModuleCall>& calls) {
  std::vector<std::string> paths;
  for (const Json& entry : read_array(module_calls)) {
    const std::string& path = read_string(entry.at("fqn"));
    // That marks a second call.
    if (path.find('@') == std::string::npos) paths.push_back(path);
  }
  for (const ModuleCall& call : calls) class_names_.emplace(call.path, call.class_name);
  // Nothing calls a list, so the file does not have its class.
  for (const std::string& path : paths) {
    if (path.ends_with(".0") || path == "0") class_names_.emplace(parent_of(path), "ModuleList");
  }
  for (const std::string& path : paths) add_module(path);
  for (ModuleCall& call : calls) {
    std::string path = call.path;
    while (!module_places_.contains(path)) path = parent_of(path);
    call.module = module_places_.at(path);
  }
}

std::size_t ModelState::add_module(const std::string& path) {
  if (const auto found = module_places_.find(path); found != module_places_.end()) {
    return found->second;
  }
  if (std::cmp_greater_equal(std::ranges::count(path, '.'), kMaxModuleDepth)) {
    fail("its modules are nested more than {} deep", kMaxModuleDepth);
  }
  torch::nn::Module& parent = *modules_[add_module(parent_of(path))];
  const std::string& class_name = class_names_.emplace(path, "Module").first->second;
  children_.push_back(parent.register_module(path.substr(path.rfind('.') + 1),
                                             std::make_shared<torch::nn::Module>(class_name)));
  modules_.push_back(children_.back().get());
  return module_places_[path] = modules_.size() - 1;
}

// Tensors on the meta device have no memory to show a tie by. But the graph reads a tied weight by
// one of its names alone, even in the modules that have it under the others.
void ModelState::restore_ties(const Archive& archive, Graph& graph,
                              const std::vector<ModuleCall>& calls, Tensors& tensors) const {
  const std::vector<int> reads = count_reads(graph);
  std::multimap<std::size_t, Slot> unread;
  std::vector<Slot> slots;
  for (const Member& member : members_) {
    const Slot slot = slots.emplace_back(static_cast<Slot>(slots.size()));
    if (member.is_parameter && reads[slot] == 0 && !archive.has_values(member.path)) {
      unread.emplace(member.module, slot);
    }
  }
  const auto may_be_tied = [&](Slot first, Slot second) {
    return members_[second].is_parameter && tensors[first].sizes() == tensors[second].sizes() &&
           tensors[first].dtype() == tensors[second].dtype();
  };
  std::set<Slot> tied;
  for_each_read(graph, slots, [&](Slot slot, const Node& node) {
    const std::size_t reader = node.calls.empty() ? 0 : calls[node.calls.back()].module;
    const auto [first, end] = unread.equal_range(reader);
    const auto found = std::find_if(
        first, end, [&](const auto& entry) { return may_be_tied(entry.second, slot); });
    if (found == end || members_[slot].module == reader) return;
    tensors[found->second] = tensors[slot];
    tied.insert(slot);
    unread.erase(found);
  });
  // An embedding that only stands for those that are tied to it is never called. If this guess is
  // wrong, the checkpoint has two values for the one tensor, which is an error.
  for (const auto& [module, slot] : unread) {
    const auto fits = [&, own = slot](Slot other) { return may_be_tied(own, other); };
    if (std::ranges::count_if(tied, fits) == 1) {
      tensors[slot] = tensors[*std::ranges::find_if(tied, fits)];
    }
  }
}

Slot ModelState::slot_of(const std::string& name) const {
  const auto found = slots_.find(name);
  return found != slots_.end() ? found->second : kNoSlot;
}

std::map<std::size_t, Slot> ModelState::batch_counters() const {
  std::map<std::size_t, Slot> counters;
  for (const auto& [path, slot] : slots_) {
    const Member& member = members_[slot];
    if (member.name() == "num_batches_tracked") counters[member.module] = slot;
  }
  return counters;
}

Values ModelState::values() const {
  using Named = torch::OrderedDict<std::string, at::Tensor>;
  Values values(members_.size());
  // A module's members follow each other, and asking for one copies them all.
  const Member* last = nullptr;
  Named named;
  for (std::size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    if (!member.is_registered) continue;
    if (last == nullptr || last->module != member.module ||
        last->is_parameter != member.is_parameter) {
      const torch::nn::Module& owner = *modules_[member.module];
      named = member.is_parameter ? owner.named_parameters(/*recurse=*/false)
                                  : owner.named_buffers(/*recurse=*/false);
    }
    last = &member;
    values[i] = named[member.name()];
  }
  return values;
}

at::Tensor ModelState::registered(Slot slot) const {
  const Member& member = members_.at(slot);
  if (!member.is_registered) return {};
  const torch::nn::Module& owner = *modules_[member.module];
  return (member.is_parameter ? owner.named_parameters(/*recurse=*/false)
                              : owner.named_buffers(/*recurse=*/false))[member.name()];
}

at::Tensor ModelState::value(Slot slot, c10::Device device) const {
  const Member& member = members_.at(slot);
  if (member.is_registered) return registered(slot);
  const std::scoped_lock lock(constants_mutex_);
  if (member.constant.device() != device && !member.stays_on_cpu) {
    const c10::InferenceMode for_later_calls_too(false);
    member.constant = member.constant.to(device);
  }
  return member.constant;
}

void ModelState::add_constants(Values& values, c10::Device device) const {
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (!members_[i].is_registered) values[i] = value(static_cast<Slot>(i), device);
  }
}

}  // namespace muster::core::graph
