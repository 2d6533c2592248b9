// Under --pp-size, alone or with the other axes.

#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

using testing::Contains;

constexpr std::int64_t kWords = 23;

/// Its head is tied to its embedding, and two tensors skip from its first layer to its last.
struct Skipping : nn::Module {
  static constexpr std::size_t kBlocks = 6;

  nn::Embedding words = register_module("words", nn::Embedding(kWords, kWidth));
  nn::ModuleList blocks = register_module("blocks", nn::ModuleList());
  nn::Linear spare = register_module("spare", nn::Linear(2, 2));
  Tensor calls = register_buffer("calls", torch::zeros({}));
  bool recomputes = false;

  Skipping() {
    for (std::size_t i = 0; i < kBlocks; ++i) blocks->push_back(nn::Linear(kWidth, kWidth));
  }

  Tensor block(std::size_t index, const Tensor& x) {
    const auto run = [this, index](const Tensor& given) {
      return given + blocks->at<nn::LinearImpl>(index).forward(given).tanh();
    };
    return recomputes ? checkpoint(run, x) : run(x);
  }
  Tensor logits(const Tensor& x, const Tensor& skipped, const Tensor& is_even) {
    return torch::linear(torch::where(is_even, x, x + skipped), words->weight) / 8;
  }
  static Tensor loss_of(const Tensor& logits, const Tensor& labels) {
    return nn::functional::cross_entropy(logits.flatten(0, 1), labels.flatten());
  }

  /// With no layers, as the oracle.
  Tensor forward(const Tensor& ids) {
    const Tensor first = words(ids);
    Tensor x = first.mul(0.5);
    for (std::size_t i = 0; i < kBlocks; ++i) x = block(i, x);
    return logits(x, first, ids.remainder(2).eq(0).unsqueeze(2));
  }

  Layers layers() {
    Layers all{.weigh = [](const TensorMap& inputs) {
      return inputs.at("labels").ge(0).sum().item<double>();
    }};
    all.list.push_back(make_layer("words", {words}, [this](TensorMap& values) {
      values["skipped"] = words(values.at("ids"));
      values["x"] = values.at("skipped").mul(0.5);
      values["is_even"] = values.at("ids").remainder(2).eq(0).unsqueeze(2);
    }));
    for (std::size_t i = 0; i < kBlocks; ++i) {
      all.list.push_back(make_layer(std::to_string(i), {blocks[i]}, [this, i](TensorMap& values) {
        values["x"] = block(i, values.at("x").mul_(1));
      }));
    }
    all.list.push_back(make_layer("head", {words}, [this](TensorMap& values) {
      const Tensor scores = logits(values.at("x"), values.at("skipped"), values.at("is_even"));
      values = {{"logits", scores}, {"loss", loss_of(scores, values.at("labels"))}};
    }));
    return all;
  }
};

/// Its shapes change with the step, and its rows have different numbers of labels, or none.
TensorMap batch_of(int reader, int step, std::int64_t rows = 0) {
  const auto generator = at::detail::createCPUGenerator((100 * step) + reader);
  const std::vector<std::int64_t> sizes = {rows > 0 ? rows : 7 - (2 * (step % 3)) - reader,
                                           9 + step};
  const Tensor ids = torch::randint(kWords, sizes, generator, torch::kLong);
  const Tensor labels = ids.roll(1, 1).masked_fill(torch::rand(sizes, generator) < 0.4, -100);
  labels[-1].fill_(-100);
  return {{"ids", ids.to(device())}, {"labels", labels.to(device())}};
}

class Pipelined : public RankTest {
 protected:
  void TearDown() override {
    accelerator.free_memory();
    RankTest::TearDown();
  }

  /// The rows of all readers, in those steps.
  TensorMap whole_batch(int step) const {
    TensorMap whole;
    for (const char* name : {"ids", "labels"}) {
      std::vector<Tensor> parts;
      parts.reserve(data_ranks);
      for (int reader = 0; reader < data_ranks; ++reader) {
        parts.push_back(batch_of(reader, step).at(name));
      }
      whole[name] = torch::cat(parts);
    }
    return whole;
  }

  static Tensor plain_loss(Skipping& plain, const TensorMap& batch) {
    return Skipping::loss_of(plain.forward(batch.at("ids")), batch.at("labels"));
  }

