#include "runtime/state/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/comm/agreement.h"
#include "core/text.h"
#include "core/weights/file.h"
#include "runtime/state/shelf.h"
#include "settings/fail.h"

// All ranks try to lock one file, and on each disk one succeeds. The others learn from the file's
// identity whether that was a rank of their job. The system lets go when a process ends.
namespace muster::state {
namespace {

constexpr const char* kLocking = "locking a folder of checkpoints";
constexpr const char* kLockName = ".muster-lock";

/// The same on all machines that mount the file. Nothing is ever written to it.
std::string identity_of(const struct stat& status) {
  return fmt::format("{} {}.{}", status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

bool is_named(const std::filesystem::path& path, const std::string& identity) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 && identity_of(status) == identity;
}

class HeldLock {
 public:
  HeldLock(std::filesystem::path path, std::string identity, Descriptor file)
      : path_(std::move(path)), identity_(std::move(identity)), file_(std::move(file)) {}
  HeldLock(const HeldLock&) = delete;
  HeldLock& operator=(const HeldLock&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): fmt throws only for a bad format.
  ~HeldLock() {
    if (::getpid() == owner_ && is_named(path_, identity_)) ::unlink(path_.c_str());
  }

 private:
  std::filesystem::path path_;
  std::string identity_;
  Descriptor file_;
  pid_t owner_ = ::getpid();
};

struct LockAttempt {
  /// That of the file. Empty if there is nothing to lock.
  std::string identity;
  /// Null if another process has it.
  std::shared_ptr<HeldLock> held;
};

/// Whoever may write to the folder may lock it, also after a crash has left the file.
Descriptor open_lock_file(const std::filesystem::path& path) {
  constexpr int kFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
  struct stat folder {};
  if (::stat(path.parent_path().c_str(), &folder) != 0) return {};
  Descriptor file(::open(path.c_str(), kFlags | O_CREAT, 0600));
  const mode_t writers = folder.st_mode & 0222;
  if (file) ::fchmod(file.get(), writers | (writers << 1) | 0600);
  return file;
}

void mention_no_locks(const std::filesystem::path& folder, int error) {
  static std::once_flag once;
  std::call_once(once, [&] {
    core::notice(fmt::format("{} is not locked, because its file system has no locks: {}",
                             folder.string(), errno_text(error)));
  });
}

LockAttempt try_to_lock(const std::filesystem::path& path, bool is_rank_0) {
  // The accelerators of one process share a lock.
  static std::map<std::pair<dev_t, ino_t>, std::weak_ptr<HeldLock>> held;
  std::erase_if(held, [](const auto& entry) { return entry.second.expired(); });
  // A job that ends removes the file, perhaps just after this one has opened it.
  for (int round = 0; round < 100; ++round) {
    Descriptor file = open_lock_file(path);
    struct stat status {};
    if (!file || ::fstat(file.get(), &status) != 0) return {};
    const std::string identity = identity_of(status);
    std::weak_ptr<HeldLock>& own = held[{status.st_dev, status.st_ino}];
    if (!own.expired()) return {identity, own.lock()};
    if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) return {identity};
      if (is_rank_0) mention_no_locks(path.parent_path(), errno);
      return {};
    }
    if (!is_named(path, identity)) continue;
    const auto lock = std::make_shared<HeldLock>(path, identity, std::move(file));
    own = lock;
    return {identity, lock};
  }
  return {"a file that keeps changing"};
}

/// What is wrong with the folder is left to the load or the save to explain.
bool can_hold_checkpoints(const std::filesystem::path& folder, bool makes_folder) try {
  if (makes_folder) core::make_folders(folder);
  return !is_checkpoint(folder);
} catch (const Error&) {
  return false;
}

}  // namespace

std::shared_ptr<void> lock_folder(core::Communicator& communicator,
                                  const std::filesystem::path& folder, bool makes_folder) {
  // So that all ranks have let go of the locks that they are done with.
  communicator.run(core::barrier(kLocking));
  LockAttempt own;
  core::SharedFailure failure(communicator, kLocking);
  failure.attempt([&] {
    if (!can_hold_checkpoints(folder, makes_folder)) return;
    own = try_to_lock(std::filesystem::absolute(folder) / kLockName, communicator.rank() == 0);
  });
  const auto locked = core::gather_text(communicator, kLocking, own.held ? own.identity : "");
  failure.attempt([&] {
    if (own.identity.empty() || std::ranges::find(locked, own.identity) != locked.end()) return;
    fail(
        "{} is in use by another job, which is still running. End that one, or use another folder; "
        "to read beside it, name one checkpoint in the folder",
        folder.string());
  });
  failure.raise_if_any();
  return own.held;
}

}  // namespace muster::state
