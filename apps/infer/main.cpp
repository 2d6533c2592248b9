// muster-infer: runs a model. It is an ordinary user of Muster's public interface.

#include <fmt/format.h>
#include <muster/models/pipelined_model.h>
#include <muster/muster.h>

#include <fstream>
#include <iostream>

#include "apps/common/mesh.h"
#include "apps/common/outputs.h"
#include "apps/common/remedies.h"
#include "apps/infer/arguments.h"
#include "apps/infer/execution.h"
#include "apps/infer/generation_task.h"
#include "apps/infer/placement.h"
#include "apps/infer/task.h"
#include "models/hub/model_folder.h"
#include "models/hub/parameters.h"

namespace muster::infer {
namespace {

namespace fs = std::filesystem;

void require_writable_outputs(const Arguments& arguments) {
  const std::vector<fs::path> inputs = {arguments.model,   arguments.weights,
                                        arguments.input,   arguments.prompts_file,
                                        arguments.adapter, arguments.device_map.value_or("")};
  apps::require_not_an_input("--output", arguments.output, inputs);
  apps::require_not_an_input("--metrics", arguments.metrics, inputs);
  apps::require_writable_file("--output", arguments.output);
  apps::require_writable_file("--metrics", arguments.metrics);
  apps::require_different("--output and --metrics", arguments.output, arguments.metrics);
}

void report(const Outcome& outcome, const Task& task, const Arguments& arguments) {
  const at::Tensor& rows = outcome.result.rows;
  std::size_t new_tokens = 0;
  for (const models::TokenList& row : outcome.result.new_tokens) new_tokens += row.size();
  if (!arguments.output.empty() && arguments.output.extension() != ".jsonl") {
    save_tensors({{task.output_name, rows}}, arguments.output);
  }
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
  if (arguments.prints_text()) return;
  // A plan may be on its way to another program.
  (arguments.print_plan ? std::cerr : std::cout) << fmt::format(
      "{} {} in {:.2f} s{}; {}\n", task.output_name, rows.sizes().vec(), outcome.seconds,
      new_tokens > 0 ? fmt::format(", {} new tokens", new_tokens) : "",
      arguments.output.empty() ? "--output saves that" : "saved to " + arguments.output.string());
}

void run_task(Accelerator& accelerator, const Task& task, c10::Device device,
              const Arguments& arguments, Generation* generation = nullptr) {
  constexpr std::int64_t kTextsAtOnce = 16;
  const Outcome outcome = execute(
      accelerator, task, device,
      arguments.has_text() ? arguments.batch_size.value_or(kTextsAtOnce) : arguments.batch_size);
  if (!accelerator.is_main_process()) return;
  if (generation != nullptr) generation->put_out_texts(outcome.result);
  report(outcome, task, arguments);
}

void adapt_and_freeze(ModuleRef model, const Arguments& arguments) {
  if (!arguments.adapter.empty()) load_lora(model, arguments.adapter);
  if (arguments.quantize) quantize(model, {.type = *arguments.quantize});
  // So that no strategy sets memory aside for gradients.
  for (const at::Tensor& parameter : hub::parameters_of(model)) parameter.set_requires_grad(false);
}

void run_folder(Accelerator& accelerator, apps::TextHelper& helper, const Arguments& arguments) {
  if (!arguments.weights.empty()) {
    throw Error("--weights is for a model file, and --model is a folder");
  }
  const hub::ModelFolder folder(accelerator, arguments.model);
  if (arguments.dtype == at::kHalf && folder.title() == "T5") {
    throw Error("T5's activations overflow in --dtype float16; use bfloat16");
  }
  const auto model = folder.make_model({.dtype = arguments.dtype.value_or(at::kFloat)});
  model->eval();
  adapt_and_freeze(model, arguments);
  const Placement placement(accelerator, model, arguments);
  if (!arguments.has_input()) return;
  auto text_model = std::dynamic_pointer_cast<models::LanguageModel>(model);
  std::shared_ptr<models::PipelinedModel> pipelined;
  if (apps::ranks_along(accelerator, "pp") > 1) {
    if (!text_model) throw Error(folder.title() + " has no stages; leave out --pp-size");
    text_model = pipelined = std::make_shared<models::PipelinedModel>(text_model);
  }
  std::optional<Generation> generation;
  if (text_model != nullptr && arguments.generates()) {
    generation.emplace(accelerator, helper, *text_model, folder, arguments);
  }
  const Task task = generation ? generation->task()
                               : make_task(pipelined ? *pipelined : *model, folder, arguments);
  PrepareOptions options = folder.weight_options(arguments.load_mode);
  if (text_model != nullptr) {
    options.plan.head_width = text_model->traits().head_width;
  }
  if (pipelined) {
    pipelined->prepare(accelerator, options);
  } else {
    placement.load(options);
  }
  run_task(accelerator, task, placement.device(), arguments, generation ? &*generation : nullptr);
}

void run_file(Accelerator& accelerator, const Arguments& arguments) {
  hub::ModelFile model(arguments.model, {.keep_noise = arguments.keep_noise});
  if (arguments.dtype) {
    throw Error("a model file computes in the types that it was saved with; leave out --dtype");
  }
  model.eval();
  adapt_and_freeze(model.module(), arguments);
  const Placement placement(accelerator, model.module(), arguments);
  if (!arguments.has_input()) return;
  Task task = make_task(model, arguments);
  const PrepareOptions options{.weights = arguments.weights, .load_mode = arguments.load_mode};
  if (apps::ranks_along(accelerator, "pp") > 1) {
    task.run = [pipeline = accelerator.prepare_pipeline(model.module(), model.layers(), options)](
                   const TensorMap& batch, std::int64_t /*first_row*/) {
      return Result{pipeline.forward(batch, /*is_one_microbatch=*/true).at("loss").cpu()};
    };
  } else {
    placement.load(options);
  }
  run_task(accelerator, task, placement.device(), arguments);
}

void infer(Arguments arguments) {
  Accelerator accelerator;
  std::optional<apps::TextHelper> helper(std::in_place);
  arguments.model = apps::locate_model(accelerator, *helper, arguments.model,
                                       /*with_weights=*/arguments.has_input());
  arguments.adapter = apps::locate_model(accelerator, *helper, arguments.adapter);
  // Its memory is the model's, unless it has more to do.
  if (!arguments.has_text()) helper.emplace();
  if (accelerator.is_main_process()) require_writable_outputs(arguments);
  std::error_code absent;
  if (!fs::exists(arguments.model, absent)) {
    throw Error(fmt::format("there is no {}; --model takes a folder, a file, or a name on the hub",
                            arguments.model.string()));
  }
  fs::is_directory(arguments.model) ? run_folder(accelerator, *helper, arguments)
                                    : run_file(accelerator, arguments);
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
