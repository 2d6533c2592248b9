#include "runtime/checkpoint/search.h"

#include <fmt/ranges.h>

#include <sstream>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/text.h"
#include "runtime/checkpoint/directory.h"

namespace muster::state {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSearching = "looking for a checkpoint";

/// Where a checkpoint may be: under its name, or under its other one on a disk where a save of the
/// same step got further or less far. See Note [Publishing].
using Places = std::vector<fs::path>;

std::string broken_link_text(const fs::path& link) {
  return fmt::format("{} is a link to {}, which does not exist", link.string(),
                     fs::read_symlink(link).string());
}

/// The save's hidden folder, if a crash came after another disk's rename and before this one's.
fs::path unpublished(const fs::path& place, const std::string& id, const std::string& text) try {
  const fs::path staging = CheckpointDirectory(place.parent_path()).staging(id);
  return read_manifest_text(staging) == text ? staging : fs::path();
} catch (const Error&) {
  return {};
}

/// Drops those that any rank's disk lists as abandoned, unless there are no others.
void drop_abandoned(core::ProcessGroup& process_group, const CheckpointDirectory& directory,
                    std::set<CheckpointDirectory::Item>& items) {
  std::vector<std::uint8_t> is_abandoned(items.size());
  core::SharedFailure failure(process_group, kSearching);
  failure.attempt([&] {
    const std::set<std::uint64_t> steps = directory.abandoned();
    std::ranges::transform(items, is_abandoned.begin(), [&](const CheckpointDirectory::Item& item) {
      return steps.contains(item.step);
    });
  });
  failure.raise_if_any();
  core::any_rank(process_group, kSearching, is_abandoned);
  if (std::ranges::count(is_abandoned, 0) == 0) return;
  if (is_abandoned.front() != 0 && process_group.rank() == 0) {
    core::warn(fmt::format("passing over {}, which the run has abandoned; name it to load it",
                           directory.path_of(*items.begin()).string()));
  }
  auto item = items.begin();
  for (const std::uint8_t drops : is_abandoned) {
    item = drops != 0 ? items.erase(item) : std::next(item);
  }
}

/// Those that any rank sees, the newest first.
std::vector<Places> candidates(core::ProcessGroup& process_group, const fs::path& path) {
  constexpr const char* kItself = ".";
  const CheckpointDirectory directory(path);
  std::string own;
  core::SharedFailure failure(process_group, kSearching);
  failure.attempt([&] {
    for (fs::path part = path; part.has_relative_path(); part = part.parent_path()) {
      if (is_broken_link(part)) throw Error(broken_link_text(part) + "; is its disk mounted?");
    }
    if (is_checkpoint(path)) own = kItself;
    for (const CheckpointDirectory::Item& item : directory.items()) own += " " + item.name();
    for (const CheckpointDirectory::Item& item : directory.broken_links()) own += " " + item.name();
  });
  failure.raise_if_any();

  std::set<CheckpointDirectory::Item> items;
  for (const std::string& text : core::gather_text(process_group, kSearching, own)) {
    if (text.starts_with(kItself)) return {{path}};
    std::istringstream names(text);
    for (std::string name; names >> name;) {
      if (const auto item = CheckpointDirectory::Item::named(name)) items.insert(*item);
    }
  }
  if (!items.empty()) drop_abandoned(process_group, directory, items);
  std::vector<Places> found;
  found.reserve(items.size());
  for (const CheckpointDirectory::Item& item : items) {
    found.push_back({directory.path_of(item), directory.path_of({item.step, !item.is_replaced})});
  }
  return found;
}

Reader open_checkpoint(core::ProcessGroup& process_group, const Places& places) {
  std::vector<std::string> texts(places.size());
  std::string damage;
  core::SharedFailure failure(process_group, kSearching);
  failure.attempt([&] {
    for (std::size_t i = 0; i < places.size(); ++i) {
      try {
        if (is_broken_link(places[i])) throw Damaged(broken_link_text(places[i]));
        if (is_checkpoint(places[i])) texts[i] = read_manifest_text(places[i]);
      } catch (const Damaged& error) {
        if (i == 0) damage = error.what();
      }
    }
  });
  failure.raise_if_any();

  constexpr const char* kFound = "found";
  const auto reports =
      core::gather_text(process_group, kSearching, texts.front().empty() ? damage : kFound);
  const auto finder = std::ranges::find(reports, kFound);
  if (finder == reports.end()) throw Damaged(std::ranges::max(reports));
  const std::string text = core::broadcast_text(process_group, kSearching, texts.front(),
                                                static_cast<int>(finder - reports.begin()));
  const auto same = std::ranges::find(texts, text);
  Manifest manifest = Manifest::parse(text);
  fs::path own = same != texts.end() ? places[static_cast<std::size_t>(same - texts.begin())]
                                     : unpublished(places.front(), manifest.id, text);
  return {process_group, std::move(manifest), std::move(own)};
}

}  // namespace

bool load_newest(core::ProcessGroup& process_group, const fs::path& path,
                 std::set<fs::path>& damaged,
                 const std::function<void(Reader&, const fs::path&)>& load) {
  const std::vector<Places> all = candidates(process_group, path);
  for (auto places = all.begin(); places != all.end(); ++places) {
    try {
      Reader reader = open_checkpoint(process_group, *places);
      load(reader, places->front());
      return true;
    } catch (const Damaged& error) {
      const std::string finding =
          fmt::format("the checkpoint {} is damaged: {}", places->front().string(), error.what());
      if (places + 1 == all.end()) {
        fail("{}. {}", finding,
             places->front() == path
                 ? "Copy it again, or name its parent folder to load the one before"
                 : "There is no older one; restore it, or move it away to start afresh");
      }
      damaged.insert(places->front());
      if (process_group.rank() == 0) {
        core::warn(fmt::format("{}. Falling back to {}", finding, (places + 1)->front().string()));
      }
    }
  }
  return false;
}

void fail_no_checkpoint(const fs::path& path) {
  std::error_code absent;
  fail("{} {}; name a folder that save_state() has written to, or one checkpoint in it",
       path.string(), fs::exists(path, absent) ? "holds no checkpoint" : "does not exist");
}

}  // namespace muster::state
