#include "launcher/elastic/lease.h"

#include <fcntl.h>
#include <fmt/ranges.h>

#include <charconv>
#include <fstream>
#include <tuple>

#include "base/fail.h"

namespace muster::launcher {
namespace {

std::optional<LeaseRecord> latest_record_in(const std::filesystem::path& folder) {
  LeaseRecord record;
  std::error_code absent;
  for (std::filesystem::directory_iterator entry(folder, absent), end; entry != end;
       entry.increment(absent)) {
    const std::string name = entry->path().filename();
    std::int64_t term = 0;
    std::from_chars(name.data(), name.data() + name.size(), term);
    record.term = std::max(record.term, term);
  }
  if (record.term == 0) return std::nullopt;
  std::ifstream file(folder / std::to_string(record.term));
  file >> record.beats >> record.starts >> record.failures >> record.status >> record.port >>
      record.host;
  return file ? record : LeaseRecord{.term = record.term};
}

}  // namespace

Lease::Lease(const Plan& plan, const Secret& secret) {
  const Settings& settings = plan.settings;
  const std::vector<std::string> name =
      settings.rdzv_id.empty() ? plan.command : std::vector{settings.rdzv_id};
  job_ = secret
             .derive(fmt::format("the job {} at {} port {}", name, settings.main_process_ip,
                                 settings.main_process_port))
             .text()
             .substr(0, 16);
  parent_ = std::filesystem::absolute(settings.rdzv_dir.empty()
                                          ? std::filesystem::path(secret.file()).parent_path()
                                          : std::filesystem::path(settings.rdzv_dir)) /
            ".muster-jobs";
  if (settings.rdzv_dir.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(parent_, error);
  if (error || ::access(parent_.c_str(), W_OK) != 0) {
    fail("cannot write to --rdzv-dir {}: {}; name a folder that all machines can write to",
         settings.rdzv_dir, error ? error.message() : errno_text());
  }
}

std::filesystem::path Lease::file_of(std::int64_t term) const {
  return folder() / std::to_string(term);
}

std::optional<LeaseRecord> Lease::read() const { return latest_record_in(folder()); }

// The first term is the time, so that it is above those of a coordinator that had no folder.
std::optional<std::int64_t> Lease::take_after(const std::optional<LeaseRecord>& latest) const {
  using std::chrono::milliseconds;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::int64_t term =
      latest ? latest->term + 1 : std::chrono::duration_cast<milliseconds>(now).count();
  std::error_code no_folder;
  std::filesystem::create_directories(folder(), no_folder);
  const Descriptor made(
      ::open(file_of(term).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!made && latest) return std::nullopt;
  if (!latest) remove_old_jobs();
  return term;
}

// In place and at one length, so that a full disk does not stop it. Closing the file is what makes
// a network file system pass it on.
void Lease::write(const LeaseRecord& record) const {
  const std::string line =
      fmt::format("{:20} {:10} {:10} {:4} {:5} {}\n", record.beats, record.starts, record.failures,
                  record.status, record.port, record.host);
  const Descriptor file(::open(file_of(record.term).c_str(), O_WRONLY | O_CLOEXEC));
  if (file) std::ignore = file.write_all(std::as_bytes(std::span(line)));
}

bool Lease::has_term_after(std::int64_t term) const {
  const std::optional<LeaseRecord> latest = read();
  return latest && latest->term > term;
}

// A job's last record stays for machines that come back after its end, but not for ever.
void Lease::remove_old_jobs() const {
  constexpr std::chrono::days kKept{30};
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(parent_, ignored), end; entry != end;
       entry.increment(ignored)) {
    const std::optional<LeaseRecord> record = latest_record_in(entry->path());
    if (!record) continue;
    std::error_code error;
    const auto written =
        std::filesystem::last_write_time(entry->path() / std::to_string(record->term), error);
    if (!error && written + kKept < std::filesystem::file_time_type::clock::now()) {
      std::filesystem::remove_all(entry->path(), error);
    }
  }
}

}  // namespace muster::launcher
