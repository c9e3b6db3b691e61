// All three columns come from one H100, on which the second and the third are the forced paths of those architectures.
// They suit the layers of 1B to 70B models, with their products in order, at M = 1 to 2048.
// The rates for f32 x and for gathering are estimates. Families are in the order zero points, offsets, table, floats.
#include "cuda/plan/rates.hpp"

namespace nybble::impl::cuda {
namespace {

// clang-format off
#define RATE(member, ...) Rate{#member, [](Rates& rates) -> float& { return rates.member; }, {__VA_ARGS__}}
constexpr std::array table{
    //                                                hopper blackwell    ampere
    RATE(gemv.read_efficiency,                         0.945,    0.945,    0.945),
    RATE(gemv.lone_cta_efficiency,                     0.875,    0.875,     0.95),
    RATE(gemv.lone_table_slowdown,                       1.3,      1.3,      1.3),
    RATE(gemv.weight_bytes_per_clock[0],                27.5,     27.5,     27.5),
    RATE(gemv.weight_bytes_per_clock[1],                  40,       40,       40),
    RATE(gemv.x_bytes_per_clock,                        18.3,     18.3,     18.3),
    RATE(gemv.single_stage_slowdown,                    1.24,     1.24,     1.24),
    RATE(gemv.single_chunk_slowdown,                    1.15,     1.15,     1.15),
    RATE(gemv.families[0].chunk_clocks[0],               255,      255,      255),
    RATE(gemv.families[0].chunk_clocks[1],               395,      395,      395),
    RATE(gemv.families[0].clocks_per_sum[0],              25,       25,       25),
    RATE(gemv.families[0].clocks_per_sum[1],              34,       34,       34),
    RATE(gemv.families[0].warps_to_hide_latency,         1.1,      1.1,      1.1),
    RATE(gemv.families[0].crowded_clocks,                500,      500,      500),
    RATE(gemv.families[1].chunk_clocks[0],               304,      304,      304),
    RATE(gemv.families[1].chunk_clocks[1],               433,      433,      433),
    RATE(gemv.families[1].clocks_per_sum[0],            23.5,     23.5,     23.5),
    RATE(gemv.families[1].clocks_per_sum[1],            49.5,     49.5,     49.5),
    RATE(gemv.families[1].warps_to_hide_latency,         2.4,      2.4,      2.4),
    RATE(gemv.families[1].crowded_clocks,               1470,     1470,     1470),
    RATE(gemv.families[2].chunk_clocks[0],               312,      312,      312),
    RATE(gemv.families[2].chunk_clocks[1],               378,      378,      378),
    RATE(gemv.families[2].clocks_per_sum[0],              23,       23,       23),
    RATE(gemv.families[2].clocks_per_sum[1],              37,       37,       37),
    RATE(gemv.families[2].warps_to_hide_latency,        2.43,     2.43,     2.43),
    RATE(gemv.families[2].crowded_clocks,               2380,     2380,     2380),
    RATE(gemv.families[3].chunk_clocks[0],               255,      255,      255),
    RATE(gemv.families[3].chunk_clocks[1],               395,      395,      395),
    RATE(gemv.families[3].clocks_per_sum[0],              25,       25,       25),
    RATE(gemv.families[3].clocks_per_sum[1],              34,       34,       34),
    RATE(gemv.families[3].warps_to_hide_latency,         2.2,      2.2,      2.2),
    RATE(gemv.families[3].crowded_clocks,                500,      500,      500),
    RATE(gemv.queued_warps_to_hide_latency,              3.5,      3.5,      3.5),
    RATE(gemv.queued_slowdown,                          1.15,     1.15,     1.15),
    RATE(gemv.tma_x_clocks,                              150,      150,      150),
    RATE(gemv.x_copy_clocks,                              46,       46,       46),
    RATE(gemv.shared_x_clocks,                             1,        1,        1),
    RATE(gemv.x_gather_ns,                            757.58,   757.58,   757.58),
    RATE(gemv.passes_slowdown,                          1.17,     1.17,     1.27),
    RATE(gemv.cta_clocks,                               3250,     3250,     3250),
    RATE(gemv.item_clocks,                              2200,     2200,     2200),
    RATE(gemv.source_clocks,                              24,       24,       24),
    RATE(gemv.split_k_clocks,                            220,      220,      220),
    RATE(gemv.latency_ns,                              959.6,    959.6,    959.6),
    RATE(gemv.gap_ns,                                 2222.2,   2222.2,   2222.2),
    RATE(gemv.short_kernel_ns,                          1800,     1800,     1800),
    RATE(gemv.long_kernel_ns,                          15152,    15152,    15152),
    RATE(gemm.hidden.per_x_row,                          0.5,     0.85,     0.85),
    RATE(gemm.hidden.dequantizing,                        24,       22,       22),
    RATE(gemm.hidden.rounding_to_fp8,                     13,        8,        8),
    RATE(gemm.hidden.small_groups[0],                      2,        2,        2),
    RATE(gemm.hidden.small_groups[1],                      8,        8,        8),
    RATE(gemm.hidden.small_groups[2],                      3,        3,        3),
    RATE(gemm.hidden.small_groups[3],                      3,        3,        3),
    RATE(gemm.alone.per_x_row,                          0.04,     0.33,     0.33),
    RATE(gemm.alone.dequantizing,                       66.5,       59,       59),
    RATE(gemm.alone.rounding_to_fp8,                      21,        8,        8),
    RATE(gemm.alone.small_groups[0],                      19,       19,       19),
    RATE(gemm.alone.small_groups[1],                      45,       45,       45),
    RATE(gemm.alone.small_groups[2],                      43,       43,       43),
    RATE(gemm.alone.small_groups[3],                    16.5,     16.5,     16.5),
    RATE(gemm.least_per_x_row,                          0.66,        0,        0),
    RATE(gemm.ldmatrix_per_x_row,                          0,     0.13,     0.13),
    RATE(gemm.odd_groups,                                  6,        6,        6),
    RATE(gemm.fused_scale_saving,                          4,        4,        4),
    RATE(gemm.f32_scaling,                               0.5,      0.5,      0.5),
    RATE(gemm.f32_offsets,                                 1,        1,        1),
    RATE(gemm.step_slowdown,                               1,        1,     1.12),
    RATE(gemm.read_efficiency,                           0.9,      0.9,      0.9),
    RATE(gemm.copy_bytes_per_clock,                       47,       47,       47),
    RATE(gemm.copy_share,                              0.085,    0.085,    0.085),
    RATE(gemm.refill_ns,                              656.57,   656.57,   656.57),
    RATE(gemm.wave_clocks,                              1410,     1410,     1410),
    RATE(gemm.store_clocks_per_unit,                     1.2,      1.2,      1.2),
    RATE(gemm.exchange_clocks,                           690,      690,      690),
    RATE(gemm.exchange_clocks_per_rank,                  157,      157,      157),
    RATE(gemm.exchange_clocks_per_unit,                  3.9,      3.9,      3.9),
    RATE(gemm.exchange_clocks_per_unit_and_rank,         2.9,      2.9,      2.9),
    RATE(gemm.slice_clocks,                              400,      400,      400),
    RATE(gemm.launch_ns,                              222.22,   222.22,   222.22),
    RATE(gemm.no_room_ns,                             616.16,   616.16,   616.16),
    RATE(gemm.lookups_ns,                               1500,     1500,        0),
    RATE(gemm.uneven_placement,                         0.17,     0.17,     0.17),
    RATE(gemm.uneven_placement_of_clusters,            0.076,    0.076,    0.076),
    RATE(gemm.uneven_placement_when_full,              0.126,    0.126,    0.126),
    RATE(gemm.spread_slowdown,                           1.2,      1.2,      1.2),
    RATE(gemm.routed_sharing_slowdown,                  1.03,     1.03,     1.03),
    RATE(gemm.sorted_fp8_slowdown,                       1.2,        1,        1),
    RATE(gemm.gather_ns_per_token,                    75.758,   75.758,   75.758),
    RATE(gemm.prepared_elements_per_clock,               400,      400,      400),
    RATE(gemm.rounding_ns,                              6000,     2500,     2500),
    RATE(preparing_ns,                                1515.2,   1515.2,   1515.2),
    RATE(queue_tail,                                     0.5,      0.5,      0.5),
    RATE(adding_ns,                                     2000,     2000,     2000),
    RATE(added_bytes_per_sm_clock,                        10,       10,       10),
};
#undef RATE
// clang-format on
static_assert(table.size() * sizeof(float) == sizeof(Rates), "each rate needs a row");

constexpr Rates column(Arch arch) {
  Rates rates{};
  for (const Rate& rate : table) rate.in(rates) = static_cast<float>(rate.by_arch[static_cast<size_t>(arch)]);
  return rates;
}

}  // namespace

std::span<const Rate> rate_table() { return table; }

const Rates& rates_of(Arch arch) {
  static constexpr std::array columns{column(Arch::hopper), column(Arch::blackwell), column(Arch::ampere)};
  return columns.at(static_cast<size_t>(arch));
}

}  // namespace nybble::impl::cuda
