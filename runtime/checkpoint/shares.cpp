#include "runtime/checkpoint/shares.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/file.h>

#include <chrono>
#include <thread>

#include "base/fail.h"
#include "base/file.h"

namespace muster::state {

Descriptor Shares::open(int rank) const {
  std::error_code told_below;
  std::filesystem::create_directory(folder_, told_below);
  Descriptor file(::open(file_of(rank).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file) fail("cannot write {}: {}", file_of(rank).string(), errno_text());
  // Where there are no locks, a failure shows as a time-out.
  ::flock(file.get(), LOCK_EX | LOCK_NB);
  return file;
}

void Shares::write(const Descriptor& file, const std::string& share) const {
  if (file.write_all(std::as_bytes(std::span(share))) && ::fsync(file.get()) == 0) return;
  fail("cannot write to {}: {}", folder_.string(), errno_text());
}

void Shares::add_missing(const std::vector<std::string>& shares) const {
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    if (std::filesystem::exists(file_of(rank))) continue;
    write(open(rank), shares[static_cast<std::size_t>(rank)]);
  }
}

std::string Shares::read(int rank) const {
  Descriptor opened(::open(file_of(rank).c_str(), O_RDONLY | O_CLOEXEC));
  if (!opened) return {};
  const bool is_let_go = ::flock(opened.get(), LOCK_SH | LOCK_NB) == 0;
  const InputFile file(file_of(rank), std::move(opened));
  std::string share = file.read_text(0, file.size());
  if (share.ends_with('\n')) return share;
  if (is_let_go) fail("rank {} did not finish writing its files", rank);
  return {};
}

void Shares::finish(int ranks, double timeout_seconds,
                    const std::function<void(const std::vector<std::string>&)>& publish) const {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  const auto pause = [&](const std::string& awaited) {
    if (std::chrono::duration<double>(Clock::now() - start).count() > timeout_seconds) {
      fail("{} did not finish within the time-out of {} s", awaited, timeout_seconds);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  };
  const auto taken = std::filesystem::path(folder_).replace_extension(".taken");
  std::vector<std::string> shares;
  while (std::ssize(shares) < ranks && std::filesystem::exists(folder_)) {
    if (std::string share = read(static_cast<int>(shares.size())); !share.empty()) {
      shares.push_back(std::move(share));
    } else {
      pause(fmt::format("rank {}", shares.size()));
    }
  }
  std::error_code error;
  std::filesystem::rename(folder_, taken, error);
  if (!error) {
    const auto release = c10::make_scope_exit([&] { std::filesystem::remove_all(taken, error); });
    publish(shares);
  } else if (error != std::errc::no_such_file_or_directory) {
    fail("cannot rename {}: {}", folder_.string(), error.message());
  }
  // A rank that left now might make the launcher end the one that publishes.
  while (std::filesystem::exists(taken)) pause("the rank that publishes it");
}

}  // namespace muster::state
