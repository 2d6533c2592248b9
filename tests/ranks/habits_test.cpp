// Random programs, made of the habits that people have, beside plain LibTorch on the whole batch.
// TEST_PROGRAMS says how many, and TEST_FIRST_PROGRAM from which seed on.

#include "tests/ranks/habits.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "base/text.h"

namespace muster::test::habits {
namespace {

constexpr double kClipLimit = 0.3;
constexpr double kLossScale = 256;

/// An optimizer, with what it trains.
struct Trained {
  std::vector<Tensor> weights;
  std::unique_ptr<torch::optim::Optimizer> original;
  std::optional<Optimizer> prepared{};
};

/// A program's objects, from its start or from a resume. With no accelerator, it is the oracle.
class Objects {
 public:
  Objects(const Program& program, Accelerator* accelerator)
      : program_(program), accelerator_(accelerator) {
    // Rank 0's weights must win.
    const int rank = accelerator != nullptr ? accelerator->process_index() : 0;
    const std::uint64_t seed =
        (std::uint64_t{program.seed} * 1000) + (100 * static_cast<std::uint64_t>(rank));
    add_model(first_, seed, /*is_trained=*/true);
    if (program.second != Second::kNone) {
      add_model(second_, seed + 10, program.second == Second::kTrained);
    }
    if (program.schedule == Schedule::kNone) return;
    schedule_.emplace(*trained_.front().original, 2, 0.5);
    if (accelerator != nullptr) {
      scheduler_ = accelerator->prepare(*schedule_, *trained_.front().prepared);
    }
  }

  /// Does what the program has done to its models by the start of that step.
  void catch_up(int step) {
    first_->freeze(step < program_.thaws_at ? program_.frozen : 0);
    if (step < program_.late_at || program_.late == Late::kNone || !late_.empty()) return;
    if (program_.late == Late::kLooseTensor) {
      late_ = {torch::ones({3}, device()).requires_grad_()};
      trained_.front().original->add_param_group(late_);
      trained_.front().weights.push_back(late_.front());
      return;
    }
    nn::Linear head = first_->register_module("late", linear(3, program_.seed));
    head->to(device());
    late_ = head->parameters();
    add_optimizer(late_, late_, /*prepares=*/program_.late == Late::kHead);
  }

  void plain_step(const std::vector<Tensor>& batches) {
    if (program_.clears_first) clear();
    const double scale = program_.precision == MixedPrecision::kFp16 ? kLossScale : 1;
    const auto rows = static_cast<double>(torch::cat(batches).size(0));
    for (const Tensor& batch : batches) {
      (plain_loss(batch) * (scale * static_cast<double>(batch.size(0)) / rows)).backward();
    }
    for (const Tensor& weight : weights()) {
      if (weight.grad().defined()) weight.grad().div_(scale);
    }
    update(/*is_last=*/true);
  }

  void musters_batch(const Tensor& rows) {
    const bool accumulates = program_.window > 1 || program_.weighs_rows;
    const auto weight = program_.weighs_rows ? std::optional<double>(rows.size(0)) : std::nullopt;
    const Scope scope = accumulates ? accelerator_->accumulate(weight) : Scope();
    if (program_.clears_first) clear();
    const Tensor value = loss(rows, program_.checkpointed);
    if (program_.pass == Pass::kAccelerators) accelerator_->backward(value);
    if (program_.pass == Pass::kLosss) value.backward();
    if (program_.pass == Pass::kOwnGradients) assign_gradients(value);
    update(accelerator_->sync_gradients());
  }

  /// Copies of the weights and the buffers.
  std::vector<Tensor> values() {
    std::vector<Tensor> all = weights();
    if (program_.norm == Norm::kBatch) {
      const auto buffers = first_->norm.ptr()->named_buffers();
      all.insert(all.end(), {buffers["running_mean"], buffers["running_var"]});
    }
    for (Tensor& tensor : all) tensor = tensor.detach().clone().flatten().cpu();
    return all;
  }

 private:
  void add_model(std::shared_ptr<Model>& model, std::uint64_t seed, bool is_trained) {
    model = std::make_shared<Model>(program_, seed);
    if (!is_trained) {
      for (const Tensor& weight : model->parameters()) weight.set_requires_grad(false);
      model->eval();
    }
    if (model == first_) model->freeze(program_.frozen);
    // They count under --tp-size.
    const std::vector<ModuleStyle> styles = {{"blocks.[02]", TensorStyle::kColumnwise},
                                             {"blocks.1", TensorStyle::kRowwise}};
    accelerator_ != nullptr ? accelerator_->prepare(model, {.plan = {.tensor_styles = styles}})
                            : model->to(device());
    // LibTorch would step a tied weight twice.
    const std::vector<Tensor> listed =
        accelerator_ != nullptr ? model->parameters() : model->weights();
    if (is_trained) add_optimizer(model->weights(), listed, /*prepares=*/true);
  }

