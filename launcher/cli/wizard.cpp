#include "launcher/cli/wizard.h"

#include <algorithm>
#include <iostream>

#include "base/conflict.h"
#include "base/fail.h"
#include "base/planned_settings.h"
#include "base/text.h"
#include "launcher/cli/display.h"
#include "launcher/cli/planning.h"
#include "launcher/cli/prompter.h"
#include "launcher/plan/hostfile.h"

namespace muster::cli {
namespace {

using configuration::Layer;
using launcher::Hardware;

constexpr const char* kAutomatic = "automatic";

/// How the ranks reach their machines.
enum class Route : std::uint8_t { kHere, kLaunchers, kHostfile, kSlurm };

configuration::Given given_as(const std::string& name, std::string text) {
  return {std::move(text), {configuration::Level::kFile, name}};
}

class Wizard {
 public:
  Wizard(const Hardware& hardware, Layer present, bool is_new)
      : hardware_(hardware), at_start_(present), values_(std::move(present)), is_new_(is_new) {}

  Layer ask_all() {
    const bool was_on_cpus = now().cpu;
    ask("cpu");
    if (now().cpu != was_on_cpus) {
      values_.erase("backend");
      is_new_ = true;
    }
    const Route route = ask_route();
    if (now().may_use_gpus() && route != Route::kSlurm &&
        (hardware_.gpus.size() > 1 || !now().gpu_ids.empty())) {
      ask("gpu_ids", "all");
    }
    if (route == Route::kHere || route == Route::kLaunchers) ask_rank_count();
    const bool has_several = now().num_processes != 1;
    // One GPU gains from FSDP too, by offloading.
    const bool plans = (has_several || !now().cpu || now().use_fsdp) && ask_strategy();
    if (plans) {
      ask("mixed_precision");
      ask("gradient_clipping");
      take_plan();
    } else {
      if (now().use_fsdp) ask_fsdp();
      for (const char* name : {"mixed_precision", "gradient_accumulation_steps",
                               "gradient_clipping", "activation_checkpointing"}) {
        ask(name);
      }
    }
    if (has_several && now().cpu) ask("enable_cpu_affinity");
    // What is left of earlier answers, where they no longer apply.
    while (const auto conflict = first_conflict(now())) values_.erase(conflict->setting);
    if (now().num_processes.value_or(0) % now().fsdp_shard_size.value_or(1) != 0) {
      values_.erase("fsdp_shard_size");
    }
    return values_;
  }

  bool confirm(const std::string& question) {
    return prompter_.choose(question, {{"yes", "", {"y"}}, {"no", "Leave it as it is", {"n"}}},
                            0) == 0;
  }

 private:
  using Check = std::function<void(const Settings&)>;

  Settings now() const { return configuration::settings_of(values_); }

  /// Proposes the present value, and `otherwise` if that is empty.
  void ask(const std::string& name, const std::string& otherwise = "", const Check& check = {}) {
    const Setting& setting = setting_named(name);
    const std::vector<Choice>& choices = setting.codec.choices;
    std::string present = setting.print(now());
    if (!choices.empty()) {
      const std::size_t chosen =
          prompter_.choose(setting.question, choices, index_of_choice(choices, present));
      values_[name] = given_as(name, choices[chosen].word);
      return;
    }
    if (setting.codec.type == Codec::Type::kPath && !present.empty()) {
      present = values_.at(name).text;
    }
    const auto accepts = [&](const std::string& answer) { try_answer(setting, answer, check); };
    const bool is_open = present.empty() || (!otherwise.empty() && !values_.contains(name));
    values_[name] =
        given_as(name, prompter_.ask(setting.question, is_open ? otherwise : present, accepts));
  }

