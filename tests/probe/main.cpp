// Uses loaders and trackers as a user would, for tests that look at the results from outside.

#include <fmt/ranges.h>
#include <muster/partial_state.h>
#include <muster/run.h>

#include <fstream>

#include "base/fail.h"
#include "tests/support/datasets.h"

namespace muster::test {
namespace {

/// For each line of the file, prints every rank's batches as JSON.
void print_batches(PartialState& state, const std::string& cases) {
  std::ifstream lines(cases);
  bool is_stream = false;
  bool dispatch = false;
  std::size_t count = 0;
  std::size_t skipped = 0;
  LoaderOptions options;
  while (lines >> is_stream >> dispatch >> count >> options.batch_size >> options.split_batches >>
         options.even_batches >> options.drop_last >> skipped) {
    options.dispatch_batches = dispatch;
    const auto loader = is_stream ? state.prepare(NumberStream{count}, options)
                                  : state.prepare(Numbers(count), options);
    std::vector<Ids> own;
    for (auto& batch : state.skip_first_batches(loader, skipped)) own.push_back(ids_of(batch.data));
    state.print(fmt::format("{}", state.gather_object(own)));
  }
}

/// Prints the global batches of three epochs. It goes on from the file if that exists, and stops
/// after the given number of steps to write it.
void run_epochs(PartialState& state, const std::string& file, int steps) {
  set_seed(std::filesystem::exists(file) ? 2 : 1);
  auto loader = state.prepare(
      Numbers(20), {.batch_size = 6, .shuffle = true, .split_batches = true, .num_workers = 2});
  if (LoaderState place; std::ifstream(file) >> place.seed >> place.epoch >> place.examples) {
    loader.set_state(place);
  }
  while (loader.epoch() < 3) {
    for (auto& batch : loader) {
      state.print(loader.epoch(), fmt::format(" {}", ids_of(state.gather_for_metrics(batch.data))));
      if (--steps > 0) continue;
      const auto [seed, epoch, examples] = loader.state();
      if (state.is_main_process()) std::ofstream(file) << seed << ' ' << epoch << ' ' << examples;
      return;
    }
  }
}

void track(PartialState& state, const std::string& folder) {
  const std::string text = "<b>*a*</b> \"q\" \\\n```\n# \xE2\x80\xA8 \xFF";
  state.init_trackers(
      "run",
      {.log_with = {"jsonl", "tensorboard"},
       .logging_dir = folder,
       .config = {
           {"lr", 0.001}, {"layers", 12}, {"tied", true}, {"name", text}, {"seed", UINT64_MAX}}});
  std::int64_t step = 0;
  for (const double loss : {0.25, double{NAN}, double{INFINITY}, -double{INFINITY}}) {
    state.log({{"loss", loss}, {"step", torch::tensor(step)}}, step);
    step += std::int64_t{1} << 33;
  }
  state.log({{"sample", text}, {text, false}}, 7);
  // No end_training(): what was logged must be in the files all the same.
}

void play(const std::vector<std::string>& words) {
  PartialState state;
  const std::string& name = words.at(0);
  const int rank = state.process_index();
  if (name == "batches") {
    print_batches(state, words.at(1));
  } else if (name == "epochs") {
    run_epochs(state, words.at(1), std::stoi(words.at(2)));
  } else if (name == "track") {
    track(state, words.at(1));
  } else if (name == "print") {
    state.print("once ", 1, " {}");
    state.print_in_order("in\norder");
    state.print_with_rank("own");
  } else if (name == "uneven") {
    for (auto& batch : state.prepare(Numbers(rank == 0 ? 3 : 5), {.shard = false})) {
      state.reduce(batch.data);
    }
    state.wait_for_everyone();
  } else if (name == "runs-out-alone") {
    state.find_executable_batch_size([&](std::size_t /*size*/) {
      if (rank == 1) throw std::bad_alloc();
      state.wait_for_everyone();
    });
  } else {
    fail("there is no probe '{}'", name);
  }
}

}  // namespace
}  // namespace muster::test

int main(int argc, char** argv) {
  return muster::run([&] { muster::test::play({argv + 1, argv + argc}); });
}
