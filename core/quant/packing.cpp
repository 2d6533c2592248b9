#include "core/quant/packing.h"

#include <ATen/Functions.h>

#include <c10/util/hash.h>
#include <c10/util/strides.h>
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "core/kernels/loops.h"
#include "core/kernels/parallel_for.h"
#include "core/tensor/storage.h"

namespace muster::core {
namespace {

constexpr auto kGroup = static_cast<std::int64_t>(loops::kGroup);
/// The most rows that LibTorch interleaves for its int4 kernel.
constexpr std::int64_t kWidestBlock = 64;
constexpr std::int64_t kLine = 64;

std::int64_t rounded_up(std::int64_t count, std::int64_t step) {
  return (count + step - 1) / step * step;
}

/// Where the parts of a packed tensor lie. The kernels have no case for a remainder, so the matrix
/// is padded with zeros.
struct Sections {
  explicit Sections(const Packing& packing)
      : is_int4(packing.type == Quantization::kInt4),
        rows(rounded_up(packing.outputs, is_int4 ? kWidestBlock : 1)),
        columns(rounded_up(packing.inputs, kGroup)),
        scales_at(kLine + (is_int4 ? 4 * columns : 0)),
        levels_at(scales_at +
                  rounded_up(is_int4 ? 4 * rows * (columns / kGroup) : 2 * rows, kLine)),
        end(levels_at + (rows * columns / (is_int4 ? 2 : 1))) {}

  static at::Tensor view(const at::Tensor& packed, std::int64_t start, at::IntArrayRef sizes,
                         at::ScalarType dtype) {
    const auto element = static_cast<std::int64_t>(c10::elementSize(dtype));
    return make_view(packed.storage(), sizes, c10::contiguous_strides(sizes),
                     (packed.storage_offset() + start) / element, dtype);
  }
  at::Tensor input_scales(const at::Tensor& packed) const {
    return view(packed, kLine, {columns}, at::kFloat);
  }
  at::Tensor scales(const at::Tensor& packed) const {
    return is_int4 ? view(packed, scales_at, {columns / kGroup, rows, 2}, at::kBFloat16)
                   : view(packed, scales_at, {rows}, at::kBFloat16);
  }
  at::Tensor levels(const at::Tensor& packed) const {
    return is_int4 ? view(packed, levels_at, {rows, columns / 2}, at::kByte)
                   : view(packed, levels_at, {rows, columns}, at::kChar);
  }

  /// Calls `visit(first, count)` for runs of rows that stay in the cache, or keep a device busy.
  template <typename Visit>
  void for_each_panel(c10::Device device, const Visit& visit) const {
    const std::int64_t elements = std::int64_t{1} << (device.is_cpu() ? 17 : 24);
    const std::int64_t step =
        rounded_up(std::max<std::int64_t>(elements / columns, 1), kWidestBlock);
    for (std::int64_t first = 0; first < rows; first += step) {
      visit(first, std::min(step, rows - first));
    }
  }

