#include <fmt/core.h>

#include <cstdlib>

#include "formats/checkpoint.hpp"
#include "fuzz/fuzz.hpp"

namespace nybble::fuzz {
namespace {

constexpr impl::Threads one_thread{.count = 1};

template <class Call>
void allowing_refusals(const Call& call) {
  try {
    call();
  } catch (const impl::Error& error) {
    const nybble_status status = error.status();
    if (status != NYBBLE_BAD_FILE && status != NYBBLE_UNSUPPORTED && status != NYBBLE_NOT_FOUND) throw;
  }
}

impl::View view_of(std::vector<float>& values, int64_t rows, int64_t columns) {
  values.resize(rows * columns);
  return {.data = reinterpret_cast<std::byte*>(values.data()),
          .dtype = impl::DType::f32,
          .rows = rows,
          .columns = columns,
          .row_stride = columns};
}

void read_entry(const impl::formats::Checkpoint& checkpoint, const impl::formats::Entry& entry) {
  std::vector<float> values;
  const impl::formats::Layer& layer = entry.layer;
  if (entry.dense != nullptr && entry.bytes != 0) {
    const int64_t columns = layer.shape.empty() ? 1 : layer.shape.back();
    checkpoint.read_tensor(entry.name, view_of(values, entry.dense->elements() / columns, columns), one_thread);
  }
  if (entry.kind() != NYBBLE_ENTRY_LAYER) return;
  if (entry.bias != nullptr) checkpoint.read_bias(entry.name, view_of(values, layer.experts(), layer.n()));
  checkpoint.warning(entry.name);
  const impl::QuantizedMatrix matrix = checkpoint.read_layer(entry.name, layer.experts() - 1, one_thread);
  if (matrix.format.n != layer.n() || matrix.format.k != layer.k()) std::abort();
  dequantize(matrix, view_of(values, layer.n(), layer.k()), one_thread);
}

}  // namespace

void read_everything(const std::filesystem::path& path) {
  allowing_refusals([&] {
    const impl::formats::Checkpoint checkpoint(path);
    for (const auto& entry : checkpoint.entries()) allowing_refusals([&] { read_entry(checkpoint, entry); });
  });
}

}  // namespace nybble::fuzz
