#include "core/io/stored_tensor.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace muster::core {
namespace {

/// Gathers a tensor that is not contiguous, through a buffer of bounded size.
class StridedReader {
 public:
  explicit StridedReader(const StoredTensor& stored)
      : stored_(stored), element_bytes_(c10::elementSize(stored.spec.dtype)) {
    std::uint64_t out_step = stored.spec.bytes();
    for (std::size_t i = 0; i < stored.strides.size(); ++i) {
      const auto size = static_cast<std::uint64_t>(stored.spec.shape[i]);
      out_step /= size;
      // The stride of a single element means nothing, and may be any number.
      const auto stride = static_cast<std::uint64_t>(size > 1 ? stored.strides[i] : 0);
      axes_.push_back({size, stride * element_bytes_, out_step});
    }
  }

  void read(std::uint64_t first, std::span<std::byte> out) {
    read_run(axes_, stored_.offset, first * element_bytes_, out);
  }

 private:
  /// The steps are in bytes.
  struct Axis {
    std::uint64_t size;
    std::uint64_t file_step;
    std::uint64_t out_step;
  };

  static constexpr std::uint64_t kBufferBytes = std::uint64_t{4} << 20;
  /// Reading this much in vain costs about as much as another call to the system.
  static constexpr std::uint64_t kCheapBytes = std::uint64_t{16} << 10;

  /// A run in row-major order is the end of a row, whole rows, and the start of a row.
  void read_run(std::span<Axis> axes, std::uint64_t offset, std::uint64_t skipped_bytes,
                std::span<std::byte> out) {
    Axis& rows = axes.front();
    while (!out.empty()) {
      const std::uint64_t row = offset + (skipped_bytes / rows.out_step * rows.file_step);
      const std::uint64_t within = skipped_bytes % rows.out_step;
      std::uint64_t bytes = std::min<std::uint64_t>(out.size(), rows.out_step - within);
      if (bytes < rows.out_step) {
        read_run(axes.subspan(1), row, within, out.first(bytes));
      } else {
        const std::uint64_t all = std::exchange(rows.size, out.size() / rows.out_step);
        read_box(axes, row, out.data());
        bytes = std::exchange(rows.size, all) * rows.out_step;
      }
      skipped_bytes += bytes;
      out = out.subspan(bytes);
    }
  }

  /// Halves the box until it lies close enough together in the file to be read at once.
  void read_box(std::span<Axis> axes, std::uint64_t offset, std::byte* out) {
    std::uint64_t reach = element_bytes_;
    std::uint64_t wanted = element_bytes_;
    for (const Axis& axis : axes) {
      reach += (axis.size - 1) * axis.file_step;
      wanted *= axis.size;
    }
    if (reach <= kBufferBytes && reach / 4 <= wanted + (kCheapBytes / 4)) {
      buffer_.resize(std::max<std::size_t>(buffer_.size(), reach));
      stored_.file->read(offset, std::span(buffer_).first(reach));
      copy_box(axes, buffer_.data(), out);
      return;
    }
    Axis& widest = *std::ranges::max_element(
        axes, {}, [](const Axis& axis) { return axis.size > 1 ? axis.file_step : 0; });
    const std::uint64_t size = widest.size;
    const std::uint64_t half = size / 2;
    widest.size = half;
    read_box(axes, offset, out);
    widest.size = size - half;
    read_box(axes, offset + (half * widest.file_step), out + (half * widest.out_step));
    widest.size = size;
  }

  void copy_box(std::span<const Axis> axes, const std::byte* from, std::byte* out) const {
    const auto [size, file_step, out_step] = axes.front();
    if (axes.size() == 1 && file_step == out_step) {
      std::memcpy(out, from, size * element_bytes_);
      return;
    }
    for (std::uint64_t i = 0; i < size; ++i) {
      if (axes.size() == 1) {
        std::memcpy(out + (i * out_step), from + (i * file_step), element_bytes_);
      } else {
        copy_box(axes.subspan(1), from + (i * file_step), out + (i * out_step));
      }
    }
  }

  const StoredTensor& stored_;
  std::uint64_t element_bytes_;
  std::vector<Axis> axes_;
  std::vector<std::byte> buffer_;
};

}  // namespace

std::int64_t TensorSpec::count() const { return c10::multiply_integers(shape); }

std::uint64_t TensorSpec::bytes() const {
  return static_cast<std::uint64_t>(count()) * c10::elementSize(dtype);
}

bool TensorSpec::overflows() const {
  auto total = static_cast<std::int64_t>(c10::elementSize(dtype));
  return std::ranges::any_of(shape, [&](std::int64_t size) {
    return __builtin_mul_overflow(total, std::max<std::int64_t>(size, 1), &total);
  });
}

void StoredTensor::read(std::int64_t first, std::span<std::byte> out) const {
  if (strides.empty()) {
    file->read(offset + (static_cast<std::uint64_t>(first) * c10::elementSize(spec.dtype)), out);
  } else if (!out.empty()) {
    StridedReader(*this).read(static_cast<std::uint64_t>(first), out);
  }
}

}  // namespace muster::core
