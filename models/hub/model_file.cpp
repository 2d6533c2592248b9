#include "models/hub/model_file.h"

#include <muster/big_model.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "base/fail.h"
#include "core/graph/archive.h"
#include "core/model/module_tree.h"
#include "core/model/training_mode.h"
#include "core/text.h"
#include "models/hub/file_kinds.h"

namespace muster::hub {
namespace {

/// Undefined if there is none.
at::Tensor first_tensor(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  std::vector<c10::IValue> parts;
  if (value.isTuple()) parts = value.toTupleRef().elements().vec();
  if (value.isList()) parts = value.toListRef().vec();
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) parts.push_back(entry.value());
  }
  for (const c10::IValue& part : parts) {
    if (at::Tensor found = first_tensor(part); found.defined()) return found;
  }
  return {};
}

/// Ids may be stored in fewer bits than the model takes, and pixels in more.
at::Tensor in_type_of(const ExportedInput& input, const at::Tensor& tensor,
                      const InputCheck& check) {
  at::Tensor converted = tensor.to(input.dtype);
  const bool fits = at::isFloatingType(input.dtype)
                        ? tensor.is_floating_point()
                        : converted.to(tensor.scalar_type()).equal(tensor);
  if (fits) return converted;
  check.refuse(fmt::format("its {} is {}, but the model was exported for {}", input.name,
                           core::dtype_text(tensor.scalar_type()), core::dtype_text(input.dtype)));
}

}  // namespace

ModelFile::ModelFile(const std::filesystem::path& path, const ExportedOptions& options)
    : path_(path), loss_is_sum_(options.loss_is_sum.value_or(false)) {
  refuse_other_model_formats(path);
  if (path.extension() == ".pt2" || core::graph::is_exported_program(InputFile(path))) {
    exported_ = load_exported(path, options);
    loss_is_sum_ = exported_->loss_is_sum();
    return;
  }
  script_ = load_torchscript(path);
  if (!script_->find_method("forward")) fail("{} has no method forward to run", path.string());
  if (options.dropout) {
    fail("the code of a TorchScript file has its rates in it; leave out --dropout");
  }
}

ModuleRef ModelFile::module() const {
  return exported_ ? ModuleRef(exported_) : ModuleRef(*script_);
}

std::string ModelFile::title() const {
  return exported_ ? exported_->name() + " from torch.export"
                   : core::plain_class_name(script_->type()->name()->name()) + " in TorchScript";
}

std::string ModelFile::fingerprint() const {
  std::string code;
  if (exported_) {
    // Without the metadata, which has the paths of Python's files.
    core::graph::Archive archive(std::make_shared<const InputFile>(path_));
    const std::function<void(const nlohmann::json&)> add = [&](const nlohmann::json& value) {
      if (value.is_primitive()) {
        code += value.dump();
        return;
      }
      for (const auto& entry : value.items()) {
        if (entry.key() != "metadata" && entry.key() != "tensor_values") add(entry.value());
      }
    };
    const nlohmann::json& module = archive.program().at("graph_module");
    add(module.at("graph").at("nodes"));
    // No checkpoint has these.
    for (const nlohmann::json& input : module.at("signature").at("input_specs")) {
      if (!input.contains("tensor_constant")) continue;
      const std::string name = input.at("tensor_constant").at("tensor_constant_name");
      if (!archive.has_values(name)) continue;
      const at::Tensor values = archive.tensor(name).clone(at::MemoryFormat::Contiguous);
      code += core::checksum_of(
          {static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
    }
  } else {
    const auto graph = script_->get_method("forward").graph()->copy();
    torch::jit::Inline(*graph);
    code = graph->toString(/*print_source_locations=*/false);
  }
  return core::checksum_of(std::as_bytes(std::span(code)));
}

bool ModelFile::train() { return core::start_training(module()); }
std::function<void()> ModelFile::eval() { return core::start_evaluating(module()); }

void ModelFile::require_evaluable() const {
  if (exported_) exported_->require_evaluable();
}

TensorMap ModelFile::find_inputs(const TensorMap& tensors, const InputCheck& check) const {
  TensorMap inputs;
  std::vector<std::string> known;
  const auto name_in_file = [&](const std::string& name) {
    const bool is_input = known.empty() && !tensors.contains(name) && tensors.contains("input");
    return known.emplace_back(is_input ? "input" : name);
  };
  if (exported_) {
    for (const ExportedInput& input : exported_->inputs()) {
      inputs[input.name] = in_type_of(input, check.find(tensors, name_in_file(input.name)), check);
    }
  } else {
    // The first is the module itself.
    const c10::FunctionSchema& schema = script_->get_method("forward").function().getSchema();
    for (const c10::Argument& argument : std::span(schema.arguments()).subspan(1)) {
      const std::string name = name_in_file(argument.name());
      if (tensors.contains(name) || !argument.default_value()) {
        inputs[argument.name()] = check.find(tensors, name);
      }
    }
  }
  check.require_only(tensors, known);
  return inputs;
}

TensorMap ModelFile::example_inputs(std::int64_t rows, std::int64_t length) const {
  if (!exported_) {
    fail("{} is TorchScript, which does not tell the shapes of its arguments; give --data",
         path_.string());
  }
  TensorMap inputs;
  for (ExportedInput& input : exported_->inputs()) {
    if (!input.shape.empty() && input.shape.front() < 0) input.shape.front() = rows;
    if (length == 0 && std::ranges::count(input.shape, -1) > 0) {
      fail("the {} of {} has a dynamic size; give --seq-len or --data", input.name, path_.string());
    }
    std::ranges::replace(input.shape, -1, length);
    inputs[input.name] = at::full(input.shape, input.name.ends_with("mask") ? 1 : 0, input.dtype);
  }
  return inputs;
}

std::optional<std::int64_t> ModelFile::fixed_rows() const {
  for (const ExportedInput& input :
       exported_ ? exported_->inputs() : std::vector<ExportedInput>()) {
    if (!input.shape.empty() && input.shape.front() >= 0) return input.shape.front();
  }
  return std::nullopt;
}

Layers ModelFile::layers() const {
  if (exported_) return exported_->layers();
  fail(
      "{} is TorchScript, which cannot be cut into stages; save the model with torch.export, or "
      "leave out --pp-size",
      path_.string());
}

ExportedLoss ModelFile::call(const TensorMap& inputs) {
  if (exported_) return exported_->loss(inputs);
  const at::Tensor result = first_tensor(script_->forward({}, {inputs.begin(), inputs.end()}));
  if (!result.defined()) fail("{} returns no tensor", path_.string());
  return {.value = result, .is_sum = loss_is_sum_.value_or(false)};
}

}  // namespace muster::hub
