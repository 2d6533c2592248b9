#include <ATen/DLConvertor.h>
#include <c10/util/ScopeExit.h>
#include <muster/big_model.h>
#include <torch/optim.h>

#include "base/file.h"
#include "core/graph/archive.h"
#include "core/model/training_mode.h"
#include "core/text.h"
#include "runtime/c/boundary.h"
#include "runtime/c/handles.h"
#include "runtime/models/torchscript.h"

namespace muster::c {
namespace {

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::string& kind,
                                                        const std::vector<at::Tensor>& parameters,
                                                        double rate, double decay) {
  using namespace torch::optim;
  if (kind == "sgd") return std::make_unique<SGD>(parameters, SGDOptions(rate).weight_decay(decay));
  if (kind == "adam") {
    return std::make_unique<Adam>(parameters, AdamOptions(rate).weight_decay(decay));
  }
  if (kind != "adamw") fail("`kind` is '{:.200}'; choose sgd, adam or adamw", kind);
  return std::make_unique<AdamW>(parameters, AdamWOptions(rate).weight_decay(decay));
}

Optimizer& optimizer_of(MusterModel* model) {
  if (!required(model, "model").optimizer) {
    fail("the model has no optimizer; call muster_set_optimizer");
  }
  return *model->optimizer;
}

/// Each call that adds gradients is a batch of the accelerator's one window.
Scope begin_batch(MusterModel& model) {
  MusterAccelerator& owner = *model.owner;
  if (owner.accelerator.gradient_accumulation_steps() > 1 && owner.accumulating != nullptr &&
      owner.accumulating != &model) {
    fail("with gradient_accumulation_steps above 1, each model needs an accelerator of its own");
  }
  owner.accumulating = &model;
  return owner.accelerator.accumulate();
}

at::Tensor call_exported(ExportedModule& model, const std::string& method,
                         const std::vector<at::Tensor>& inputs, c10::Device device) {
  if (method != "forward") fail("an exported model has only 'forward', and no '{:.200}'", method);
  const std::vector<ExportedInput> wanted = model.inputs();
  if (inputs.size() != wanted.size()) {
    fail("the model takes {} tensors, but is given {}", wanted.size(), inputs.size());
  }
  TensorMap batch;
  for (std::size_t i = 0; i < inputs.size(); ++i) batch[wanted[i].name] = inputs[i].to(device);
  return model.first_result(batch);
}

/// The first result of a method of the model's file.
at::Tensor call(MusterModel& model, const std::string& method,
                const std::vector<at::Tensor>& inputs, bool trains) {
  if (!model.is_file()) fail("the model is tensors, and no file; use muster_add_gradients");
  const c10::AutoGradMode gradients(trains);
  const ModuleRef module = model.script ? ModuleRef(*model.script) : ModuleRef(model.module);
  std::function<void()> switch_back = [] {};
  if (trains) {
    core::start_training(module);
  } else {
    switch_back = core::start_evaluating(module);
  }
  const auto restore = c10::make_scope_exit(switch_back);
  if (auto* exported = model.module->as<ExportedModule>()) {
    return call_exported(*exported, method, inputs, model.owner->accelerator.device());
  }
  const auto found = model.script->find_method(method);
  if (!found) fail("the file has no method '{:.200}'; mark it with @torch.jit.export", method);
  std::vector<c10::IValue> arguments;
  arguments.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    arguments.emplace_back(input.to(model.owner->accelerator.device()));
  }
  c10::IValue result = (*found)(arguments);
  if (result.isTuple() && result.toTupleRef().size() > 0) {
    result = c10::IValue(result.toTupleRef().elements()[0]);
  }
  if (!result.isTensor()) fail("'{}' must give a tensor, or a tuple that starts with one", method);
  return result.toTensor();
}

}  // namespace
}  // namespace muster::c

MusterStatus muster_prepare_tensors(MusterAccelerator* accelerator, DLManagedTensor* const* tensors,
                                    int count, MusterModel** model) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    required(model, "model") = nullptr;
    muster::Accelerator& ranks = required(accelerator, "accelerator").accelerator;
    const auto module = std::make_shared<torch::nn::Module>();
    std::size_t index = 0;
    for (const at::Tensor& tensor : borrow(tensors, count, "tensors")) {
      const bool keeps_type =
          tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble;
      if (tensor.device() != ranks.device() || !keeps_type || !tensor.is_contiguous()) {
        muster::fail(
            "`tensors[{}]` cannot be trained where it lies; it must be contiguous float32 or "
            "float64, on {}",
            index, ranks.device().str());
      }
      module->register_parameter(std::to_string(index++), tensor);
    }
    ranks.prepare(module, {.plan = {.dp_shard_size = 1,
                                    .tensor_styles = std::vector<muster::ModuleStyle>()}});
    *model = &accelerator->models.emplace_back(MusterModel{accelerator, module});
  });
}