  bool is_int4;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t scales_at;
  std::int64_t levels_at;
  std::int64_t end;
};

/// LibTorch has no inverse of its packing, so this is found by trying.
Interleaving find_interleaving() {
  const auto bytes_for = [](const at::Tensor& levels) {
    return at::_convert_weight_to_int4pack_for_cpu(levels.expand({kWidestBlock, 2}).contiguous(), 1)
        .view(-1);
  };
  const std::int64_t block = 2 * bytes_for(at::arange(2, at::kInt)).argmax().item<std::int64_t>();
  const auto halves_for = [&](const at::Tensor& levels) {
    const at::Tensor run = bytes_for(levels).narrow(0, 0, block / 2);
    return at::cat({run.bitwise_and(15), run.bitwise_right_shift(4)});
  };
  const at::Tensor row = at::arange(kWidestBlock, at::kInt).unsqueeze(1);
  const at::Tensor places =
      halves_for(row.bitwise_and(15)).add(halves_for(row.bitwise_right_shift(4)), 16).argsort();
  const auto* first = places.const_data_ptr<std::int64_t>();
  return {{first, first + block}};
}

/// Of those rows, as [columns, rows].
at::Tensor int4_levels(const Sections& sections, const at::Tensor& packed, std::int64_t first,
                       std::int64_t count, const Interleaving& order) {
  // [columns, blocks, bytes], so that the rows of a column come to lie side by side.
  const at::Tensor bytes = sections.levels(packed)
                               .narrow(0, first, count)
                               .view({-1, sections.columns, std::ssize(order.places) / 2})
                               .transpose(0, 1);
  at::Tensor levels = at::cat({bytes.bitwise_and(15), bytes.bitwise_right_shift(4)}, 2);
  if (!std::ranges::is_sorted(order.places)) {
    levels = levels.index_select(2, at::tensor(order.places).to(levels.device()));
  }
  return levels.reshape({sections.columns, count});
}

/// Those rows of the padded matrix, in float32.
at::Tensor panel_of(const at::Tensor& matrix, const Sections& sections, std::int64_t first,
                    std::int64_t count) {
  const at::Tensor rows = matrix.slice(0, first, first + count);
  at::Tensor panel = at::zeros({count, sections.columns}, at::kFloat);
  panel.narrow(0, 0, rows.size(0)).narrow(1, 0, rows.size(1)).copy_(rows);
  return panel;
}

void pack_int8(const at::Tensor& matrix, const Sections& sections, const at::Tensor& packed) {
  sections.for_each_panel(c10::kCPU, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor panel = panel_of(matrix, sections, first, count);
    const at::Tensor scales = sections.scales(packed).narrow(0, first, count);
    scales.copy_(panel.abs().amax(1).div_(127).clamp_min_(std::numeric_limits<float>::min()));
    sections.levels(packed)
        .narrow(0, first, count)
        .copy_(panel.div_(scales.to(at::kFloat).unsqueeze(1)).round_().clamp_(-127, 127));
  });
}

/// The root of each column's mean square, once each row's is 1.
at::Tensor sizes_of_columns(const at::Tensor& matrix, const Sections& sections) {
  constexpr double kSmallest = 1e-3;
  const at::Tensor sums = at::zeros({sections.columns}, at::kFloat);
  const std::span all(sums.mutable_data_ptr<float>(), static_cast<std::size_t>(sections.columns));
  // Row by row, so that the thread count changes no bit.
  sections.for_each_panel(c10::kCPU, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor squares = panel_of(matrix, sections, first, count).square_();
    for (std::int64_t row = 0; row < count; ++row) {
      const std::span own(squares.const_data_ptr<float>() + (row * sections.columns), all.size());
      const float total = loops::sum(own);
      if (std::isnormal(total)) loops::accumulate(all, own, 1 / total, /*adds=*/true);
    }
  });
  return sums.mul_(static_cast<double>(matrix.size(1)) / static_cast<double>(matrix.size(0)))
      .sqrt_()
      .clamp_min_(kSmallest);
}

void pack_int4(const at::Tensor& matrix, const Sections& sections, const at::Tensor& packed) {
  const at::Tensor factors =
      sections.input_scales(packed).copy_(sizes_of_columns(matrix, sections)).reciprocal();
  const auto columns = static_cast<std::size_t>(sections.columns);
  const std::size_t pairs = 2 * columns / loops::kGroup;
  sections.for_each_panel(c10::kCPU, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor panel = panel_of(matrix, sections, first, count);
    const at::Tensor levels = at::empty_like(panel, at::kInt);
    const at::Tensor scales = at::empty({count, sections.columns / kGroup, 2}, at::kFloat);
    const auto* values = panel.const_data_ptr<float>();
    auto* its_levels = levels.mutable_data_ptr<std::int32_t>();
    auto* its_scales = scales.mutable_data_ptr<float>();
    const std::span its_factors(factors.const_data_ptr<float>(), columns);
    parallel_for(count, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin; row < end; ++row) {
        loops::quantize_to_4_bits({values + (row * columns), columns}, its_factors,
                                  {its_levels + (row * columns), columns},
                                  {its_scales + (row * pairs), pairs});
      }
    });
    sections.scales(packed).narrow(1, first, count).copy_(scales.transpose(0, 1));
    sections.levels(packed)
        .narrow(0, first, count)
        .copy_(at::_convert_weight_to_int4pack_for_cpu(levels, 1));
  });
}

at::Tensor expand_int8(const Sections& sections, const at::Tensor& packed, std::int64_t first,
                       std::int64_t count) {
  return sections.levels(packed)
      .narrow(0, first, count)
      .to(at::kFloat)
      .mul_(sections.scales(packed).narrow(0, first, count).to(at::kFloat).unsqueeze(1));
}

at::Tensor expand_int4(const Sections& sections, const at::Tensor& packed, std::int64_t first,
                       std::int64_t count) {
  const at::Tensor groups =
      int4_levels(sections, packed, first, count, Interleaving::of_this_processor())
          .to(at::kFloat)
          .reshape({-1, kGroup, count});
  const at::Tensor pairs = sections.scales(packed).narrow(1, first, count).unsqueeze(1);
  const auto part = [&](int index) { return pairs.select(3, index).to(at::kFloat).contiguous(); };
  return groups.sub_(8)
      .mul_(part(0))
      .add_(part(1))
      .view({-1, count})
      .mul_(sections.input_scales(packed).unsqueeze(1))
      .t();
}

}  // namespace

