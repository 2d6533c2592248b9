#include "apps/train/plan.h"

#include "models/hub/parameters.h"

#include <fmt/format.h>

namespace muster::train {
namespace {

using nlohmann::json;

TrainingPlanOptions options_in(const json& request, const Task& task, const Arguments& arguments) {
  const auto number = [&](const char* key, std::optional<std::int64_t> otherwise) {
    return request.contains(key) ? request.at(key).get<std::int64_t>() : otherwise;
  };
  for (const char* flag : {"--split-batches", "--max-batch-size"}) {
    if (!arguments.given.contains(flag)) continue;
    throw Error(fmt::format("a plan has its own --batch-size for each rank; leave out {}", flag));
  }
  TrainingPlanOptions options{
      .settings = request.at("settings"),
      .on_gpus = request.at("on_gpus"),
      .max_memory = request.at("max_memory"),
      .max_host_memory = request.at("max_host_memory"),
      .seq_len = number("seq_len", arguments.seq_len).value_or(task.example_length()),
      .global_batch_size = number("global_batch_size", arguments.global_batch_size),
      .batch_size = number("batch_size", arguments.given.contains("--batch-size")
                                             ? std::optional(arguments.batch_size)
                                             : std::nullopt),
      .offload_folder = request.at("offload_folder").get<std::string>(),
      .allow_bf16 = request.at("allow_bf16"),
      .allow_quantization = request.at("allow_quantization"),
      .chooses = request.at("chooses")};
  if (!options.chooses && !options.global_batch_size && !options.batch_size) {
    options.batch_size = arguments.batch_size;
  }
  if (arguments.max_grad_norm > 0 || arguments.max_grad_value > 0 ||
      arguments.optimizer == "muon") {
    options.settings.try_emplace("fsdp_step_in_backward", "false");
  }
  if (arguments.local_sgd_steps) {
    options.settings.insert({{"use_fsdp", "false"}, {"pp_size", "1"}});
  }
  return options;
}

/// Muon has one for each matrix that it steps, and AdamW two for the rest.
double optimizer_tensors_for(const Task& task, const Arguments& arguments) {
  if (arguments.optimizer != "muon") return arguments.optimizer == "sgd" ? 0 : 2;
  const auto trained_in = [](const std::vector<at::Tensor>& parameters) {
    double count = 0;
    for (const at::Tensor& one : parameters) {
      count += one.requires_grad() ? static_cast<double>(one.numel()) : 0;
    }
    return count;
  };
  return 2 - (trained_in(hub::matrices_of_blocks(task.model())) /
              std::max(trained_in(hub::parameters_of(task.model())), 1.0));
}

json json_of(const TrainingPlan& plan) {
  const MemoryUse& peak = plan.peak;
  json quantize;
  if (plan.quantization) quantize = plan.quantization == Quantization::kInt8 ? "int8" : "int4";
  return {{"settings", plan.settings},
          {"batch_size", plan.batch_size},
          {"global_batch_size", plan.global_batch_size},
          {"quantize", quantize},
          {"peak_bytes", peak.total()},
          {"memory",
           {{"weights", peak.weights},
            {"gradients", peak.gradients},
            {"optimizer", peak.optimizer},
            {"activations", peak.activations},
            {"copies", peak.copies},
            {"process", peak.process}}},
          {"host_bytes", plan.host_bytes},
          {"disk_bytes", plan.disk_bytes},
          {"relative_time", plan.relative_time}};
}

}  // namespace

json answer_plan_request(Task& task, const Arguments& arguments) {
  const TrainingPlanOptions options =
      options_in(json::parse(arguments.plan_request), task, arguments);
  TrainingStep step{.make_batch =
                        [&](std::int64_t rows, std::int64_t length) {
                          return task.inputs_for(task.example_batch(rows, length), rows);
                        },
                    .loss = [&](const TensorMap& inputs) { return task.loss(inputs).value; },
                    .optimizer_tensors = optimizer_tensors_for(task, arguments),
                    .saves_asynchronously = arguments.async_save,
                    .head_width = task.prepare_options().plan.head_width};
  if (task.model().script() == nullptr) step.layers = task.layers();

  std::int64_t parameters = 0;
  for (const at::Tensor& parameter : hub::parameters_of(task.model())) {
    parameters += parameter.numel();
  }
  json answer = {{"model", task.title()},
                 {"parameters", parameters},
                 {"seq_len", options.seq_len},
                 {"reads_text", task.example_length() > 0}};
  for (const TrainingPlan& plan : plan_training(task.model(), step, options)) {
    answer["plans"].push_back(json_of(plan));
  }
  return answer;
}

}  // namespace muster::train