  /// For a setting that a launch can fill in. One that the file left open stays so by default.
  void ask_or_leave_open(const std::string& name, const std::string& otherwise,
                         const Check& check = {}, bool applied_before = true) {
    const Setting& setting = setting_named(name);
    const bool was_open = applied_before && keeps_route_ && !is_new_ && !at_start_.contains(name);
    const std::string proposal =
        values_.contains(name) ? setting.print(now()) : (was_open ? kAutomatic : otherwise);
    const auto is_automatic = [](const std::string& answer) {
      return lower_snake(answer) == kAutomatic || lower_snake(answer) == "auto";
    };
    const std::string answer =
        prompter_.ask(fmt::format("{} ({}: left to the launch)", setting.question, kAutomatic),
                      proposal, [&](const std::string& text) {
                        if (!is_automatic(text)) try_answer(setting, text, check);
                      });
    values_.erase(name);
    if (!is_automatic(answer)) values_[name] = given_as(name, answer);
  }

  /// Throws what is wrong with it.
  void try_answer(const Setting& setting, const std::string& answer, const Check& check) const {
    Settings tried = now();
    setting.assign(tried, answer, "The answer");
    if (check) check(tried);
  }

  Route present_route() const {
    const Settings settings = now();
    if (!settings.mpirun_hostfile.empty()) return Route::kHostfile;
    if (!settings.num_processes && !settings.num_machines && hardware_.has_slurm) {
      return Route::kSlurm;
    }
    return settings.num_machines > 1 ? Route::kLaunchers : Route::kHere;
  }

  Route ask_route() {
    const Route present = present_route();
    std::vector<Route> routes;
    std::vector<Choice> choices;
    const auto offer = [&](Route route, bool is_possible, Choice choice) {
      if (!is_possible && route != present) return;
      routes.push_back(route);
      choices.push_back(std::move(choice));
    };
    offer(Route::kHere, true, {"here", "On this machine"});
    offer(Route::kLaunchers, true, {"launchers", "On several, with muster launch on each"});
    offer(Route::kHostfile, hardware_.mpirun.has_value(),
          {"hostfile", "On several, started from here through mpirun and ssh"});
    offer(Route::kSlurm, hardware_.has_slurm, {"slurm", "On whatever Slurm allocates to each job"});
    const auto proposal = std::ranges::find(routes, present) - routes.begin();
    const Route route = routes.size() == 1
                            ? present
                            : routes[prompter_.choose("Where do the ranks run?", choices,
                                                      static_cast<std::size_t>(proposal))];
    keeps_route_ = route == present;
    if (!keeps_route_) {
      for (const char* name : {"num_processes", "num_machines", "machine_rank", "main_process_ip",
                               "main_process_port", "mpirun_hostfile", "backend"}) {
        values_.erase(name);
      }
    }
    if (route == Route::kLaunchers) ask_machines();
    if (route == Route::kHostfile) ask_hostfile();
    if (route == Route::kSlurm && (is_new_ || !keeps_route_) && now().cpu && hardware_.mpirun) {
      values_["backend"] = given_as("backend", "mpi");
    }
    return route;
  }

  void ask_machines() {
    ask("num_machines", "2", [](const Settings& tried) {
      if (tried.num_machines < 2) fail("Several machines are at least 2");
    });
    if (now().machine_rank >= now().num_machines) values_.erase("machine_rank");
    ask_or_leave_open("machine_rank", "0", [](const Settings& tried) {
      if (tried.machine_rank < tried.num_machines) return;
      fail("It must be from 0 to {}", tried.num_machines.value() - 1);
    });
    ask_or_leave_open("main_process_ip", now().machine_rank == 0 ? host_name() : "",
                      [](const Settings& tried) {
                        const std::string& host = tried.main_process_ip;
                        if (host.empty() || host.find_first_of(" /") != std::string::npos ||
                            std::ranges::count(host, ':') == 1) {
                          fail("Give a name or an address alone, as in node0 or 10.0.0.1");
                        }
                      });
    ask_or_leave_open("main_process_port", std::to_string(kCustomaryPort));
  }

  void ask_hostfile() {
    ask("mpirun_hostfile", "~/hostfile",
        [](const Settings& tried) { launcher::read_hostfile(tried.mpirun_hostfile); });
    // Launches start from any folder.
    std::string& path = values_.at("mpirun_hostfile").text;
    if (!path.starts_with("~/")) path = std::filesystem::absolute(path).lexically_normal();
  }

