#include "runtime/checkpoint/folder_lock.h"

#include <fcntl.h>
#include <mntent.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <map>
#include <sstream>

#include "base/elastic.h"
#include "base/fail.h"
#include "base/file.h"
#include "core/comm/agreement.h"
#include "runtime/checkpoint/directory.h"
#include "runtime/ranks/job.h"

// All ranks try to lock one file, and on each disk one succeeds. The others learn from the file's
// identity whether that was a rank of their job. The system lets go when a process ends.
//
// Where locks do not reach all machines, a symbolic link names the owner instead. One that a crash
// has left is replaced by a rank on the owner's machine; no other can tell that it has ended.
namespace muster::state {
namespace {

constexpr const char* kLocking = "locking a folder of checkpoints";
constexpr const char* kLockName = ".muster-lock";
constexpr const char* kOwnerName = ".muster-owner";

/// The same on all machines that mount the file. Nothing is ever written to it.
std::string identity_of(const struct stat& status) {
  return fmt::format("{} {}.{}", status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

bool is_named(const std::filesystem::path& path, const std::string& identity) {
  struct stat status{};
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
  /// That of the file, or of the link's owner. Empty if there is nothing to lock.
  std::string identity;
  /// Null if another process has it.
  std::shared_ptr<void> held;
  /// The owner whose link this rank has replaced, and which other ranks may still have seen.
  std::string replaced{};
  bool is_by_link = false;
};

/// Where a process number means one process.
std::string process_space() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::error_code absent;
  return fmt::format("{},{}", host.data(),
                     std::filesystem::read_symlink("/proc/self/ns/pid", absent).string());
}

/// Its space, number and starting time. Empty if it has ended.
std::string name_of_process(pid_t pid) {
  constexpr int kFieldsToStartTime = 19;
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  if (!(fields >> field) || field == "Z") return {};
  for (int i = 0; i < kFieldsToStartTime; ++i) fields >> field;
  return fmt::format("{} {} {}", process_space(), pid, field);
}

bool has_ended(const std::string& owner) {
  std::istringstream words(owner);
  std::string space;
  pid_t pid = 0;
  if (!(words >> space >> pid) || space != process_space() || pid <= 0) return false;
  // Another user's process may be hidden.
  return name_of_process(pid) != owner && (::kill(pid, 0) == 0 || errno != EPERM);
}

std::string owner_in(const std::filesystem::path& link) {
  std::error_code absent;
  return std::filesystem::read_symlink(link, absent).string();
}

/// The accelerators of one process share it.
std::shared_ptr<void> hold_link(const std::filesystem::path& link, const std::string& self) {
  static std::map<std::filesystem::path, std::weak_ptr<void>> held;
  std::erase_if(held, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<void>& own = held[std::filesystem::canonical(link.parent_path())];
  if (!own.expired()) return own.lock();
  const std::shared_ptr<void> hold(new int(::getpid()), [link, self](const int* pid) {
    if (*pid == ::getpid() && owner_in(link) == self) ::unlink(link.c_str());
    delete pid;
  });
  own = hold;
  return hold;
}

LockAttempt lock_by_link(const std::filesystem::path& link) {
  if (::access(link.parent_path().c_str(), W_OK) != 0) return {};
  const std::string self = name_of_process(::getpid());
  LockAttempt attempt{.identity = "an owner that keeps changing", .is_by_link = true};
  for (int round = 0; round < 100; ++round) {
    if (::symlink(self.c_str(), link.c_str()) != 0 && errno != EEXIST) {
      if (errno == ENOSPC || errno == EDQUOT) return {};
      fail("cannot lock {}, which has neither file locks nor symbolic links: {}; use another disk",
           link.parent_path().string(), errno_text());
    }
    const std::string owner = owner_in(link);
    if (owner.empty()) continue;
    if (owner == self) attempt.held = hold_link(link, self);
    if (owner == self || !has_ended(owner)) {
      attempt.identity = owner;
      break;
    }
    if (owner_in(link) == owner && ::unlink(link.c_str()) == 0) attempt.replaced = owner;
  }
  return attempt;
}

/// Whether it is on a network file system that is mounted to keep locks within each machine.
bool has_local_locks(const std::filesystem::path& folder) {
  const std::unique_ptr<FILE, int (*)(FILE*)> mounts(::setmntent("/proc/self/mounts", "re"),
                                                     &::endmntent);
  struct stat own{};
  if (!mounts || ::stat(folder.c_str(), &own) != 0) return false;
  mntent mount{};
  std::vector<char> text(std::size_t{1} << 16);
  while (::getmntent_r(mounts.get(), &mount, text.data(), static_cast<int>(text.size())) !=
         nullptr) {
    for (const char* option :
         {"localflock", "nolock", "nobrl", "local_lock=all", "local_lock=flock"}) {
      struct stat its{};
      if (::hasmntopt(&mount, option) != nullptr && ::stat(mount.mnt_dir, &its) == 0 &&
          its.st_dev == own.st_dev) {
        return true;
      }
    }
  }
  return false;
}

/// Whoever may write to the folder may lock it, also after a crash has left the file.
Descriptor open_lock_file(const std::filesystem::path& path) {
  constexpr int kFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
  struct stat folder{};
  if (::stat(path.parent_path().c_str(), &folder) != 0) return {};
  Descriptor file(::open(path.c_str(), kFlags | O_CREAT, 0600));
  const mode_t writers = folder.st_mode & 0222;
  if (file) ::fchmod(file.get(), writers | (writers << 1) | 0600);
  return file;
}

LockAttempt try_to_lock(const std::filesystem::path& folder) {
  const std::filesystem::path link = folder / kOwnerName;
  if (!owner_in(link).empty() || has_local_locks(folder)) return lock_by_link(link);
  const std::filesystem::path path = folder / kLockName;
  // The accelerators of one process share a lock.
  static std::map<std::pair<dev_t, ino_t>, std::weak_ptr<HeldLock>> held;
  std::erase_if(held, [](const auto& entry) { return entry.second.expired(); });
  // A job that ends removes the file, perhaps just after this one has opened it.
  for (int round = 0; round < 100; ++round) {
    Descriptor file = open_lock_file(path);
    struct stat status{};
    if (!file || ::fstat(file.get(), &status) != 0) return {};
    const std::string identity = identity_of(status);
    std::weak_ptr<HeldLock>& own = held[{status.st_dev, status.st_ino}];
    if (!own.expired()) return {identity, own.lock()};
    if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
      return errno == EWOULDBLOCK ? LockAttempt{identity} : lock_by_link(link);
    }
    if (!is_named(path, identity)) continue;
    const auto lock = std::make_shared<HeldLock>(path, identity, std::move(file));
    own = lock;
    Fence::remove_foreign(folder);
    return {identity, lock};
  }
  return {"a file that keeps changing"};
}

/// What is wrong with the folder is left to the load or the save to explain.
bool can_hold_checkpoints(const std::filesystem::path& folder, bool makes_folder) try {
  if (makes_folder) make_folders(folder);
  return !is_checkpoint(folder);
} catch (const Error&) {
  return false;
}

}  // namespace

FolderLock lock_folder(core::ProcessGroup& process_group, const std::filesystem::path& folder,
                       bool makes_folder) {
  // So that all ranks have let go of the locks that they are done with.
  process_group.run(core::barrier(kLocking));
  std::shared_ptr<Fence> fence;
  bool is_lockable = false;
  core::SharedFailure failure(process_group, kLocking);
  failure.attempt([&] {
    is_lockable = can_hold_checkpoints(folder, makes_folder);
    if (is_lockable) fence = Fence::enter(std::filesystem::absolute(folder));
    if (!fence || detail::Job::of(process_group).membership.local_rank != 0) return;
    if (!fence->evict_earlier()) return;
    for (const char* name : {kLockName, kOwnerName}) ::unlink((fence->path() / name).c_str());
  });
  if (elastic::Generation::of_this_process()) failure.raise_if_any();
  LockAttempt own;
  failure.attempt([&] {
    if (is_lockable) own = try_to_lock(std::filesystem::absolute(folder));
  });
  const auto locked = core::gather_text(
      process_group, kLocking, fmt::format("|{}|{}|", own.held ? own.identity : "", own.replaced));
  const auto is_its = [&](const std::string& text) {
    return text.find("|" + own.identity + "|") != std::string::npos;
  };
  failure.attempt([&] {
    const auto holds = [](const std::string& text) { return !text.starts_with("||"); };
    if (fence && std::ranges::count_if(locked, holds) > 1) {
      fail(
          "{} is not the same folder on all machines, so its checkpoints would be lost with any of "
          "them; an elastic job needs one that they share",
          folder.string());
    }
    if (own.identity.empty() || std::ranges::any_of(locked, is_its)) return;
    if (own.is_by_link) {
      fail(
          "{} is in use by another job ({:.200}). End that one, or use another folder. If it has "
          "crashed, remove {}",
          folder.string(), own.identity, (folder / kOwnerName).string());
    }
    fail(
        "{} is in use by another job, which is still running. End that one, or use another folder; "
        "to read beside it, name one checkpoint in the folder",
        folder.string());
  });
  failure.raise_if_any();
  return {fence, own.held};
}

}  // namespace muster::state
