#pragma once

#include <filesystem>
#include <vector>

// The files of a model's folder other than its config and its weights.
namespace muster::hub {

bool has_tokenizer(const std::filesystem::path& folder);

/// Throws if the folder has a PEFT adapter.
void refuse_adapter(const std::filesystem::path& folder);

/// Throws if saving the model of `input` to `output` would cost one of the files `data`, or would
/// remove files from a folder that holds no model.
void require_replaceable(const std::filesystem::path& input, const std::filesystem::path& output,
                         const std::vector<std::filesystem::path>& data);

/// Throws if an adapter must not be saved there.
void require_room_for_adapter(const std::filesystem::path& output);

/// Gives `output` the tokenizer, chat templates and generation config of `input`, and removes those
/// of an earlier model, with its adapter and its weights in other formats. A model card and a
/// licence are added where there is none. Any other file stays as it is. Returns what it removed.
std::vector<std::filesystem::path> copy_model_files(const std::filesystem::path& input,
                                                    const std::filesystem::path& output);

}  // namespace muster::hub
