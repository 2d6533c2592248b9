#include "apps/common/remedies.h"

#include <muster/error.h>
#include <muster/run.h>

#include <array>
#include <string>

namespace muster::apps {
namespace {

struct Remedy {
  /// How the library's advice starts. It runs to the end of the message.
  std::string_view theirs;
  std::string_view ours;
};

constexpr std::array kRemedies = {
    Remedy{"Check that they belong together.",
           "Check that config.json and the weights in --model are from the same model, and that it "
           "was saved with the head that this program runs. For a model file, check --weights."},
    Remedy{"give weights that have it", "give --weights that have it"},
    Remedy{"set that to 0, or leave the layer",
           "leave out --lora-dropout, or leave the layer out of --lora-targets"},
    Remedy{"follow each backward() by step() and zero_grad() alone",
           "leave out --fsdp-step-in-backward, or --max-grad-norm and --max-grad-value"},
    Remedy{"leave the model as it is", "leave out --quantize"},
    Remedy{"set .keep_noise", "give --keep-noise"},
    Remedy{"if you trust it, add", "this program runs only those"},
    Remedy{"untie them, or ignore one", "load the model in Transformers, and save it again"},
    Remedy{"check the path, or name the file itself", "give --model a folder that has one"},
    Remedy{"if that is meant, set .allow_other_data",
           "give the --data and the global batch of the run that saved it, or --allow-changes"},
    Remedy{"Prepare and register the same things",
           "Give the --model and --data of the run that saved it, or start afresh in another "
           "--checkpoint-dir."},
    Remedy{"Load it to go on from it", "Add --resume, or give --checkpoint-dir another folder"},
    Remedy{"name a folder that save_state()",
           "name the --checkpoint-dir of an earlier run, or one checkpoint in it"},
    Remedy{"choose another logging_dir", "choose another --logging-dir"},
    Remedy{"name an offload_folder", "name an --offload-folder to write them to"},
    Remedy{"use torch::jit::load", "use a build of Muster with another version"}};

}  // namespace

int run_program(const std::function<void()>& body) noexcept {
  return run([&] {
    try {
      body();
    } catch (const Error& error) {
      const std::string_view message = error.what();
      for (const auto& [theirs, ours] : kRemedies) {
        const std::size_t start = message.rfind(theirs);
        if (start != std::string_view::npos) {
          throw Error(std::string(message.substr(0, start)).append(ours));
        }
      }
      throw;
    }
  });
}

}  // namespace muster::apps
