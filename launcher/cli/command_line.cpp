#include "launcher/cli/command_line.h"

#include <CLI/CLI.hpp>
#include <iostream>

#include <muster/detail/flags.h>
#include "base/fail.h"
#include "base/text.h"
#include "launcher/cli/completion.h"
#include "launcher/config/accelerate_keys.h"

namespace muster::cli {
namespace {

using Action = Request::Action;
using Words = std::vector<std::string>;

/// CLI11 leaves this group out of the help.
const std::string kHidden;

struct Command {
  Action action{};
  std::string examples;
  bool takes_settings = false;
};

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "muster " MUSTER_VERSION);
    app_.require_subcommand(0, 1);
    commands_[&app_].examples =
        "  muster config                      answer a few questions, once\n"
        "  muster test                        check that the ranks work together\n"
        "  muster plan model/                 find the settings that fit\n"
        "  muster launch ./train --epochs 3   start your program\n";
    add_launch();
    add_config();
    add_plan();
    add_diagnostics();
    add_merge();
    add_tokenize();
    CLI::App* completion = add(app_, "completion", "Print a completion script for bash or zsh.",
                               {.examples = "  source <(muster completion bash)\n"
                                            "  muster completion zsh > \"${fpath[1]}/_muster\"\n"});
    completion->add_option("SHELL", shell_, "bash or zsh.")->type_name("bash|zsh")->required();
  }

  std::optional<Request> parse(Words arguments) && {
    CLI::App* chosen = &app_;
    auto next = arguments.begin();
    bool wants_help = false;
    while (next != arguments.end() && !next->starts_with('-') && has_commands(*chosen)) {
      if (*next == "help") {
        wants_help = true;
        next = arguments.erase(next);
      } else {
        chosen = command_named(*chosen, *next++);
      }
    }
    if (wants_help) next = arguments.insert(arguments.erase(next, arguments.end()), "--help");
    const Command& command = commands_.at(chosen);
    if (command.takes_settings) add_setting_flags(*chosen, chosen == launch_);
    scan_flags(*chosen, arguments, next);
    try {
      app_.parse(Words(arguments.rbegin(), arguments.rend()));
      if (chosen == &app_) fail("name a command, as in muster launch; muster --help lists them");
    } catch (const CLI::CallForHelp&) {
      std::cout << trimmed(app_.help()) << "\n\nExamples:\n" << command.examples;
      return std::nullopt;
    } catch (const CLI::CallForVersion& version) {
      std::cout << version.what() << '\n';
      return std::nullopt;
    } catch (const CLI::ParseError& error) {
      fail("{}; see --help", error.what());
    }
    if (chosen->get_name() == "completion") {
      for (auto& [app, other] : commands_) {
        if (other.takes_settings) add_setting_flags(*app, true);
      }
      std::cout << completion_script(app_, shell_);
      return std::nullopt;
    }
    if (!chosen->get_subcommands().empty()) {
      fail("flags go after the whole command, as in muster config show --config-file FILE");
    }
    request_.action = command.action;
    return std::move(request_);
  }

 private:
  CLI::App* add(CLI::App& parent, const std::string& name, const std::string& help,
                Command command) {
    CLI::App* app = parent.add_subcommand(name, help);
    commands_[app] = std::move(command);
    return app;
  }

  void add_config_file(CLI::App& app, const std::string& help) {
    app.add_option_function<std::string>(
           "--config-file", [this](const std::string& text) { request_.config_file = text; },
           help + " By default $MUSTER_CONFIG_FILE, else ~/.config/muster/config.toml.")
        ->type_name("FILE")
        ->take_last();
  }
  void add_file_to_read(CLI::App& app) {
    add_config_file(app, "Muster's TOML, Accelerate's YAML or JSON, or the word none.");
  }
  void add_file_to_write(CLI::App& app) { add_config_file(app, "The TOML file to write."); }

  void add_launch() {
    launch_ = add(app_, "launch", "Start ranks: muster launch [flags] PROGRAM [arguments].",
                  {Action::kLaunch,
                   "  muster launch --cpu --num-processes 4 ./train --epochs 3\n"
                   "  muster launch --use-fsdp --mixed-precision bf16 ./train\n"
                   "  muster launch --config-file accelerate.yaml --dry-run ./train\n\n"
                   "Flags override MUSTER_* variables, and those the config file. Accelerate's\n"
                   "other flags are read like the same keys in its files.\n",
                   true});
    add_file_to_read(*launch_);
    launch_->add_flag("--dry-run", request_.dry_run,
                      "Print the commands and their variables, and start nothing.");
  }

  void add_config() {
    CLI::App* config = add(app_, "config", "Answer a few questions, and save the settings.",
                           {Action::kWizard,
                            "  muster config\n"
                            "  muster config --config-file fsdp.toml\n"
                            "  muster config < answers.txt\n"});
    config->require_subcommand(0, 1);
    add_file_to_write(*config);

    CLI::App* standard =
        add(*config, "default", "Save what suits this machine. It takes the flags of launch.",
            {Action::kDefault, "  muster config default --mixed-precision bf16\n", true});
    CLI::App* show =
        add(*config, "show", "Print each setting and its source. It takes the flags of launch.",
            {Action::kShow,
             "  muster config show\n"
             "  muster config show --json --config-file accelerate.yaml --cpu\n",
             true});
    add_file_to_read(*show);
    show->add_flag("--json", request_.json, "Print one JSON object.");
    CLI::App* convert =
        add(*config, "import", "Save Accelerate's file as TOML. It takes the flags of launch.",
            {Action::kImport,
             "  muster config import\n"
             "  muster config import fsdp.yaml --config-file fsdp.toml\n",
             true});
    convert->add_option("SOURCE", request_.input, "By default the file of accelerate config.")
        ->type_name("FILE");
    for (CLI::App* writer : {standard, convert}) {
      add_file_to_write(*writer);
      writer->add_flag("--force", request_.force, "Replace the file if it exists.");
    }
  }

  void add_plan() {
    plan_ = add(app_, "plan", "Print the fastest settings that fit a model into memory.",
                {Action::kPlan,
                 "  muster plan openai-community/gpt2 --seq-len 512 --global-batch-size 32\n"
                 "  muster plan model/ --gpus --num-processes 64 --max-memory 80GiB --allow-bf16\n"
                 "  muster plan model/ --allow-quantize -- --lora-rank 16\n\n"
                 "Flags of launch are kept as given. Those after -- are muster-train's.\n",
                 true});
    PlanRequest& plan = request_.plan;
    plan_
        ->add_option("MODEL", request_.input,
                     "What muster-train takes for --model. It needs no weights.")
        ->type_name("DIR")
        ->required();
    add_file_to_read(*plan_);
    plan_
        ->add_option("--max-memory", plan.max_memory,
                     "For each rank: of its GPU, or else of RAM. By default what this machine has.")
        ->type_name("SIZE");
    plan_->add_option("--max-host-memory", plan.max_host_memory, "The RAM for each rank on a GPU.")
        ->type_name("SIZE");
    const auto add_count = [&](const char* flag, std::optional<std::int64_t>& count,
                               const char* help) {
      const auto set = [flag, &count](const std::string& text) {
        try {
          count = parse_number<std::int64_t>(trimmed(text), 1, 1 << 30);
        } catch (const Error& error) {
          fail("{} is '{}': {}", flag, text, error.what());
        }
      };
      plan_->add_option_function<std::string>(flag, set, help)->type_name("N")->take_last();
    };
    add_count("--seq-len", plan.seq_len,
              "The tokens of a row; by default 1024, or the model's limit.");
    add_count("--global-batch-size", plan.global_batch_size,
              "The rows of a step; by default as many as is fastest.");
    add_count("--batch-size", plan.batch_size,
              "The rows of a data-parallel rank's batch; by default chosen.");
    plan_->add_flag("--gpus", plan.on_gpus, "Plan for GPUs, although this machine has none.");
    plan_->add_flag("--allow-bf16", plan.allow_bf16,
                    "It may compute, and keep the optimizer's state, in bf16.");
    plan_->add_flag("--allow-quantize", plan.allow_quantization,
                    "It may quantise the frozen base of LoRA.");
    plan_
        ->add_option(
            "--offload-folder", plan.offload_folder,
            "Where the optimizer's state may go; by default $TMPDIR or /var/tmp. none: nowhere.")
        ->type_name("DIR");
    plan_->add_flag("--predict", plan.only_predicts,
                    "Choose nothing: show what the given settings take.");
    plan_->add_flag("--json", request_.json, "Print one JSON object, with sizes in bytes.");
  }

  void add_diagnostics() {
    add_file_to_read(*add(app_, "env", "Print versions, hardware and settings, for a bug report.",
                          {Action::kEnv, "  muster env --config-file fsdp.toml\n"}));
    add_file_to_read(
        *add(app_, "test", "Check collectives and training. It takes the flags of launch.",
             {Action::kTest, "  muster test\n  muster test --cpu --num-processes 4 --use-fsdp\n",
              true}));
    CLI::App* estimate =
        add(app_, "estimate-memory", "Print what a model needs on each rank, and what fits here.",
            {Action::kEstimate,
             "  muster estimate-memory gpt2/\n"
             "  muster estimate-memory gpt2/ --dtypes bfloat16 --num-processes 8,64\n"});
    estimate->add_option("MODEL_DIR", request_.input, "A model's folder, or a safetensors file.")
        ->type_name("DIR")
        ->required();
    estimate
        ->add_option("--dtypes", request_.dtypes,
                     "The types of the weights. mixed: float32 under --mixed-precision.")
        ->type_name("float32|mixed|bfloat16|float16")
        ->delimiter(',');
    estimate->add_option("--num-processes", request_.rank_counts, "The rank counts to show.")
        ->type_name("N,...")
        ->delimiter(',');
    estimate->add_flag("--json", request_.json, "Print one JSON object, with sizes in bytes.");
  }

  void add_merge() {
    CLI::App* merge =
        add(app_, "merge-weights", "Write a checkpoint's model as whole safetensors files.",
            {Action::kMerge,
             "  muster merge-weights checkpoints/ model/\n"
             "  muster merge-weights checkpoints/checkpoint-500 model/ --dtype bfloat16\n"});
    merge
        ->add_option("CHECKPOINT", request_.input,
                     "One checkpoint, or a folder of them for its newest.")
        ->type_name("DIR")
        ->required();
    merge->add_option("OUTPUT", request_.output, "The folder to write to.")
        ->type_name("DIR")
        ->required();
    merge
        ->add_option("--max-shard-size", request_.max_shard_size,
                     "A larger model is split into files with an index.")
        ->type_name("SIZE")
        ->capture_default_str();
    merge->add_option("--dtype", request_.dtype, "What to store floating-point tensors as.")
        ->type_name("float32|bfloat16|float16");
    merge->add_option("--model", request_.model, "Which of the prepared models, from 0.")
        ->type_name("N");
  }

  void add_tokenize() {
    CLI::App* tokenize =
        add(app_, "tokenize", "Turn each line's JSON text or chat into token ids, or back.",
            {Action::kTokenize,
             "  echo '\"Hello\"' | muster tokenize --model openai-community/gpt2\n"
             "  echo '[15496]' | muster tokenize --model model/ --decode\n"});
    tokenize
        ->add_option("--model", request_.input, "A folder with a tokenizer, or a name on the hub.")
        ->type_name("DIR")
        ->required();
    tokenize->add_flag("--decode", request_.decodes, "Read lists of ids, and write their texts.");
  }

  void add_setting_flags(CLI::App& app, bool is_listed) {
    for (const Setting& setting : setting_table()) {
      CLI::Option* option =
          add_setting_flag(app, setting.name, !setting.codec.value_name.empty(), setting.help);
      option->group(is_listed ? setting.group : kHidden);
      if (setting.codec.value_name.empty()) continue;
      option->type_name(setting.codec.value_name)->default_str(setting.print({}));
    }
    using Form = configuration::AccelerateKey::Form;
    for (const configuration::AccelerateKey& key : configuration::accelerate_keys()) {
      if (key.form == Form::kKey) continue;
      add_setting_flag(app, key.name, key.form == Form::kFlag, "")->group(kHidden);
    }
  }

  CLI::Option* add_setting_flag(CLI::App& app, const std::string& name, bool takes_value,
                                const std::string& help) {
    const auto note = [this, name](const std::string& text) {
      request_.flags.push_back({.key = name,
                                .text = std::string(trimmed(text)),
                                .origin = {configuration::Level::kFlag, flag_for(name)}});
    };
    if (takes_value) {
      return app.add_option_function<std::string>(flag_for(name), note, help)->take_last();
    }
    return app
        .add_flag_function(
            flag_for(name), [note](std::int64_t count) { note(count > 0 ? "true" : "false"); },
            help)
        ->take_last();
  }

  static bool has_commands(CLI::App& app) { return !app.get_subcommands({}).empty(); }

  static CLI::App* command_named(CLI::App& parent, const std::string& word) {
    static const std::map<std::string, std::string> accelerates_own = {
        {"update",
         "Muster reads Accelerate's files of any year as they are, so none needs an update; muster "
         "config import FILE saves one as TOML"},
        {"to_fsdp2",
         "Muster reads the keys of FSDP1 and FSDP2 alike, so give the file to --config-file as it "
         "is; muster config import FILE saves it as TOML"},
        {"tpu_config", "Muster does not run on TPUs"}};
    if (const auto known = accelerates_own.find(lower_snake(word));
        known != accelerates_own.end()) {
      fail("there is no {} command: {}", word, known->second);
    }
    Words names;
    for (CLI::App* app : parent.get_subcommands({})) {
      if (app->get_name() == word) return app;
      names.push_back(app->get_name());
    }
    fail("unknown command '{}'; the nearest is {}", word, nearest(word, names).name);
  }

  /// Respells the flags, and names any that is unknown. For `launch`, it also takes away the
  /// program and its arguments: no parser sees them, so they reach the ranks as they were typed.
  void scan_flags(const CLI::App& app, Words& arguments, Words::iterator next) {
    static const std::map<std::string, std::string> long_forms = {
        {"-q", "--quiet"}, {"-m", "--module"}, {"-t", "--tee"}};
    const bool has_program = &app == launch_;
    while (next != arguments.end() && *next != "--" && (next->starts_with('-') || !has_program)) {
      std::string& word = *next++;
      if (!word.starts_with('-')) continue;
      word = long_forms.contains(word) ? long_forms.at(word) : detail::with_dashes(word);
      const bool takes_value =
          option_named(app, word.substr(0, word.find('=')))->get_items_expected_max() > 0;
      const std::size_t sign = word.find('=');
      if (sign != std::string::npos && !takes_value) {
        word = switch_with(word.substr(0, sign), word.substr(sign + 1));
      } else if (sign != std::string::npos && sign + 1 == word.size()) {
        // CLI11 would take the next word for the value.
        word.pop_back();
        next = arguments.emplace(next) + 1;
      } else if (sign != std::string::npos || next == arguments.end()) {
        continue;
      } else if (takes_value) {
        ++next;
      } else if (as_boolean(*next).has_value() && (!has_program || next + 1 != arguments.end())) {
        // Other flags take these words, so they are meant as a value and not as the program.
        word = switch_with(word, *next);
        next = arguments.erase(next);
      }
    }
    if (!has_program && &app != plan_) return;
    const bool has_separator = next != arguments.end() && *next == "--";
    request_.command.assign(has_separator ? next + 1 : next, arguments.end());
    arguments.erase(next, arguments.end());
  }

  /// CLI11 has words of its own for a switch, and takes most others for false.
  static std::string switch_with(const std::string& flag, const std::string& text) {
    const std::optional<bool> value = as_boolean(trimmed(text));
    if (!value) fail("{} is '{:.200}': expected true or false", flag, text);
    return fmt::format("{}={}", flag, *value);
  }

  static const CLI::Option* option_named(const CLI::App& app, const std::string& flag) {
    if (const CLI::Option* option = app.get_option_no_throw(flag)) return option;
    Words flags;
    for (const CLI::Option* option : app.get_options()) {
      for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
    }
    fail("{} has no flag {}; the nearest is {}", app.get_name(), flag, nearest(flag, flags).name);
  }

  CLI::App app_{"Starts and supervises LibTorch programs on several ranks.", "muster"};
  CLI::App* launch_ = nullptr;
  CLI::App* plan_ = nullptr;
  std::map<CLI::App*, Command> commands_;
  Request request_;
  std::string shell_;
};

}  // namespace

std::optional<Request> parse_command_line(std::vector<std::string> arguments) {
  return Parser().parse(std::move(arguments));
}

}  // namespace muster::cli
