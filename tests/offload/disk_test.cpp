// Models that run on the CPU, with some or all of their weights on disk.

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <sys/resource.h>

#include <future>

#include "core/io/mapping.h"
#include "core/tensor/storage.h"
#include "core/torch/autocast.h"
#include "tests/offload/harness.h"
#include "tests/support/source_tree.h"

namespace muster::test {
namespace {

using OnDisk = OffloadTest;

bool has_memory(const Tensor& tensor) {
  try {
    return tensor.const_data_ptr() != nullptr;
  } catch (const c10::Error&) {
    return false;
  }
}

std::int64_t bytes_written() {
  const std::string counts = read_file("/proc/self/io");
  return std::stoll(counts.substr(counts.find("wchar:") + 6));
}

constexpr std::int64_t kWide = 2000;
constexpr std::int64_t kWideBytes = kWide * kWide * 4;

nn::Sequential wide_layers() {
  nn::Sequential layers;
  for (int i = 0; i < 12; ++i) layers->push_back(nn::Linear(kWide, kWide));
  return layers;
}

TEST_F(OnDisk, AnyMapGivesTheReferenceOutput) {
  const std::vector<DeviceMap> maps = {
      on_disk,
      {{"", "cpu"}, {"blocks.1", "disk"}, {"blocks.2", "disk"}},
      {{"", "disk"}, {"blocks.0.attention.out_proj.bias", "cpu"}, {"first_token", "cpu"}},
      {{"", "cpu"}, {"head", "disk"}}};
  for (const DeviceMap& map : maps) {
    for (const bool flag : {false, true}) {
      const auto model = loaded(
          map, {.offload_folder = folder / "offload", .offload_buffers = flag, .prefetch = flag});
      expect_right(*model);
      EXPECT_TRUE(same(model->named_buffers()["blocks.2.wave"],
                       reference->named_buffers()["blocks.2.wave"]));
      const c10::InferenceMode inference;
      expect_right(*model);
    }
  }
}

TEST_F(OnDisk, OnlyWhatTheMapSaysIsWithoutMemory) {
  const auto model = loaded({{"", "disk"}, {"blocks.0", "cpu"}});
  expect_right(*model);
  for (const auto& item : model->named_parameters()) {
    EXPECT_EQ(has_memory(item.value()), item.key().starts_with("blocks.0.")) << item.key();
  }
  EXPECT_TRUE(std::ranges::all_of(model->buffers(), has_memory));
  const auto with_buffers =
      loaded(on_disk, {.offload_folder = folder.path(), .offload_buffers = true});
  EXPECT_TRUE(std::ranges::none_of(with_buffers->buffers(), has_memory));
}

TEST_F(OnDisk, TiedWeightsStayTiedAndOthersStayApart) {
  const auto model = loaded(on_disk);
  EXPECT_TRUE(model->head->weight.is_same(model->embedding->weight));
  expect_close(state_of(*model), state_of(*reference), 0);
}

TEST_F(OnDisk, AModelCanBeDispatchedInsideInferenceMode) {
  const auto made_outside = seeded_net();
  std::shared_ptr<Net> made_inside;
  {
    const c10::InferenceMode inference;
    made_inside = loaded(on_disk);
    disk_offload(made_outside, folder.path());
    expect_right(*made_inside);
  }
  expect_right(*made_inside);
  expect_right(*made_outside);
}

TEST_F(OnDisk, NothingIsWrittenAndOneLayerIsInMemoryAtATime) {
  const Tensor input = torch::randn({1, kWide});
  nn::Sequential eager = wide_layers();
  const Tensor wanted = eager->forward(input);
  save_weights(*eager, checkpoint.weights);
  eager = nullptr;
  fs::permissions(checkpoint.weights, fs::perms::owner_read);

  // In the file's type they are mapped, and in another they are copied.
  for (const auto dtype : {at::kFloat, at::kDouble}) {
    auto model = init_empty_weights(wide_layers);
    const std::int64_t written = bytes_written();
    load_checkpoint_and_dispatch(model, on_disk, checkpoint, {.compute_dtype = dtype});
    EXPECT_TRUE(close(model->forward(input.to(dtype)), wanted.to(dtype), kTolerance));
    EXPECT_EQ(bytes_written(), written);
    const std::int64_t before = restart_peak();
    model->forward(input.to(dtype));
    const std::int64_t layer_bytes = kWideBytes * (dtype == at::kDouble ? 2 : 1);
    EXPECT_LT(process_bytes("VmHWM") - before, layer_bytes + (10 * kMegabyte));
  }
}

TEST_F(OnDisk, AModelLargerThanTheLimitOnDataRuns) {
  const Tensor input = torch::randn({1, kWide});
  nn::Sequential eager = wide_layers();
  const Tensor wanted = eager->forward(input);
  save_weights(*eager, checkpoint.weights);
  eager = nullptr;

  rlimit limit{};
  ::getrlimit(RLIMIT_DATA, &limit);
  const auto restore = c10::make_scope_exit([limit] { ::setrlimit(RLIMIT_DATA, &limit); });
  limit.rlim_cur = static_cast<rlim_t>(process_bytes("VmData") + (3 * kWideBytes));
  ASSERT_EQ(::setrlimit(RLIMIT_DATA, &limit), 0);
  auto model = init_empty_weights(wide_layers);
  load_checkpoint_and_dispatch(model, {{"", "disk"}, {"0", "cpu"}}, checkpoint);
  EXPECT_TRUE(close(model->forward(input), wanted, kTolerance));
}

TEST_F(OnDisk, TwoLayersThatShareWeightsTake100MbAtRestAnd200AtThePeak) {
  const Tensor input = torch::randn({1, SharingLayer::kSide});
  nn::Sequential eager = sharing_layers();
  const Tensor wanted = eager->forward(input);
  save_weights(*eager, checkpoint.weights);
  eager = nullptr;

  const std::int64_t before = restart_peak();
  const auto megabytes = [&](const char* field) {
    return static_cast<double>(process_bytes(field) - before) / kMegabyte;
  };
  auto model = init_empty_weights(sharing_layers);
  load_checkpoint_and_dispatch(model, {{"0", "cpu"}, {"1", "disk"}}, checkpoint);
  EXPECT_NEAR(megabytes("VmRSS"), 100, 10);
  for (int pass = 0; pass < 2; ++pass) {
    EXPECT_TRUE(close(model->forward(input), wanted, kTolerance));
    EXPECT_NEAR(megabytes("VmRSS"), 100, 10);
  }
  EXPECT_NEAR(megabytes("VmHWM"), 200, 10);
  std::cout << "MB at rest: " << megabytes("VmRSS") << ", at the peak: " << megabytes("VmHWM")
            << '\n';
}

TEST_F(OnDisk, TheOffloadFolderIsNeverReadAndNothingStaysInIt) {
  const fs::path offload = folder / "offload";
  const auto other = std::make_shared<Net>();
  const Tensor of_other = other->forward(ids);
  disk_offload(other, offload);
  EXPECT_TRUE(fs::is_empty(offload));
  save_tensors(state_of(*other), offload / "model.safetensors");
  write_file(offload / "index.json", "{}");

  const auto model = seeded_net();
  disk_offload(model, offload, {.offload_buffers = true});
  EXPECT_FALSE(has_memory(model->embedding->weight));
  expect_right(*model);
  EXPECT_TRUE(close(other->forward(ids), of_other, kTolerance));
  EXPECT_EQ(std::distance(fs::directory_iterator(offload), {}), 2);
}

TEST_F(OnDisk, AnEmptyModelWithNoCheckpointHasTheSameValuesUnderAnyMap) {
  const auto state_under = [&](const DeviceMap& map) {
    torch::manual_seed(3);
    const auto model = empty_net();
    dispatch_model(model, map, {.offload_folder = folder.path()});
    return state_of(*model);
  };
  const TensorMap resident = state_under({{"", "cpu"}});
  EXPECT_NEAR(resident.at("embedding.weight").std().item<double>(), 1, 0.05);
  expect_close(state_under(on_disk), resident, 0);
}

TEST_F(OnDisk, BadInputIsRefusedBeforeTheModelChanges) {
  const auto model = seeded_net();
  const auto attempt = [&](const DeviceMap& map, const DispatchOptions& options) {
    return [=] { dispatch_model(model, map, options); };
  };
  EXPECT_THAT(attempt(on_disk, {}), fails_with("'first_token'", "offload_folder"));
  EXPECT_THAT(attempt(on_disk, {.offload_folder = checkpoint.weights}),
              fails_with(checkpoint.weights.string()));
  EXPECT_THAT(attempt({{"blocks", "cpu"}}, {}), fails_with("no place", "embedding"));
  EXPECT_THAT(attempt({{"", 100}}, {}), fails_with("cuda:100"));
  EXPECT_THAT(attempt(on_disk, {.storage_dtype = at::kChar}), fails_with("storage_dtype", "int8"));
  EXPECT_THAT(attempt(on_disk, {.storage_dtype = at::kHalf, .keep_dtype = {"norm"}}),
              fails_with("'norm.*'"));
  EXPECT_TRUE(std::ranges::all_of(model->parameters(), has_memory));
  expect_right(*model);
}

TEST_F(OnDisk, AKeyMismatchIsNamedBeforeAnyDataMoves) {
  const auto model = empty_net();
  PrepareOptions wrong = checkpoint;
  wrong.ignore = {"blocks.1.mlp.0.bias"};
  const auto load = [&] { load_checkpoint_and_dispatch(model, on_disk, wrong); };
  EXPECT_THAT(load, fails_with("missing from the checkpoint: blocks.1.mlp.0.bias\n"));
  wrong.rename = [](const std::string& name) { return "model." + name; };
  EXPECT_THAT(load, fails_with("first_token, embedding.weight", "and 31 more", "model.blocks."));
  load_checkpoint_and_dispatch(model, on_disk, checkpoint);
  expect_right(*model);
}

TEST_F(OnDisk, AFileThatChangesIsAnErrorAndOneThatIsReplacedIsNot) {
  const auto model = loaded(on_disk);
  save_weights(Net(), checkpoint.weights);
  expect_right(*model);

  const auto later = loaded(on_disk);
  fs::resize_file(checkpoint.weights, 5000);
  EXPECT_THAT([&] { later->forward(ids); }, fails_with("model.safetensors has changed"));
  EXPECT_THAT([&] { later->embedding->weight.sum(); }, fails_with("has changed"));
}

TEST_F(OnDisk, AFileThatIsCutOffWhileItIsMappedDoesNotKillTheProcess) {
  write_file(checkpoint.weights, std::string(kMegabyte, 'x'));
  const auto mapping = core::Mapping::make(InputFile(checkpoint.weights), 3, kMegabyte - 3);
  const auto* bytes = static_cast<const volatile char*>(mapping->data());
  EXPECT_EQ(+bytes[kMegabyte / 2], 'x');
  EXPECT_TRUE(mapping->is_intact());
  fs::resize_file(checkpoint.weights, 10);
  EXPECT_EQ(+bytes[kMegabyte / 2], 0);
  EXPECT_FALSE(mapping->is_intact());
}

TEST_F(OnDisk, AutocastKeepsNoCopiesOfTheWeights) {
  auto model = wide_layers();
  const Tensor input = torch::randn({1, kWide});
  const core::AutocastScope autocast(c10::kCPU, at::kBFloat16);
  const Tensor wanted = model->forward(input);
  disk_offload(model, folder.path());
  at::autocast::set_autocast_cache_enabled(true);
  const std::int64_t before = restart_peak();
  EXPECT_TRUE(same(model->forward(input), wanted));
  EXPECT_LT(process_bytes("VmHWM") - before, 4 * kWideBytes);
}

TEST_F(OnDisk, WhatCannotWorkIsAClearErrorAndHarmsNothing) {
  const auto model = loaded({{"", "disk"}, {"first_token", "cpu"}, {"blocks.0", "cpu"}},
                            {.offload_folder = folder.path(), .offload_buffers = true});
  EXPECT_THAT([&] { model->to(torch::kDouble); }, fails_with("to()", "offloaded"));
  EXPECT_THAT([&] { model->to(torch::kCPU); }, fails_with("to()", "offloaded"));
  EXPECT_THAT([&] { model->head->bias.zero_(); }, fails_with("'head.bias'", "hold_weights"));
  EXPECT_THAT([&] { model->head->bias.data_ptr(); },
              testing::ThrowsMessage<c10::Error>(mentions("'head.bias'", "hold_weights")));
  EXPECT_THAT([&] { dispatch_model(model, {{"", "cpu"}}); }, fails_with("dispatched"));
  EXPECT_THAT([&] { Accelerator().prepare(model); }, fails_with("device map"));
  model->train();
  EXPECT_THAT([&] { model->forward(ids); }, fails_with("'norm.", "eval()"));
  model->eval();
  expect_right(*model);
}

TEST_F(OnDisk, HeldWeightsCanBeReadAndChanged) {
  const auto model = loaded(on_disk);
  const std::string file_before = read_file(checkpoint.weights);
  for (const auto& net : {model, reference}) {
    const Scope held = hold_weights(net->head);
    net->head->weight.mul_(0.5);
    net->head->bias.data_ptr<float>()[3] = 80;
  }
  EXPECT_FALSE(has_memory(model->head->bias));
  EXPECT_TRUE(close(model->forward(ids), reference->forward(ids), kTolerance));
  EXPECT_TRUE(read_file(checkpoint.weights) == file_before);
}

TEST_F(OnDisk, AnOffloadedModelCanBeSavedOverItsOwnCheckpoint) {
  const auto model = loaded({{"", "disk"}, {"blocks.0", "cpu"}});
  Accelerator().save_model(model, folder.path());
  TensorMap wanted = state_of(*reference);
  wanted.erase("head.weight");
  expect_close(load_tensors(folder.path()), wanted, 0);
  expect_right(*model);
}

TEST_F(OnDisk, ASaveThatIsRefusedLeavesTheOldFile) {
  const std::string file = folder / "model.pt";
  torch::save(reference, file);
  const std::string before = read_file(file);
  const auto model = loaded(on_disk);
  const auto is_refused = testing::ThrowsMessage<std::exception>(mentions("hold_weights"));
  EXPECT_THAT([&] { torch::save(model, file); }, is_refused);
  EXPECT_THAT([&] { torch::save(model->head->bias, file); }, is_refused);
  EXPECT_TRUE(read_file(file) == before);

  fs::remove(file);
  const Scope held = hold_weights(model);
  torch::save(model, file);
  auto copy = std::make_shared<Net>();
  torch::load(copy, file);
  expect_close(state_of(*copy), state_of(*reference), 0);
}

TEST_F(OnDisk, GradientsPassThroughOffloadedWeights) {
  const torch::AutoGradMode with_gradients(true);
  const auto model = loaded({{"", "disk"}, {"first_token", "cpu"}});
  for (const auto& net : {model, reference}) net->forward(ids).square().mean().backward();
  EXPECT_TRUE(close(model->first_token.grad(), reference->first_token.grad(), 1e-7));
  EXPECT_TRUE(close(model->head->weight.grad(), reference->head->weight.grad(), 1e-7));
}

TEST_F(OnDisk, ThreadsCanShareAModel) {
  for (const auto dtype : {at::kFloat, at::kDouble}) {
    const auto model = loaded(on_disk, {.compute_dtype = dtype});
    std::array<std::future<void>, 4> threads;
    for (auto& thread : threads) {
      thread = std::async(std::launch::async, [&] {
        const c10::InferenceMode inference;
        for (int pass = 0; pass < 20; ++pass) {
          EXPECT_TRUE(close(model->forward(ids), expected.to(dtype), kTolerance));
        }
      });
    }
    for (auto& thread : threads) thread.get();
  }
}

TEST_F(OnDisk, AStorageTypeRoundsTheWeightsAlikeInAnyPlace) {
  for (const auto dtype : {at::kBFloat16, at::kFloat8_e4m3fn}) {
    const auto rounded = seeded_net();
    for (const auto& item : rounded->named_parameters()) {
      if (!item.key().ends_with("bias")) item.value().copy_(item.value().to(dtype));
    }
    const DispatchOptions options{
        .offload_folder = folder.path(), .storage_dtype = dtype, .keep_dtype = {"*bias"}};
    for (const DeviceMap& map : {on_disk, DeviceMap{{"", "cpu"}}}) {
      const auto from_memory = seeded_net();
      dispatch_model(from_memory, map, options);
      for (const auto& model : {from_memory, loaded(map, options)}) {
        expect_close(state_of(*model), state_of(*rounded), 0);
        EXPECT_TRUE(close(model->forward(ids), rounded->forward(ids), kTolerance));
      }
    }
  }
}

TEST_F(OnDisk, FilesFromTorchSaveAreReadInPlaceWhateverTheirStrides) {
  const fs::path file = source_file("tests/fixtures/pytorch/protocol2.bin");
  const TensorMap wanted = load_tensors(source_file("tests/fixtures/pytorch/expected.safetensors"));
  const auto plain = [](std::string name) {
    std::ranges::replace(name, '.', '_');
    return name;
  };
  nn::Module model;
  for (const auto& [name, tensor] : wanted) {
    model.register_buffer(plain(name), torch::zeros_like(tensor));
  }
  load_checkpoint_and_dispatch(model, on_disk, {.weights = file, .rename = plain},
                               {.offload_buffers = true});
  for (const auto& [name, tensor] : wanted) {
    EXPECT_TRUE(same(model.named_buffers()[plain(name)], tensor)) << name;
  }
}

TEST_F(OnDisk, OneDeviceInTheMapIsAPlainMove) {
  const auto model = loaded({{"", "cpu"}, {"blocks", "cpu"}});
  expect_right(*model);
  EXPECT_FALSE(core::Provider::any_alive());
  EXPECT_EQ(model->head->weight.key_set(), reference->head->weight.key_set());
  EXPECT_FALSE(c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::DeferredInit));
  model->to(torch::kDouble);
  EXPECT_TRUE(close(model->forward(ids), expected.to(torch::kDouble), kTolerance));
}

TEST_F(OnDisk, NothingOutlastsTheModel) {
  const auto count = [](const char* path) {
    return std::distance(fs::directory_iterator(path), {});
  };
  const auto files = count("/proc/self/fd");
  expect_right(*loaded(on_disk, {.offload_folder = folder.path(), .offload_buffers = true}));
  EXPECT_FALSE(core::Provider::any_alive());
  EXPECT_EQ(count("/proc/self/fd"), files);
}

}  // namespace
}  // namespace muster::test
