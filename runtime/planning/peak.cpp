#include "runtime/planning/peak.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include "core/torch/cpu_allocator.h"
#include "parallel/pipeline/balance.h"

namespace muster::planning {
namespace {

constexpr double kMib = 1 << 20;
/// What a rank has before its first tensor, with the buffers of its matrix kernels. A LibTorch with
/// CUDA has more.
constexpr double kProcessBytes = 68 * kMib;
constexpr double kCudaLibraryBytes = 120 * kMib;
/// Allowances for CUDA's context with cuBLAS and NCCL, and for what its allocator cannot use.
constexpr double kGpuContextBytes = 1536 * kMib;
constexpr double kGpuWaste = 0.1;
/// The pieces of a step on state in bf16 or on disk, and their rounding.
constexpr double kGpuPieceBytes = 256 * kMib;
/// Gaps between the CPU's tensors, as a share of those that come and go.
constexpr double kCpuGaps = 0.04;

double host_process_bytes(bool on_gpus) {
  return kProcessBytes + (on_gpus || at::detail::getCUDAHooks().isBuilt() ? kCudaLibraryBytes : 0);
}

/// What lasts from step to step.
struct Lasting {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double disk = 0;

  double total() const { return weights + gradients + optimizer; }
};

/// Without a strategy, autograd's own gradients are kept until the step.
bool keeps_autograds(const Candidate& candidate) {
  return candidate.ranks() == 1 && !candidate.is_fsdp() && candidate.passes() == 1;
}

/// `is_sharded`: the weights are in FSDP's units.
void add_lasting(Lasting& sum, const Candidate& candidate, double optimizer_tensors, double stored,
                 double trained, bool is_float32, bool is_sharded) {
  const Settings& settings = candidate.settings;
  const double part = is_sharded ? 1.0 / candidate.shard_ranks() : 1;
  sum.weights += stored * part;
  if (!keeps_autograds(candidate) && !(is_sharded && settings.fsdp_step_in_backward)) {
    sum.gradients += trained * part;
  }
  const bool is_halved = is_float32 && settings.optimizer_state_dtype == StateDtype::kBf16;
  (settings.optimizer_state_dir.empty() ? sum.optimizer : sum.disk) +=
      trained * part * optimizer_tensors / (is_halved ? 2 : 1);
}

/// The memory of one stage's rank, operator by operator.
class StageTimeline {
 public:
  StageTimeline(const PeakInputs& in, pp::Cuts cuts, int stage)
      : in_(in),
        candidate_(in.candidate),
        cuts_(std::move(cuts)),
        stage_(stage),
        units_(in.model.units()),
        changes_(in.trace.operators.size() + 1) {
    add_weights();
    add_buffers();
  }

  Peak peak() && {
    Moment now;
    for (std::size_t index = 0; index < in_.trace.operators.size(); ++index) {
      const TracedOperator& op = in_.trace.operators[index];
      now.activations += changes_[index].activations;
      now.gradients += changes_[index].gradients;
      now.copies += changes_[index].copies;
      if (has_layer(op.layer)) {
        gathered_ = gathered_at(index);
        const double scratch = candidate_.on_gpus ? 0 : static_cast<double>(op.promoted_bytes);
        note({now.activations + scratch, now.gradients, now.copies + in_use(op)});
      }
      for (const std::size_t weight : op.arrivals) {
        if (has_weight(weight)) take_gradient(weight, now);
      }
    }
    if (!units_.empty()) reduce(units_.size() - 1);
    note({.gradients = unfused_step_bytes()});
    return result();
  }

 private:
  struct Moment {
    double activations = 0;
    double gradients = 0;
    double copies = 0;

    double total() const { return activations + gradients + copies; }
  };
  struct UnitBytes {
    double stored = 0;
    double trained = 0;
    /// Gradients that have yet to arrive.
    int awaited = 0;
    double collected = 0;
    bool is_gathered = false;
  };

  bool has_layer(std::size_t layer) const {
    if (cuts_.empty()) return true;
    const auto stage = std::ranges::upper_bound(cuts_, layer) - cuts_.begin() - 1;
    return stage % candidate_.settings.pp_size == stage_;
  }
  bool has_weight(std::size_t index) const {
    const std::vector<std::size_t>& layers = in_.model.weights()[index].layers;
    return layers.empty() ? stage_ == 0
                          : std::ranges::any_of(layers, [&](auto one) { return has_layer(one); });
  }
  std::size_t unit_of(std::size_t weight) const {
    return candidate_.is_fsdp() && weight != kNone ? in_.model.weights()[weight].unit : kNone;
  }
  double whole_bytes(std::size_t weight) const {
    return static_cast<double>(in_.model.weights()[weight].tensor.nbytes()) *
           in_.weight_shares.shares[weight];
  }
  bool is_packed(std::size_t weight) const {
    return in_.model.weights()[weight].bytes_in(candidate_.quantization).has_value();
  }