  void ask_rank_count() {
    const Settings settings = now();
    // Those whose ranks the setting counts.
    const int machines = settings.is_elastic() ? 1 : settings.num_machines.value_or(1);
    const auto gpus = static_cast<int>(!settings.may_use_gpus()   ? 0
                                       : settings.gpu_ids.empty() ? hardware_.gpus.size()
                                                                  : settings.gpu_ids.size());
    const auto objection = [=](int ranks) {
      if (ranks % machines != 0) {
        return fmt::format("{} machines cannot share it equally", machines);
      }
      return !settings.gpu_ids.empty() && ranks > gpus * machines
                 ? fmt::format("Each rank needs a GPU, so it can be {} at most", gpus * machines)
                 : "";
    };
    if (is_new_ || !objection(settings.num_processes.value_or(0)).empty()) {
      values_.erase("num_processes");
    }
    const int share = settings.may_use_gpus() ? std::max(gpus, 1) : ranks_for_cpus(hardware_);
    ask_or_leave_open(
        "num_processes", fmt::to_string(share * machines), [&](const Settings& tried) {
          if (const std::string cause = objection(tried.num_processes.value()); !cause.empty()) {
            throw Error(cause);
          }
        });
  }

  /// Returns whether that is left to the planner.
  bool ask_strategy() {
    const Setting& setting = setting_named("use_fsdp");
    std::vector<Choice> choices = setting.codec.choices;
    choices.push_back({"plan", "Name a model, and let muster plan choose what fits"});
    const std::size_t chosen =
        prompter_.choose(setting.question, choices, index_of_choice(choices, setting.print(now())));
    if (chosen + 1 == choices.size()) return true;
    values_[setting.name] = given_as(setting.name, choices[chosen].word);
    return false;
  }

  void take_plan() {
    Request request;
    const auto ask_count = [&](const char* question, std::int64_t proposal) {
      const auto parse = [](const std::string& text) {
        return parse_number<std::int64_t>(text, 1, 1 << 30);
      };
      return parse(prompter_.ask(question, std::to_string(proposal), parse));
    };
    nlohmann::ordered_json found;
    auto& plan = request.plan;
    // Any of the three may be why no plan is found, so all are asked again, with the last answers.
    Prompter::repeat_while_refused(
        [&] {
          plan.global_batch_size = ask_count("How many rows has a step, over all ranks?",
                                             plan.global_batch_size.value_or(32));
          plan.seq_len = ask_count("How many tokens has a row?", plan.seq_len.value_or(512));
          request.input =
              prompter_.ask("Which model? Give its folder, its file or its name on the hub",
                            request.input, [](const std::string& /*answer*/) {});
        },
        [&] { found = find_plans(request, values_, hardware_); });
    std::cout << '\n' << describe_plans(request, found) << '\n';
    for (const std::string_view name : kPlannedSettings) {
      const std::string key(name);
      const std::string text = found.at("settings").at(key);
      values_.erase(key);
      if (text != setting_named(key).print({})) values_[key] = given_as(key, text);
    }
    std::erase_if(values_, [](const auto& entry) {
      return entry.first == "pp_cuts" || entry.first == "pp_schedule" ||
             entry.first == "fsdp_shard_size";
    });
  }

  void ask_fsdp() {
    ask("fsdp_sharding_strategy");
    if (now().is_hybrid()) ask_shard_size();
    if (!now().cpu || now().fsdp_offload_params) ask("fsdp_offload_params");
    const WrapPolicy before = now().fsdp_wrap_policy;
    ask("fsdp_auto_wrap_policy");
    const WrapPolicy policy = now().fsdp_wrap_policy;
    if (policy != before) {
      if (policy != WrapPolicy::kByClass) values_.erase("fsdp_transformer_layer_cls_to_wrap");
      if (policy != WrapPolicy::kBySize) values_.erase("fsdp_min_num_params");
    }
    if (policy == WrapPolicy::kBySize) ask("fsdp_min_num_params", std::to_string(kDefaultUnitSize));
    if (policy != WrapPolicy::kByClass) return;
    ask("fsdp_transformer_layer_cls_to_wrap", "", [](const Settings& tried) {
      if (tried.fsdp_wrap_classes.empty()) fail("Name at least one, as in GPT2Block");
    });
  }