const Interleaving& Interleaving::of_this_processor() {
  static const Interleaving found = find_interleaving();
  return found;
}

bool Interleaving::is_valid() const {
  const std::int64_t block = std::ssize(places);
  std::vector<std::int64_t> in_order(places.size());
  std::iota(in_order.begin(), in_order.end(), 0);
  return block >= 2 && kWidestBlock % block == 0 && std::ranges::is_permutation(places, in_order);
}

std::int64_t Packing::bytes() const { return Sections(*this).end; }

std::string Packing::describe() const {
  if (type == Quantization::kInt8) return "int8";
  return fmt::format("int4 for a processor of the kind {:04x} (see ATEN_CPU_CAPABILITY)",
                     c10::get_hash(Interleaving::of_this_processor().places) % 0x10000);
}

at::Tensor Packing::pack(const at::Tensor& weight, const std::string& name) const {
  const at::Tensor values = weight.detach().cpu();
  const auto [lowest, highest] = values.aminmax();
  if (!std::isfinite(lowest.item<double>()) || !std::isfinite(highest.item<double>())) {
    fail("'{}' has values that are not finite, and cannot be quantised; check its file", name);
  }
  const Sections sections(*this);
  at::Tensor packed = at::zeros({sections.end}, at::kByte);
  checksum_in(packed).copy_(sum_of_bits(values).add_(sections.is_int4 ? 4 : 8));
  (sections.is_int4 ? pack_int4 : pack_int8)(is_transposed ? values.t() : values, sections, packed);
  return packed;
}

void Packing::adopt(const at::Tensor& packed, const Interleaving& order) const {
  const Sections sections(*this);
  sections.for_each_panel(c10::kCPU, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor levels = int4_levels(sections, packed, first, count, order).t();
    sections.levels(packed)
        .narrow(0, first, count)
        .copy_(at::_convert_weight_to_int4pack_for_cpu(levels.to(at::kInt).contiguous(), 1));
  });
}

at::Tensor Packing::expand(const at::Tensor& packed, at::ScalarType dtype) const {
  const Sections sections(*this);
  at::Tensor weight =
      at::empty({is_transposed ? inputs : outputs, is_transposed ? outputs : inputs},
                packed.options().dtype(dtype));
  const at::Tensor matrix = is_transposed ? weight.t() : weight;
  sections.for_each_panel(packed.device(), [&](std::int64_t first, std::int64_t count) {
    const at::Tensor panel =
        (sections.is_int4 ? expand_int4 : expand_int8)(sections, packed, first, count);
    const at::Tensor rows = matrix.slice(0, first, first + count);
    rows.copy_(panel.narrow(0, 0, rows.size(0)).narrow(1, 0, inputs));
  });
  return weight;
}

at::Tensor Packing::multiply(const at::Tensor& input, const at::Tensor& packed) const {
  const Sections sections(*this);
  at::Tensor padded = inputs == sections.columns
                          ? input
                          : at::constant_pad_nd(input, {0, sections.columns - inputs});
  if (sections.is_int4) padded = padded.mul(sections.input_scales(packed));
  padded = padded.to(at::kBFloat16).contiguous();
  if (!sections.is_int4) {
    return at::_weight_int8pack_mm(padded, sections.levels(packed), sections.scales(packed));
  }
  return at::_weight_int4pack_mm_for_cpu(padded, sections.levels(packed), kGroup,
                                         sections.scales(packed))
      .narrow(1, 0, outputs)
      .contiguous();
}

at::Tensor Packing::checksum_in(const at::Tensor& packed) {
  return Sections::view(packed, 0, {}, at::kLong);
}

at::Tensor sum_of_bits(const at::Tensor& values) {
  constexpr std::int64_t kPieceElements = 1 << 18;
  const std::int64_t bytes = values.element_size();
  const at::Tensor bits = values.detach().reshape(-1).view(
      bytes == 1 ? at::kByte : (bytes == 2 ? at::kShort : at::kInt));
  at::Tensor sum = at::zeros({}, bits.options().dtype(at::kLong));
  for (const at::Tensor& piece : bits.split(kPieceElements)) sum.add_(piece.sum(at::kLong));
  return sum;
}

}  // namespace muster::core
