#include "base/secret_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <span>

#include "base/descriptor.h"
#include "base/fail.h"
#include "base/network.h"
#include "base/table.h"
#include "base/text.h"

namespace muster {
namespace {

constexpr off_t kLargestSecretBytes = 64 << 10;

[[noreturn]] void refuse_secret(const std::string& file, const std::string& cause) {
  fail("cannot use the secret file {} on {}: {}", file, host_name(), cause);
}

std::string how_to_make(const std::string& file) {
  return fmt::format(
      "copy it from the job's other machines, or make one: (umask 077; head -c 32 /dev/urandom | "
      "base64 > {})",
      shell_word(file));
}

/// Returns its size.
std::size_t check_private(const std::string& file, const Descriptor& opened) {
  struct stat status{};
  if (::fstat(opened.get(), &status) != 0) refuse_secret(file, errno_text());
  if (!S_ISREG(status.st_mode)) refuse_secret(file, "it is not a plain file; check the path");
  if (status.st_uid != ::geteuid()) {
    refuse_secret(file, fmt::format("it belongs to another user ({}); name one of your own with "
                                    "--secret-file",
                                    status.st_uid));
  }
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    refuse_secret(file,
                  fmt::format("other users can read or change it (mode {:o}); run chmod 600 {}",
                              status.st_mode & ACCESSPERMS, shell_word(file)));
  }
  if (status.st_size > kLargestSecretBytes) {
    refuse_secret(
        file, fmt::format("it is larger than {} KiB; check the path", kLargestSecretBytes >> 10));
  }
  return static_cast<std::size_t>(status.st_size);
}

Secret read_secret(const std::filesystem::path& path, bool follows_links = true) {
  const std::string file = std::filesystem::absolute(path);
  // Opening a pipe would else wait for a writer.
  const Descriptor opened(
      ::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | (follows_links ? 0 : O_NOFOLLOW)));
  if (!opened && errno == ENOENT) refuse_secret(file, "it does not exist; " + how_to_make(file));
  if (!opened) refuse_secret(file, errno_text() + "; name one of your own with --secret-file");
  std::string bytes(check_private(file, opened), '\0');
  if (::read(opened.get(), bytes.data(), bytes.size()) != std::ssize(bytes)) {
    refuse_secret(file, "it cannot be read whole");
  }
  // Any bytes will do, but what an editor adds does not count.
  if (bytes.starts_with(kByteOrderMark)) bytes.erase(0, kByteOrderMark.size());
  std::erase_if(bytes, [](char byte) { return byte == '\r' || byte == '\n'; });
  if (trimmed(bytes).empty()) refuse_secret(file, "it is empty; " + how_to_make(file));
  return Secret(std::string(trimmed(bytes)), file);
}

/// The file appears whole, and of several processes that make it at once, the first wins.
std::error_code make_secret_unless_there(const std::filesystem::path& file) {
  std::error_code error;
  if (std::filesystem::exists(std::filesystem::symlink_status(file, error))) return {};
  std::filesystem::create_directories(file.parent_path(), error);
  if (error) return error;
  std::string draft = file.string() + ".XXXXXX";
  const Descriptor opened(::mkostemp(draft.data(), O_CLOEXEC));
  if (!opened) return {errno, std::generic_category()};
  const std::string line = Secret::random().text() + "\n";
  if (!opened.write_all(std::as_bytes(std::span(line))) || ::fsync(opened.get()) != 0 ||
      (::link(draft.c_str(), file.c_str()) != 0 && errno != EEXIST)) {
    error = {errno, std::generic_category()};
  }
  ::unlink(draft.c_str());
  return error;
}

/// Empty for a user without a home folder.
std::optional<std::filesystem::path> own_secret_file() {
  const std::filesystem::path base =
      with_home(environment_variable("XDG_CONFIG_HOME").value_or(""));
  if (base.is_absolute()) return base / "muster/secret";
  const std::filesystem::path home = environment_variable("HOME").value_or("");
  std::error_code absent;
  if (!std::filesystem::is_directory(home, absent)) return std::nullopt;
  return home / ".config/muster/secret";
}

}  // namespace

Secret load_secret(const std::string& file, bool is_one_machine) {
  if (!file.empty()) return read_secret(with_home(file));
  std::optional<std::filesystem::path> own = own_secret_file();
  std::error_code error;
  if (own) error = make_secret_unless_there(*own);
  const bool is_temporary = (!own || error) && is_one_machine;
  if (is_temporary) {
    own = fmt::format("{}/muster-secret-{}", environment_variable("TMPDIR").value_or("/tmp"),
                      ::geteuid());
    error = make_secret_unless_there(*own);
  }
  // Anyone can put a link into the temporary folder.
  if (own && !error) return read_secret(*own, /*follows_links=*/!is_temporary);
  fail(
      "cannot make a secret for the job on {}: {}. Name a file that is the same on all of its "
      "machines, with --secret-file or MUSTER_SECRET_FILE",
      host_name(),
      own ? fmt::format("{}: {}", own->string(), error.message()) : "there is no home folder");
}

Secret secret_from_environment(bool is_one_machine) {
  if (const auto given = environment_variable(kJobSecretVariable)) return Secret(*given);
  Settings settings;
  setting_named("secret_file").assign_from_environment(settings);
  return load_secret(settings.secret_file, is_one_machine);
}

}  // namespace muster
