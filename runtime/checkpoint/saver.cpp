#include "runtime/checkpoint/saver.h"

#include <fmt/ranges.h>

#include <cstdlib>
#include <random>
#include <sstream>

#include "base/fail.h"
#include "core/text.h"
#include "runtime/ranks/job.h"

namespace muster::state {
namespace {

constexpr const char* kSaving = "saving a checkpoint";

std::vector<std::string> describe(const Saver::Order& order) {
  std::vector<std::string> lines = {
      fmt::format("step {}", order.step), fmt::format("total_limit {}", order.options.total_limit),
      fmt::format("asynchronous {}", order.options.asynchronous),
      fmt::format("overwrite {}", order.options.overwrite),
      "the registered " +
          order.state.at("objects").dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)};
  for (const char* kind : {"optimizers", "schedulers"}) {
    lines.push_back(fmt::format("{} {}", order.state.at(kind).size(), kind));
  }
  for (const Part& part : order.parts) {
    if (part.is_own()) continue;
    for (const Entry& entry : part.entries) {
      if (!entry.is_from_first_replica) lines.push_back(part.name + " " + entry.name);
    }
  }
  return lines;
}

/// Old checkpoints that stay are no reason to stop a run.
void or_warn(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    core::warn(core::plain_message(error));
  }
}

/// `std::exit` runs no destructor of an `Accelerator` on the stack.
std::set<Saver*>& savers_to_finish() {
  static const pid_t owner = ::getpid();
  static auto* const savers = [] {
    std::atexit([] {
      if (::getpid() != owner) return;
      for (Saver* saver : savers_to_finish()) saver->finish_alone();
    });
    return new std::set<Saver*>;
  }();
  return *savers;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): fmt throws only for a bad format.
Saver::~Saver() {
  finish_alone();
  savers_to_finish().erase(this);
}

void Saver::Save::write_manifest_of(const std::vector<std::string>& all_shares) const {
  Manifest whole = manifest;
  for (const std::string& text : all_shares) {
    const Manifest one = Manifest::parse_unchecked(text);
    if (!one.state.is_null()) whole.state = one.state;
    whole.add(one);
  }
  write_manifest(staging(), whole);
}

void Saver::lock(const std::filesystem::path& folder, bool makes_folder) {
  // A program may save each checkpoint to a new folder, and a lock takes a descriptor.
  constexpr std::size_t kMaxFolders = 16;
  FolderLock held = lock_folder(process_group_, folder, makes_folder);
  auto known = std::ranges::find(folders_, folder, &Folder::path);
  if (known == folders_.end()) known = folders_.insert(folders_.end(), Folder{folder});
  folders_.splice(folders_.begin(), folders_, known);
  folders_.front().lock = std::move(held);
  if (folders_.size() > kMaxFolders) folders_.pop_back();
}

Saver::Save Saver::begin(const Order& order) {
  // No file is made unless all ranks have come.
  process_group_.run(core::barrier(kSaving));
  core::require_same(process_group_, "a checkpoint's options and contents", describe(order));
  lock(order.folder, /*makes_folder=*/true);
  std::random_device random;
  const std::string id = core::broadcast_text(process_group_, kSaving,
                                              fmt::format("{:08x}{:08x}", random(), random()));
  const std::shared_ptr<Fence>& fence = folders_.front().lock.fence;
  Save save{.directory = CheckpointDirectory(order.folder, fence ? fence->path() : order.folder),
            .options = order.options};
  if (run_.empty()) run_ = id;
  if (branch_.empty()) branch_ = id;
  ++line_[branch_];
  save.manifest = {
      .id = id, .run = run_, .step = order.step, .ranks = process_group_.size(), .line = line_};
  survey(save);
  // What a crash has left takes room that this save may need.
  if (save.publishes) or_warn([&] { save.directory.sweep(id); });
  return save;
}

