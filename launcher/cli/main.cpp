#include <algorithm>
#include <iostream>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/cli/command_line.h"
#include "launcher/cli/config_commands.h"
#include "launcher/cli/display.h"
#include "launcher/cli/estimate.h"
#include "launcher/cli/inspector.h"
#include "launcher/cli/planning.h"
#include "launcher/cli/report.h"
#include "launcher/cli/surroundings.h"
#include "launcher/coordinator/mpirun.h"
#include "launcher/dry_run.h"
#include "launcher/job.h"

namespace muster::cli {
namespace {

constexpr int kUsageError = 2;

Settings settings_for_launch(const Request& request) {
  const auto file = configuration::file_to_read(request.config_file);
  const configuration::Resolution resolution = resolve_request(request, file);
  if (file) tell("using the config file " + file->string());
  check_surroundings(resolution);
  return resolution.settings;
}

int launch(const Request& request) {
  const Settings settings = settings_for_launch(request);
  if (request.command.empty()) {
    fail("no program to start: muster launch [flags] PROGRAM [arguments]");
  }
  if (!request.dry_run) return launcher::run_job(settings, request.command);
  std::cout << launcher::describe_launch(launcher::make_plan(settings, request.command));
  return 0;
}

int self_test(const Request& request) {
  Settings settings = settings_for_launch(request);
  // These name parts of the user's model, and the test has one of its own.
  const std::string block_class = "SelfTestBlock";
  const std::string head_path = "head";
  if (!settings.fsdp_wrap_classes.empty()) settings.fsdp_wrap_classes = {block_class};
  if (!settings.fsdp_ignored_modules.empty()) settings.fsdp_ignored_modules = head_path;
  // A longer window would show no more, and take longer.
  settings.gradient_accumulation_steps = std::min(settings.gradient_accumulation_steps, 4);
  return launcher::run_job(settings, {inspector_path(), "test", block_class, head_path});
}

[[noreturn]] void merge_weights(const Request& request) {
  std::uint64_t bytes = 0;
  try {
    bytes = parse_size(request.max_shard_size);
  } catch (const Error& error) {
    fail("--max-shard-size is '{}': {}", request.max_shard_size, error.what());
  }
  become(inspector_path(),
         {"merge", with_home(request.input), with_home(request.output), std::to_string(bytes),
          lower_snake(request.dtype), std::to_string(request.model)});
}

[[noreturn]] void tokenize(const Request& request) {
  std::vector<std::string> words = {"tokenize", with_home(request.input)};
  if (request.decodes) words.emplace_back("--decode");
  become(program_beside("muster-text"), words);
}

int carry_out(const Request& request) {
  using enum Request::Action;
  switch (request.action) {
    case kLaunch:
      return launch(request);
    case kTest:
      return self_test(request);
    case kWizard:
      config_by_wizard(request);
      break;
    case kDefault:
      config_by_default(request);
      break;
    case kImport:
      config_by_import(request);
      break;
    case kShow:
      show_config(request);
      break;
    case kEnv:
      report_environment(request);
      break;
    case kPlan:
      show_plans(request);
      break;
    case kEstimate:
      estimate_memory(request);
      break;
    case kMerge:
      merge_weights(request);
    case kTokenize:
      tokenize(request);
  }
  return 0;
}

int run(const std::vector<std::string>& arguments) {
  if (arguments.size() == 4 && arguments.front() == launcher::kAgentCommand) {
    return launcher::run_agent(arguments[1], std::stoi(arguments[2]), arguments[3]);
  }
  const std::optional<Request> request = parse_command_line(arguments);
  const int status = request ? carry_out(*request) : 0;
  if (!std::cout.flush()) fail("cannot write the output: {}", errno_text());
  return status;
}

}  // namespace
}  // namespace muster::cli

// NOLINTNEXTLINE(bugprone-exception-escape): the format strings of `tell` are valid.
int main(int argc, char** argv) {
  try {
    return muster::cli::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    muster::cli::tell(error.what());
    return muster::cli::kUsageError;
  }
}
