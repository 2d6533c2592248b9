#include "apps/common/outputs.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <muster/error.h>
#include <unistd.h>

#include <cstdlib>

namespace muster::apps {

namespace fs = std::filesystem;

namespace {

/// The file itself, or those of a model's folder that the model is made of.
std::vector<fs::path> files_of(const fs::path& input) {
  if (std::error_code absent; !fs::is_directory(input, absent)) return {input};
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(input)) {
    const std::string name = entry.path().filename().string();
    if (name.ends_with("config.json") || name.find(".safetensors") != std::string::npos ||
        name.find(".bin") != std::string::npos) {
      files.push_back(entry);
    }
  }
  return files;
}

[[noreturn]] void refuse_output(const char* flag, const fs::path& path, const std::string& cause) {
  throw Error(fmt::format("cannot write to {} {}: {}", flag, path.string(), cause));
}

/// Why something could not be made at that path. The system's own words often mislead.
std::string cause_for(const fs::path& path, int error) {
  std::error_code absent;
  fs::path nearest = fs::absolute(path);
  while (nearest.has_relative_path() && !fs::exists(fs::symlink_status(nearest, absent))) {
    nearest = nearest.parent_path();
  }
  if (fs::status(nearest, absent).type() == fs::file_type::not_found) {
    return nearest.string() + " is a link to nothing";
  }
  if ((error == ENOTDIR || error == EEXIST) && !fs::is_directory(nearest, absent)) {
    return nearest.string() + " is not a directory";
  }
  if (error == ENOENT) return "the file system of " + nearest.string() + " takes no new files";
  return std::generic_category().message(error);
}

/// Closes the descriptor. 0 if it is one.
int error_of_opening(int descriptor) {
  if (descriptor < 0) return errno;
  ::close(descriptor);
  return 0;
}

void make_folder(const char* flag, const fs::path& output, const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse_output(flag, output, cause_for(folder, error.value()));
}

}  // namespace

void require_writable(const char* flag, const fs::path& folder) {
  make_folder(flag, folder, folder);
  // Permissions do not tell: root has them all, and a server may decide otherwise.
  std::string probe = (folder / ".writable-XXXXXX").string();
  if (const int error = error_of_opening(::mkstemp(probe.data()))) {
    refuse_output(flag, folder, cause_for(probe, error));
  }
  ::unlink(probe.c_str());
}

void require_writable_file(const char* flag, const fs::path& file) {
  if (file.empty()) return;
  std::error_code absent;
  const fs::file_status status = fs::status(file, absent);
  if (fs::is_directory(status) || !file.has_filename()) {
    throw Error(fmt::format("{} {} is a folder; name a file", flag, file.string()));
  }
  if (fs::is_other(status)) return;  // Opening a pipe would be noticed at its other end.
  make_folder(flag, file, fs::absolute(file).parent_path());
  if (const int error =
          error_of_opening(::open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666))) {
    refuse_output(flag, file, cause_for(file, error));
  }
  if (!fs::exists(status)) fs::remove(fs::canonical(file));
}

void require_different(const char* flags, const fs::path& first, const fs::path& second) {
  if (first.empty() || second.empty()) return;
  if (std::error_code absent; fs::is_other(first, absent) || fs::is_other(second, absent)) return;
  if (fs::weakly_canonical(fs::absolute(first)) == fs::weakly_canonical(fs::absolute(second))) {
    throw Error(fmt::format("{} name the same file, {}", flags, first.string()));
  }
}

void require_not_an_input(const char* flag, const fs::path& output,
                          const std::vector<fs::path>& inputs) {
  for (const fs::path& input : inputs) {
    for (const fs::path& file : files_of(input)) {
      if (std::error_code absent; fs::equivalent(output, file, absent)) {
        throw Error(fmt::format("{} would overwrite {}; name another file", flag, file.string()));
      }
    }
  }
}

}  // namespace muster::apps
