#pragma once

#include <filesystem>

// The files of a model's folder other than its config and its weights.
namespace muster::hub {

bool has_tokenizer(const std::filesystem::path& folder);

/// Throws if the folder has a PEFT adapter.
void refuse_adapter(const std::filesystem::path& folder);

/// Gives `output` the tokenizer, chat templates and generation config of `input`, and removes those
/// of an earlier model, with its adapter and its weights in other formats. A model card and a
/// licence are added where there is none. Any other file stays as it is.
void copy_model_files(const std::filesystem::path& input, const std::filesystem::path& output);

}  // namespace muster::hub
