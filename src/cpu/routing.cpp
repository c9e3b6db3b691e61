// Sorts the pairs by expert, so that each expert is one dense product.
#include "cpu/routing.hpp"

#include <numeric>

#include "cpu/matmul.hpp"

namespace nybble::impl::cpu {
namespace {

constexpr int32_t nowhere = -1;

// The scratch holds each pair's place, and then x in the order of those places.
size_t places_bytes(int64_t pairs) { return round_up<size_t>(pairs * sizeof(int32_t), scratch_alignment); }

// Where each expert's rows begin, and the last one's end.
using Starts = std::array<int32_t, max_experts + 1>;

template <class Id>
Starts sort_pairs(const Routes& routes, int64_t experts, int32_t* places) {
  const std::span ids(reinterpret_cast<const Id*>(routes.ids.data), routes.pairs());
  Starts starts{};
  for (size_t pair = 0; pair < ids.size(); ++pair) {
    places[pair] = ids[pair] >= 0 && ids[pair] < experts ? starts[ids[pair]]++ : nowhere;
  }
  std::exclusive_scan(starts.begin(), starts.begin() + experts + 1, starts.begin(), 0);
  for (size_t pair = 0; pair < ids.size(); ++pair) {
    if (places[pair] != nowhere) places[pair] += starts[ids[pair]];
  }
  return starts;
}

void place_rows(const RoutedCall& call, const int32_t* places, const View& sorted_x, const Threads& threads) {
  const View& x = call.x;
  const auto* weights = reinterpret_cast<const float*>(call.routes.input_weights().data);
  threads.for_each(sorted_x.rows, weights != nullptr ? x.columns : x.columns / 16, [&](int64_t pair) {
    if (places[pair] == nowhere) return;
    const std::byte* from = x.row(pair / call.sharing_x());
    std::byte* to = sorted_x.row(places[pair]);
    if (weights == nullptr) {
      std::memcpy(to, from, x.columns * size_of(x.dtype));
    } else {
      for (int64_t i = 0; i < x.columns; ++i) store(x.dtype, to, i, weights[pair] * load(x.dtype, from, i));
    }
  });
}

// Threads that take whole experts never wait for each other, but need several each to end together.
bool can_share_out_experts(const Starts& starts, int64_t experts, const Threads& threads) {
  constexpr int64_t experts_per_worker = 4;
  int64_t most_rows = 0;
  for (int64_t expert = 0; expert < experts; ++expert)
    most_rows = std::max<int64_t>(most_rows, starts[expert + 1] - starts[expert]);
  return most_rows * experts_per_worker * threads.workers() <= starts[experts];
}

void combine(const Kernel& kernel, const View& results, const int32_t* places, const RoutedCall& call,
             const Threads& threads) {
  const int64_t summed = call.routes.summed();
  const auto* weights = reinterpret_cast<const float*>(call.routes.result_weights().data);
  threads.for_each(call.epilogue.y.rows, summed * results.columns, [&](int64_t row) {
    kernel.combine(results, {places + row * summed, static_cast<size_t>(summed)},
                   weights != nullptr ? weights + row * summed : nullptr, call.epilogue.slice_rows(row, 1));
  });
}

}  // namespace

size_t routing_bytes(const PackedMatrix& first, int64_t pairs, DType x_type) {
  return places_bytes(pairs) + pairs * first.descriptor.original.k * size_of(x_type);
}

void multiply_routed(std::span<const Kernel* const> kernels, const RoutedCall& call, const MatmulOptions& options) {
  const int64_t pairs = call.routes.pairs();
  const int64_t experts = call.products[0].w->descriptor.experts;
  auto* places = reinterpret_cast<int32_t*>(options.scratch.data());
  const Starts starts = call.routes.has_int64_ids() ? sort_pairs<int64_t>(call.routes, experts, places)
                                                    : sort_pairs<int32_t>(call.routes, experts, places);

  const View sorted_x{options.scratch.data() + places_bytes(pairs), call.x.dtype, pairs, call.x.columns,
                      call.x.columns};
  place_rows(call, places, sorted_x, options.threads);

  const auto multiply_expert = [&](int64_t expert, const MatmulOptions& with) {
    const int64_t first = starts[expert];
    const int64_t rows = starts[expert + 1] - first;
    View x = sorted_x.slice_rows(first, rows);
    for (size_t i = 0; rows > 0 && i < call.products.size(); ++i) {
      Epilogue epilogue = call.products[i].epilogue.slice_rows(first, rows);
      if (!epilogue.bias.empty()) epilogue.bias = epilogue.bias.slice_rows(expert, 1);
      matmul(*kernels[i], x, *call.products[i].w, expert, epilogue, with);
      x = epilogue.y;
    }
  };
  if (can_share_out_experts(starts, experts, options.threads)) {
    MatmulOptions alone = options;
    alone.threads = {.count = 1};
    options.threads.for_each(experts, [&](int64_t expert) { multiply_expert(expert, alone); });
  } else {
    for (int64_t expert = 0; expert < experts; ++expert) multiply_expert(expert, options);
  }
  combine(*kernels.back(), call.products.back().epilogue.y, places, call, options.threads);
}

}  // namespace nybble::impl::cpu
