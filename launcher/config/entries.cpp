#include "launcher/config/entries.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/config/accelerate_keys.h"

namespace muster::configuration {
namespace {

const std::set<std::string> kReadSections = {"fsdp_config", "deepspeed_config", "mpirun_config",
                                             "parallelism_config", "tp_config"};
/// Other products define the keys of these.
const std::set<std::string> kVendorSections = {"dynamo_config", "ipex_config", "fp8_config",
                                               "megatron_lm_config"};

bool is_section(const std::string& name) {
  return kReadSections.contains(name) || kVendorSections.contains(name);
}

std::string prefix_of(const std::string& section) {
  if (section == "fsdp_config") return "fsdp_";
  return section == "parallelism_config" ? "parallelism_config_" : "";
}

/// At the top, any name will do, as it does for a flag.
std::vector<std::string> names_in(const std::string& section) {
  std::vector<std::string> names;
  for (const Setting& setting : setting_table()) {
    const std::string& name = setting.name;
    if (section.empty() || (section == "fsdp_config" && name.starts_with("fsdp_")) ||
        (section == "mpirun_config" && name.starts_with("mpirun_")) ||
        (section == "tp_config" && name == "tp_size") ||
        (section == "deepspeed_config" && name.starts_with("gradient_"))) {
      names.push_back(name);
    }
  }
  for (const AccelerateKey& key : accelerate_keys()) {
    if (section.empty() || key.section == section) names.push_back(key.name);
  }
  if (section.empty()) {
    names.insert(names.end(), kReadSections.begin(), kReadSections.end());
    names.insert(names.end(), kVendorSections.begin(), kVendorSections.end());
  }
  return names;
}

/// Python's None, in the ways that it has found into files.
bool is_null(const Entry& entry) {
  const std::string word = lower_snake(entry.text);
  return entry.origin.level == Level::kFile && (word.empty() || word == "none" || word == "null");
}

std::string todays_name(const std::string& name) {
  return name == "fsdp_backward_prefetch_policy" ? "fsdp_backward_prefetch" : name;
}

/// The section in which Accelerate has a key, if it is one. Empty: the top.
std::optional<std::string> home_of(const std::string& name) {
  if (const AccelerateKey* key = find_accelerate_key(name)) return key->section;
  if (find_setting(name) == nullptr) return std::nullopt;
  if (name.starts_with("fsdp_")) return "fsdp_config";
  return name.starts_with("mpirun_") ? "mpirun_config" : "";
}

/// Says where the entry belongs, if that is known to be outside its section. Throws if the result
/// depends on it.
bool note_misplaced(const Entry& entry, Warnings& warnings) {
  const std::optional<std::string> home = home_of(entry.key);
  if (entry.section.empty() || !home || *home == entry.section) return false;
  const std::string problem =
      fmt::format("{} has no effect under {:.100}; it belongs {}", entry.origin.describe(),
                  entry.section, home->empty() ? "at the top, with no indent" : "under " + *home);
  if (changes_result(entry.key) && !is_null(entry)) throw Error(problem);
  warnings.push_back(problem);
  return true;
}

}  // namespace

bool outranks(const Entry& entry, const Entry& other) {
  return std::pair(entry.origin.level, entry.origin.file.empty()) >
         std::pair(other.origin.level, other.origin.file.empty());
}

bool agree(const std::string& name, const Entry& entry, const Entry& other) {
  return settings_of({{name, {entry.text, entry.origin}}}) ==
         settings_of({{name, {other.text, other.origin}}});
}

std::string stated(const Entry& entry) {
  return fmt::format("{} is '{:.200}'", entry.origin.describe(), entry.text);
}

int whole_number(const Entry& entry, int lowest, int highest) {
  try {
    return parse_number(entry.text, lowest, highest);
  } catch (const Error& error) {
    fail("{}: {}", stated(entry), error.what());
  }
}

Entries::Entries(const Document& document, Warnings& warnings) {
  // Another platform has other keys, and is the better explanation for those.
  for (const Entry& entry : document) {
    if (entry.key != "compute_environment" || is_null(entry)) continue;
    const AccelerateKey& key = *find_accelerate_key(entry.key);
    if (!key.asks_for_nothing(entry.text)) fail("{}: {}", stated(entry), key.refusal);
  }
  for (const Entry& entry : document) index(entry, warnings);
}

void Entries::index(const Entry& entry, Warnings& warnings) {
  const std::string section = entry.section.substr(0, entry.section.find('.'));
  if (kVendorSections.contains(section)) {
    // They have back ends of their own.
    if (entry.key != "backend" && note_misplaced(entry, warnings)) return;
    const AccelerateKey* key = find_accelerate_key(entry.key);
    const bool is_quiet = is_null(entry) || as_boolean(entry.text) == false ||
                          (key != nullptr && key->asks_for_nothing(entry.text));
    if (!is_quiet) set_aside(entry);
    return;
  }
  if (!section.empty() && !is_section(section)) {
    const std::vector<std::string> valid = names_in("");
    if (std::ranges::count(valid, section) > 0) {
      fail("{} takes a value, but {} is indented under it", section, entry.origin.describe());
    }
    fail("unknown section {:.100}, above {}; the nearest valid name is {}", section,
         entry.origin.describe(), nearest(section, valid).name);
  }
  if (section.empty() && is_section(entry.key)) {
    if (!is_null(entry)) fail("{}: expected keys, indented under it", stated(entry));
    return;
  }

  Entry named = entry;
  named.may_be_idle = entry.origin.level == Level::kFile;
  if (const std::string prefix = prefix_of(section); !named.key.starts_with(prefix)) {
    named.key.insert(0, prefix);
  }
  const std::vector<std::string> valid = names_in(section);
  if (section != entry.section || std::ranges::count(valid, named.key) == 0) {
    if (note_misplaced(entry, warnings)) return;
    if (entry.key.find_first_not_of("0123456789") == std::string::npos) {
      fail("{} stands where a key should; write decimals with a point", entry.origin.describe());
    }
    // Accelerate lets any key pass inside a section, so files have strays. A slip is another thing.
    constexpr std::size_t kMaxSlips = 3;
    const std::size_t edits = nearest(named.key, valid).edits;
    if (section.empty() || (edits > 0 && edits <= kMaxSlips)) {
      throw Error(unknown_key_message(named, valid));
    }
    warnings.push_back(unknown_key_message(named, valid) + ". It has no effect there");
    return;
  }

  const std::string name = todays_name(named.key);
  const std::optional<Entry> earlier = take(name);
  if (earlier && entry.origin.level == Level::kFile && earlier->text != entry.text) {
    warnings.push_back(
        fmt::format("{}, but {}; the later one counts", stated(*earlier), stated(entry)));
  }
  // Accelerate's word for no clipping, which under DeepSpeed is not the default.
  if (name == "gradient_clipping" && lower_snake(entry.text) == "none") named.text = "0";
  if (!is_null(named)) add(name, std::move(named));
}

const Entry* Entries::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

const Entry* Entries::find_in(const std::string& section) const {
  for (const auto& [name, entry] : entries_) {
    if (entry.section == section) return &entry;
  }
  return nullptr;
}

std::optional<Entry> Entries::take(const std::string& name) {
  auto node = entries_.extract(name);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

std::optional<Entry> Entries::take_if_true(const std::string& name) {
  std::optional<Entry> entry = take(name);
  if (!entry) return entry;
  const std::optional<bool> value = as_boolean(entry->text);
  if (!value) fail("{}: expected true or false", stated(*entry));
  return *value ? entry : std::nullopt;
}

void Entries::add(const std::string& name, Entry entry) {
  entries_.emplace(name, std::move(entry));
}

void Entries::add(const Layer& layer) {
  for (const auto& [name, given] : layer) {
    add(name, {.key = name, .text = given.text, .origin = given.origin});
  }
}

void Entries::lay_under(Entries upper) {
  upper.entries_.merge(entries_);
  entries_ = std::move(upper.entries_);
  idle_.insert(idle_.end(), upper.idle_.begin(), upper.idle_.end());
}

void Entries::imply(const std::string& name, const std::string& text, const Entry& source) {
  const Entry* rival = find(name);
  if (rival != nullptr && !outranks(*rival, source) && !outranks(source, *rival) &&
      !agree(name, *rival, {.text = text, .origin = source.origin})) {
    fail("{}, which makes {} {}, but {}; leave one of them out", stated(source), name, text,
         stated(*rival));
  }
  suggest(name, text, source);
}

void Entries::suggest(const std::string& name, const std::string& text, const Entry& source) {
  if (const Entry* rival = find(name); rival != nullptr && !outranks(source, *rival)) return;
  entries_.insert_or_assign(
      name,
      Entry{.key = name, .text = text, .origin = source.origin, .may_be_idle = source.may_be_idle});
}

bool Entries::is_true(const std::string& name) const {
  const Entry* entry = find(name);
  return entry != nullptr && as_boolean(entry->text) == true;
}

void Entries::set_aside(const Entry& entry) { idle_.push_back(entry.origin); }

void Entries::set_aside_section(const std::string& section) {
  std::erase_if(entries_, [&](const auto& named) {
    if (named.second.section != section) return false;
    if (as_boolean(named.second.text).value_or(true)) set_aside(named.second);
    return true;
  });
}

Layer Entries::finish(Warnings& warnings) && {
  Layer layer;
  for (const auto& [name, entry] : entries_) {
    if (const Setting* setting = find_setting(name)) {
      layer[name] = value_for(*setting, entry);
      layer[name].may_be_idle = entry.may_be_idle;
    } else if (const AccelerateKey& key = *find_accelerate_key(name);
               !key.asks_for_nothing(entry.text)) {
      if (!key.refusal.empty()) fail("{}: {}", stated(entry), key.refusal);
      set_aside(entry);
    }
  }
  if (idle_.empty()) return layer;

  std::ranges::stable_sort(idle_, {}, [](const Origin& at) { return std::tie(at.file, at.line); });
  std::string list;
  std::string file;
  for (const Origin& origin : idle_) {
    const bool names_file = std::exchange(file, origin.file) != origin.file;
    list += list.empty() ? "" : ", ";
    list += names_file || file.empty() ? origin.describe()
                                       : fmt::format("{:.100} (line {})", origin.name, origin.line);
  }
  warnings.push_back("no effect here: " + list);
  return layer;
}

}  // namespace muster::configuration
