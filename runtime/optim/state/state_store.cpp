#include "runtime/optim/state/state_store.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "base/fail.h"
#include "base/memory.h"
#include "core/kernels/loops.h"
#include "core/mixed_seed.h"
#include "core/text.h"

namespace muster::detail {
namespace {

/// On the CPU a piece stays in the cache. A device needs more for each launch.
constexpr std::int64_t kPieceOnCpu = std::int64_t{1} << 17;
constexpr std::int64_t kPieceOnDevice = std::int64_t{1} << 23;

at::Tensor piece_of(const at::Tensor& field, core::Range range) {
  return field.view(-1).narrow(0, range.first, range.count);
}

at::Tensor fetch_piece(const at::Tensor& field, core::Range range, const at::Tensor& stepped) {
  at::Tensor piece = piece_of(field, range);
  if (StateFile::holds(field)) {
    const at::Tensor read = at::empty({range.count}, field.scalar_type());
    StateFile::read(piece, read);
    piece = read;
  }
  return piece.to(stepped.device()).to(stepped.scalar_type());
}

}  // namespace

at::Tensor round_to_bf16(const at::Tensor& values, std::int64_t first, std::uint32_t seed) {
  const auto count = static_cast<std::size_t>(values.numel());
  if (values.is_cpu()) {
    at::Tensor rounded = at::empty({values.numel()}, at::kBFloat16);
    core::loops::round_stochastically({values.const_data_ptr<float>(), count},
                                      {static_cast<std::uint16_t*>(rounded.data_ptr()), count},
                                      static_cast<std::uint32_t>(first), seed);
    return rounded;
  }
  // Whole numbers wrap round as unsigned ones do, but a shift to the right keeps their sign.
  const auto word = [](auto number) { return static_cast<std::int32_t>(number); };
  const auto upper_half = [](const at::Tensor& words) {
    return words.bitwise_right_shift(16).bitwise_and_(0xffff);
  };
  const at::Tensor hash = at::arange(values.numel(), values.options().dtype(at::kInt))
                              .add_(word(first))
                              .mul_(word(core::loops::kNoiseFactors[0]))
                              .add_(word(seed));
  hash.bitwise_xor_(upper_half(hash)).mul_(word(core::loops::kNoiseFactors[1]));
  const at::Tensor cut = upper_half(hash).add_(values.view(at::kInt)).bitwise_and_(~0xffff);
  return values.where(values.isnan(), cut.view(at::kFloat)).to(at::kBFloat16);
}

StateStore::StateStore(const Settings& settings)
    : is_bf16_(settings.optimizer_state_dtype == StateDtype::kBf16),
      folder_(settings.optimizer_state_dir) {}

StateFile& StateStore::file() {
  if (!file_) file_ = std::make_shared<StateFile>(folder_);
  return *file_;
}

at::ScalarType StateStore::type_for(const at::Tensor& stepped) const {
  return is_bf16_ && stepped.scalar_type() == at::kFloat ? at::kBFloat16 : stepped.scalar_type();
}

std::size_t StateStore::disk_bytes_for(const at::Tensor& stepped) const {
  return whole_pages(stepped.numel() * c10::elementSize(type_for(stepped)));
}

at::Tensor StateStore::blank_for(const at::Tensor& stepped) {
  if (is_on_disk() && !has_disk_failed_ && stepped.numel() > 0) {
    return file().allocate(stepped.sizes(), type_for(stepped));
  }
  return at::empty(stepped.sizes(),
                   at::device(is_on_disk() ? at::kCPU : stepped.device()).dtype(type_for(stepped)));
}

bool StateStore::is_as_kept(const at::Tensor& field, const at::Tensor& stepped) const {
  const bool is_in_place =
      !is_on_disk() || has_disk_failed_ || stepped.numel() == 0 || StateFile::holds(field);
  return is_in_place && field.scalar_type() == type_for(stepped) && field.is_contiguous();
}

void StateStore::store(at::Tensor& field, core::Range range, const at::Tensor& values) {
  if (StateFile::holds(field)) {
    if (StateFile::write(piece_of(field, range), values.cpu())) return;
    // File systems that copy on write may be full in spite of the room that was reserved.
    if (const std::string cause = errno_text(); !std::exchange(has_disk_failed_, true)) {
      core::warn(fmt::format(
          "cannot write the optimizer's state to {}: {}. Nothing is lost, but what the disk does "
          "not take is kept in memory from now on",
          folder_, cause));
    }
    const at::Tensor in_memory = at::empty(field.sizes(), field.scalar_type());
    StateFile::read(field, in_memory);
    field = in_memory;
  }
  piece_of(field, range).copy_(values);
}

void StateStore::update(const at::Tensor& stepped, const std::vector<at::Tensor*>& fields,
                        const Draws& draws, const Update& update) {
  // State that was made or loaded in another form takes this one on its way back.
  std::vector<at::Tensor> sources;
  for (at::Tensor* field : fields) {
    if (field->defined() && field->sizes() != stepped.sizes()) {
      fail(
          "the optimizer has state of shape {} for a tensor of shape {}; load the state that was "
          "saved for this model",
          core::shape_text(field->sizes()), core::shape_text(stepped.sizes()));
    }
    sources.push_back(field->defined() ? field->contiguous() : *field);
    if (field->defined() && !is_as_kept(*field, stepped)) *field = blank_for(stepped);
  }
  const std::int64_t most = stepped.is_cpu() ? kPieceOnCpu : kPieceOnDevice;
  for (std::int64_t first = 0; first == 0 || first < stepped.numel(); first += most) {
    const core::Range range{first, std::min(most, stepped.numel() - first)};
    std::vector<at::Tensor> pieces;
    pieces.reserve(sources.size());
    for (const at::Tensor& source : sources) {
      pieces.push_back(source.defined() ? fetch_piece(source, range, stepped) : source);
    }
    update(range, pieces);
    for (std::size_t i = 0; i < fields.size(); ++i) {
      if (!pieces[i].defined()) continue;
      if (!fields[i]->defined()) *fields[i] = blank_for(stepped);
      const auto seed =
          static_cast<std::uint32_t>(core::mixed_seed({draws.step, draws.parameter, i}));
      store(*fields[i], range,
            pieces[i].scalar_type() == type_for(stepped)
                ? pieces[i]
                : round_to_bf16(pieces[i], draws.first + first, seed));
    }
  }
}

}  // namespace muster::detail
