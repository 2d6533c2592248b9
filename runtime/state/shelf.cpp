#include "runtime/state/shelf.h"

#include <algorithm>
#include <random>
#include <regex>

#include "core/weights/file.h"
#include "runtime/state/manifest.h"
#include "settings/fail.h"

namespace muster::state {
namespace {

namespace fs = std::filesystem;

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
  static const std::regex shard(R"((model|optimizer|ranks)(-\d+)?\.rank-\d+\.safetensors)");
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
  static const std::regex whole(R"((model|optimizer)(-\d+)?\.safetensors)");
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

std::optional<Shelf::Item> Shelf::Item::named(const std::string& name) {
  static const std::regex pattern(R"(checkpoint-(0|[1-9]\d{0,18})(\.replaced)?)");
  std::smatch match;
  if (!std::regex_match(name, match, pattern)) return std::nullopt;
  return Item{std::stoull(match[1]), match[2].matched};
}

std::string Shelf::Item::name() const {
  return fmt::format("checkpoint-{}{}", step, is_replaced ? ".replaced" : "");
}

std::set<Shelf::Item> Shelf::items() const {
  std::set<Item> found;
  for (const fs::path& entry : entries_of(folder_)) {
    const auto item = Item::named(entry.filename().string());
    if (item && is_checkpoint(entry)) found.insert(*item);
  }
  return found;
}

std::set<Shelf::Item> Shelf::broken_links() const {
  std::set<Item> found;
  for (const fs::path& entry : entries_of(folder_)) {
    const auto item = Item::named(entry.filename().string());
    if (item && is_broken_link(entry)) found.insert(*item);
  }
  return found;
}

void Shelf::require_run(const std::string& run) const {
  for (const Item& item : items()) {
    try {
      if (Manifest::parse_unchecked(read_manifest_text(path_of(item))).run == run) continue;
    } catch (const Damaged&) {
      continue;
    }
    fail(
        "{} is from another run, whose checkpoints this one would replace. Load it to go on from "
        "it, save to another folder, or set .overwrite",
        path_of(item).string());
  }
}

fs::path Shelf::staging(const std::string& id) const {
  return folder_ / (".muster-" + id + ".partial");
}

bool Shelf::open_staging(const std::string& id, std::uint64_t step) const {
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
  core::make_folders(folder_);
  const bool is_first = fs::create_directory(staging(id), error);
  if (error) fail("cannot write to {}: {}", folder_.string(), error.message());
  return is_first;
}

void Shelf::publish(const std::string& id, std::uint64_t step,
                    const std::set<fs::path>& damaged) const {
  const Item item{step};
  const Item replaced{step, true};
  if (is_checkpoint(path_of(item))) {
    if (is_checkpoint(path_of(replaced))) hide(damaged.contains(path_of(item)) ? item : replaced);
    if (is_checkpoint(path_of(item))) move_to(path_of(item), path_of(replaced));
  }
  move_to(staging(id), path_of(item));
  core::sync_folder(folder_);
}

void Shelf::prune(std::uint64_t step, std::size_t limit, const std::set<fs::path>& damaged) const {
  std::set<std::uint64_t> kept = {step};
  for (const Item& item : items()) {
    if (item.step > step) continue;
    const bool has_room = limit == 0 || kept.size() < limit;
    if (item.step == step ? item.is_replaced : !has_room && !kept.contains(item.step)) {
      hide(item);
    } else if (!damaged.contains(path_of(item))) {
      kept.insert(item.step);
    }
  }
}

void Shelf::hide(const Item& item) const {
  // A link is the user's, and so is what it points to.
  if (fs::is_symlink(path_of(item)) && !item.is_replaced) return;
  move_to(path_of(item),
          folder_ / fmt::format(".muster-{:x}.{}.discarded", std::random_device()(), item.step));
}

void Shelf::sweep(const std::string& id) const try {
  static const std::regex hidden(R"(\.muster-[0-9a-f]+\.(partial|(\d+)\.discarded))");
  for (const fs::path& entry : entries_of(folder_)) {
    const std::string name = entry.filename().string();
    std::smatch match;
    if (!std::regex_match(name, match, hidden) || entry == staging(id)) continue;
    if (!id.empty() && !match[2].matched && fs::exists(entry / kManifestChecksumName)) continue;
    if (match[2].matched && !fs::is_symlink(entry)) {
      remove_hidden(entry, folder_ / ("checkpoint-" + match[2].str()));
    } else {
      fs::remove_all(entry);
    }
  }
} catch (const fs::filesystem_error& error) {
  fail("cannot remove the outdated {}: {}", error.path1().string(), error.code().message());
}

}  // namespace muster::state