  void add_weights() {
    for (std::size_t i = 0; i < in_.model.weights().size(); ++i) {
      if (!has_weight(i)) continue;
      const Weight& weight = in_.model.weights()[i];
      const std::optional<std::int64_t> packed = weight.bytes_in(candidate_.quantization);
      const double stored = packed ? static_cast<double>(*packed) : whole_bytes(i);
      const double trained = weight.is_trained() ? stored : 0;
      const std::size_t unit = unit_of(i);
      add_lasting(unit != kNone && candidate_.offloads() ? offloaded_ : lasting_, candidate_,
                  in_.step.optimizer_tensors, stored, trained,
                  weight.tensor.scalar_type() == at::kFloat, unit != kNone);
      largest_ = std::max(largest_, whole_bytes(i));
      largest_trained_ = std::max(largest_trained_, trained);
      trained_ += trained / (unit != kNone ? candidate_.shard_ranks() : 1);
      if (unit == kNone) continue;
      units_[unit].stored += stored;
      units_[unit].trained += trained;
      units_[unit].awaited += weight.is_trained() ? 1 : 0;
    }
  }

  /// Autograd keeps no cast of a hollow weight, but makes it again.
  bool is_made_for_each_use(const TracedBuffer& buffer) const {
    return buffer.kind == TracedBuffer::Kind::kCast && in_.trace.is_saved(buffer) &&
           (unit_of(buffer.weight) != kNone || is_packed(buffer.weight));
  }

  bool is_or_adds_table(const TracedOperator& op) const {
    const auto is_table = [](const TracedOperator& one) {
      return one.kind == TracedOperator::Kind::kTable;
    };
    return is_table(op) || std::ranges::any_of(op.inputs, [&](const auto& input) {
             const TracedBuffer& buffer = in_.trace.buffers[input.buffer];
             return buffer.kind == TracedBuffer::Kind::kGradient &&
                    is_table(in_.trace.operators[buffer.born]);
           });
  }

  void add_buffers() {
    using enum TracedBuffer::Kind;
    const std::vector<TracedOperator>& operators = in_.trace.operators;
    // By weight: its last product of the forward pass, and whether it is looked up in.
    std::vector<std::size_t> last_product(in_.model.weights().size(), kNone);
    std::vector<bool> is_table(last_product.size());
    for (std::size_t i = 0; i < operators.size(); ++i) {
      const TracedOperator& op = operators[i];
      if (op.weight == kNone) continue;
      if (i < in_.trace.backward && op.kind == TracedOperator::Kind::kProduct) {
        last_product[op.weight] = i;
      }
      if (op.kind == TracedOperator::Kind::kLookup) is_table[op.weight] = true;
      const std::size_t unit = unit_of(op.weight);
      if (has_layer(op.layer) && unit != kNone && unit + 1 < units_.size() &&
          (order_.empty() || order_.back().second != unit)) {
        order_.emplace_back(i, unit);
      }
    }
    // See core/autograd/tied_embeddings.h.
    const bool spares_tables = !candidate_.on_gpus &&
                               candidate_.settings.model_parallel_size() == 1 &&
                               candidate_.settings.cpu_matmul != CpuMatmul::kLibtorch;
    for (std::size_t i = 0; i < in_.trace.buffers.size(); ++i) {
      const TracedBuffer& buffer = in_.trace.buffers[i];
      if (buffer.kind == kWeight || buffer.born >= std::min(buffer.freed, operators.size()) ||
          is_made_for_each_use(buffer)) {
        continue;
      }
      std::size_t born = buffer.born;
      if (buffer.kind == kGradient && is_table[buffer.weight] &&
          last_product[buffer.weight] != kNone) {
        if (is_or_adds_table(operators[born])) {
          if (spares_tables) continue;
        } else if (candidate_.settings.model_parallel_size() > 1 && born > in_.trace.backward &&
                   std::cmp_equal(buffer.bytes,
                                  in_.model.weights()[buffer.weight].tensor.nbytes())) {
          born = last_product[buffer.weight];
        }
      }
      if (!has_layer(operators[born].layer)) continue;
      const double bytes = static_cast<double>(buffer.bytes) * in_.shares.of_buffers[i];
      double Moment::* const part = buffer.kind == kActivation ? &Moment::activations
                                    : buffer.kind == kCast     ? &Moment::copies
                                                               : &Moment::gradients;
      changes_[born].*part += bytes;
      changes_[std::min(buffer.freed, operators.size())].*part -= bytes;
      if (born < in_.trace.backward && buffer.freed > in_.trace.backward) saved_ += bytes;
    }
  }