void Saver::survey(Save& save) {
  std::optional<CheckpointDirectory::Standing>& known = folders_.front().standing;
  const bool overwrites = save.options.overwrite;
  if (known && known->overwrites != overwrites) known.reset();
  std::string own;
  core::SharedFailure failure(process_group_, kSaving);
  failure.attempt([&] {
    save.publishes = save.directory.open_staging(save.manifest.id, save.manifest.step);
    if (!save.publishes) return;
    const auto strays = known ? known->strays : save.directory.strays(save.manifest, overwrites);
    own = fmt::format(" {}", fmt::join(strays, " "));
  });
  raise_if_any(save, failure);

  save.standing = {.damaged = damaged_, .overwrites = overwrites};
  int disks = 0;
  for (const std::string& text : core::gather_text(process_group_, kSaving, own)) {
    disks += text.empty() ? 0 : 1;
    std::istringstream steps(text);
    for (std::uint64_t step = 0; steps >> step;) save.standing.strays.insert(step);
  }
  save.has_one_disk = disks == 1;
  known = save.standing;
}

std::filesystem::path Saver::save(Order order) {
  Save save = begin(order);
  std::filesystem::path path = save.path();
  const bool is_asynchronous = order.options.asynchronous;
  DiskSink disk(save.staging());
  snapshot_.rewind();
  core::SharedFailure failure(process_group_, kSaving);
  Manifest written = write_parts(process_group_, std::move(order.parts), order.whole_tensors,
                                 is_asynchronous ? static_cast<Sink&>(snapshot_) : disk, failure);
  // Rank 0's state counts, on every disk.
  if (process_group_.rank() == 0) written.state = std::move(order.state);
  if (is_asynchronous) {
    start_writing(std::move(save), std::move(written), failure);
    return path;
  }
  raise_if_any(save, failure);
  save.share = std::async(std::launch::deferred, [&] {
    written.files = disk.finish();
    return written.text();
  });
  complete(std::move(save));
  wait();
  return path;
}

void Saver::start_writing(Save save, Manifest written, core::SharedFailure& failure) {
  Descriptor opened;
  failure.attempt([&] { opened = save.shares().open(process_group_.rank()); });
  raise_if_any(save, failure);
  if (!save.has_one_disk) share_between_disks(save, written);
  auto write = [this, staging = save.staging(), shares = save.shares()](Manifest own,
                                                                        Descriptor file) {
    DiskSink disk(staging);
    snapshot_.replay_into(disk);
    own.files = disk.finish();
    std::string share = own.text();
    shares.write(file, share);
    return share;
  };
  save.share =
      std::async(std::launch::async, std::move(write), std::move(written), std::move(opened));
  pending_ = std::move(save);
  savers_to_finish().insert(this);
}

void Saver::share_between_disks(const Save& save, Manifest written) const {
  std::string own;
  core::SharedFailure failure(process_group_, kSaving);
  failure.attempt([&] {
    written.files = snapshot_.files();
    own = written.text();
  });
  const std::vector<std::string> all = core::gather_text(process_group_, kSaving, own);
  if (save.publishes) failure.attempt([&] { save.shares().add_missing(all); });
  raise_if_any(save, failure);
}

void Saver::poll() {
  if (!pending_) return;
  std::vector<std::uint8_t> is_busy = {pending_->share.wait_for(std::chrono::seconds(0)) !=
                                       std::future_status::ready};
  core::any_rank(process_group_, "asking whether a checkpoint is written", is_busy);
  if (is_busy.front() == 0) complete(*std::exchange(pending_, std::nullopt));
}

void Saver::wait() {
  if (pending_) complete(*std::exchange(pending_, std::nullopt));
  if (sweeping_.valid()) sweeping_.get();
  // So that all ranks find the folder as it stays.
  if (std::exchange(has_cleaned_up_, false)) process_group_.run(core::barrier(kSaving));
}

