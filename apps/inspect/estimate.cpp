#include "apps/inspect/estimate.h"

#include <muster/empty_init.h>
#include <muster/fsdp_units.h>
#include <muster/tensor_file.h>
#include <muster/training_plan.h>

#include <algorithm>
#include <sstream>

namespace muster::inspect {
namespace {

std::int64_t count_of(const TensorInfo& tensor) { return c10::multiply_integers(tensor.shape); }

bool is_index(const std::string& name) {
  return name.find_first_not_of("0123456789") == std::string::npos;
}

/// Puts 2 before 10.
struct InNumberOrder {
  bool operator()(const std::string& a, const std::string& b) const {
    return a.size() != b.size() ? a.size() < b.size() : a < b;
  }
};

/// The tree of modules that the names of the tensors imply.
struct Outline {
  std::map<std::string, std::unique_ptr<Outline>, InNumberOrder> children;
  std::vector<TensorInfo> tensors;

  void add(const TensorInfo& spec) {
    constexpr std::size_t kDeepest = 64;
    std::vector<std::string> path;
    std::istringstream name(spec.name);
    for (std::string part; std::getline(name, part, '.');) {
      if (!part.empty()) path.push_back(part);
    }
    Outline* place = this;
    for (std::size_t i = 0; i + 1 < std::min(path.size(), kDeepest); ++i) {
      std::unique_ptr<Outline>& child = place->children[path[i]];
      if (!child) child = std::make_unique<Outline>();
      place = child.get();
    }
    place->tensors.push_back(spec);
  }

  std::shared_ptr<torch::nn::Module> as_module(c10::ScalarType dtype) const {
    const bool is_list = !children.empty() && std::ranges::all_of(children, [](const auto& child) {
      return is_index(child.first);
    });
    auto made = std::make_shared<torch::nn::Module>(is_list ? "ModuleList" : "Module");
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const TensorInfo& one = tensors[i];
      c10::isFloatingType(one.dtype)
          ? made->register_parameter(std::to_string(i) + "w", at::empty(one.shape, dtype))
          : made->register_buffer(std::to_string(i) + "w", at::empty(one.shape, one.dtype));
    }
    for (const auto& [name, child] : children) made->register_module(name, child->as_module(dtype));
    return made;
  }
};

/// Older checkpoints of decoders hold one for each block. No model trains or even keeps them.
bool is_causal_mask(const TensorInfo& spec) {
  const std::vector<std::int64_t>& shape = spec.shape;
  return spec.name.ends_with(".bias") && shape.size() == 4 && shape[0] == 1 && shape[1] == 1 &&
         shape[2] == shape[3];
}

/// Each weight is used once, on one row. A file holds a tied weight once, and a head of its own
/// would have the embedding's shape: so a largest matrix that has no like is looked up in too.
TrainingStep step_through(const std::vector<at::Tensor>& weights) {
  const at::Tensor largest =
      std::ranges::max(weights, {}, [](const at::Tensor& one) { return one.numel(); });
  const bool may_be_tied =
      largest.dim() == 2 && std::ranges::count(weights, largest.sizes(), &at::Tensor::sizes) == 1;
  const auto loss = [=](const TensorMap& batch) {
    at::Tensor sum = may_be_tied ? at::embedding(largest, batch.at("ids")).sum() : at::zeros({});
    const auto use = [&](const at::Tensor& weight) {
      const at::Tensor& matrix = weight.dim() > 2 ? weight.flatten(1) : weight;
      sum = sum + (matrix.dim() < 2
                       ? matrix.mul(sum)
                       : at::linear(sum.to(matrix.dtype()).expand({1, matrix.size(1)}), matrix))
                      .sum();
    };
    for (const at::Tensor& weight : weights) {
      if (!may_be_tied || !weight.is_same(largest)) use(weight);
    }
    if (may_be_tied) use(largest);
    return sum;
  };
  return {[](std::int64_t /*rows*/, std::int64_t /*length*/) {
            return TensorMap{{"ids", at::zeros({1}, at::kLong)}};
          },
          loss};
}

}  // namespace

nlohmann::json estimate(const std::filesystem::path& checkpoint, const nlohmann::json& cases) {
  Outline outline;
  std::int64_t parameters = 0;
  for (const TensorInfo& stored : describe_tensors(checkpoint)) {
    if (is_causal_mask(stored)) continue;
    outline.add(stored);
    if (c10::isFloatingType(stored.dtype)) parameters += count_of(stored);
  }
  if (parameters == 0) {
    throw Error(checkpoint.string() +
                " holds no floating-point tensors, so it is not a model to train");
  }
  std::map<std::string, std::shared_ptr<torch::nn::Module>> models;
  nlohmann::json rows;
  for (nlohmann::json row : cases) {
    const std::string use = row[0];
    const std::string type = row[1];
    std::shared_ptr<torch::nn::Module>& model = models[type];
    if (!model) {
      model = init_empty_weights([&] {
        return outline.as_module(type == "bfloat16" ? at::kBFloat16
                                                    : (type == "float16" ? at::kHalf : at::kFloat));
      });
    }
    for (const at::Tensor& weight : model->parameters()) {
      weight.set_requires_grad(use != "inference");
    }
    TrainingPlanOptions options{
        .settings = {{"num_processes", row[2].dump()},
                     {"mixed_precision", type == "mixed" ? "bf16" : "no"},
                     {"use_fsdp", use.starts_with("fsdp") ? "true" : "false"},
                     {"fsdp_offload_params", use == "fsdp_offload" ? "true" : "false"}},
        .batch_size = 1,
        .chooses = false};
    for (const bool on_gpus : {false, true}) {
      options.on_gpus = on_gpus;
      const TrainingPlan plan =
          plan_training(model, step_through(model->parameters()), options).front();
      row.push_back(plan.peak.total());
      if (on_gpus) row.push_back(plan.host_bytes);
    }
    rows.push_back(row);
  }
  const std::vector<FsdpUnit> units = automatic_fsdp_units(models.begin()->second);
  return {{"parameters", parameters},
          {"units", units.size() - (units.back().parameters.empty() ? 1 : 0)},
          {"rows", rows}};
}

}  // namespace muster::inspect
