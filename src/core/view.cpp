#include "core/view.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

// Far beyond any memory, and small enough that byte counts within a view cannot overflow.
constexpr int64_t max_elements = int64_t{1} << 56;

// A view as equally spaced runs of bytes, in ascending order.
struct Runs {
  explicit Runs(const View& view)
      : first(reinterpret_cast<uintptr_t>(view.row(view.row_stride < 0 ? view.rows - 1 : 0))),
        length(view.columns * size_of(view.dtype)),
        spacing(view.row_stride == 0 ? length : std::abs(view.row_stride) * size_of(view.dtype)),
        count(view.row_stride == 0 ? 1 : view.rows) {}

  uintptr_t end() const { return first + (count - 1) * spacing + length; }

  bool touches(uintptr_t begin, uintptr_t end) const {
    if (end <= first) return false;
    const uintptr_t last_to_start_in_time = std::min(count - 1, (end - 1 - first) / spacing);
    return first + last_to_start_in_time * spacing + length > begin;
  }

  uintptr_t first, length, spacing, count;
};

}  // namespace

View make_view(const char* name, const nybble_view& view, Types accepted, Addressing addressing) {
  const auto dtype = static_cast<DType>(view.dtype);
  require(is_kernel_type(dtype) || dtype == DType::f64 || dtype == DType::e4m3,
          "{} has the unknown dtype {}; use NYBBLE_F16, NYBBLE_BF16 or NYBBLE_F32", name, view.dtype);
  require(is_kernel_type(dtype) || accepted == Types::all ||
              accepted == (dtype == DType::f64 ? Types::with_f64 : Types::with_e4m3),
          "{} is {}; it must be f16, bf16 or f32", name, name_of(dtype));
  require(view.rows >= 0 && view.columns >= 0, "{} is {} x {}; neither can be negative", name, view.rows, view.columns);

  // A single row has no stride, so whatever stands there must not matter later.
  const int64_t stride = view.row_stride == NYBBLE_CONTIGUOUS || view.rows <= 1 ? view.columns : view.row_stride;
  View result{nullptr, dtype, view.rows, view.columns, stride};
  if (result.empty()) return result;

  require(std::max(view.columns, std::abs(stride)) <= max_elements / view.rows,
          "{} is {} x {} with a row stride of {}; a view can span at most 2^56 elements", name, view.rows, view.columns,
          stride);
  require(view.data != nullptr, "{} is {} x {} but its data is null", name, view.rows, view.columns);
  result.data = static_cast<std::byte*>(view.data) + view.offset;
  if (addressing == Addressing::buffers) result.buffer = view.data;
  require(result.position() % size_of(dtype) == 0, "{} starts at {:#x}; {} elements must be aligned to {} bytes", name,
          result.position(), name_of(dtype), size_of(dtype));
  return result;
}

View memory_view(const Memory& memory, Addressing addressing) {
  const auto elements = static_cast<int64_t>(std::min<size_t>(memory.bytes / 2 + memory.bytes % 2, max_elements));
  return {memory.data(), DType::f16, 1, elements, elements, addressing == Addressing::buffers ? memory.base : nullptr};
}

void require_shape(const char* name, const View& view, int64_t rows, int64_t columns) {
  require(view.rows == rows && view.columns == columns, "{} is {} x {}; it must be {} x {}", name, view.rows,
          view.columns, rows, columns);
}

void require_writable(const char* name, const View& view) {
  require(view.empty() || std::abs(view.row_stride) >= view.columns,
          "{} has a row stride of {}, so its rows overlap; it must be at least {}", name, view.row_stride,
          view.columns);
}

bool overlap(const View& a, const View& b) {
  if (a.empty() || b.empty() || a.buffer != b.buffer) return false;
  const Runs runs(a);
  const Runs others(b);
  if (!others.touches(runs.first, runs.end())) return false;
  for (uintptr_t i = 0; i < runs.count; ++i) {
    const uintptr_t begin = runs.first + i * runs.spacing;
    if (others.touches(begin, begin + runs.length)) return true;
  }
  return false;
}

void convert(const View& from, const View& to) {
  require_shape("the destination", to, from.rows, from.columns);
  require_writable("the destination", to);
  require(!overlap(from, to), "the source overlaps the destination; they must share no memory");
  if (from.empty()) return;
  for (int64_t row = 0; row < from.rows; ++row) {
    const std::byte* in = from.row(row);
    std::byte* out = to.row(row);
    for (int64_t i = 0; i < from.columns; ++i) store(to.dtype, out, i, load<double>(from.dtype, in, i));
  }
}

}  // namespace nybble::impl
