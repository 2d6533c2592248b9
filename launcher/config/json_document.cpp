#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/config/document.h"

namespace muster::configuration {
namespace {

/// Makes entries of the parser's events, since its tree would have no line numbers.
class JsonReader final : public nlohmann::json::json_sax_t {
 public:
  explicit JsonReader(const ConfigText& source) : source_(source), stream_(source.text) {}

  Document read() && {
    nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json,
                              /*strict=*/true, /*ignore_comments=*/true);
    if (!is_object_) fail(R"({} does not hold a JSON object, as in {{"key": 1}})", source_.file);
    return std::move(document_);
  }

  bool null() override { return add(""); }
  bool boolean(bool value) override { return add(fmt::to_string(value)); }
  bool number_integer(number_integer_t value) override { return add(fmt::to_string(value)); }
  bool number_unsigned(number_unsigned_t value) override { return add(fmt::to_string(value)); }
  bool number_float(number_float_t /*value*/, const string_t& text) override { return add(text); }
  bool string(string_t& text) override { return add(trimmed(text)); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool key(string_t& name) override {
    count();
    if (list_depth_ > 0) return true;
    Object& object = objects_.back();
    entry_ = entry_at(object.section, name, source_.file, present_line());
    object.keys.require_no_section(entry_);
    object.if_empty.reset();
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    if (list_depth_ > 0) return enter_list();
    is_object_ = true;
    if (objects_.empty()) {
      objects_.emplace_back();
    } else {
      objects_.push_back({.section = path_of(entry_), .named_by = entry_, .if_empty = entry_});
    }
    return check_depth();
  }

  bool end_object() override {
    if (list_depth_ > 0) return leave_list();
    const Object object = std::move(objects_.back());
    objects_.pop_back();
    if (object.if_empty) {
      document_.push_back(*object.if_empty);
    } else if (!objects_.empty()) {
      objects_.back().keys.add_section(object.named_by);
    }
    return true;
  }

  bool start_array(std::size_t /*size*/) override { return enter_list(); }
  bool end_array() override { return leave_list(); }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // Before the cause stand the library's number for it, and perhaps its place.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    if (cause.starts_with("parse error")) cause.remove_prefix(cause.find(": ") + 2);
    fail_syntax(source_, static_cast<std::size_t>(present_line()),
                fmt::format("{:.200}. JSON has text in double quotes, a point in decimals, and "
                            "commas only between values",
                            cause));
  }

 private:
  struct Object {
    std::string section;
    Entry named_by;
    /// What stands for it while it has no keys.
    std::optional<Entry> if_empty;
    SectionKeys keys;
  };

  /// That of the last character which the parser has read.
  int present_line() {
    const std::streamoff read = stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    const auto end = source_.text.begin() + std::max<std::streamoff>(read - 1, 0);
    return 1 + static_cast<int>(std::count(source_.text.begin(), end, '\n'));
  }

  bool add(std::string_view text) {
    count();
    if (list_depth_ == 0) {
      entry_.text = text;
      document_.push_back(entry_);
    } else if (list_depth_ == 1) {
      if (std::exchange(entry_.is_list, true)) entry_.text += ',';
      entry_.text += text;
    }
    return true;
  }

  bool enter_list() {
    if (list_depth_ == 1) add(kNestedValues);
    ++list_depth_;
    return check_depth();
  }

  bool leave_list() {
    if (--list_depth_ == 0) document_.push_back(entry_);
    return true;
  }

  bool check_depth() const {
    if (std::ssize(objects_) + list_depth_ > kDeepestNesting) fail_too_deep(source_.file);
    return true;
  }

  void count() {
    if (++values_ > kMaxValues) fail_too_many_values(source_.file);
  }

  const ConfigText& source_;
  std::istringstream stream_;
  Document document_;
  /// Those that are open, outside lists.
  std::vector<Object> objects_;
  /// How many arrays and objects are open, from the outermost array on.
  int list_depth_ = 0;
  /// That of the last key.
  Entry entry_;
  std::size_t values_ = 0;
  bool is_object_ = false;
};

}  // namespace

Document parse_json(const ConfigText& source) {
  if (trimmed(source.text).empty()) fail("{} is empty; check the path", source.file);
  return JsonReader(source).read();
}

}  // namespace muster::configuration
