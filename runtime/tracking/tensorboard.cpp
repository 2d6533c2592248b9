// The field numbers are those of TensorBoard's event.proto, summary.proto and tensor.proto, and of
// its hparams plugin.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "runtime/tracking/event_format.h"
#include "runtime/tracking/file_trackers.h"
#include "runtime/tracking/log_file.h"

namespace muster::detail {
namespace events {
namespace {

/// A reader refuses a whole event over one byte that is not UTF-8.
std::string valid_utf8(const std::string& text) {
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace))
      .get<std::string>();
}

/// TensorBoard takes text for Markdown, and shows it unchanged only as a block of code.
std::string as_code_block(const std::string& text) {
  std::string block = "    ";
  for (std::size_t i = 0; i < text.size(); ++i) {
    block += text[i];
    if (text[i] == '\n' || (text[i] == '\r' && text[i + 1] != '\n')) block += "    ";
  }
  return block;
}

double number_of(const LogValue::Variant& value) {
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? 1 : 0;
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return static_cast<double>(*integer);
  return std::get<double>(value);
}

/// `Summary.value`.
std::string summary_value(const std::string& tag, const std::string& content) {
  return bytes_field(1, bytes_field(1, valid_utf8(tag)) + content);
}

/// `Summary.Value.metadata`.
std::string for_plugin(const std::string& name, const std::string& content = "") {
  return bytes_field(9, bytes_field(1, bytes_field(1, name) + bytes_field(2, content)));
}

std::string summary_of(const std::string& name, const LogValue::Variant& value) {
  const auto* text = std::get_if<std::string>(&value);
  if (text == nullptr) {
    return summary_value(name, float_field(2, static_cast<float>(number_of(value))));
  }
  constexpr int kStringType = 7;
  const std::string tensor = integer_field(1, kStringType) + bytes_field(2, "") +
                             bytes_field(8, as_code_block(valid_utf8(*text)));
  // A tag belongs to one plugin for good, so texts get tags of their own, as in PyTorch.
  return summary_value(name + "/text_summary", for_plugin("text") + bytes_field(8, tensor));
}

/// `google.protobuf.Value`.
std::string hyperparameter(const LogValue::Variant& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return bytes_field(3, valid_utf8(*text));
  if (const auto* truth = std::get_if<bool>(&value)) return integer_field(4, *truth ? 1 : 0);
  return double_field(2, number_of(value));
}

std::string session_start(const LogValues& config) {
  std::string info = double_field(5, wall_time());
  for (const auto& [name, value] : config) {
    info += bytes_field(
        1, bytes_field(1, valid_utf8(name)) + bytes_field(2, hyperparameter(value.get())));
  }
  return summary_value("_hparams_/session_start_info", for_plugin("hparams", bytes_field(3, info)));
}

/// TensorBoard reads a folder's files in the order of their names.
std::string file_name() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::int64_t micros = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  return fmt::format("events.out.tfevents.{:010}.{:06}.{}", micros / 1'000'000, micros % 1'000'000,
                     ::getpid());
}

class TensorBoardTracker final : public Tracker {
 public:
  TensorBoardTracker(const std::filesystem::path& folder, Launch launch)
      : launch_(std::move(launch)), folder_(folder), file_(folder / (file_name() + suffix())) {
    write(bytes_field(3, "brain.Event:2"));
  }

  void start(const std::string& /*project*/, const LogValues& config) override {
    if (!config.empty()) write(bytes_field(5, session_start(config)));
  }
  void log(const LogValues& values, std::int64_t step) override {
    std::string summary;
    for (const auto& [name, value] : values) summary += summary_of(name, value.get());
    write(integer_field(2, step) + bytes_field(5, summary));
  }
  // `SessionLog.START`. Some readers take the first that they see for the start of the run.
  void rewind(std::int64_t step) override {
    int own_files = 0;
    for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
      own_files += !launch_.name.empty() && entry.path().string().ends_with(suffix()) ? 1 : 0;
    }
    if (own_files < 2 && !launch_.has_loaded_state()) return;
    for (int i = 0; i < 2; ++i) write(integer_field(2, step) + bytes_field(7, integer_field(1, 1)));
  }

 private:
  std::string suffix() const { return launch_.name.empty() ? "" : "." + launch_.name; }
  void write(const std::string& event) {
    file_.append(record(double_field(1, wall_time()) + event));
  }

  Launch launch_;
  std::filesystem::path folder_;
  LogFile file_;
};

}  // namespace
}  // namespace events

std::shared_ptr<Tracker> make_tensorboard_tracker(const std::filesystem::path& folder,
                                                  Launch launch) {
  return std::make_shared<events::TensorBoardTracker>(folder, std::move(launch));
}

}  // namespace muster::detail
