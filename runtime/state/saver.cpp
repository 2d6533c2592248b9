#include "runtime/state/saver.h"

#include <random>

#include "core/text.h"
#include "runtime/ranks/job.h"
#include "settings/fail.h"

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
void or_notice(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    core::notice(core::plain_message(error));
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): fmt throws only for a bad format.
Saver::~Saver() {
  if (!pending_) return;
  if (communicator_.size() == 1) {
    // What it refers to may be gone by now.
    pending_->options.on_complete = nullptr;
    try {
      wait();
    } catch (const std::exception& error) {
      detail::Job::fail_at_exit(core::plain_message(error));
    }
  } else {
    detail::Job::fail_at_exit(
        fmt::format("{} was not completed; call wait_for_save() before the Accelerator ends",
                    pending_->shelf.path_of({pending_->manifest.step}).string()));
  }
}

Saver::Save Saver::begin(const Order& order) {
  // No file is made unless all ranks have come.
  communicator_.run(core::barrier(kSaving));
  core::require_same(communicator_, "a checkpoint's options and contents", describe(order));
  std::random_device random;
  const std::string id =
      core::broadcast_text(communicator_, kSaving, fmt::format("{:08x}{:08x}", random(), random()));
  Save save{.shelf = Shelf(order.folder), .options = order.options};
  if (run_.empty()) run_ = id;
  save.manifest = {.id = id, .run = run_, .step = order.step, .ranks = communicator_.size()};
  save.manifest.state = order.state;

  core::SharedFailure failure(communicator_, kSaving);
  failure.attempt([&] { save.is_keeper = save.shelf.open_staging(id, order.step); });
  if (save.is_keeper && !order.options.overwrite && !own_folders_.contains(order.folder)) {
    failure.attempt([&] { save.shelf.require_run(run_); });
  }
  raise_if_any(save, failure);
  if (!order.options.overwrite) own_folders_.insert(order.folder);
  // What a crash has left takes room that this save may need.
  if (save.is_keeper) or_notice([&] { save.shelf.sweep(id); });
  return save;
}

std::filesystem::path Saver::save(Order order) {
  Save save = begin(order);
  const std::filesystem::path staging = save.shelf.staging(save.manifest.id);
  std::filesystem::path path = save.shelf.path_of({order.step});
  const bool is_asynchronous = order.options.asynchronous;
  const auto disk = std::make_shared<DiskSink>(staging);
  snapshot_.rewind();
  core::SharedFailure failure(communicator_, kSaving);
  save.written = write_parts(communicator_, std::move(order.parts), order.whole_tensors,
                             is_asynchronous ? static_cast<Sink&>(snapshot_) : *disk, failure);
  if (is_asynchronous) {
    raise_if_any(save, failure);
    save.files = std::async(std::launch::async, [this, disk] {
      snapshot_.replay_into(*disk);
      return disk->finish();
    });
    pending_ = std::move(save);
    return path;
  }
  failure.attempt([&] { save.written.files = disk->finish(); });
  raise_if_any(save, failure);
  complete(std::move(save));
  wait();
  return path;
}

void Saver::poll() {
  if (!pending_) return;
  std::vector<std::uint8_t> is_busy = {pending_->files.wait_for(std::chrono::seconds(0)) !=
                                       std::future_status::ready};
  core::any_rank(communicator_, "asking whether a checkpoint is written", is_busy);
  if (is_busy.front() == 0) complete(*std::exchange(pending_, std::nullopt));
}

void Saver::wait() {
  if (pending_) complete(*std::exchange(pending_, std::nullopt));
  if (sweeping_.valid()) sweeping_.get();
  // So that all ranks find the folder as it stays.
  if (std::exchange(has_cleaned_up_, false)) communicator_.run(core::barrier(kSaving));
}

void Saver::go_on_with(std::string run) {
  if (run != run_) own_folders_.clear();
  run_ = std::move(run);
}

void Saver::free_memory() {
  wait();
  snapshot_ = {};
}