  TensorMap whole_state(const std::shared_ptr<nn::Module>& model) {
    const Scope whole = accelerator.full_weights(model);
    return state_of(*model);
  }

  void expect_trains_like_plain(const PipelineOptions& options, bool recomputes = false,
                                const MakeOptimizer& make = decaying_sgd()) {
    const auto plain = reference<Skipping>();
    const auto plain_optimizer = make(plain->parameters());
    const auto model = seeded<Skipping>(rank);
    model->recomputes = recomputes;
    const Pipeline pipeline = accelerator.prepare_pipeline(model, model->layers(), {}, options);
    const auto raw = make(model->parameters());
    Optimizer optimizer = accelerator.prepare(*raw);
    const TensorMap before = state_of(*plain);
    for (int step = 0; step < 4; ++step) {
      const Tensor own_loss = plain_loss(*plain, batch_of(data_rank, step)).detach();
      EXPECT_TRUE(close(pipeline.step(batch_of(data_rank, step)), own_loss, kTolerance));
      plain_loss(*plain, whole_batch(step)).backward();
      const double norm = nn::utils::clip_grad_norm_(plain->parameters(), 0.2);
      EXPECT_GT(norm, 0.2);
      EXPECT_NEAR(accelerator.clip_grad_norm_(model->parameters(), 0.2), norm, kTolerance);
      for (torch::optim::Optimizer* each :
           {plain_optimizer.get(), static_cast<torch::optim::Optimizer*>(&optimizer)}) {
        each->step();
        each->zero_grad();
      }
    }
    EXPECT_FALSE(close(plain->words->weight, before.at("words.weight"), 100 * kTolerance));
    expect_close(whole_state(model), state_of(*plain), kTolerance);
    accelerator.free_memory();
  }

  const int stages = accelerator.device_mesh().group("pp").size();
  const int stage = accelerator.device_mesh().group("pp").rank();
};

TEST_F(Pipelined, EachScheduleTrainsAsOneProcessDoes) {
  for (const ScheduleKind kind :
       {ScheduleKind::k1F1B, ScheduleKind::kInterleaved, ScheduleKind::kZeroBubble}) {
    for (const int microbatches : {1, 4, 9}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(kind) << " " << microbatches);
      expect_trains_like_plain({.microbatches = microbatches, .schedule = kind},
                               /*recomputes=*/microbatches == 4);
    }
  }
}

TEST_F(Pipelined, TakesCutsAndAScheduleOfTheUsersOwn) {
  std::vector<std::string> cuts = {"0", "2", "3", "4", "head"};
  cuts.erase(cuts.begin(), cuts.end() - ((2 * stages) - 1));
  const auto all_forward_first = [](int members, int count, int microbatches) {
    Schedule schedule(members);
    for (int i = 0; i < 2 * count * microbatches; ++i) {
      const bool goes_back = i >= count * microbatches;
      const int place = goes_back ? (2 * count) - 1 - (i / microbatches) : i / microbatches;
      schedule[place % members].push_back(
          {goes_back ? ScheduleAction::Kind::kBackward : ScheduleAction::Kind::kForward, place,
           i % microbatches});
    }
    return schedule;
  };
  expect_trains_like_plain(
      {.microbatches = 3, .cuts = cuts, .make_schedule = all_forward_first}, false,
      optimizer_with<torch::optim::Adam>(torch::optim::AdamOptions(0.01).eps(1e-3)));
}

TEST_F(Pipelined, ASequentialTrainsAndInfers) {
  const auto make = [](int seed) {
    torch::manual_seed(seed);
    nn::Sequential layers;
    for (int i = 0; i < 3; ++i) {
      layers->extend(*nn::Sequential(nn::Linear(kWidth, kWidth), nn::ReLU(nn::ReLUOptions(true))));
    }
    return layers;
  };
  nn::Sequential plain = make(0);
  plain->to(device());
  const nn::Sequential model = make(rank);
  const auto squares = [](const Tensor& output, const Tensor& target) {
    return (output - target).square().mean();
  };
  const Pipeline pipeline = accelerator.prepare_pipeline(model, layers_of(model, squares));
  torch::optim::SGD plain_sgd(plain->parameters(), 0.5);
  torch::optim::SGD sgd(model->parameters(), 0.5);
  Optimizer optimizer = accelerator.prepare(sgd);
  accelerator.set_gradient_accumulation_steps(2);
  for (int step = 0; step < 4; ++step) {
    const Scope window = accelerator.accumulate();
    pipeline.step({{"input", input(data_rank, step)}, {"target", input(data_rank, step + 9)}});
    optimizer.step();
    optimizer.zero_grad();
    for (int reader = 0; reader < data_ranks; ++reader) {
      (squares(plain->forward(input(reader, step)), input(reader, step + 9)) / (2 * data_ranks))
          .backward();
    }
    if (step % 2 == 0) continue;
    plain_sgd.step();
    plain_sgd.zero_grad();
  }
  expect_close(whole_state(model.ptr()), state_of(*plain), kTolerance);
  EXPECT_TRUE(close(pipeline.forward({{"input", input(0, 0)}}).at("output"),
                    plain->forward(input(0, 0)), kTolerance));
}

