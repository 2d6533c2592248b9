#pragma once

#include <muster/layers.h>

#include "core/graph/functions.h"
#include "core/graph/model_state.h"
#include "core/graph/sections.h"
#include "core/graph/signature.h"

namespace muster::core::graph {

/// An exported model, ready to run. It is made in two steps, because its module needs its name.
class Program : public std::enable_shared_from_this<Program> {
 public:
  Program(Archive& archive, const ExportedOptions& options);
  /// Fills `root`, which must outlive all calls but those in a backward pass.
  void attach(torch::nn::Module& root, Archive& archive, const ExportedOptions& options);

  std::string class_name() const;
  const Signature& signature() const { return *signature_; }

  /// Whether `first_result` adds up its rows' terms.
  std::optional<bool> first_is_sum() const { return first_is_sum_; }
  /// Throws what `first_result` would once all modules evaluate.
  void require_evaluable() const;

  /// Each takes what `Signature::flatten` gives.
  Values all_results(Values inputs, Context::Checkpoint checkpoint) const;
  /// The first tensor, with nothing computed that it does not need. If it is a mean over labels,
  /// their number follows.
  Values first_result(Values inputs, Context::Checkpoint checkpoint) const;

  /// `first_result` for a pipeline, which leaves it as `loss`. `checkpointing` is asked at each
  /// call.
  Layers layers(const std::function<Context::Checkpoint()>& checkpointing) const;

 private:
  std::vector<const Json*> user_inputs(const Json& module) const;
  void apply_mutations(const Json& module);
  void optimise(Graph& graph, const ExportedOptions& options) const;
  void require_right_gradients() const;
  std::shared_ptr<const Context> context_on(c10::Device device,
                                            Context::Checkpoint checkpoint) const;
  /// Returns the frame. `values` has the model's inputs, and gives up the section's others.
  Values run_section(const Section& section, TensorMap& values,
                     Context::Checkpoint checkpoint) const;
  Values run(const Graph& graph, Values inputs, Context::Checkpoint checkpoint) const;

  bool is_decomposed_;
  LostBackward lost_backward_;
  mutable std::once_flag warning_;
  std::optional<bool> first_is_sum_ = false;
  /// See `Layers::indivisible`.
  std::string indivisible_;
  std::vector<ModuleCall> calls_;
  Graph whole_;
  /// Empty if no result is a tensor.
  std::optional<Graph> first_;
  std::optional<ModelState> state_;
  std::optional<Signature> signature_;
};

}  // namespace muster::core::graph