void Saver::raise_if_any(const Save& save, core::SharedFailure& failure) const {
  try {
    failure.raise_if_any([&] {
      if (!save.is_keeper) return;
      std::error_code left_for_the_next_save;
      std::filesystem::remove_all(save.shelf.staging(save.manifest.id), left_for_the_next_save);
    });
  } catch (const Error& error) {
    fail("{} was not saved, and earlier checkpoints are as they were: {}",
         save.shelf.path_of({save.manifest.step}).string(), error.what());
  }
}

void Saver::require_files_kept(const Save& save, core::SharedFailure& failure) const {
  std::vector<std::uint8_t> is_kept;
  for (int rank = 0; rank < communicator_.size(); ++rank) {
    std::error_code absent;
    is_kept.push_back(
        save.is_keeper &&
        std::filesystem::exists(
            save.shelf.staging(save.manifest.id) / file_of_rank(kRanksPart, rank), absent));
  }
  core::any_rank(communicator_, kSaving, is_kept);
  failure.attempt([&] {
    if (is_kept[static_cast<std::size_t>(communicator_.rank())] != 0) return;
    fail(
        "the files of rank {} are gone from {}, or other ranks on that disk cannot see them; does "
        "another job save there?",
        communicator_.rank(), save.shelf.staging(save.manifest.id).string());
  });
  raise_if_any(save, failure);
}

void Saver::publish(const Save& save) const {
  core::SharedFailure failure(communicator_, kSaving);
  if (save.is_keeper) {
    failure.attempt([&] { save.shelf.publish(save.manifest.id, save.manifest.step, damaged_); });
  }
  try {
    failure.raise_if_any();
  } catch (const Error& error) {
    // The files stay, because another disk may have published its part.
    fail(
        "{} was written, but could not be published on every disk; earlier checkpoints are kept: "
        "{}",
        save.shelf.path_of({save.manifest.step}).string(), error.what());
  }
}

void Saver::complete(Save save) {
  core::SharedFailure failure(communicator_, kSaving);
  std::string own;
  failure.attempt([&] {
    if (save.files.valid()) save.written.files = save.files.get();
    // Rank 0's state counts, on every disk.
    if (communicator_.rank() == 0) save.written.state = save.manifest.state;
    own = save.written.text();
  });
  raise_if_any(save, failure);
  require_files_kept(save, failure);
  const std::vector<std::string> shares = core::gather_text(communicator_, kSaving, own);
  Manifest& manifest = save.manifest;
  failure.attempt([&] {
    if (!save.is_keeper) return;
    for (const std::string& text : shares) {
      const Manifest share = Manifest::parse_unchecked(text);
      if (!share.state.is_null()) manifest.state = share.state;
      manifest.add(share);
    }
    write_manifest(save.shelf.staging(manifest.id), manifest);
  });
  raise_if_any(save, failure);
  publish(save);

  const std::filesystem::path path = save.shelf.path_of({manifest.step});
  damaged_.erase(path);
  has_cleaned_up_ = true;
  if (save.is_keeper) or_notice([&] { clean_up(save); });
  if (save.options.on_complete) save.options.on_complete(path);
}

void Saver::clean_up(const Save& save) {
  const std::uint64_t step = save.manifest.step;
  save.shelf.prune(step, save.options.total_limit, damaged_);
  // Removing large files is slow.
  sweeping_ =
      std::async(std::launch::async, [shelf = save.shelf] { or_notice([&] { shelf.sweep(); }); });
  for (const Shelf::Item& item : save.shelf.items()) {
    const std::filesystem::path later = save.shelf.path_of(item);
    if (item.step <= step || damaged_.contains(later) ||
        std::exchange(has_mentioned_later_ones_, true)) {
      continue;
    }
    core::notice(
        fmt::format("{} has a higher number, and would be resumed in place of {}; move it away if "
                    "that is not wanted",
                    later.string(), save.shelf.path_of({step}).string()));
  }
}

}  // namespace muster::state