  void add_optimizer(std::vector<Tensor> weights, const std::vector<Tensor>& listed,
                     bool prepares) {
    const bool comes_late = !late_.empty();
    Trained& added = trained_.emplace_back(std::move(weights),
                                           optimizer_for(comes_late ? Rule::kSgd : rule())(listed));
    if (accelerator_ != nullptr && prepares) {
      added.prepared = accelerator_->prepare(*added.original);
    }
  }

  /// LibTorch's Adagrad has no state for a group that is added later.
  Rule rule() const {
    const bool cannot = program_.rule == Rule::kAdagrad && program_.late == Late::kLooseTensor;
    return cannot ? Rule::kAdamW : program_.rule;
  }

  std::vector<Tensor> weights() const {
    std::vector<Tensor> all;
    for (const Trained& one : trained_) std::ranges::copy(one.weights, std::back_inserter(all));
    return all;
  }

  Tensor loss(const Tensor& rows, int checkpointed) {
    const Tensor hidden = first_->forward(rows, checkpointed);
    Tensor out = first_->head(hidden);
    const std::array types = {torch::kFloat, torch::kHalf, torch::kBFloat16};
    EXPECT_EQ(out.scalar_type(), types.at(static_cast<std::size_t>(program_.precision)));
    if (second_) out = out + second_->head(second_->forward(hidden, checkpointed));
    if (late_.size() == 1) out = out * late_.front();
    if (late_.size() == 2) out = out + torch::linear(hidden, late_[0], late_[1]);
    const Tensor error = (out.to(torch::kFloat) - 1).square().mean();
    return program_.stores_auxiliary_loss ? error + first_->auxiliary : error;
  }

  Tensor plain_loss(const Tensor& rows) {
    const c10::DeviceType type = device().type();
    const bool is_fp16 = program_.precision == MixedPrecision::kFp16;
    at::autocast::set_autocast_dtype(type, is_fp16 ? torch::kHalf : torch::kBFloat16);
    at::autocast::set_autocast_enabled(type, program_.precision != MixedPrecision::kNo);
    at::autocast::set_autocast_cache_enabled(false);
    const auto end = c10::make_scope_exit([&] { at::autocast::set_autocast_enabled(type, false); });
    return loss(rows, /*checkpointed=*/0);
  }

  void assign_gradients(const Tensor& value) const {
    std::vector<Tensor> wanted = weights();
    std::erase_if(wanted, [](const Tensor& weight) { return !weight.requires_grad(); });
    const std::vector<Tensor> gradients = torch::autograd::grad({value}, wanted);
    for (std::size_t i = 0; i < wanted.size(); ++i) wanted[i].mutable_grad() = gradients[i].clone();
  }

  void clip(const Trained& one) {
    const bool is_plain = accelerator_ == nullptr;
    if (program_.clip == Clip::kNone || (program_.clip == Clip::kSetting && !is_plain)) return;
    std::vector<Tensor> listed = one.weights;
    if (program_.clip == Clip::kStockOnGroups) {
      listed.clear();
      for (const auto& group : one.original->param_groups()) {
        std::ranges::copy(group.params(), std::back_inserter(listed));
      }
    }
    if (program_.clip == Clip::kValue) {
      nn::utils::clip_grad_value_(listed, kClipLimit / 10);
    } else if (program_.clip == Clip::kAccelerators && !is_plain) {
      accelerator_->clip_grad_norm_(listed, kClipLimit);
    } else {
      nn::utils::clip_grad_norm_(listed, kClipLimit);
    }
  }

  void update(bool is_last) {
    for (Trained& one : trained_) {
      clip(one);
      one.prepared && !program_.steps_original ? one.prepared->step() : one.original->step();
    }
    if (!program_.clears_first) clear();
    if (scheduler_ && program_.schedule == Schedule::kPrepared) {
      scheduler_->step();
    } else if (schedule_) {
      schedule_->step();
    }
    const torch::NoGradGuard no_grad;
    if (program_.clamps_weights && is_last) first_->block(1).weight.clamp_(-0.25, 0.25);
    if (program_.evaluates) {
      first_->eval();
      first_->forward(input(0, 0), 0);
      first_->train();
    }
  }

  void clear() {
    if (program_.clear == Clear::kModel) {
      first_->zero_grad(program_.sets_to_none);
      if (second_) second_->zero_grad(program_.sets_to_none);
      return;
    }
    for (Trained& one : trained_) {
      const bool by_handle = one.prepared && program_.clear == Clear::kPrepared;
      by_handle ? one.prepared->zero_grad(program_.sets_to_none)
                : one.original->zero_grad(program_.sets_to_none);
    }
  }

