// Models that are spread over the mock's devices or, with `TEST_DEVICE=gpu`, over real ones.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "base/text.h"
#include "core/kernels/cpu_kernels.h"
#include "core/tensor/storage.h"
#include "core/torch/autocast.h"
#include "core/torch/cpu_allocator.h"
#include "tests/mock/counts.h"
#include "tests/mock/device.h"
#include "tests/offload/harness.h"
#include "tests/support/plain_loss.h"

namespace muster::test {
namespace {

class OnDevices : public OffloadTest {
 protected:
  void SetUp() override {
    if (is_mock) return;
    if (!torch::cuda::is_available()) GTEST_SKIP() << "there is no GPU";
    at::globalContext().setAllowTF32CuDNN(false);
    // So that the allocator is set up, and cuBLAS has its workspace.
    torch::ones({8, 8}, first).mm(torch::ones({8, 8}, first));
  }
  void TearDown() override { EXPECT_THAT(mock::take_races(), testing::IsEmpty()); }

  /// Of the first device, with the peak since `restart_usage`.
  mock::Usage usage() const {
    if (is_mock) return mock::usage(first);
    const auto stats = c10::getDeviceAllocator(first.type())->getDeviceStats(first.index());
    return {.bytes = static_cast<std::size_t>(stats.requested_bytes[0].current),
            .peak_bytes = static_cast<std::size_t>(stats.requested_bytes[0].peak)};
  }
  /// All that has gone through LibTorch's pinned memory.
  std::int64_t staged_bytes() const {
    if (is_mock) return static_cast<std::int64_t>(usage().staged_bytes);
    return at::getHostAllocator(first.type())->get_stats().active_bytes.allocated;
  }
  std::size_t restart_usage() const {
    if (is_mock) {
      mock::reset_usage();
    } else {
      c10::getDeviceAllocator(first.type())->resetPeakStats(first.index());
    }
    return usage().bytes;
  }

