// muster-infer: runs a model. It is an ordinary user of Muster's public interface.

#include <fmt/format.h>
#include <muster/muster.h>

#include <fstream>
#include <iostream>

#include "apps/common/outputs.h"
#include "apps/common/remedies.h"
#include "apps/infer/arguments.h"
#include "apps/infer/execution.h"
#include "apps/infer/placement.h"
#include "apps/infer/task.h"
#include "models/hub/model_folder.h"
#include "models/hub/parameters.h"

namespace muster::infer {
namespace {

namespace fs = std::filesystem;

void require_writable_outputs(const Arguments& arguments) {
  const std::vector<fs::path> inputs = {arguments.model, arguments.weights, arguments.input,
                                        arguments.device_map.value_or("")};
  apps::require_not_an_input("--output", arguments.output, inputs);
  apps::require_not_an_input("--metrics", arguments.metrics, inputs);
  apps::require_writable_file("--output", arguments.output);
  apps::require_writable_file("--metrics", arguments.metrics);
  apps::require_different("--output and --metrics", arguments.output, arguments.metrics);
}

void report(const Outcome& outcome, const Task& task, const Arguments& arguments) {
  const auto& [rows, new_tokens] = outcome.result;
  if (!arguments.output.empty()) save_tensors({{task.output_name, rows}}, arguments.output);
  if (!arguments.metrics.empty()) {
    std::ofstream file(arguments.metrics);
    file << fmt::format(R"({{"seconds": {}, "new_tokens": {}}})", outcome.seconds, new_tokens)
         << '\n'
         << std::flush;
    if (!file) {
      throw std::system_error(errno, std::generic_category(),
                              "cannot write " + arguments.metrics.string());
    }
  }
  // A plan may be on its way to another program.
  (arguments.print_plan ? std::cerr : std::cout) << fmt::format(
      "{} {} in {:.2f} s{}; {}\n", task.output_name, rows.sizes().vec(), outcome.seconds,
      new_tokens > 0 ? fmt::format(", {} new tokens", new_tokens) : "",
      arguments.output.empty() ? "--output saves that" : "saved to " + arguments.output.string());
}

void run_task(Accelerator& accelerator, const Task& task, c10::Device device,
              const Arguments& arguments) {
  const Outcome outcome = execute(accelerator, task, device, arguments.batch_size);
  if (accelerator.is_main_process()) report(outcome, task, arguments);
}

/// So that no strategy sets memory aside for gradients.
void freeze(ModuleRef model) {
  for (const at::Tensor& parameter : hub::parameters_of(model)) parameter.set_requires_grad(false);
}

void run_folder(Accelerator& accelerator, const Arguments& arguments) {
  const hub::ModelFolder folder(accelerator, arguments.model);
  if (arguments.dtype == at::kHalf && folder.title() == "T5") {
    throw Error("T5's activations overflow in --dtype float16; use bfloat16");
  }
  const auto model = folder.make_model({.dtype = arguments.dtype.value_or(at::kFloat)});
  model->eval();
  freeze(model);
  const Placement placement(accelerator, model, arguments);
  if (arguments.input.empty()) return;
  const Task task = make_task(*model, folder, arguments);
  PrepareOptions options = folder.weight_options(arguments.load_mode);
  if (const auto* text_model = dynamic_cast<const models::LanguageModel*>(model.get())) {
    options.plan.head_width = text_model->traits().head_width;
  }
  placement.load(options);
  run_task(accelerator, task, placement.device(), arguments);
}

void run_file(Accelerator& accelerator, const Arguments& arguments) {
  hub::ModelFile model(arguments.model, {.keep_noise = arguments.keep_noise});
  if (arguments.dtype) {
    throw Error("a model file computes in the types that it was saved with; leave out --dtype");
  }
  model.eval();
  freeze(model.module());
  const Placement placement(accelerator, model.module(), arguments);
  if (arguments.input.empty()) return;
  const Task task = make_task(model, arguments);
  placement.load({.weights = arguments.weights, .load_mode = arguments.load_mode});
  run_task(accelerator, task, placement.device(), arguments);
}

void infer(const Arguments& arguments) {
  Accelerator accelerator;
  if (accelerator.is_main_process()) require_writable_outputs(arguments);
  std::error_code absent;
  if (!fs::exists(arguments.model, absent)) {
    throw Error(fmt::format("there is no {}; --model takes a folder or a file on this machine",
                            arguments.model.string()));
  }
  (fs::is_directory(arguments.model) ? run_folder : run_file)(accelerator, arguments);
}

}  // namespace
}  // namespace muster::infer

int main(int argc, char** argv) {
  return muster::apps::run_program([&] {
    if (const auto arguments = muster::infer::parse_arguments({argv + 1, argv + argc})) {
      muster::infer::infer(*arguments);
    }
  });
}
