#include <muster/models/pretrained.h>

#include <nlohmann/json.hpp>

#include "models/hub/model_files.h"
#include "models/hub/model_folder.h"

namespace muster::models {

Pretrained::Pretrained(PartialState& job, const std::filesystem::path& folder,
                       const PretrainedOptions& options)
    : folder_(std::make_shared<const hub::ModelFolder>(job, folder)),
      model_(folder_->make_language_model({.dropout = options.dropout, .dtype = options.dtype})) {}

PrepareOptions Pretrained::prepare_options() const {
  return folder_->prepare_options(*model_, LoadMode::kAuto);
}

GenerationConfig Pretrained::generation_config() const {
  return folder_->generation_config(model_->traits(), nlohmann::json::object(),
                                    nlohmann::json::object());
}

void Pretrained::save(Accelerator& accelerator, const std::filesystem::path& output) const {
  if (accelerator.is_main_process()) hub::require_replaceable(folder_->path(), output, {});
  const c10::ScalarType dtype = folder_->weights().dtype;
  accelerator.save_model(model_, output, {.dtype = dtype});
  if (accelerator.is_main_process()) {
    folder_->copy_to(output, {model_->name(), dtype, folder_->is_byte_level()});
  }
}

}  // namespace muster::models
