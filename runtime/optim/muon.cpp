#include <muster/muon.h>
#include <torch/optim/serialize.h>
#include <torch/optim/sgd.h>

#include <cmath>

#include "base/fail.h"
#include "core/text.h"
#include "core/torch/autocast.h"
#include "runtime/optim/optimizer_fields.h"
#include "runtime/optim/owners.h"
#include "runtime/optim/stock_calls.h"
#include "runtime/step/training.h"

namespace muster {
namespace {

void require_matrix(const at::Tensor& parameter) {
  if (parameter.dim() == 2 && parameter.is_floating_point()) return;
  fail("Muon steps real matrices, but was given a parameter of {} {}; give that one to AdamW",
       core::dtype_text(parameter.scalar_type()), core::shape_text(parameter.sizes()));
}

/// Pushes the singular values of a bfloat16 matrix towards 1.
at::Tensor orthogonalised(const at::Tensor& matrix, const MuonOptions& options) {
  const auto [linear, cubic, quintic] = options.ns_coefficients();
  const bool is_tall = matrix.size(0) > matrix.size(1);
  at::Tensor wide = is_tall ? matrix.t() : matrix;
  wide = wide.div(wide.norm().clamp_min(options.eps()));
  for (std::int64_t step = 0; step < options.ns_steps(); ++step) {
    const at::Tensor gram = wide.mm(wide.t());
    wide = at::addmm(wide, at::addmm(gram, gram, gram, cubic, quintic), wide, linear);
  }
  return is_tall ? wide.t() : wide;
}

/// One matrix on its way through a step.
struct MuonUpdate {
  /// The matrix, or this rank's shard of it.
  at::Tensor stepped;
  std::vector<std::int64_t> sizes;
  /// Null if it is whole.
  const core::Shard* shard = nullptr;
  const MuonOptions* options = nullptr;
  /// Whole, on the rank that is to orthogonalise it.
  at::Tensor direction{};

