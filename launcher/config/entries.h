#pragma once

#include <optional>

#include "launcher/config/document.h"

namespace muster::configuration {

/// What an Accelerate file or a command line says and that has yet to be translated, by the names
/// that flags have. Old spellings are renamed, and nulls are left out.
class Entries {
 public:
  /// Throws at an unknown key.
  Entries(const Document& document, Warnings& warnings);

  const Entry* find(const std::string& name) const;
  /// Any entry of that section, or null.
  const Entry* find_in(const std::string& section) const;
  std::optional<Entry> take(const std::string& name);
  /// Throws unless the value is one.
  std::optional<Entry> take_if_true(const std::string& name);
  /// Does nothing if that name has an entry.
  void add(const std::string& name, Entry entry);
  /// For values that bear the names of settings already.
  void add(const Layer& layer);
  /// Replaces the entries whose names `upper` has.
  void lay_under(Entries upper);
  /// Gives a setting the value that `source` implies, unless its entry outranks that. Throws if one
  /// of the same rank has another value.
  void imply(const std::string& name, const std::string& text, const Entry& source);
  /// The same, but an entry of the same rank stays.
  void suggest(const std::string& name, const std::string& text, const Entry& source);
  bool is_true(const std::string& name) const;
  /// Keeps an entry for the notice about those with no effect.
  void set_aside(const Entry& entry);
  void set_aside_section(const std::string& section);

  /// Returns what is left and has the name of a setting. Of the rest, it refuses what is not
  /// supported, and makes one notice of what asks for something in vain.
  Layer finish(Warnings& warnings) &&;

 private:
  void index(const Entry& entry, Warnings& warnings);

  std::map<std::string, Entry> entries_;
  std::vector<Origin> idle_;
};

/// As in `num_processes (config.yaml, line 3) is '8'`.
std::string stated(const Entry& entry);
/// By level. A file that a flag has brought in comes after the flags themselves.
bool outranks(const Entry& entry, const Entry& other);
/// Whether they give the setting the same value. Throws if one is not valid.
bool agree(const std::string& name, const Entry& entry, const Entry& other);
int whole_number(const Entry& entry, int lowest, int highest);

}  // namespace muster::configuration
