#pragma once

#include <fmt/format.h>
#include <muster/options.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <map>
#include <stdexcept>

#include <muster/detail/flags.h>
#include <muster/quantize.h>

#include "apps/common/data_flags.h"

// What the command lines of muster-train and muster-infer have in common.
namespace muster::apps {

/// Unlike `CLI::Range`, it refuses "nan".
inline CLI::Validator between(double lowest, double highest) {
  const auto check = [=](const std::string& text) {
    char* end = nullptr;
    const double value = std::strtod(text.c_str(), &end);
    const bool fits = !text.empty() && *end == '\0' && value >= lowest && value <= highest;
    return fits ? "" : fmt::format("'{}' is not a number from {} to {}", text, lowest, highest);
  };
  return {check, ""};
}

inline CLI::Option* add_path(CLI::App& app, const char* flag, std::filesystem::path& path,
                             const char* help) {
  return app
      .add_option_function<std::string>(
          flag, [&](const std::string& text) { path = text; }, help)
      ->type_name("PATH");
}

inline void add_weights(CLI::App& app, std::filesystem::path& weights) {
  add_path(app, "--weights", weights,
           "A folder or a file of weights, in place of a model file's own.");
}

inline void add_data_flags(CLI::App& app, DataFlags& flags,
                           const std::vector<std::string>& columns) {
  for (const std::string& column : columns) {
    app.add_option_function<std::string>(
           "--" + column + "-column",
           [&flags, column](const std::string& name) { flags.columns[column] = name; },
           "The column to read in place of '" + column + "'.")
        ->type_name("NAME");
  }
  app.add_option("--data-format", flags.format, "For a file whose name misleads.")
      ->check(CLI::IsMember({"text", "json", "csv", "parquet"}));
  app.add_option("--encoding", flags.encoding,
                 "For a file that is not in UTF-8 or UTF-16, as in cp1252.");
  app.add_flag("--chat", flags.is_chat,
               "Make each prompt a user's turn in the model's chat template.");
}

inline void add_keep_noise(CLI::App& app, bool& keep_noise) {
  app.add_flag(
      "--keep-noise", keep_noise,
      "An exported model's random numbers, dropout aside, are drawn when it evaluates too.");
}

inline void add_load_mode(CLI::App& app, LoadMode& mode) {
  const auto set = [&](const std::string& name) {
    mode = LoadMode::kAuto;
    if (name == "rank0") mode = LoadMode::kRank0;
    if (name == "sliced") mode = LoadMode::kSliced;
  };
  app.add_option_function<std::string>(
         "--load-mode", set,
         "rank0: only rank 0 opens the weights. sliced: each rank reads its part.")
      ->check(CLI::IsMember({"auto", "rank0", "sliced"}))
      ->default_str("auto");
}

inline CLI::Option* add_dtype(CLI::App& app, const char* flag,
                              std::optional<c10::ScalarType>& dtype, const char* help) {
  static const std::map<std::string, c10::ScalarType> dtypes = {
      {"float32", c10::kFloat}, {"bfloat16", c10::kBFloat16}, {"float16", c10::kHalf}};
  return app
      .add_option_function<std::string>(
          flag, [&](const std::string& name) { dtype = dtypes.at(name); }, help)
      ->check(CLI::IsMember(dtypes));
}

inline CLI::Option* add_quantize(CLI::App& app, std::optional<Quantization>& type,
                                 const char* help) {
  const auto set = [&](const std::string& name) {
    type = name == "int8" ? Quantization::kInt8 : Quantization::kInt4;
  };
  return app.add_option_function<std::string>("--quantize", set, help)
      ->check(CLI::IsMember({"int8", "int4"}));
}

/// False if the words only asked for help, which has then been printed.
inline bool parse(CLI::App& app, const std::vector<std::string>& words) {
  try {
    app.parse(detail::for_parser(words));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) {
      throw std::invalid_argument(fmt::format("{}; see --help", error.what()));
    }
    app.exit(error);
    return false;
  }
  return true;
}

}  // namespace muster::apps
