#include "launcher/config/resolve.h"

#include <fmt/ranges.h>

#include "base/conflict.h"
#include "base/fail.h"
#include "base/mesh_sizes.h"
#include "base/text.h"
#include "launcher/config/entries.h"
#include "launcher/config/toml_file.h"

namespace muster::configuration {
namespace {

namespace fs = std::filesystem;

/// As the XDG specification has it, a relative path in the variable does not count.
std::optional<fs::path> base_folder(const std::string& variable, const char* in_home) {
  const auto named = environment_variable(variable);
  if (named && fs::path(with_home(*named)).is_absolute()) return with_home(*named);
  const auto home = environment_variable("HOME");
  return home ? std::optional(fs::path(*home) / in_home) : std::nullopt;
}

std::optional<std::string> named_file(const std::optional<std::string>& flag) {
  if (flag && flag->empty()) fail("--config-file is empty; name a file, or say none");
  return flag ? flag : environment_variable(kFileVariable);
}

/// Drops what is moot from a layer of mixed levels.
class Settler {
 public:
  Settler(Layer given, Warnings warnings)
      : result_{settings_of(given), std::move(given), std::move(warnings)} {}

  Resolution settle() && {
    if (settings().fsdp_wrap_policy == WrapPolicy::kByClass &&
        is_below("fsdp_min_num_params", "fsdp_auto_wrap_policy")) {
      drop("fsdp_min_num_params");
    }
    while (const auto conflict = first_conflict(settings())) remove(*conflict);
    // The plan of an elastic job finds the numbers of machines that fit.
    if (settings().is_elastic()) return std::move(result_);
    check_machines();
    check_mesh();
    check_shard_size();
    return std::move(result_);
  }

 private:
  void remove(const Conflict& conflict) {
    const std::string& name = conflict.setting;
    const std::string problem = conflict.describe(described(name), described(conflict.other));
    if (is_below(name, conflict.other)) {
      drop(name);
    } else if (is_below(conflict.other, name) &&
               !setting_named(conflict.other).is_default(settings())) {
      drop(conflict.other);
    } else if (conflict.is_idle && result_.given.at(name).may_be_idle) {
      result_.warnings.push_back(problem);
      drop(name);
    } else {
      fail("{}; {}", problem, conflict.remedy);
    }
  }

  // The launcher checks these too, once it knows the machines, but it can name only flags.
  void check_machines() {
    const auto machines = settings().num_machines;
    if (!machines) return;
    if (settings().machine_rank >= machines) {
      if (!is_below("machine_rank", "num_machines")) {
        fail("{} is {}, but {} is {}, so it must be from 0 to {}", described("machine_rank"),
             *settings().machine_rank, described("num_machines"), *machines, *machines - 1);
      }
      drop("machine_rank");
    }
    if (settings().num_processes.value_or(0) % *machines != 0 &&
        (level("num_processes") == Level::kFile || level("num_machines") == Level::kFile)) {
      fail(
          "{} is {}, which the {} machines of {} cannot share equally; it counts the ranks of all "
          "machines",
          described("num_processes"), *settings().num_processes, *machines,
          described("num_machines"));
    }
  }

  void check_mesh() const {
    const int ranks = settings().num_processes.value_or(0);
    if (ranks % settings().model_parallel_size() == 0) return;
    std::vector<std::string> sizes;
    for (const auto& [name, size] : {std::pair("pp_size", settings().pp_size),
                                     {"cp_size", settings().cp_size},
                                     {"tp_size", settings().tp_size}}) {
      if (size > 1) sizes.push_back(fmt::format("{} is {}", described(name), size));
    }
    fail("{}, {} does not divide the {} ranks of {}; start a multiple of {}, or {}",
         fmt::join(sizes, " and "), sizes.size() > 1 ? "whose product" : "which", ranks,
         described("num_processes"), settings().model_parallel_size(),
         meshes_that_fit(settings(), ranks));
  }