  /// Returns the bytes of the units that are all-gathered.
  double gathered_at(std::size_t index) {
    if (!candidate_.is_fsdp() || candidate_.reads_in_place()) return 0;
    while (turn_ + 1 < order_.size() && order_[turn_ + 1].first <= index) ++turn_;
    double bytes = units_.back().stored;
    for (std::size_t turn = turn_; turn < std::min(turn_ + 2, order_.size()); ++turn) {
      UnitBytes& unit = units_[order_[turn].second];
      if (!candidate_.keeps_units_unsharded()) {
        bytes += unit.stored;
      } else if (!std::exchange(unit.is_gathered, true)) {
        kept_ += unit.stored;
      }
    }
    return bytes + kept_;
  }

  /// What is cast or expanded for just this operator.
  double in_use(const TracedOperator& op) const {
    double bytes = 0;
    for (const auto* operands : {&op.inputs, &op.outputs}) {
      for (const auto& [index, read] : *operands) {
        const TracedBuffer& buffer = in_.trace.buffers[index];
        const bool is_remade = is_made_for_each_use(buffer);
        if (is_remade) bytes += static_cast<double>(buffer.bytes) * in_.shares.of_buffers[index];
        if ((is_remade || buffer.kind == TracedBuffer::Kind::kWeight) && is_packed(buffer.weight)) {
          bytes += whole_bytes(buffer.weight);
        }
      }
    }
    return bytes;
  }

  void take_gradient(std::size_t weight, const Moment& now) {
    if (keeps_autograds(candidate_)) collected_ += whole_bytes(weight);
    const std::size_t index = unit_of(weight);
    if (index == kNone) return;
    UnitBytes& unit = units_[index];
    const double more =
        candidate_.reduces_in_place() ? whole_bytes(weight) : unit.trained - unit.collected;
    unit.collected += more;
    collected_ += more;
    if (!candidate_.reduces_in_place()) note(now);
    if (--unit.awaited == 0 && index + 1 < units_.size()) reduce(index);
  }

  /// One reduction stays under way while the pass goes on.
  void reduce(std::size_t index) {
    UnitBytes& unit = units_[index];
    if (candidate_.settings.fsdp_step_in_backward && !candidate_.offloads()) {
      const double shard = unit.trained / candidate_.shard_ranks();
      unit.collected += shard;
      collected_ += shard;
    }
    if (std::exchange(unit.is_gathered, false)) kept_ -= unit.stored;
    if (index + 1 == units_.size()) note({});
    collected_ -= std::exchange(under_way_, unit.collected);
  }

  void note(Moment moment) {
    // What ranks exchange lies in their shared segment, whose pages serve nothing else. Small
    // units split the room that a large one has left, so its gradients cannot count on that.
    const bool is_apart =
        !candidate_.on_gpus && candidate_.is_fsdp() && !candidate_.reduces_in_place();
    if (is_apart) {
      highest_apart_.gradients = std::max(highest_apart_.gradients, collected_);
      highest_apart_.copies = std::max(highest_apart_.copies, gathered_);
    } else {
      moment.gradients += collected_;
      moment.copies += gathered_;
    }
    if (moment.total() > highest_.total()) highest_ = moment;
  }

  /// LibTorch's own step makes two tensors of each one's size.
  double unfused_step_bytes() const {
    const bool is_whole =
        !candidate_.settings.fused_optimizer && !has_pieces() && !candidate_.offloads();
    return is_whole
               ? std::min(in_.step.optimizer_tensors, 2.0) * std::min(largest_trained_, trained_)
               : 0;
  }

  bool has_pieces() const {
    return !candidate_.settings.optimizer_state_dir.empty() ||
           candidate_.settings.optimizer_state_dtype == StateDtype::kBf16;
  }

  /// Those whose activations wait beside the one that runs.
  double waiting_microbatches() const {
    const int stages = candidate_.settings.pp_size;
    const bool is_1f1b = candidate_.settings.pp_schedule == StageSchedule::k1F1B;
    const int ahead = is_1f1b ? stages - stage_ : 2 * stages;
    return stages > 1 ? std::min(ahead, candidate_.microbatches()) - 1 : 0;
  }