  void ask_shard_size() {
    const Settings settings = now();
    // Where the ranks are only counted at the launch, one machine's ranks are the group.
    if (!settings.num_processes || settings.is_elastic()) return;
    const int ranks =
        std::max(static_cast<int>(*settings.num_processes / settings.model_parallel_size()), 1);
    if (ranks % settings.fsdp_shard_size.value_or(1) != 0) values_.erase("fsdp_shard_size");
    const int machines = settings.num_machines.value_or(1);
    const int groups = machines == 1 && ranks % 2 == 0 && ranks > 2 ? 2 : machines;
    ask_or_leave_open(
        "fsdp_shard_size", fmt::to_string(ranks / groups),
        [=](const Settings& tried) {
          if (ranks % tried.fsdp_shard_size.value() != 0) {
            fail("It must divide the {} ranks", ranks);
          }
        },
        configuration::settings_of(at_start_).is_hybrid());
  }

  const Hardware& hardware_;
  Layer at_start_;
  Layer values_;
  /// Whether there is no rank count or back end yet that the user chose for this kind of device.
  bool is_new_;
  bool keeps_route_ = true;
  Prompter prompter_;
};

std::string findings(const Hardware& hardware) {
  std::string text = fmt::format(
      "{}, {} of memory, {}, {}", counted(static_cast<std::size_t>(hardware.cores), "core"),
      size_text(hardware.memory_bytes), gpus_text(hardware), hardware.mpirun ? "MPI" : "no MPI");
  if (hardware.has_slurm) text += ", Slurm";
  if (!hardware.allocation.empty()) {
    text += " (in an allocation of " + counted(hardware.allocation.size(), "node") + ")";
  }
  return printable(text);
}

}  // namespace

int ranks_for_cpus(const Hardware& hardware) {
  constexpr std::uint64_t kBytesForARank = std::uint64_t{2} << 30;
  constexpr int kMaxRanks = 8;
  const auto by_memory = static_cast<int>(hardware.memory_bytes / kBytesForARank);
  return std::clamp(std::min(hardware.cores, by_memory), 1, kMaxRanks);
}

Layer propose_settings(const Hardware& hardware) {
  Layer layer;
  const auto propose = [&](const std::string& name, const auto& value) {
    layer[name] = given_as(name, fmt::format("{}", value));
  };
  const bool on_cpus = hardware.gpus.empty();
  propose("cpu", on_cpus);
  if (hardware.allocation.empty()) {
    propose("num_processes", on_cpus ? ranks_for_cpus(hardware) : std::ssize(hardware.gpus));
  } else if (on_cpus && hardware.mpirun) {
    propose("backend", "mpi");
  }
  return layer;
}

std::optional<Layer> run_wizard(const Hardware& hardware, const std::filesystem::path& file) {
  std::error_code ignored;
  const bool is_new =
      !std::filesystem::exists(file, ignored) || std::filesystem::is_empty(file, ignored);
  Layer present = is_new ? propose_settings(hardware) : configuration::resolve({file}).given;
  const std::string name = printable(file.string());
  std::cout << "Found " << findings(hardware) << ".\n";
  if (!is_new) std::cout << "Starting from " << name << ".\n";
  std::cout << styled(Style::kDim, "Enter takes the proposal. Ctrl-C stops without saving.")
            << "\n\n";

  Wizard wizard(hardware, std::move(present), is_new);
  const configuration::Resolution answers = configuration::settle({wizard.ask_all()});
  TextRows summary = setting_rows(answers, false);
  for (auto& row : summary) row.pop_back();
  std::cout << '\n' << styled(Style::kBold, "Summary") << '\n' << aligned(summary) << '\n';
  if (!wizard.confirm((is_new ? "Save it as " : "Replace ") + name + "?")) return std::nullopt;
  return answers.given;
}

}  // namespace muster::cli