MusterStatus muster_prepare_file(MusterAccelerator* accelerator, const char* path,
                                 MusterModel** model) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    required(model, "model") = nullptr;
    muster::Accelerator& ranks = required(accelerator, "accelerator").accelerator;
    const muster::InputFile file(text_of(path, "path"));
    if (muster::core::graph::is_exported_program(file)) {
      const auto module = muster::load_exported(file.path());
      ranks.prepare(module);
      *model = &accelerator->models.emplace_back(MusterModel{accelerator, module});
      return;
    }
    const torch::jit::Module script = muster::load_torchscript(file.path());
    ranks.prepare(script);
    const auto module = muster::detail::mirror_of(script);
    *model = &accelerator->models.emplace_back(MusterModel{accelerator, module, script});
  });
}

MusterStatus muster_set_optimizer(MusterModel* model, const char* kind, double rate,
                                  double weight_decay) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    if (required(model, "model").optimizer) {
      muster::fail("the model has an optimizer already; to change its rate, call muster_set_rate");
    }
    model->own_optimizer =
        make_optimizer(text_of(kind, "kind"), model->module->parameters(), rate, weight_decay);
    model->optimizer = model->owner->accelerator.prepare(*model->own_optimizer);
  });
}

MusterStatus muster_set_rate(MusterModel* model, double rate) {
  return muster::c::guarded(__func__, [&] {
    if (std::isnan(rate) || rate < 0) muster::fail("`rate` is {}; it must be 0 or more", rate);
    for (auto& group : muster::c::optimizer_of(model).param_groups()) group.options().set_lr(rate);
  });
}

MusterStatus muster_backward(MusterModel* model, DLManagedTensor* const* inputs, int count,
                             double* loss) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    const at::Tensor result =
        call(required(model, "model"), "forward", borrow(inputs, count, "inputs"), /*trains=*/true);
    if (result.numel() != 1) {
      muster::fail("the first result of 'forward' has the shape {}, so it is no loss",
                   muster::core::shape_text(result.sizes()));
    }
    const muster::Scope batch = begin_batch(*model);
    model->owner->accelerator.backward(result);
    if (loss != nullptr) *loss = result.item<double>();
  });
}

MusterStatus muster_add_gradients(MusterModel* model, DLManagedTensor* const* gradients,
                                  int count) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    if (required(model, "model").is_file()) {
      muster::fail("the model is a file; use muster_backward");
    }
    const std::vector<at::Tensor> parameters = model->module->parameters();
    const std::vector<at::Tensor> given = borrow(gradients, count, "gradients");
    if (given.size() != parameters.size()) {
      muster::fail("there are {} gradients for {} tensors", count, parameters.size());
    }
    // A loss whose gradients they are, so that accumulation and the rest hold for them.
    muster::Accelerator& ranks = model->owner->accelerator;
    const c10::AutoGradMode with_gradients(true);
    const muster::Scope full_precision = ranks.autocast(false);
    at::Tensor loss = at::zeros({}, ranks.device());
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (given[i].sizes() != parameters[i].sizes()) {
        muster::fail("`gradients[{}]` has the shape {}, but its tensor has {}", i,
                     muster::core::shape_text(given[i].sizes()),
                     muster::core::shape_text(parameters[i].sizes()));
      }
      loss = loss + (parameters[i] * given[i].to(ranks.device())).sum();
    }
    const muster::Scope batch = begin_batch(*model);
    ranks.backward(loss);
  });
}

MusterStatus muster_step(MusterModel* model) {
  return muster::c::guarded(__func__, [&] {
    muster::Optimizer& optimizer = muster::c::optimizer_of(model);
    optimizer.step();
    optimizer.zero_grad();
  });
}

MusterStatus muster_call(MusterModel* model, const char* method, DLManagedTensor* const* inputs,
                         int count, DLManagedTensor** result) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    required(result, "result") = nullptr;
    const at::Tensor values = call(required(model, "model"), text_of(method, "method"),
                                   borrow(inputs, count, "inputs"), /*trains=*/false);
    // A copy, since it may be an input, a sharded weight or a sliced activation.
    *result = at::toDLPack(at::empty(values.sizes(), values.options()).copy_(values.detach()));
  });
}

MusterStatus muster_save_model(MusterModel* model, const char* folder) {
  using namespace muster::c;
  return guarded(__func__, [&] {
    required(model, "model")
        .owner->accelerator.save_model(model->module, text_of(folder, "folder"));
  });
}
