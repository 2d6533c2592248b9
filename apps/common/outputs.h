#pragma once

#include <filesystem>
#include <vector>

// Finding out before the work, and not after it, that its result could not be kept.
namespace muster::apps {

/// Makes the folder if it is missing.
void require_writable(const char* flag, const std::filesystem::path& folder);

/// Makes the file's folder if it is missing, and leaves the file as it is. Empty: no file.
void require_writable_file(const char* flag, const std::filesystem::path& file);

/// `flags` names both, as in "--output and --metrics".
void require_different(const char* flags, const std::filesystem::path& first,
                       const std::filesystem::path& second);

/// An input that is a folder stands for the config and the weights in it.
void require_not_an_input(const char* flag, const std::filesystem::path& output,
                          const std::vector<std::filesystem::path>& inputs);

}  // namespace muster::apps
