#include "core/model/loader.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/fail.h"
#include "core/io/archived.h"
#include "core/quant/quantized.h"
#include "core/tensor/init/deferred.h"
#include "core/tensor/views.h"

namespace muster::core {
namespace {

constexpr const char* kTag = "loading weights";

/// Collective. Opens the checkpoint on each rank that is going to read it. Returns whether all are.
bool open_on_readers(ProcessGroup& process_group, const PrepareOptions& options,
                     std::optional<Checkpoint>& checkpoint) {
  SharedFailure failure(process_group, kTag);
  if (process_group.rank() == 0 || options.load_mode == LoadMode::kSliced) {
    failure.attempt([&] { checkpoint = Checkpoint::open(options.weights); });
  } else if (options.load_mode == LoadMode::kAuto) {
    try {
      checkpoint = Checkpoint::open(options.weights);
    } catch (const Error&) {
      checkpoint.reset();  // That is what this mode finds out: rank 0 will read for this rank.
    }
  }
  failure.raise_if_any();
  if (options.load_mode == LoadMode::kRank0) return false;

  // Samples can miss a difference, so only the very same files are sliced unasked.
  std::string own;
  if (checkpoint) {
    failure.attempt([&] { own = checkpoint->fingerprint(options.load_mode == LoadMode::kAuto); });
  }
  failure.raise_if_any();
  if (options.load_mode == LoadMode::kSliced) {
    require_same(process_group, "the checkpoint", {own});
    return true;
  }
  std::vector<std::uint8_t> differs = {own != broadcast_text(process_group, kTag, own)};
  any_rank(process_group, kTag, differs);
  if (differs.front() != 0 && process_group.rank() != 0) checkpoint.reset();
  return differs.front() == 0;
}

}  // namespace

WeightLoader::WeightLoader(ProcessGroup& process_group, const NamedTensors& model,
                           const PrepareOptions& options)
    : process_group_(process_group),
      failure_(process_group, kTag),
      placer_(process_group.device()),
      is_stored_(model.tensors.size()) {
  for (const ModelTensor& entry : model.tensors) {
    if (!is_dispatched(entry.tensor)) continue;
    fail("'{}' was placed by a device map; a model is either prepared or dispatched, not both",
         entry.name());
  }
  require_same(process_group, "the options of prepare()",
               {options.weights.empty() ? "no weights" : "weights",
                fmt::format("load mode {}", static_cast<int>(options.load_mode)),
                fmt::format("broadcast_buffers = {}", options.broadcast_buffers)});
  if (!options.weights.empty()) open_checkpoint(model, options);
}

void WeightLoader::open_checkpoint(const NamedTensors& model, const PrepareOptions& options) {
  is_sliced_ = open_on_readers(process_group_, options, checkpoint_);
  if (checkpoint_) {
    failure_.attempt([&] { match_ = match_checkpoint(*checkpoint_, model, options); });
  }
  failure_.raise_if_any();

  for (std::size_t i = 0; i < match_.sources.size(); ++i) {
    is_stored_[i] = match_.sources[i] != nullptr;
  }
  if (is_sliced_) {
    require_same(process_group_, "the choice of tensors to load", {fmt::format("{}", is_stored_)});
  }
  any_rank(process_group_, kTag, is_stored_);
  verify_checkpoint();
}

void WeightLoader::verify_checkpoint() {
  // Each copy of the files is read once, by the ranks that have opened it.
  const std::size_t own = checkpoint_ ? checkpoint_->identity() : 0;
  const std::vector<std::size_t> all = gather_numbers(process_group_, kTag, {own}).front();
  const auto before = std::count(all.begin(), all.begin() + process_group_.rank(), own);
  failure_.attempt([&] {
    if (!checkpoint_) return;
    checkpoint_->verify(static_cast<std::size_t>(before),
                        static_cast<std::size_t>(std::ranges::count(all, own)));
  });
  failure_.raise_if_any();
}

WeightLoader::Source WeightLoader::source_of(const ModelTensor& wanted) {
  if (is_stored_[wanted.index] != 0 && wanted.quantized.defined()) {
    // Only a rank that has a part of it packs it, and only once.
    return [this, index = wanted.index, weight = wanted.quantized,
            packed = std::make_shared<at::Tensor>()](std::int64_t first, const at::Tensor& out) {
      failure_.attempt([&] {
        if (out.numel() == 0) return;
        if (!packed->defined()) {
          *packed =
              Quantized::of(weight)->read_packed(*match_.sources[index], weight.scalar_type());
        }
        out.copy_(packed->narrow(0, first, out.numel()));
      });
    };
  }
  if (is_stored_[wanted.index] != 0) {
    return [this, index = wanted.index](std::int64_t first, const at::Tensor& out) {
      failure_.attempt([&] { read_elements(*match_.sources[index], first, out); });
    };
  }
  if (const auto archived = Archived::of(wanted.tensor); archived && process_group_.rank() == 0) {
    StoredTensor stored;
    failure_.attempt([&] { stored = archived->locate(wanted.name(), wanted.tensor); });
    return [this, stored](std::int64_t first, const at::Tensor& out) {
      failure_.attempt([&] {
        read_elements(stored, first, out);
        require_unchanged(*stored.file);
      });
    };
  }
  at::Tensor values;
  if (process_group_.rank() == 0) {
    failure_.attempt([&] { values = values_of(wanted.tensor).reshape(-1); });
  }
  return [this, values](std::int64_t first, const at::Tensor& out) {
    failure_.attempt([&] { out.copy_(values.narrow(0, first, out.numel())); });
  };
}

at::Tensor WeightLoader::flat_target(const ModelTensor& wanted) const {
  // After a failure the tensor may have no memory, yet this rank must go on receiving.
  const at::Tensor whole = wanted.tensor.detach();
  const c10::Device device = process_group_.device();
  const bool in_place = whole.is_contiguous() && !Pending::of(whole) && whole.device() == device;
  return in_place ? whole.view(-1) : at::empty({whole.numel()}, whole.options().device(device));
}

void WeightLoader::load_whole(const ModelTensor& wanted, const Layout& layout) {
  failure_.attempt(
      [&] { placer_.place(wanted, is_stored_[wanted.index] == 0 && process_group_.rank() == 0); });
  const at::Tensor whole = wanted.tensor.detach();
  const at::Tensor flat = flat_target(wanted);
  load_shard(wanted, {layout, flat});
  if (is_on(flat, whole.storage())) return;
  later_.emplace_back(
      [=, this] { failure_.attempt([&] { copy_into(whole, flat.view(whole.sizes())); }); });
}

void WeightLoader::load_whole(const ModelTensor& wanted) {
  const bool is_stored = is_stored_[wanted.index] != 0;
  const bool is_right_already = !is_stored && process_group_.rank() == 0;
  failure_.attempt([&] { placer_.place(wanted, is_right_already); });
  if (is_right_already && process_group_.size() == 1) return;

  const at::Tensor whole = wanted.tensor.detach();
  const at::Tensor flat = flat_target(wanted);
  const Source source = source_of(wanted);
  if (is_stored && (is_sliced_ || process_group_.size() == 1)) {
    source(0, flat);
  } else {
    stream(wanted, source, flat.numel(), std::nullopt, flat);
  }
  if (is_on(flat, whole.storage()) || is_right_already) return;
  drain();
  failure_.attempt([&] { copy_into(whole, flat.view(whole.sizes())); });
}

void WeightLoader::load_shard(const ModelTensor& wanted, const Shard& shard) {
  const Source source = source_of(wanted);
  const at::Tensor local = shard.local.detach();
  const int rank = process_group_.rank();
  const bool each_reads = is_sliced_ && is_stored_[wanted.index] != 0;
  const Layout& layout = shard.layout;
  const auto source_for = [&](int receiver) -> Source {
    return [&, part = layout.part_of(receiver)](std::int64_t first, const at::Tensor& out) {
      layout.read(part, first, out, source);
    };
  };
  if (each_reads && !layout.stages.empty()) {
    later_.emplace_back([=] { layout.read(layout.part_of(rank), 0, local, source); });
    return;
  }
  if (each_reads || rank == 0) source_for(rank)(0, local);
  for (int receiver = 1; !each_reads && receiver < process_group_.size(); ++receiver) {
    stream(wanted, source_for(receiver), layout.count_of(layout.part_of(receiver)), receiver,
           receiver == rank ? local : at::Tensor());
  }
}

void WeightLoader::stream(const ModelTensor& wanted, const Source& source, std::int64_t total,
                          std::optional<int> destination, const at::Tensor& target) {
  const std::string tag = fmt::format("loading '{}'", wanted.name());
  const at::ScalarType dtype = wanted.tensor.scalar_type();
  for_each_piece(total, dtype, [&](std::int64_t first, std::int64_t count) {
    Lane& lane = lanes_[pieces_sent_++ % lanes_.size()];
    lane.work.wait();
    if (!lane.buffer.defined()) lane.buffer = process_group_.allocate(kPieceBytes, at::kByte);
    at::Tensor piece = lane.buffer.view(dtype).narrow(0, 0, count);
    if (process_group_.rank() == 0) {
      source(first, piece);
      if (target.defined()) target.narrow(0, first, count).copy_(piece);
    } else if (target.defined()) {
      piece = target.narrow(0, first, count);
    }
    lane.work = process_group_.start(destination ? transfer(tag, piece, 0, *destination)
                                                 : broadcast(tag, piece, 0));
  });
}

void WeightLoader::drain() {
  for (Lane& lane : lanes_) lane.work.wait();
}

void WeightLoader::finish() {
  drain();
  for (const auto& task : std::exchange(later_, {})) task();
  failure_.raise_if_any();
}

}  // namespace muster::core
