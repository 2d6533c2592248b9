#include <muster/activation_checkpoint.h>
#include <muster/exported.h>

#include "base/fail.h"
#include "core/graph/program.h"
#include "core/io/bad_file.h"
#include "core/text.h"

namespace muster {
namespace {

core::graph::Context::Checkpoint block_checkpointing() {
  if (!detail::checkpointing_is_on()) return {};
  return [](auto first, auto again, detail::Tensors inputs, detail::Tensors buffers) {
    detail::call_checkpointed(std::move(first), std::move(again), std::move(inputs),
                              std::move(buffers), /*is_forced=*/false);
  };
}

}  // namespace

ExportedModule::ExportedModule(std::shared_ptr<const core::graph::Program> program)
    : Module(program->class_name()), program_(std::move(program)) {}

ExportedModule::~ExportedModule() = default;

c10::IValue ExportedModule::forward(const std::vector<c10::IValue>& arguments,
                                    const Keywords& keywords) {
  const core::graph::Signature& signature = program_->signature();
  return signature.nest(
      program_->all_results(signature.flatten(arguments, keywords), block_checkpointing()));
}

ExportedLoss ExportedModule::loss(const TensorMap& batch) {
  const std::vector<c10::IValue> results =
      program_->first_result(program_->signature().flatten(batch), block_checkpointing());
  return {results.front().toTensor(), results.size() > 1 ? results[1].toTensor() : at::Tensor(),
          program_->first_is_sum().value_or(false)};
}

std::optional<bool> ExportedModule::loss_is_sum() const { return program_->first_is_sum(); }

Layers ExportedModule::layers() const { return program_->layers(block_checkpointing); }

void ExportedModule::require_evaluable() const { program_->require_evaluable(); }

std::vector<ExportedInput> ExportedModule::inputs() const {
  return program_->signature().tensor_inputs();
}

std::shared_ptr<ExportedModule> load_exported(const std::filesystem::path& file,
                                              const ExportedOptions& options) {
  if (options.dropout &&
      (std::isnan(*options.dropout) || *options.dropout < 0 || *options.dropout > 1)) {
    fail("load_exported was given the dropout {}; it must be from 0 to 1", *options.dropout);
  }
  const auto input = std::make_shared<const InputFile>(file);
  try {
    core::graph::Archive archive(input);
    const auto program = std::make_shared<core::graph::Program>(archive, options);
    auto model = std::make_shared<ExportedModule>(program);
    program->attach(*model, archive, options);
    return model;
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(file.string())) throw;
    fail("cannot load {}: {}", file.string(), error.what());
  } catch (const nlohmann::json::exception& error) {
    core::refuse_damaged(*input, fmt::format("{:.300}", error.what()));
  } catch (const c10::Error& error) {
    core::refuse_damaged(*input, core::plain_message(error));
  }
}

}  // namespace muster