// See Note [Finishing without the other ranks]. What `on_complete` refers to may be gone by now.
void Saver::finish_alone() {
  if (sweeping_.valid()) sweeping_.wait();
  if (!pending_) return;
  Save save = *std::exchange(pending_, std::nullopt);
  const auto publish_alone = [&](const std::vector<std::string>& shares) {
    save.write_manifest_of(shares);
    save.directory.publish(save.manifest.id, save.manifest.step, save.standing);
    // Otherwise it is not known whether the other disks have succeeded.
    if (!save.has_one_disk) return;
    or_warn([&] {
      save.directory.prune(save.manifest.step, save.options.total_limit, save.standing);
      save.directory.sweep();
    });
  };
  try {
    save.share.get();
    save.shares().finish(process_group_.size(),
                         detail::Job::of(process_group_).settings.timeout_seconds, publish_alone);
    if (!is_checkpoint(save.path())) fail("no rank has published it");
  } catch (const std::exception& error) {
    detail::Job::of(process_group_)
        .fail_at_exit(fmt::format("{} was not saved, and earlier checkpoints are kept: {}",
                                  save.path().string(), core::plain_message(error)));
  }
}

void Saver::start_branch() {
  branch_.clear();
  for (Folder& folder : folders_) folder.standing.reset();
}

void Saver::go_on_from(const Manifest& loaded) {
  run_ = loaded.run;
  line_ = loaded.line;
  start_branch();
}

void Saver::clear() {
  wait();
  snapshot_ = {};
  line_.clear();
  start_branch();
}

void Saver::raise_if_any(const Save& save, core::SharedFailure& failure) const {
  try {
    failure.raise_if_any([&] {
      if (!save.publishes) return;
      std::error_code left_for_the_next_save;
      std::filesystem::remove_all(save.staging(), left_for_the_next_save);
      std::filesystem::remove_all(save.directory.shares(save.manifest.id), left_for_the_next_save);
    });
  } catch (const Error& error) {
    fail("{} was not saved, and earlier checkpoints are as they were: {}", save.path().string(),
         error.what());
  }
}

void Saver::require_files_kept(const Save& save, core::SharedFailure& failure) const {
  std::vector<std::uint8_t> is_kept;
  for (int rank = 0; rank < process_group_.size(); ++rank) {
    std::error_code absent;
    is_kept.push_back(
        save.publishes &&
        std::filesystem::exists(save.staging() / file_of_rank(kRanksPart, rank), absent));
  }
  core::any_rank(process_group_, kSaving, is_kept);
  failure.attempt([&] {
    if (is_kept[static_cast<std::size_t>(process_group_.rank())] != 0) return;
    fail(
        "the files of rank {} are gone from {}, or other ranks on that disk cannot see them; does "
        "another job save there?",
        process_group_.rank(), save.staging().string());
  });
  raise_if_any(save, failure);
}

void Saver::publish(const Save& save) const {
  core::SharedFailure failure(process_group_, kSaving);
  if (save.publishes) {
    failure.attempt(
        [&] { save.directory.publish(save.manifest.id, save.manifest.step, save.standing); });
  }
  try {
    failure.raise_if_any();
  } catch (const Error& error) {
    // The files stay, because another disk may have published its part.
    fail(
        "{} was written, but could not be published on every disk; earlier checkpoints are kept: "
        "{}",
        save.path().string(), error.what());
  }
}

void Saver::complete(Save save) {
  core::SharedFailure failure(process_group_, kSaving);
  std::string own;
  failure.attempt([&] { own = save.share.get(); });
  raise_if_any(save, failure);
  require_files_kept(save, failure);
  const std::vector<std::string> shares = core::gather_text(process_group_, kSaving, own);
  if (save.publishes) failure.attempt([&] { save.write_manifest_of(shares); });
  raise_if_any(save, failure);
  // No other folder is locked while a save is under way.
  std::optional<CheckpointDirectory::Standing> known =
      std::exchange(folders_.front().standing, std::nullopt);
  publish(save);
  if (known) known->strays.erase(save.manifest.step);
  folders_.front().standing = std::move(known);

  damaged_.erase(save.path());
  has_cleaned_up_ = true;
  if (save.publishes) {
    or_warn(
        [&] { save.directory.prune(save.manifest.step, save.options.total_limit, save.standing); });
    // Removing large files is slow.
    sweeping_ = std::async(std::launch::async,
                           [directory = save.directory] { or_warn([&] { directory.sweep(); }); });
  }
  if (save.options.on_complete) save.options.on_complete(save.path());
}

}  // namespace muster::state