TEST_F(Pipelined, ASequentialsLossIsThatOfTheWholeBatchOrIsRefused) {
  const auto make = [](bool normalises) {
    torch::manual_seed(0);
    nn::Sequential layers(nn::Linear(kWidth, kWidth), nn::Linear(kWidth, kWidth));
    if (normalises) layers->push_back(nn::BatchNorm1d(kWidth));
    layers->push_back(nn::Linear(kWidth, kWords));
    layers->to(device());
    return layers;
  };
  const auto rows_of = [&](int reader) {
    const Tensor target = batch_of(reader, 0).at("labels").select(1, 0);
    const Tensor rows = torch::arange(target.numel() * kWidth, device()).add(reader).sin();
    return TensorMap{{"input", rows.view({-1, kWidth})}, {"target", target}};
  };
  const auto mean = [](const Tensor& output, const Tensor& target) {
    return nn::functional::cross_entropy(output, target);
  };
  for (const bool normalises : {false, data_ranks == 1}) {
    nn::Sequential plain = make(normalises);
    std::vector<Tensor> outputs;
    std::vector<Tensor> targets;
    for (int reader = 0; reader < data_ranks; ++reader) {
      outputs.push_back(plain->forward(rows_of(reader).at("input")));
      targets.push_back(rows_of(reader).at("target"));
    }
    mean(torch::cat(outputs), torch::cat(targets)).backward();
    torch::optim::SGD(plain->parameters(), 1).step();

    const nn::Sequential model = make(normalises);
    const Pipeline pipeline = accelerator.prepare_pipeline(model, layers_of(model, mean));
    torch::optim::SGD sgd(model->parameters(), 1);
    Optimizer optimizer = accelerator.prepare(sgd);
    {
      const Scope window = accelerator.accumulate();
      pipeline.step(rows_of(data_rank));
    }
    optimizer.step();
    accelerator.save_model(model, folder());
    expect_close(whole_state(model.ptr()), state_of(*plain), kTolerance);
    accelerator.free_memory();
  }

  const nn::Sequential model = make(false);
  const auto sum = [](const Tensor& output, const Tensor& /*target*/) {
    return output.square().sum();
  };
  const Pipeline pipeline =
      accelerator.prepare_pipeline(model, layers_of(model, sum), {}, {.microbatches = 2});
  const Tensor rows = rows_of(0).at("input");
  const auto step = [&] { pipeline.step({{"input", rows}, {"target", rows}}); };
  if (stage + 1 == stages) {
    EXPECT_THAT(step, fails_with("two micro-batches together", "loss_is_sum"));
  } else {
    step();
  }
}

TEST_F(Pipelined, AnErasedInputStaysSoAndCountsAddUp) {
  const auto model = seeded<Skipping>();
  Layers layers = model->layers();
  layers.list.front().run = [run = layers.list.front().run](TensorMap& values) {
    run(values);
    values.erase("ids");
  };
  layers.list.back().run = [](TensorMap& values) {
    values = {{"count", values.at("labels").ge(0).sum() + (values.contains("ids") ? 1000 : 0)}};
  };
  const Pipeline pipeline = accelerator.prepare_pipeline(model, layers, {}, {.microbatches = 3});
  const TensorMap batch = batch_of(data_rank, 0);
  expect_close(pipeline.forward(batch), {{"count", batch.at("labels").ge(0).sum()}}, 0);
}

