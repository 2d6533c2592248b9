#include "runtime/checkpoint/directory.h"

#include <algorithm>
#include <random>
#include <regex>
#include <sstream>

#include "base/fail.h"
#include "base/file.h"

namespace muster::state {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAbandonedName = "abandoned-checkpoints.txt";

/// It is never destroyed, because a save may be finished while the process ends.
const std::regex& lasting_regex(const char* pattern) { return *new std::regex(pattern); }

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> entries;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    fail("cannot list {}: {}", folder.string(), error.message());
  }
  return entries;
}

bool is_only_ours(const fs::path& file) {
  static const auto& shard =
      lasting_regex(R"((model|optimizer|ranks)(-\d+)?\.rank-\d+\.safetensors)");
  const std::string name = file.filename().string();
  return name == kManifestName || name == kManifestChecksumName || std::regex_match(name, shard);
}

void move_to(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) fail("cannot rename {} to {}: {}", from.string(), to.string(), error.message());
}

/// What the user has put into a checkpoint's folder goes back to a folder of its name.
void remove_hidden(const fs::path& hidden, const fs::path& former) {
  static const auto& whole = lasting_regex(R"((model|optimizer)(-\d+)?\.safetensors)");
  std::optional<Manifest> manifest;
  try {
    manifest = Manifest::parse(read_manifest_text(hidden));
  } catch (const Error&) {
    manifest.reset();  // Then only the names tell.
  }
  for (const fs::path& entry : entries_of(hidden)) {
    const std::string name = entry.filename().string();
    if (manifest ? manifest->files.contains(name) : std::regex_match(name, whole)) {
      fs::remove(entry);
    }
  }
  for (const fs::path& entry : entries_of(hidden)) {
    if (is_only_ours(entry)) {
      fs::remove(entry);
    } else if (!fs::exists(fs::symlink_status(former / entry.filename()))) {
      fs::create_directory(former);
      move_to(entry, former / entry.filename());
    }
  }
  if (fs::is_empty(hidden)) fs::remove(hidden);
}

}  // namespace

bool is_checkpoint(const fs::path& folder) {
  std::error_code absent;
  return fs::is_directory(folder, absent) && std::ranges::any_of(entries_of(folder), is_only_ours);
}

void require_no_checkpoint(const fs::path& folder, std::string_view what) {
  if (!is_checkpoint(folder)) return;
  fail("{} is a checkpoint itself, so {} must not be saved there; name another folder",
       folder.string(), what);
}

bool is_broken_link(const fs::path& path) {
  std::error_code absent;
  return fs::is_symlink(path, absent) && !fs::exists(path, absent);
}

std::optional<CheckpointDirectory::Item> CheckpointDirectory::Item::named(const std::string& name) {
  static const auto& pattern = lasting_regex(R"(checkpoint-(0|[1-9]\d{0,18})(\.replaced)?)");
  std::smatch match;
  if (!std::regex_match(name, match, pattern)) return std::nullopt;
  return Item{std::stoull(match[1]), match[2].matched};
}

std::string CheckpointDirectory::Item::name() const {
  return fmt::format("checkpoint-{}{}", step, is_replaced ? ".replaced" : "");
}

std::set<CheckpointDirectory::Item> CheckpointDirectory::items() const {
  std::set<Item> found;
  for (const fs::path& entry : entries_of(folder_)) {
    const auto item = Item::named(entry.filename().string());
    if (item && is_checkpoint(entry)) found.insert(*item);
  }
  return found;
}

std::set<CheckpointDirectory::Item> CheckpointDirectory::broken_links() const {
  std::set<Item> found;
  for (const fs::path& entry : entries_of(folder_)) {
    const auto item = Item::named(entry.filename().string());
    if (item && is_broken_link(entry)) found.insert(*item);
  }
  return found;
}

std::set<std::uint64_t> CheckpointDirectory::abandoned() const {
  constexpr std::uint64_t kLargestBytes = std::uint64_t{1} << 26;
  std::set<std::uint64_t> steps;
  std::error_code absent;
  if (!fs::exists(folder_ / kAbandonedName, absent)) return steps;
  std::istringstream names(read_whole_file(folder_ / kAbandonedName, kLargestBytes));
  for (std::string name; names >> name;) {
    const auto item = name.size() < 64 ? Item::named(name) : std::nullopt;
    if (!item) {
      fail("{} must list names such as checkpoint-200, but has '{:.40}'; mend it or remove it",
           (folder_ / kAbandonedName).string(), name);
    }
    steps.insert(item->step);
  }
  return steps;
}

void CheckpointDirectory::list_abandoned(std::uint64_t step,
                                         const std::set<std::uint64_t>& strays) const {
  std::set<Item> all = items();
  all.merge(broken_links());
  std::string text;
  for (const Item& item : all) {
    if (item.step > step || strays.contains(item.step)) text += item.name() + "\n";
  }
  if (text.empty()) {
    fs::remove(fenced_ / kAbandonedName);
  } else {
    write_whole_file(fenced_ / kAbandonedName, text);
  }
}