  Peak result() const {
    const Settings& settings = candidate_.settings;
    // A ring has keys and values that come and go, and their gradients.
    const double ring = settings.cp_size > 1 ? 8 * in_.shares.largest_key_bytes : 0;
    const double activations =
        highest_.activations + ring + (waiting_microbatches() * saved_) +
        static_cast<double>(in_.trace.batch_bytes * candidate_.microbatches());
    const double passing = activations + highest_.gradients + highest_.copies;
    // A sharded weight is whole while it is drawn or saved.
    const double loading =
        candidate_.is_fsdp() && !candidate_.on_gpus ? std::max(largest_ - passing, 0.0) : 0;
    const double snapshot = in_.step.saves_asynchronously && settings.optimizer_state_dir.empty()
                                ? trained_ + lasting_.optimizer + offloaded_.optimizer
                                : 0;
    const double process =
        candidate_.on_gpus
            ? kGpuContextBytes + (kGpuWaste * passing) + (has_pieces() ? kGpuPieceBytes : 0)
            : host_process_bytes(false) + (kCpuGaps * passing) +
                  ((passing + lasting_.optimizer) / core::kPeakPerSlack);
    const auto whole = [](double bytes) {
      return static_cast<std::uint64_t>(std::max(bytes, 0.0));
    };
    return {
        {.process = whole(process),
         .weights = whole(lasting_.weights),
         .gradients = whole(lasting_.gradients + highest_.gradients + highest_apart_.gradients),
         .optimizer = whole(lasting_.optimizer),
         .activations = whole(activations),
         .copies = whole(highest_.copies + highest_apart_.copies + loading +
                         (candidate_.on_gpus ? 0 : snapshot))},
        candidate_.on_gpus ? whole(host_process_bytes(true) + offloaded_.total() + snapshot) : 0,
        whole(lasting_.disk + offloaded_.disk)};
  }

  const PeakInputs& in_;
  const Candidate& candidate_;
  /// Empty without a pipeline.
  pp::Cuts cuts_;
  int stage_;
  Lasting lasting_;
  Lasting offloaded_;
  std::vector<UnitBytes> units_;
  /// The operators at which it comes to another unit, with that.
  std::vector<std::pair<std::size_t, std::size_t>> order_;
  std::size_t turn_ = 0;
  /// By operator: what is born with it, less what was freed before it.
  std::vector<Moment> changes_;
  double largest_ = 0;
  double largest_trained_ = 0;
  /// The rank's part of the trained weights.
  double trained_ = 0;
  double saved_ = 0;
  double kept_ = 0;
  double collected_ = 0;
  double under_way_ = 0;
  double gathered_ = 0;
  Moment highest_;
  Moment highest_apart_;
};

pp::Cuts cuts_for(const PeakInputs& in) {
  const Settings& settings = in.candidate.settings;
  if (settings.pp_size == 1) return {};
  const std::vector<Layer>& layers = in.step.layers.value().list;
  if (!settings.pp_cuts.empty()) return pp::named_cuts(layers, settings.pp_cuts);
  const int each = settings.pp_schedule == StageSchedule::kInterleaved ? 2 : 1;
  return pp::balanced_cuts(layers, std::min(settings.pp_size * each, in.model.max_stages()));
}

}  // namespace

ModelBytes model_bytes(const Outline& model, const Candidate& candidate,
                       const WeightShares& shares) {
  ModelBytes sum;
  for (std::size_t i = 0; i < model.weights().size(); ++i) {
    const Weight& weight = model.weights()[i];
    const double part = shares.shares[i] / candidate.settings.pp_size;
    const double whole = static_cast<double>(weight.tensor.nbytes()) * part;
    const std::optional<std::int64_t> packed = weight.bytes_in(candidate.quantization);
    sum.stored += packed ? static_cast<double>(*packed) * part : whole;
    if (weight.is_trained()) sum.trained += whole;
    if (packed) sum.expanded += whole;
  }
  return sum;
}

Peak predict_peak(const PeakInputs& inputs) {
  const pp::Cuts cuts = cuts_for(inputs);
  Peak fullest;
  for (int stage = 0; stage < inputs.candidate.settings.pp_size; ++stage) {
    const Peak own = StageTimeline(inputs, cuts, stage).peak();
    if (own.use.total() > fullest.use.total()) fullest.use = own.use;
    fullest.host_bytes = std::max(fullest.host_bytes, own.host_bytes);
    fullest.disk_bytes = std::max(fullest.disk_bytes, own.disk_bytes);
  }
  return fullest;
}

double least_peak(const Candidate& candidate, const ModelBytes& bytes, double optimizer_tensors,
                  double saved_bytes) {
  // Not all of the activations grow with the rows, and stages differ.
  constexpr double kSure = 0.9;
  Lasting lasting;
  if (!candidate.offloads()) {
    add_lasting(lasting, candidate, optimizer_tensors, bytes.stored, bytes.trained,
                /*is_float32=*/true, candidate.is_fsdp());
  }
  const int stages = candidate.settings.pp_size;
  const bool keeps_all =
      candidate.is_fsdp() && candidate.keeps_units_unsharded() && !candidate.reads_in_place();
  return lasting.total() + (keeps_all ? bytes.stored : 0) +
         (kSure * saved_bytes * std::min(stages, candidate.microbatches()) / stages);
}

}  // namespace muster::planning