TEST_F(Pipelined, EvaluationGivesAllStagesTheRowsAndTheLoss) {
  const auto plain = reference<Skipping>();
  const auto model = seeded<Skipping>();
  const Pipeline pipeline =
      accelerator.prepare_pipeline(model, model->layers(), {}, {.microbatches = 4});
  const TensorMap batch = batch_of(data_rank, 0);
  expect_close(pipeline.forward(batch),
               {{"logits", plain->forward(batch.at("ids"))}, {"loss", plain_loss(*plain, batch)}},
               kTolerance);
}

TEST_F(Pipelined, ARankHoldsOnlyItsOwnStagesAndSavesThemAll) {
  const TensorMap stored = state_of(*seeded<Skipping>(7));
  const std::filesystem::path weights = write_checkpoint(stored);
  for (const LoadMode mode : {LoadMode::kRank0, LoadMode::kSliced}) {
    const auto model = init_empty_weights([] { return std::make_shared<Skipping>(); });
    const Pipeline pipeline = accelerator.prepare_pipeline(model, model->layers(),
                                                           {.weights = weights, .load_mode = mode});
    torch::optim::SGD sgd(model->blocks->parameters(), 1);
    const Optimizer optimizer = accelerator.prepare(sgd);
    std::int64_t held = 0;
    for (const Tensor& stepped : sgd.param_groups()[0].params()) held += stepped.numel();
    EXPECT_LE(held, ((Skipping::kBlocks / stages) + 1) * kWidth * (kWidth + 1));
    if (stage > 0) {
      EXPECT_THAT([&] { model->blocks->at<nn::LinearImpl>(0).weight.sum(); },
                  testing::ThrowsMessage<std::exception>(
                      mentions("blocks.0.weight", "rank 0 of the pipeline")));
    }
    accelerator.save_model(model, weights / "saved");
    expect_close(load_tensors(weights / "saved"), stored, 0);
    accelerator.free_memory();
  }
}

TEST_F(Pipelined, ACheckpointResumesWithOtherCutsAndHasEachStagesBuffers) {
  const std::filesystem::path saved = folder();
  const auto plain = reference<Skipping>();
  const auto plain_optimizer = decaying_sgd()(plain->parameters());
  for (const int step : {0, 1, 2}) {
    const auto model = seeded<Skipping>(step);
    Layers layers = model->layers();
    layers.list.back().tensors.push_back(model->calls);
    layers.list.back().run = [&, run = layers.list.back().run](TensorMap& values) {
      model->calls.add_(1);
      run(values);
    };
    const Pipeline pipeline = accelerator.prepare_pipeline(
        model, layers, {},
        {.microbatches = 2,
         .schedule = step == 1 ? ScheduleKind::kInterleaved : ScheduleKind::k1F1B});
    const auto raw = decaying_sgd()(model->parameters());
    Optimizer optimizer = accelerator.prepare(*raw);
    accelerator.load_state_if_any(saved);
    pipeline.step(batch_of(data_rank, step));
    optimizer.step();
    optimizer.zero_grad();
    accelerator.save_state(saved);
    plain_loss(*plain, whole_batch(step)).backward();
    plain_optimizer->step();
    plain_optimizer->zero_grad();
    plain->calls.add_(2);
    expect_close(whole_state(model), state_of(*plain), kTolerance);
    accelerator.free_memory();
  }
}

TEST_F(Pipelined, MixedPrecisionIsThatOfOneProcessButForRounding) {
  const auto plain = reference<Skipping>();
  plain_loss(*plain, whole_batch(0)).backward();
  for (const MixedPrecision precision : {MixedPrecision::kBf16, MixedPrecision::kFp16}) {
    accelerator = Accelerator({.mixed_precision = precision, .loss_scale = {.initial = 256}});
    const auto model = seeded<Skipping>();
    const Pipeline pipeline = accelerator.prepare_pipeline(
        model, model->layers(), {}, {.microbatches = 3, .schedule = ScheduleKind::kZeroBubble});
    torch::optim::SGD sgd(model->parameters(), 1);
    Optimizer optimizer = accelerator.prepare(sgd);
    EXPECT_EQ(pipeline.forward(batch_of(data_rank, 0)).at("logits").element_size(), 2);
    pipeline.step(batch_of(data_rank, 0));
    optimizer.step();
    const TensorMap after = whole_state(model);
    for (const auto& item : plain->named_parameters()) {
      const Tensor& expected = item.value().grad();
      if (!expected.defined()) continue;
      const Tensor error = item.value() - after.at(item.key()) - expected;
      EXPECT_LT((error.norm() / expected.norm()).item<double>(),
                precision == MixedPrecision::kBf16 ? 3e-2 : 4e-3)
          << item.key();
    }
    accelerator.free_memory();
  }
}

