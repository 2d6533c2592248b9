#pragma once

#include <torch/nn/module.h>

#include <mutex>
#include <unordered_map>

#include "core/graph/archive.h"
#include "core/graph/interpreter.h"

namespace muster::core::graph {

/// The modules of an exported model, and the tensors that its graph reads from them.
class ModelState {
 public:
  /// Registers the file's modules, parameters and buffers below `root`, which must outlive this.
  /// Tells the graph's values which of them are state, and the calls their modules.
  ModelState(torch::nn::Module& root, Archive& archive, Graph& graph,
             std::vector<ModuleCall>& calls);

  /// The root comes first.
  const std::vector<torch::nn::Module*>& modules() const { return modules_; }
  /// The slot of the parameter or buffer of that name, or `kNoSlot`.
  Slot slot_of(const std::string& name) const;
  /// The place of the module that has it.
  std::size_t module_of(Slot slot) const { return members_.at(slot).module; }
  /// The slot of each module's `num_batches_tracked`.
  std::map<std::size_t, Slot> batch_counters() const;

  /// The graph's first inputs, as the modules have them now.
  Values values() const;
  /// One of those, or a constant.
  at::Tensor value(Slot slot, c10::Device device) const;
  /// Undefined for a constant.
  at::Tensor registered(Slot slot) const;
  std::size_t size() const { return members_.size(); }
  /// Adds the constants to those, on that device. They stay there.
  void add_constants(Values& values, c10::Device device) const;

 private:
  struct Member {
    std::string path;
    bool is_parameter = false;
    std::size_t module = 0;
    /// False for what is not in `state_dict()` and never changes. That is kept here instead.
    bool is_registered = true;
    mutable at::Tensor constant{};
    /// For one that a model on a GPU has kept there.
    bool stays_on_cpu = false;

    std::string name() const { return path.substr(path.rfind('.') + 1); }
  };

  std::size_t add_module(const std::string& path);
  void add_modules(const Json& module_calls, std::vector<ModuleCall>& calls);
  void restore_ties(const Archive& archive, Graph& graph, const std::vector<ModuleCall>& calls,
                    Tensors& tensors) const;

  std::vector<torch::nn::Module*> modules_;
  /// A program may take one out of its parent.
  std::vector<std::shared_ptr<torch::nn::Module>> children_;
  std::unordered_map<std::string, std::size_t> module_places_;
  std::unordered_map<std::string, std::string> class_names_;
  /// By slot.
  std::vector<Member> members_;
  std::unordered_map<std::string, Slot> slots_;
  mutable std::mutex constants_mutex_;
};

/// The kind of device that the model was exported on, as in `cuda`.
std::string home_device(const Json& graph);

}  // namespace muster::core::graph