  const bool is_mock = environment_variable("TEST_DEVICE") != "gpu";
  const c10::Device first = is_mock ? mock::device(0) : c10::Device(c10::kCUDA, 0);
  /// With only one GPU, the CPU stands in. As the main device, it runs what the map gives it.
  const c10::Device second = is_mock                           ? mock::device(1)
                             : torch::cuda::device_count() > 1 ? c10::Device(c10::kCUDA, 1)
                                                               : c10::Device(c10::kCPU);
  const DispatchOptions on_both{.main_device = second};
};

TEST_F(OnDevices, EachModuleRunsWhereItsWeightsAre) {
  const auto model =
      loaded({{"", first}, {"blocks.1", second}, {"blocks.2", second}, {"norm", second}}, on_both);
  EXPECT_EQ(model->embedding->weight.device(), first);
  EXPECT_EQ(model->norm->running_mean.device(), second);
  for (const c10::Device device : {first, second, c10::Device(c10::kCPU)}) {
    expect_right(*model, device);
  }
  EXPECT_EQ(model->blocks->forward(torch::ones({2, 1, kWidth}, first)).device(), second);
  EXPECT_EQ(model->forward(ids).device(), first);
}

TEST_F(OnDevices, AMapMaySplitABlockALayerOrATie) {
  for (const char* path : {"blocks.1.mlp", "blocks.1.attention.out_proj", "blocks.0.wave",
                           "blocks.2.norm.bias", "first_token", "head", "norm.running_var"}) {
    SCOPED_TRACE(path);
    expect_right(*loaded({{"", first}, {path, second}}, on_both));
    const c10::InferenceMode inference;
    expect_right(*loaded({{"", second}, {path, first}}, on_both));
  }
}

struct Viewing : nn::Module {
  nn::Linear a = register_module("a", nn::Linear(kWidth, kWidth));
  nn::Linear b = register_module("b", nn::Linear(kWidth, kWidth));
  Tensor turned = register_buffer("turned", a->weight.detach().t());
  Tensor rows = register_buffer("rows", a->weight.detach().narrow(0, 3, 2));
  Tensor unregistered = b->weight.detach().t();
};

TEST_F(OnDevices, ViewsOfALoadedWeightFollowItOrFail) {
  const Viewing plain;
  TensorMap stored;
  for (const auto& item : plain.named_parameters()) stored[item.key()] = item.value();
  save_tensors(stored, folder / "views.safetensors");
  for (const DeviceMap& map : std::vector<DeviceMap>{
           on_disk, {{"", "cpu"}, {"a", "disk"}}, {{"", first}}, {{"", first}, {"a", second}}}) {
    const auto model = init_empty_weights([] { return std::make_shared<Viewing>(); });
    load_checkpoint_and_dispatch(model, map, {.weights = folder / "views.safetensors"});
    EXPECT_TRUE(same(model->turned * 1, plain.turned));
    EXPECT_TRUE(same(model->rows * 1, plain.rows));
    if (model->b->weight.is_cpu()) {
      EXPECT_TRUE(same(model->unregistered * 1, plain.unregistered));
    } else {
      EXPECT_THAT([&] { return model->unregistered * 1; },
                  testing::ThrowsMessage<c10::Error>(mentions("view of 'b.weight'")));
    }
  }
}

TEST_F(OnDevices, NumbersStackAndViewsStayViewsAcrossDevices) {
  const auto model = loaded({{"", first}, {"norm", second}}, on_both);
  const Tensor here = torch::ones({2}, first);
  EXPECT_TRUE(same(torch::stack({torch::ones({}), here.sum()}), torch::tensor({1.F, 2.F})));
  const Tensor there = torch::ones({2}, second);
  for (const Tensor& view : torch::broadcast_tensors({here, there})) view.mul_(3);
  EXPECT_TRUE(same(here * there, torch::full({2}, 9.F)));
}

TEST_F(OnDevices, DispatchingReadsClassNamesAsPlanningDoes) {
  const DeviceMap map = {{"", first}, {"blocks", "cpu"}};
  expect_right(*loaded(map, {.no_split_classes = {{"my::BlockImpl"}}}));
  EXPECT_THAT([&] { loaded(map, {.no_split_classes = {{"Blokc"}}}); },
              fails_with("'Blokc'", "nearest is 'Block'"));
}

TEST_F(OnDevices, AllKindsOfPlaceWorkTogether) {
  const DeviceMap map = {
      {"", "disk"}, {"blocks.0", first}, {"blocks.1", second}, {"blocks.2", "cpu"}};
  for (const bool flag : {false, true}) {
    const DispatchOptions options{
        .offload_folder = folder.path(), .offload_buffers = flag, .prefetch = !flag};
    expect_right(*loaded(map, options));
    const auto from_memory = seeded_net();
    dispatch_model(from_memory, map, options);
    EXPECT_EQ(from_memory->head->weight.device(), first);
    expect_right(*from_memory);
  }
}

TEST_F(OnDevices, TheFetchingThreadLeavesTheFirstDeviceAlone) {
  if (!is_mock) GTEST_SKIP() << "only the mock sees which device a thread is on";
  nn::Sequential model(nn::Linear(1000, 1000), nn::Linear(1000, 1000), nn::Linear(1000, 2000));
  cpu_offload(model, second);
  mock::take_counts();
  // The thread may lose the race for a weight, but not for all of these.
  for (int pass = 0; pass < 20; ++pass) model->forward(torch::ones({1, 1000}));
  EXPECT_EQ(mock::take_counts().stray_threads, 0U);
}

TEST_F(OnDevices, GradientsCrossDevices) {
  const torch::AutoGradMode with_gradients(true);
  const auto model = loaded({{"", first}, {"blocks.1.mlp", second}, {"blocks.2", "disk"}}, on_both);
  for (const auto& net : {model, reference}) net->forward(ids).square().mean().backward();
  for (const auto& item : reference->named_parameters()) {
    EXPECT_TRUE(close(model->named_parameters()[item.key()].grad(), item.value().grad(), 1e-6))
        << item.key();
  }
}

TEST_F(OnDevices, TheFusedLossTakesStatesFromAnotherDeviceThanItsWeight) {
  const torch::AutoGradMode with_gradients(true);
  const auto model = loaded({{"", first}, {"blocks.2", second}}, on_both);
  const auto loss = [&](Net& net, decltype(&plain_loss) function, c10::Device place) {
    const Tensor states = net.blocks->forward(net.embedding(ids)).to(place) / kWidth;
    (3 * function(states, net.head->weight, ids, {.bias = net.head->bias})).backward();
  };
  loss(*model, linear_cross_entropy, second);
  loss(*reference, plain_loss, c10::kCPU);
  for (const char* name : {"head.bias", "embedding.weight", "blocks.2.mlp.0.weight"}) {
    EXPECT_TRUE(close(model->named_parameters()[name].grad(),
                      reference->named_parameters()[name].grad(), 1e-6))
        << name;
  }
}

TEST_F(OnDevices, TheFusedLossAddsUpPaddedChunksOfHalvesWithNoWait) {
  // LibTorch's own products of fp16 or bf16 would take the mock a minute.
  core::choose_cpu_kernels(CpuMatmul::kAuto);
  const torch::AutoGradMode with_gradients(true);
  const Tensor labels = torch::randint(140'001, {500}).index_fill(0, torch::arange(9), -100);
  const std::vector<Tensor> exact = {torch::randn({500, 8}).requires_grad_(),
                                     torch::randn({140'001, 8}).requires_grad_()};
  const Tensor exact_loss = plain_loss(exact[0], exact[1], labels);
  (3 * exact_loss).backward();

  const Tensor states = exact[0].detach().to(first).requires_grad_();
  const Tensor weight = exact[1].detach().to(first).requires_grad_();
  const Tensor labels_there = labels.to(first);
  const core::AutocastScope autocast(first.type(), torch::kBFloat16);
  mock::take_counts();
  const Tensor loss = linear_cross_entropy(states, weight, labels_there);
  (3 * loss).backward();
  EXPECT_EQ(mock::take_counts().host_waits, 0U);
  EXPECT_TRUE(close(loss, exact_loss, 0x1p-7));
  for (const auto& [actual, plain] : {std::pair(states, exact[0]), {weight, exact[1]}}) {
    EXPECT_TRUE(
        close(actual.grad(), plain.grad(), 0x1p-5 * plain.grad().abs().max().item<double>()));
  }
}

TEST_F(OnDevices, OffloadedWeightsTakeTheRoomOfOneLayerAndLeaveAfterThePass) {
  constexpr std::size_t kLayerBytes = std::size_t{1000} * 1001 * 4;
  const auto make = [] {
    torch::manual_seed(2);
    nn::Sequential layers;
    for (int i = 0; i < 8; ++i) layers->push_back(nn::Linear(1000, 1000));
    return layers;
  };
  const Tensor input = torch::randn({1, 1000});
  const Tensor wanted = make()->forward(input);
  for (const bool to_disk : {false, true}) {
    nn::Sequential model = make();
    model->to(first);
    model->forward(input.to(first));
    const std::size_t others = usage().bytes - (8 * kLayerBytes);
    if (to_disk) {
      disk_offload(model, folder.path());
    } else {
      cpu_offload(model, first);
    }
    EXPECT_EQ(restart_usage(), others);
    for (int pass = 0; pass < 3; ++pass) {
      EXPECT_TRUE(close(model->forward(input), wanted, kTolerance));
      EXPECT_EQ(usage().bytes, others);
    }
    EXPECT_NEAR(static_cast<double>(usage().peak_bytes - others), kLayerBytes, 20'000);
    if (!is_mock) continue;
    EXPECT_EQ(usage().staged_bytes, kLayerBytes * 3 * 8);
  }
}

TEST_F(OnDevices, TheNextWeightsArriveBeforeTheyAreAskedFor) {
  constexpr std::size_t kMatrixBytes = kWidth * kWidth * 4;
  for (const bool prefetch : {false, true}) {
    nn::Sequential model(nn::Linear(kWidth, kWidth), nn::Linear(kWidth, kWidth));
    cpu_offload(model, first, {.prefetch = prefetch});
    restart_usage();
    model[0]->as<nn::Linear>()->forward(torch::ones({1, kWidth}, first));
    if (!is_mock) continue;
    if (prefetch) {
      EXPECT_TRUE(eventually([&] { return usage().staged_bytes >= 2 * kMatrixBytes; }));
    } else {
      EXPECT_LT(usage().staged_bytes, 2 * kMatrixBytes);
    }
    EXPECT_TRUE(eventually([&] { return usage().bytes == 0; }));
  }
}

TEST_F(OnDevices, TwoLayersThatShareWeightsTake100MbAtRestAnd200AtThePeak) {
  const Tensor input = torch::randn({1, SharingLayer::kSide});
  nn::Sequential eager = sharing_layers();
  const Tensor wanted = eager->forward(input);
  save_weights(*eager, checkpoint.weights);
  eager = nullptr;

  for (const char* away : {"disk", "cpu"}) {
    const std::size_t others = restart_usage();
    auto model = init_empty_weights(sharing_layers);
    load_checkpoint_and_dispatch(model, {{"0", first}, {"1", away}}, checkpoint);
    EXPECT_EQ(restart_usage() - others, SharingLayer::kBytes);
    for (int pass = 0; pass < 2; ++pass) {
      EXPECT_TRUE(close(model->forward(input), wanted, kTolerance));
      EXPECT_EQ(usage().bytes - others, SharingLayer::kBytes);
    }
    EXPECT_NEAR(static_cast<double>(usage().peak_bytes - others), 2 * SharingLayer::kBytes,
                100'000);
    if (!is_mock) continue;
    EXPECT_EQ(usage().staged_bytes, 2 * SharingLayer::kBytes) << "once for each pass";
  }
}

TEST_F(OnDevices, AStorageTypeShrinksTheWeightsAtRest) {
  const std::size_t others = restart_usage();
  nn::Linear layer(1000, 1000);
  const Tensor input = torch::randn({1, 1000});
  const Tensor wanted = torch::linear(input, layer->weight.to(at::kBFloat16).to(at::kFloat),
                                      layer->bias.to(at::kBFloat16).to(at::kFloat));
  dispatch_model(layer, {{"", first}}, {.storage_dtype = at::kBFloat16});
  EXPECT_TRUE(close(layer(input), wanted, kTolerance));
  EXPECT_EQ(usage().bytes - others, 1000U * 1001 * 2);
}

TEST_F(OnDevices, LargeWeightsArriveWholePinnedOrNot) {
  const Tensor input = torch::randn({1, 2000});
  for (const bool pin_memory : {false, true}) {
    for (const at::ScalarType at_rest : {at::kFloat, at::kBFloat16}) {
      nn::Linear layer(nn::LinearOptions(2000, 1500).bias(false));
      const Tensor weight = layer->weight.detach().to(at_rest).to(at::kFloat).clone();
      cpu_offload(layer, first, {.storage_dtype = at_rest, .pin_memory = pin_memory});
      const std::int64_t before = staged_bytes();
      EXPECT_TRUE(close(layer(input), torch::linear(input, weight), kTolerance));
      EXPECT_EQ(staged_bytes() - before < weight.numel(), pin_memory && !is_mock);
      const auto held = hold_weights(layer);
      EXPECT_TRUE(layer->weight.cpu().equal(weight));
    }
  }
}

TEST_F(OnDevices, PinningMakesNoSecondCopyOfTheModel) {
  if (is_mock) GTEST_SKIP() << "only CUDA pins";
  core::use_caching_cpu_allocator();
  nn::Sequential model;
  for (int i = 0; i < 32; ++i) model->push_back(nn::Linear(2048, 2048));
  const std::int64_t before = restart_peak();
  cpu_offload(model, first);
  EXPECT_LT(process_bytes("VmHWM") - before, 128 << 20) << "of 512 MiB";
}

TEST_F(OnDevices, OneDeviceInTheMapIsAPlainMove) {
  const auto model = loaded({{"", first}});
  EXPECT_FALSE(core::Provider::any_alive());
  expect_right(*model, first);
  EXPECT_THROW(model->head(torch::ones({1, kWidth})), c10::Error);
  model->to(second);
  expect_right(*model, second);
}

TEST_F(OnDevices, ASplitModelCanBeBroughtTogetherButAnOffloadedOneCannot) {
  const auto split = loaded({{"", first}, {"blocks.1", second}}, on_both);
  split->to(first);
  for (const Tensor& parameter : split->parameters()) EXPECT_EQ(parameter.device(), first);
  expect_right(*split, first);

  const auto offloaded = loaded({{"", first}, {"blocks.1", "cpu"}});
  EXPECT_THAT([&] { offloaded->to(second); }, fails_with("to()", "offloaded"));
  expect_right(*offloaded);
}

TEST_F(OnDevices, AModelWhoseConstructorMovesItIsPlannedLoadedAndRun) {
  struct Foreign : Net {
    explicit Foreign(c10::Device device) { to(device); }
  };
  const std::size_t others = restart_usage();
  const auto model = init_empty_weights([&] { return std::make_shared<Foreign>(first); });
  EXPECT_LT(usage().peak_bytes - others, std::size_t{kWidth} * kWidth * 4);
  const DeviceMap map =
      make_device_map(model, "auto", {.max_memory = {{first, 1'500'000}, {"cpu", 700'000}}});
  EXPECT_THAT(map, testing::Contains(testing::Pair(testing::_, Place::disk())));
  load_checkpoint_and_dispatch(model, map, checkpoint);
  expect_right(*model);
}

TEST_F(OnDevices, APlannedModelStaysWithinItsBudgetWhileItLoadsAndRuns) {
  constexpr std::size_t kActivationBytes = 30'000;
  const Tensor token = torch::ones({1, 1}, torch::kLong);
  // So that libraries have their workspaces.
  loaded({{"", first}})->forward(token.to(first));
  for (std::uint64_t budget = 900'000; budget < 2'500'000; budget += 150'000) {
    SCOPED_TRACE(budget);
    const std::size_t others = restart_usage();
    const auto model = empty_net();
    const std::vector<std::string> whole = {"Block"};
    const DeviceMap map = infer_auto_device_map(
        model, {.max_memory = {{first, budget}, {"cpu", 1'300'000}}, .no_split_classes = whole});
    load_checkpoint_and_dispatch(model, map, checkpoint,
                                 {.main_device = first, .no_split_classes = whole});
    for (int pass = 0; pass < 3; ++pass) {
      EXPECT_TRUE(close(model->forward(token), reference->forward(token), kTolerance));
    }
    EXPECT_LE(usage().peak_bytes - others, budget + kActivationBytes);
  }
}

TEST_F(OnDevices, LayersOfManyKindsRunSplitAndOffloaded) {
  struct Zoo : nn::Module {
    nn::Sequential image = register_module(
        "image", nn::Sequential(nn::Conv2d(3, 8, 3), nn::BatchNorm2d(8), nn::PReLU(),
                                nn::MaxPool2d(2), nn::ConvTranspose2d(8, 8, 2), nn::GroupNorm(2, 8),
                                nn::Conv2d(nn::Conv2dOptions(8, 8, 3).groups(8)),
                                nn::InstanceNorm2d(nn::InstanceNorm2dOptions(8).affine(true)),
                                nn::Upsample(nn::UpsampleOptions()
                                                 .size(std::vector<std::int64_t>{9, 9})
                                                 .mode(torch::kBicubic)
                                                 .align_corners(false)),
                                nn::ReflectionPad2d(1), nn::AdaptiveAvgPool2d(4)));
    nn::LSTM lstm = register_module("lstm", nn::LSTM(16, 16));
    nn::GRU gru = register_module("gru", nn::GRU(16, 16));
    nn::Bilinear pair = register_module("pair", nn::Bilinear(16, 16, 5));
    Tensor order = register_buffer("order", torch::randperm(5));

    Tensor forward(const Tensor& pixels) {
      const Tensor rows = image->forward(pixels).flatten(2);
      const Tensor mixed = torch::scaled_dot_product_attention(rows, rows, std::get<0>(lstm(rows)));
      return pair(std::get<0>(gru(mixed)), rows).index({"...", order}).roll(1, 0);
    }
  };
  const auto make = [] {
    torch::manual_seed(4);
    auto zoo = std::make_shared<Zoo>();
    zoo->eval();
    return zoo;
  };
  const Tensor pixels = torch::randn({2, 3, 16, 16});
  const Tensor wanted = make()->forward(pixels);
  const auto split = make();
  dispatch_model(split, {{"", first}, {"image.4", second}, {"gru", second}, {"order", second}},
                 on_both);
  EXPECT_TRUE(close(split->forward(pixels), wanted, kTolerance));
  const auto offloaded = make();
  cpu_offload(offloaded, first, {.offload_buffers = true});
  EXPECT_TRUE(close(offloaded->forward(pixels), wanted, kTolerance));
}

TEST(MockDevices, CountTheirOwnBytesAndRefuseToMix) {
  const Tensor here = torch::ones({5}, mock::device(2));
  const Tensor there = torch::ones({7}, mock::device(3));
  EXPECT_EQ(mock::usage(here.device()).bytes, 20U);
  EXPECT_EQ(mock::usage(there.device()).bytes, 28U);
  EXPECT_THAT([&] { torch::cat({here, there}); }, testing::Throws<c10::Error>());
  EXPECT_THAT([&] { here.dot(torch::ones({5})); }, testing::Throws<c10::Error>());
}

}  // namespace
}  // namespace muster::test
