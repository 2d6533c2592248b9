#include "runtime/checkpoint/fence.h"

#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "base/elastic.h"
#include "base/fail.h"

namespace muster::state {
namespace {

constexpr std::string_view kLinkPrefix = ".muster-start-";

using Links = std::vector<std::pair<elastic::Generation, std::filesystem::path>>;

Links links_in(const std::filesystem::path& folder) {
  Links links;
  std::error_code absent;
  for (std::filesystem::directory_iterator entry(folder, absent), end; entry != end;
       entry.increment(absent)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(kLinkPrefix)) continue;
    if (const auto generation = elastic::Generation::parse(name.substr(kLinkPrefix.size()))) {
      links.emplace_back(*generation, entry->path());
    }
  }
  return links;
}

[[noreturn]] void fail_superseded(const std::filesystem::path& folder) {
  fail("the job has gone on without this machine, so it must not write to {}", folder.string());
}

}  // namespace

// It makes its link before it looks, so of two starts that come at once, one sees the other.
std::shared_ptr<Fence> Fence::enter(const std::filesystem::path& folder) {
  const auto own = elastic::Generation::of_this_process();
  if (!own || ::access(folder.c_str(), W_OK) != 0) return nullptr;
  static std::map<std::filesystem::path, std::weak_ptr<Fence>> entered;
  std::erase_if(entered, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Fence>& known = entered[std::filesystem::canonical(folder)];
  if (std::shared_ptr<Fence> fence = known.lock()) {
    if (!std::filesystem::is_symlink(fence->path())) fail_superseded(folder);
    return fence;
  }
  const std::filesystem::path link =
      folder / fmt::format("{}{}-{:08x}", kLinkPrefix, own->text(), std::random_device()());
  if (::symlink(".", link.c_str()) != 0) {
    fail("an elastic job needs symbolic links in {}: {}; use another disk", folder.string(),
         errno_text());
  }
  auto fence = std::make_shared<Fence>(link);
  for (const auto& [generation, path] : links_in(folder)) {
    if (generation.job == own->job && generation > *own) fail_superseded(folder);
  }
  known = fence;
  return fence;
}

void Fence::remove_foreign(const std::filesystem::path& folder) {
  const auto own = elastic::Generation::of_this_process();
  for (const auto& [generation, path] : links_in(folder)) {
    if (!own || generation.job != own->job) ::unlink(path.c_str());
  }
}

Fence::~Fence() {
  if (::getpid() == owner_) ::unlink(link_.c_str());
}

bool Fence::evict_earlier() {
  if (std::exchange(has_evicted_, true)) return false;
  const elastic::Generation own = elastic::Generation::of_this_process().value();
  bool has_found = false;
  for (const auto& [generation, path] : links_in(link_)) {
    if (generation.job != own.job || generation >= own) continue;
    has_found = true;
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) {
      fail("cannot remove {}, which an earlier start has left: {}", path.string(), errno_text());
    }
  }
  return has_found;
}

}  // namespace muster::state