  void check_shard_size() {
    const auto ranks = settings().num_processes.value_or(0) / settings().model_parallel_size();
    const int group = settings().fsdp_shard_size.value_or(1);
    if (ranks % group == 0) return;
    const std::string problem = fmt::format(
        "{} is {}, which does not divide the {} {}ranks of {}", described("fsdp_shard_size"), group,
        ranks, settings().model_parallel_size() > 1 ? "data-parallel " : "",
        described("num_processes"));
    if (!is_below("fsdp_shard_size", "num_processes")) fail("{}; change one of them", problem);
    result_.warnings.push_back(problem + ", so each machine's ranks are one group");
    drop("fsdp_shard_size");
  }

  const Settings& settings() const { return result_.settings; }

  Level level(const std::string& name) const {
    const auto given = result_.given.find(name);
    return given == result_.given.end() ? Level::kDefault : given->second.origin.level;
  }

  /// Whether both were given, and the second overrides the first.
  bool is_below(const std::string& name, const std::string& other) const {
    return level(name) != Level::kDefault && level(name) < level(other);
  }

  std::string described(const std::string& name) const {
    const auto given = result_.given.find(name);
    return given == result_.given.end() ? flag_for(name) : given->second.origin.describe();
  }

  void drop(const std::string& name) {
    result_.given.erase(name);
    result_.settings = settings_of(result_.given);
  }

  Resolution result_;
};

}  // namespace

std::optional<fs::path> chosen_file(const std::optional<std::string>& flag) {
  if (const auto named = named_file(flag)) {
    return *named == "none" ? std::nullopt : std::optional<fs::path>(with_home(*named));
  }
  const auto folder = base_folder("XDG_CONFIG_HOME", ".config");
  return folder ? std::optional(*folder / "muster/config.toml") : std::nullopt;
}

std::optional<fs::path> file_to_read(const std::optional<std::string>& flag) {
  std::optional<fs::path> file = chosen_file(flag);
  std::error_code ignored;
  // A dangling link counts, so that reading it explains what is wrong.
  if (file && !named_file(flag) && !fs::exists(fs::symlink_status(*file, ignored))) file.reset();
  return file;
}

fs::path accelerates_own_file() {
  const auto home = environment_variable("HF_HOME");
  const fs::path folder =
      home ? fs::path(with_home(*home))
           : base_folder("XDG_CACHE_HOME", ".cache").value_or("~/.cache") / "huggingface";
  return folder / "accelerate/default_config.yaml";
}

Resolution resolve(const Sources& sources) {
  Warnings warnings;
  Statements statements{.environment = sources.environment, .flags = sources.flags};
  if (sources.file) {
    const ConfigText source = read_config_text(*sources.file);
    if (source.syntax == Syntax::kToml) {
      statements.toml = read_toml(source);
    } else {
      statements.keys = source.syntax == Syntax::kJson ? parse_json(source) : parse_yaml(source);
    }
    if (trimmed(source.text).empty()) warnings.push_back(source.file + " is empty");
  }
  Translation translation = translate(statements, warnings);
  return settle(std::move(translation), std::move(warnings), sources.count_ranks);
}

Resolution settle(Translation translation, Warnings warnings, const RankCounter& count_ranks) {
  Resolution result = Settler(std::move(translation.given), std::move(warnings)).settle();
  if (const auto& sizes = translation.batch_sizes) {
    const std::optional<int> ranks = result.settings.num_processes;
    if (result.settings.is_elastic()) {
      fail(
          "{}, so the accumulation steps depend on the number of ranks, which an elastic job "
          "changes; make it \"auto\", and give the program a global batch size",
          stated(sizes->step_rows));
    }
    if (!ranks && !count_ranks) {
      fail("{}, so the accumulation steps depend on the number of ranks; give --num-processes",
           stated(sizes->step_rows));
    }
    const auto readers = static_cast<int>((ranks ? *ranks : count_ranks(result.settings)) /
                                          result.settings.model_parallel_size());
    sizes->fit_accumulation(std::max(readers, 1), result.given, result.warnings);
    result.settings = settings_of(result.given);
  }
  return result;
}

}  // namespace muster::configuration