  const Program& program_;
  Accelerator* accelerator_;
  std::shared_ptr<Model> first_;
  std::shared_ptr<Model> second_;
  std::vector<Tensor> late_;
  std::deque<Trained> trained_;
  std::optional<torch::optim::StepLR> schedule_;
  std::optional<Scheduler> scheduler_;
};

class Habits : public RankTest {
 protected:
  static Tensor rows_of(const Program& program, int r, int batch) {
    const int count = program.weighs_rows ? 2 + ((r + batch) % 4) : 4;
    return input(r, batch + static_cast<int>(program.seed)).narrow(0, 0, count);
  }

  /// The values after `steps` steps.
  std::vector<Tensor> plain_values(const Program& program, int steps) const {
    Objects run(program, nullptr);
    run.catch_up(steps == 0 ? kSteps : 0);
    for (int step = 0; step < steps; ++step) {
      run.catch_up(step);
      std::vector<Tensor> batches;
      for (int batch = step * program.window; batch < (step + 1) * program.window; ++batch) {
        std::vector<Tensor> parts(static_cast<std::size_t>(data_ranks));
        for (int r = 0; Tensor& part : parts) part = rows_of(program, r++, batch);
        batches.push_back(torch::cat(parts));
      }
      run.plain_step(batches);
    }
    return run.values();
  }

  std::vector<Tensor> musters_values(const Program& program) {
    Settings& settings = detail::Job::of_this_process().settings;
    settings.gradient_clipping = program.clip == Clip::kSetting ? kClipLimit : 0;
    const auto restore = c10::make_scope_exit([&] { settings.gradient_clipping = 0; });
    const std::filesystem::path saved = folder() / std::to_string(program.seed);
    const auto train = [&](int first, int end) {
      Accelerator own({.mixed_precision = program.precision,
                       .loss_scale = {.initial = kLossScale},
                       .gradient_accumulation_steps = program.window});
      Objects run(program, &own);
      if (first > 0) {
        run.catch_up(first - 1);
        own.load_state(saved);
      }
      for (int batch = first * program.window; batch < end * program.window; ++batch) {
        run.catch_up(batch / program.window);
        run.musters_batch(rows_of(program, data_rank, batch));
      }
      if (end < kSteps) own.save_state(saved, {.step = end});
      return run.values();
    };
    if (program.resumes_at > 0) train(0, program.resumes_at);
    return train(std::max(program.resumes_at, 0), kSteps);
  }

  /// If it is not, it must give the right result.
  bool is_refused(unsigned seed) {
    const Program program(seed);
    SCOPED_TRACE(program.describe());
    const Tensor start = torch::cat(plain_values(program, 0));
    const Tensor expected = torch::cat(plain_values(program, kSteps));
    bool refused = false;
    try {
      const Tensor actual = torch::cat(musters_values(program));
      // As a share of the way that training has gone. A half has 8 or 11 bits.
      const auto way = (expected - start).norm().item<double>();
      const std::array shares = {1e-4, 4e-3, 3e-2};
      EXPECT_GT(way, 0.01);
      EXPECT_LT((actual - expected).norm().item<double>() / way,
                shares.at(static_cast<std::size_t>(program.precision)));
    } catch (const Error& error) {
      refused = true;
      if (rank == 0) std::cout << program.describe() << "\n  refused: " << error.what() << '\n';
    }
    // It throws if the ranks are out of step.
    accelerator.wait_for_everyone();
    return refused;
  }

  static unsigned number_in(const char* variable, unsigned otherwise) {
    const auto text = environment_variable(variable);
    return text ? static_cast<unsigned>(std::stoul(std::string(*text))) : otherwise;
  }
};

TEST_F(Habits, EachProgramEqualsPlainLibTorchOrEndsInAnError) {
  const unsigned first = number_in("TEST_FIRST_PROGRAM", 0);
  const unsigned count = number_in("TEST_PROGRAMS", 300);
  unsigned refused = 0;
  for (unsigned seed = first; seed < first + count; ++seed) {
    if (is_refused(seed)) ++refused;
  }
  if (rank == 0) std::cout << refused << " of " << count << " programs were refused\n";
  EXPECT_LT(10 * refused, count);
}

// A late head with an unprepared optimizer, and assigned gradients with a step that Muster does not
// see.
TEST_F(Habits, SoDoRareOnes) {
  for (const unsigned seed : {349, 401, 602, 771, 830, 892, 978, 1129, 1200, 1447, 1732}) {
    is_refused(seed);
  }
}

}  // namespace
}  // namespace muster::test::habits