TEST_F(Pipelined, AnOverflowOnOneStageSkipsTheStepOnAll) {
  accelerator =
      Accelerator({.mixed_precision = MixedPrecision::kFp16, .loss_scale = {.initial = 256}});
  const auto model = seeded<Skipping>();
  const TensorMap before = state_of(*model);
  Layers layers = model->layers();
  layers.list[1].run = [&, run = layers.list[1].run](TensorMap& values) {
    run(values);
    const Tensor bias = model->blocks->at<nn::LinearImpl>(0).bias;
    values["x"] = values.at("x") + (bias - bias.detach()).sum().sqrt();
  };
  const Pipeline pipeline = accelerator.prepare_pipeline(model, layers);
  torch::optim::SGD sgd(model->parameters(), 1);
  Optimizer optimizer = accelerator.prepare(sgd);
  pipeline.step(batch_of(data_rank, 0));
  optimizer.step();
  expect_close(whole_state(model), before, 0);
  EXPECT_EQ(accelerator.loss_scale(), 128);
}

TEST_F(Pipelined, TheTraceDrawsTheSchedule) {
  const auto model = seeded<Skipping>();
  const Pipeline pipeline =
      accelerator.prepare_pipeline(model, model->layers(), {}, {.microbatches = 3});
  core::start_trace();
  pipeline.step(batch_of(0, 0));
  std::vector<std::string> drawn;
  for (const core::Span& span : core::stop_trace()) {
    if (span.activity == core::Activity::kStage) drawn.push_back(span.name);
  }
  EXPECT_EQ(drawn.size(), 6U);
  EXPECT_THAT(drawn, Contains("B2 stage " + std::to_string(stage)));
}

TEST_F(Pipelined, ActivationsDoNotGrowWithTheMicrobatches) {
  if (device() != mock::kDevice) GTEST_SKIP() << "only the mock counts bytes";
  for (const ScheduleKind kind :
       {ScheduleKind::k1F1B, ScheduleKind::kInterleaved, ScheduleKind::kZeroBubble}) {
    std::vector<double> peaks;
    for (const int microbatches : {6, 24}) {
      const auto model = seeded<Skipping>();
      const Pipeline pipeline = accelerator.prepare_pipeline(
          model, model->layers(), {}, {.microbatches = microbatches, .schedule = kind});
      const TensorMap batch = batch_of(0, 50, 4 * std::int64_t{microbatches});
      const std::size_t before = mock::usage(device()).bytes;
      mock::reset_usage();
      pipeline.step(batch);
      peaks.push_back(static_cast<double>(mock::usage(device()).peak_bytes - before));
      accelerator.free_memory();
    }
    EXPECT_LT(peaks[1], 1.1 * peaks[0]) << static_cast<int>(kind);
  }
}

TEST_F(Pipelined, WhatCannotWorkIsRefused) {
  const auto model = seeded<Skipping>();
  const auto prepare_with = [&](const Layers& layers, const PipelineOptions& options) {
    return [&, layers, options] { (void)accelerator.prepare_pipeline(model, layers, {}, options); };
  };
  EXPECT_THAT(prepare_with(model->layers(), {.cuts = {"3", "1"}}), fails_with("at '1'", "0, 1, 2"));
  if (stages == 1) return;
  EXPECT_THAT(prepare_with({{model->layers().list.back()}}, {}),
              fails_with("only 1 layers", "these fit"));
  const auto backwards = [](int members, int count, int microbatches) {
    Schedule schedule = make_schedule(ScheduleKind::k1F1B, members, count, microbatches);
    std::ranges::reverse(schedule.front());
    return schedule;
  };
  EXPECT_THAT(prepare_with(model->layers(), {.make_schedule = backwards}), fails_with("deadlock"));

  const Pipeline pipeline = accelerator.prepare_pipeline(model, model->layers());
  EXPECT_THAT([&] { pipeline.step(batch_of(stage, 0, 4)); },
              fails_with("different values of 'ids'"));
  torch::optim::LBFGS lbfgs(model->parameters());
  EXPECT_THAT([&] { (void)accelerator.prepare(lbfgs); }, fails_with("LBFGS", "pipeline"));
}

}  // namespace
}  // namespace muster::test
