#include "apps/train/output.h"

#include <iostream>

#include "apps/common/outputs.h"
#include "apps/train/checkpoints.h"
#include "apps/train/fit.h"
#include "models/hub/model_files.h"

namespace muster::train {

void require_writable_outputs(const Task& task, const Arguments& arguments) {
  const std::vector inputs = {arguments.model, arguments.weights, arguments.data,
                              arguments.eval_data};
  apps::require_not_an_input("--metrics", arguments.metrics, inputs);
  apps::require_not_an_input("--profile", arguments.profile, inputs);
  if (!arguments.output.empty()) {
    require_output_beside_checkpoints(arguments);
    arguments.saves_adapters() ? hub::require_room_for_adapter(arguments.output)
                               : task.require_replaceable_output();
    if (arguments.saves_adapters() && task.source_of_weights().empty()) {
      throw Error(arguments.model_name +
                  " has no weights for the adapters to go on; add --merge-lora");
    }
    apps::require_writable("--output", arguments.output);
  }
  if (!arguments.log_with.empty()) {
    apps::require_writable("--logging-dir", arguments.logging_dir / kProjectName);
  }
  apps::require_writable_file("--metrics", arguments.metrics);
  apps::require_writable_file("--profile", arguments.profile);
  apps::require_different("--metrics and --profile", arguments.metrics, arguments.profile);
}

void save_output(Accelerator& accelerator, Task& task, const Arguments& arguments) {
  arguments.saves_adapters() ? accelerator.save_lora(task.model(), arguments.output)
                             : task.save(accelerator);
  if (accelerator.is_main_process()) std::cout << "saved to " << arguments.output.string() << '\n';
}

void print_removed(const std::vector<std::filesystem::path>& files) {
  for (const auto& file : files) std::cout << "removed the outdated " << file.string() << '\n';
}

}  // namespace muster::train