std::set<std::uint64_t> CheckpointDirectory::strays(const Manifest& next, bool overwrites) const {
  std::set<std::uint64_t> seen;
  std::set<std::uint64_t> found;
  for (const Item& item : items()) {
    Manifest saved;
    try {
      saved = Manifest::parse_unchecked(read_manifest_text(path_of(item)));
    } catch (const Damaged&) {
      continue;
    } catch (const Error&) {
      if (!overwrites) throw;
    }
    if (saved.run != next.run && !overwrites) {
      fail(
          "{} is from another run, whose checkpoints this one would replace. Load it to go on from "
          "it, save to another folder, or set .overwrite",
          path_of(item).string());
    }
    const bool is_ancestor = saved.run == next.run && descends_from(next.line, saved.line);
    // Of two with one step, the newer decides.
    if (seen.insert(item.step).second && !is_ancestor) found.insert(item.step);
  }
  return found;
}

bool CheckpointDirectory::spares(const Item& item, const Standing& standing) const {
  return standing.strays.contains(item.step) && !standing.overwrites &&
         !standing.damaged.contains(path_of(item));
}

fs::path CheckpointDirectory::shares(const std::string& id) const {
  return staging(id).replace_extension(".shares");
}

fs::path CheckpointDirectory::staging(const std::string& id) const {
  return folder_ / (".muster-" + id + ".partial");
}

bool CheckpointDirectory::open_staging(const std::string& id, std::uint64_t step) const {
  const Item item{step};
  if (!Item::named(item.name())) {
    fail("a checkpoint's step is {}, which has more than 19 digits", step);
  }
  require_no_checkpoint(folder_, "further checkpoints");
  const fs::path target = path_of(item);
  std::error_code error;
  if (fs::exists(fs::symlink_status(target, error)) && !is_checkpoint(target) &&
      !(fs::is_directory(target) && fs::is_empty(target))) {
    fail(
        "{} is there already, and is no checkpoint of Muster's; move it away, or save to another "
        "folder",
        target.string());
  }
  make_folders(folder_);
  const bool is_first = fs::create_directory(staging(id), error);
  if (error) fail("cannot write to {}: {}", folder_.string(), error.message());
  return is_first;
}

void CheckpointDirectory::publish(const std::string& id, std::uint64_t step,
                                  const Standing& standing) const {
  const Item item{step};
  const Item replaced{step, true};
  list_abandoned(step, standing.strays);
  for (const Item& old : {item, replaced}) {
    if (!is_checkpoint(path_of(old)) || !spares(old, standing)) continue;
    rename(old.name(), fmt::format("{}.abandoned-{}", old.name(), id));
  }
  if (is_checkpoint(path_of(item))) {
    if (is_checkpoint(path_of(replaced))) {
      hide(standing.damaged.contains(path_of(item)) ? item : replaced);
    }
    if (is_checkpoint(path_of(item))) rename(item.name(), replaced.name());
  }
  rename(staging(id).filename(), item.name());
  if (std::set<std::uint64_t> others = standing.strays; others.erase(step) > 0) {
    list_abandoned(step, others);
  }
  sync_folder(folder_);
}

void CheckpointDirectory::prune(std::uint64_t step, std::size_t limit,
                                const Standing& standing) const {
  std::set<std::uint64_t> kept = {step};
  for (const Item& item : items()) {
    if (item.step > step || (item.step < step && spares(item, standing))) continue;
    const bool has_room = limit == 0 || kept.size() < limit;
    if (item.step == step ? item.is_replaced : !has_room && !kept.contains(item.step)) {
      hide(item);
    } else if (!standing.damaged.contains(path_of(item))) {
      kept.insert(item.step);
    }
  }
}

void CheckpointDirectory::hide(const Item& item) const {
  // A link is the user's, and so is what it points to.
  if (fs::is_symlink(path_of(item)) && !item.is_replaced) return;
  rename(item.name(), fmt::format(".muster-{:x}.{}.discarded", std::random_device()(), item.step));
}

void CheckpointDirectory::rename(const std::string& from, const std::string& to) const {
  move_to(fenced_ / from, fenced_ / to);
}

void CheckpointDirectory::sweep(const std::string& id) const try {
  static const auto& hidden =
      lasting_regex(R"(\.muster-[0-9a-f]+\.(partial|shares|taken|(\d+)\.discarded))");
  for (const fs::path& entry : entries_of(folder_)) {
    const std::string name = entry.filename().string();
    std::smatch match;
    if (!std::regex_match(name, match, hidden) || entry == staging(id) || entry == shares(id)) {
      continue;
    }
    if (!id.empty() && !match[2].matched && fs::exists(entry / kManifestChecksumName)) continue;
    if (match[2].matched && !fs::is_symlink(entry)) {
      remove_hidden(fenced_ / name, fenced_ / ("checkpoint-" + match[2].str()));
    } else {
      fs::remove_all(fenced_ / name);
    }
  }
} catch (const fs::filesystem_error& error) {
  fail("cannot remove the outdated {}: {}", error.path1().string(), error.code().message());
}

}  // namespace muster::state