  /// `part` is laid out as `stepped`.
  void apply(const at::Tensor& part) const {
    const auto rows = static_cast<double>(sizes[0]);
    const auto columns = static_cast<double>(sizes[1]);
    const double scale = options->match_rms_adamw() ? 0.2 * std::sqrt(std::max(rows, columns))
                                                    : std::sqrt(std::max(1.0, rows / columns));
    stepped.mul_(1 - (options->lr() * options->weight_decay())).add_(part, -options->lr() * scale);
  }
};

/// Collective. Each holder orthogonalises one of the matrices, which all have the same holders.
void finish_round(std::vector<MuonUpdate>& round) {
  for (MuonUpdate& update : round) {
    if (!update.direction.defined()) continue;
    update.direction = orthogonalised(update.direction, *update.options).contiguous();
  }
  for (int owner = 0; owner < std::ssize(round); ++owner) {
    const MuonUpdate& update = round[owner];
    const at::Tensor whole =
        update.direction.defined()
            ? update.direction
            : at::empty(update.sizes, update.stepped.options().dtype(at::kBFloat16));
    update.shard->holders->run_in_stream(core::broadcast("sharing Muon's update", whole, owner));
    update.apply(update.shard->part_of(whole));
  }
  round.clear();
}

/// Advances the momentum, and returns what is to be orthogonalised.
at::Tensor advance(at::Tensor& momentum, const at::Tensor& gradient, const MuonOptions& options) {
  if (!momentum.defined()) momentum = at::zeros_like(gradient);
  momentum.lerp_(gradient, 1 - options.momentum());
  return (options.nesterov() ? gradient.lerp(momentum, options.momentum()) : momentum)
      .to(at::kBFloat16);
}

/// `index` is the tensor's place in the optimizer. `training` may be null.
at::Tensor next_direction(Muon& muon, detail::Training* training, const at::Tensor& stepped,
                          std::size_t index, const MuonOptions& options) {
  auto& state = muon.state()[stepped.unsafeGetTensorImpl()];
  if (!state) state = std::make_unique<torch::optim::SGDParamState>();
  at::Tensor& momentum = static_cast<torch::optim::SGDParamState&>(*state).momentum_buffer();
  const at::Tensor gradient = stepped.grad().to_dense();
  if (training == nullptr || training->state_store().is_plain()) {
    return advance(momentum, gradient, options);
  }
  const at::Tensor flat = gradient.reshape(-1);
  const at::Tensor direction = at::empty_like(flat, at::kBFloat16);
  training->state_store().update(
      stepped, {&momentum},
      detail::draws_for(training->models(), *training->registry().for_call(muon), stepped, index),
      [&](core::Range range, std::vector<at::Tensor>& pieces) {
        direction.narrow(0, range.first, range.count)
            .copy_(advance(pieces.front(), flat.narrow(0, range.first, range.count), options));
      });
  return direction.view(stepped.sizes());
}

void take_muon_step(Muon& muon) {
  const c10::NoGradGuard no_grad;
  const std::shared_ptr<detail::Training> training = detail::owner_of(muon);
  std::vector<MuonUpdate> round;
  std::size_t tensors = 0;
  for (const torch::optim::OptimizerParamGroup& group : muon.param_groups()) {
    const auto& options = static_cast<const MuonOptions&>(group.options());
    for (const at::Tensor& stepped : group.params()) {
      const std::size_t index = tensors++;
      if (!stepped.grad().defined()) continue;
      const at::Tensor& parameter = training ? training->models().parameter_of(stepped) : stepped;
      require_matrix(parameter);
      if (parameter.numel() == 0) continue;
      const core::AutocastScope own_casts(stepped.device().type(), std::nullopt);
      MuonUpdate update{stepped, parameter.sizes().vec(),
                        training ? training->models().shard_of(parameter) : nullptr, &options};
      const at::Tensor direction = next_direction(muon, training.get(), stepped, index, options);
      if (update.shard != nullptr && update.shard->part() == core::Layout::kNoPart) continue;
      if (stepped.is_same(parameter)) {
        update.apply(orthogonalised(direction, options));
        continue;
      }
      core::ProcessGroup& holders = *update.shard->holders;
      if (!round.empty() && round.front().shard->holders != &holders) finish_round(round);
      const at::Tensor whole = update.shard->unshard("gathering Muon's update", direction);
      if (std::ssize(round) == holders.rank()) update.direction = whole.view(update.sizes);
      round.push_back(std::move(update));
      if (std::ssize(round) == holders.size()) finish_round(round);
    }
  }
  finish_round(round);
}

}  // namespace

void MuonOptions::serialize(torch::serialize::OutputArchive& archive) const {
  MuonOptions copy = *this;
  detail::visit_options(
      copy, [&](const char* name, const auto& field) { archive.write(name, c10::IValue(field)); });
}

void MuonOptions::serialize(torch::serialize::InputArchive& archive) {
  const auto read = [&](const char* name) {
    c10::IValue value;
    archive.read(name, value);
    return value;
  };
  lr(read("lr").toDouble());
  weight_decay(read("weight_decay").toDouble());
  momentum(read("momentum").toDouble());
  nesterov(read("nesterov").toBool());
  ns_coefficients(read("ns_coefficients").to<Coefficients>());
  eps(read("eps").toDouble());
  ns_steps(read("ns_steps").toInt());
  match_rms_adamw(read("match_rms_adamw").toBool());
}

Muon::Muon(const std::vector<torch::optim::OptimizerParamGroup>& groups,
           const MuonOptions& defaults)
    : torch::optim::Optimizer(groups, std::make_unique<MuonOptions>(defaults)) {
  for (const torch::optim::OptimizerParamGroup& group : param_groups()) {
    std::ranges::for_each(group.params(), require_matrix);
    const auto& options = static_cast<const MuonOptions&>(group.options());
    if (options.lr() >= 0 && options.weight_decay() >= 0 && options.momentum() >= 0 &&
        options.ns_steps() >= 0) {
      continue;
    }
    fail("Muon was given lr {}, weight_decay {}, momentum {} and ns_steps {}; none may be below 0",
         options.lr(), options.weight_decay(), options.momentum(), options.ns_steps());
  }
}

at::Tensor Muon::step(LossClosure closure) {
  const auto update = [this](const LossClosure& given) {
    at::Tensor loss;
    if (given) {
      const c10::AutoGradMode with_gradients(true);
      loss = given();
    }
    take_muon_step(*this);
    return loss;
  };
  return detail::stock_step(*this, update, closure);
}

void Muon::save(torch::serialize::OutputArchive& archive) const {
  detail::refuse_to_save_shards(*this);
  torch::optim::serialize<torch::optim::SGDParamState, MuonOptions>(archive, *this);
}

void Muon::load(torch::serialize::InputArchive& archive) {
  detail::stock_load(*this, [&] {
    torch::optim::serialize<torch::optim::SGDParamState, MuonOptions>(archive, *this);
  });
}

}  // namespace muster
