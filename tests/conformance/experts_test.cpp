// Stacks of experts, routed products and whole blocks.
#include <cmath>
#include <limits>

#include "conformance/routed.hpp"
#include "core/refusal.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {
namespace {

using test::refuses;

constexpr Gate gpt_oss_gate{GateRows::interleaved, GateActivation::clamped_swiglu, 1.5F};
constexpr Gate nemotron_gate{GateRows::ungated, GateActivation::squared_relu};
constexpr MatrixFormat shuffled{.n = 50, .k = 300, .zero_points = true, .act_order = true};

MatrixFormat of_shape(MatrixFormat format, int64_t n, int64_t k) { return NamedFormat{"", format}.of_shape(n, k); }

CONFORMANCE_SUITE(Experts, every_kernel());

TEST_P(Experts, EachPairMeetsItsExpert) {
  Random random(1);
  for (const StackFormat& format : {StackFormat{{96, 512}, 5},
                                    {{166, 512}, 40, Gate{}, DType::bf16},
                                    {shuffled, 6, {}, DType::f32},
                                    {q4_k.of_shape(33, 512), 3},
                                    {q6_k.of_shape(33, 512), 3},
                                    {fp8.of_shape(66, 300), 4, Gate{}},
                                    {mxfp4.of_shape(72, 288), 4, gpt_oss_gate, DType::f16},
                                    {{167, 512}, 5, nemotron_gate, DType::bf16},
                                    {{128, 512}, 3, Gate{GateRows::ungated, GateActivation::gelu}}}) {
    const Stack w(target(), format);
    for (const int64_t tokens : {1, 3, 16, 45, 210}) {
      const HostRouting routing = random_routing(tokens, random.between(1, 3), format.experts,
                                                 random.pick({Spread::uniform, Spread::skewed}), random.bits());
      const DType x_type = random.pick(kernel_types);
      const HostArray x = gaussian(x_type, random.one_in(3) ? routing.pairs() : tokens, format.matrix.k, 1);
      EXPECT_TRUE(computes_pairs(x, w, routing,
                                 {.y_type = random.one_in(3) ? DType::f32 : x_type,
                                  .x_place = random.one_in(2) ? Placement{} : Placement{format.matrix.k + 1, 1},
                                  .y_place = random.one_in(2) ? Placement{} : Placement{-format.matrix.n - 1, 1},
                                  .batch_invariant = random.one_in(5)}))
          << describe(format.matrix);
    }
  }
}

// CUDA sorts a lone token's pairs only if it cannot copy x as it lies.
TEST_P(Experts, ALoneTokenHasTheSameBitsHoweverItLies) {
  const Stack w(target(), {{166, 520}, 5, Gate{}, DType::bf16});
  HostRouting routing = random_routing(1, 5, 5, Spread::uniform, 1);
  routing.ids = {4, -1, 2, 5, 4};
  for (const int64_t rows : {1, 5}) {
    const HostArray x = gaussian(DType::bf16, rows, 520, 1);
    for (const HostRouting& each : {routing, without_weights(routing)}) {
      EXPECT_TRUE(computes_pairs(x, w, each, {DType::bf16}));
      EXPECT_TRUE(same_bits(run_routed(x, w, each, {DType::bf16}),
                            run_routed(x, w, each, {.y_type = DType::bf16, .x_place = {521, 1}})));
    }
  }
}

TEST_P(Experts, BlocksAgreeWithFloat64) {
  struct Form {
    MatrixFormat matrix;
    int64_t intermediate;
    Gate gate;
    std::optional<DType> bias_type;
    std::optional<MatrixFormat> down = {};
  };
  for (const Form& form : {Form{{.k = 512}, 512, {}, {}},
                           {shuffled, 300, {.activation = GateActivation::gelu}, DType::f32},
                           {mxfp4.of_shape(0, 288), 288, gpt_oss_gate, DType::bf16},
                           {q4_k.of_shape(0, 256), 256, {}, {}, q6_k.format},
                           {int8.of_shape(0, 256), 256, {}, {}, q5_k.format},
                           {{.k = 512}, 512, nemotron_gate, {}},
                           {shuffled, 301, nemotron_gate, DType::f16}}) {
    const int64_t hidden = form.matrix.k;
    const int64_t rows = rows_per_output(form.gate) * form.intermediate;
    const Stack gate_up(target(), {of_shape(form.matrix, rows, hidden), 4, form.gate, form.bias_type}, 1);
    const Stack down(target(),
                     {of_shape(form.down.value_or(form.matrix), hidden, form.intermediate), 4, {}, form.bias_type}, 2);
    for (const CallKind& kind : {CallKind{1}, {9, DType::f32, DType::f32}, {40, DType::bf16, DType::bf16}}) {
      const HostRouting routing = random_routing(kind.m, 2, 4, Spread::skewed, 2);
      const HostArray x = gaussian(kind.x_type, kind.m, hidden, 2);
      const HostArray y = run_block(x, gate_up, down, routing, {kind.y_type});
      EXPECT_TRUE(is_close(y, exact_block(x, gate_up.host(), down.host(), routing, kind.y_type), kind.x_type))
          << describe(form.matrix) << "; " << describe(kind);
      const HostArray between = run_routed(x, gate_up, without_weights(routing), {kind.x_type});
      EXPECT_TRUE(same_bits(y, run_routed(between, down, routing, {kind.y_type}))) << describe(kind);
    }
  }
}

TEST_P(Experts, AnyRoutingWorks) {
  constexpr int32_t experts = 7;
  const Stack w(target(), {{72, 512}, experts, {}, DType::f16});
  using Limits = std::numeric_limits<int32_t>;
  const std::vector<std::vector<int32_t>> patterns{
      {0}, {experts - 1}, {3, 3, 5}, {-1}, {experts, 2, -1, Limits::max(), 6, Limits::min(), 1024}};
  for (const std::vector<int32_t>& pattern : patterns) {
    for (const int64_t tokens : {1, 2, 16, 140}) {
      HostRouting routing = random_routing(tokens, 2, experts, Spread::uniform, 3);
      for (size_t pair = 0; pair < routing.ids.size(); ++pair) {
        routing.ids[pair] = pattern[pair % pattern.size()];
        if (routing.ids[pair] < 0) routing.weights[pair] = std::nanf("");
      }
      const HostArray x = gaussian(DType::bf16, tokens, 512, 3);
      EXPECT_TRUE(computes_pairs(x, w, routing)) << testing::PrintToString(pattern);
      EXPECT_TRUE(is_close(run_routed(x, w, routing), exact_routed(x, w.host(), routing, DType::f32), DType::bf16))
          << testing::PrintToString(pattern) << ", " << tokens << " tokens";
    }
  }
  EXPECT_EQ(run_routed(HostArray(DType::f16, 0, 512), w, {2}).rows(), 0);
}

// Cut to 32 bits, several of these would name an expert.
TEST_P(Experts, Int64IdsGiveTheBitsOfInt32) {
  const Stack gate_up(target(), {{96, 512}, 5, Gate{}, DType::f16}, 1);
  const Stack down(target(), {{40, 48}, 5, {}, DType::f16}, 2);
  constexpr int64_t wrap = int64_t{1} << 32;
  const std::vector<int64_t> pattern{3, wrap + 3, -256 * wrap, 0, INT64_MIN, 4, -1, INT64_MAX, 5, 1, 2 - wrap};
  for (const auto& [tokens, choices] : {std::pair{1, 11}, {3, 2}, {140, 3}}) {
    HostRouting routing = random_routing(tokens, choices, 11, Spread::uniform, 9);
    std::vector<int64_t> ids(routing.pairs());
    for (size_t pair = 0; pair < ids.size(); ++pair) {
      ids[pair] = pattern[pair % pattern.size()];
      if (ids[pair] < 0 || ids[pair] >= 5) routing.weights[pair] = std::nanf("");
    }
    routing = with_int64_ids(routing, ids);
    const HostArray x = gaussian(DType::bf16, tokens, 512, 9);
    EXPECT_TRUE(computes_pairs(x, gate_up, routing));
    for (const bool weights_on_input : {false, true}) {
      routing.weights_on_input = weights_on_input;
      HostRouting narrow = routing;
      narrow.int64_ids.clear();
      const HostArray y = run_block(x, gate_up, down, routing);
      EXPECT_EQ(y.count_not_finite(), 0);
      EXPECT_TRUE(same_bits(y, run_block(x, gate_up, down, narrow))) << tokens << " tokens";
    }
  }
}

// The bias and the gate both make this differ from weighting the results. The bits show how x was rounded.
TEST_P(Experts, WeightsMayApplyToTheInput) {
  for (const MatrixFormat& format : {MatrixFormat{.k = 512}, of_shape(shuffled, 0, 301)}) {
    const Stack gate_up(target(), {of_shape(format, 512, format.k), 4, Gate{}, DType::f32}, 1);
    const Stack down(target(), {of_shape(format, 300, 256), 4, {}, DType::bf16}, 2);
    for (const CallKind& kind :
         {CallKind{1}, {1, DType::bf16, DType::f32}, {9, DType::f32, DType::f32}, {40, DType::bf16, DType::bf16}}) {
      for (const int64_t choices : {1, 3}) {
        SCOPED_TRACE(describe(format) + "; " + describe(kind) + "; choices: " + std::to_string(choices));
        HostRouting routing = random_routing(kind.m, choices, 4, Spread::skewed, 10);
        routing.weights_on_input = true;
        routing.weights.front() = -1.7F;
        if (routing.pairs() > 1) {
          routing.ids[1] = 4;
          routing.weights[1] = std::nanf("");
          routing.weights[2] = 0;
        }
        const HostArray x = gaussian(kind.x_type, kind.x_type == DType::f32 ? routing.pairs() : kind.m, format.k, 10);
        const RoutedCall call{.y_type = kind.y_type,
                              .x_place = choices == 1 ? Placement{} : Placement{format.k + 1, 1}};
        const HostArray y = run_block(x, gate_up, down, routing, call);
        EXPECT_TRUE(is_close(y, exact_block(x, gate_up.host(), down.host(), routing, kind.y_type), kind.x_type));
        const HostArray weighted = weighted_inputs(x, routing);
        const HostRouting unit = with_unit_weights(routing);
        EXPECT_TRUE(same_bits(y, run_block(weighted, gate_up, down, unit, call)));
        EXPECT_TRUE(same_bits(run_routed(x, gate_up, routing, call), run_routed(weighted, gate_up, unit, call)));
      }
    }
  }
}

TEST_P(Experts, TheMostExpertsAndChoices) {
  const Stack w(target(), {{3, 512}, 1024});
  EXPECT_TRUE(computes_pairs(gaussian(DType::f16, 2, 512, 4), w, random_routing(2, 1024, 1024, Spread::uniform, 4)));
}

// Reversing the tokens moves every row to another place among its expert's.
TEST_P(Experts, ATokenIgnoresTheOthers) {
  const Stack gate_up(target(), {{96, 512}, 3, Gate{}}, 1);
  const Stack down(target(), {of_shape(shuffled, 40, 48), 3}, 2);
  for (const int64_t tokens : {12, 150}) {
    const HostRouting routing = random_routing(tokens, 2, 3, Spread::skewed, 5);
    HostArray x = gaussian(DType::bf16, tokens, 512, 5);
    const HostArray y = run_block(x, gate_up, down, routing);
    std::vector<int64_t> order(tokens);
    for (int64_t i = 0; i < tokens; ++i) order[i] = tokens - 1 - i;
    EXPECT_TRUE(
        same_bits(run_block(x.select_rows(order), gate_up, down, routing.select_tokens(order)), y.select_rows(order)));

    const std::array last{tokens - 1};
    EXPECT_TRUE(
        same_bits(run_block(x.select_rows(last), gate_up, down, routing.select_tokens(last), {.batch_invariant = true}),
                  run_block(x, gate_up, down, routing, {.batch_invariant = true}).select_rows(last)));

    x.set(0, 9, std::nan(""));
    const HostArray spoiled = run_block(x, gate_up, down, routing);
    order.pop_back();
    EXPECT_TRUE(std::isnan(spoiled.get(0, 0)));
    EXPECT_TRUE(same_bits(spoiled.select_rows(order), y.select_rows(order)));
  }
}

CONFORMANCE_SUITE(Stacks, every_device());

TEST_P(Stacks, AlphaAndCApplyToTheSum) {
  const Stack w(target(), {{45, 512}, 3});
  const HostRouting routing = random_routing(5, 2, 3, Spread::uniform, 6);
  const HostArray host_x = gaussian(DType::f16, 5, 512, 6);
  const HostArray c = gaussian(DType::f32, 5, 45, 7);
  const DeviceArray x(device(), host_x);
  const DeviceArray y(device(), c);
  const Buffer scratch(device(), routed_scratch_bytes(w.packed(), 5, 2));
  const DeviceRouting routes(device(), routing);
  routed_matmul(x.view(), w.packed(), routes.get(), y.view(),
                {.alpha = -2, .beta = 0.5, .c = y.view(), .scratch = {scratch.data(), scratch.bytes()}});
  const std::vector<double> got = y.read().values();
  const std::vector<double> sums = run_routed(host_x, w, routing).values();
  for (size_t at = 0; at < got.size(); ++at) {
    ASSERT_EQ(got[at], static_cast<float>(-2 * sums[at] + 0.5 * c.values()[at])) << at;
  }
}

// With two threads the CPU shares out the experts, and with seven each one's rows.
TEST_P(Stacks, BitsIgnoreTheThreads) {
  const Stack w(target(), {{600, 2048}, 12});
  const HostRouting routing = random_routing(3, 12, 12, Spread::uniform, 6);
  const HostArray x = gaussian(DType::f16, 3, 2048, 6);
  const HostArray on_one = run_routed(x, w, routing, {.threads = {1}});
  for (const int64_t count : {2, 7})
    EXPECT_TRUE(same_bits(run_routed(x, w, routing, {.threads = {count}}), on_one)) << count;
}

TEST_P(Stacks, GiveBackEachExpert) {
  const Stack w(target(), {shuffled, 3, Gate{}});
  EXPECT_EQ(w.packed().experts(), 3);
  EXPECT_EQ(w.packed().blob().bytes, packed_experts_bytes(w.host().matrices, device()));
  const PackedMatrix attached = attach(device(), w.packed().descriptor(), w.packed().blob());
  for (int64_t i = 0; i < 3; ++i) {
    EXPECT_TRUE(passes(check_lossless(w.host().matrices[i], attached.expert(i))));
    EXPECT_TRUE(computes(w.host().matrices[i], attached.expert(i), {.gate = Gate{}}));
  }
}

// Readers drop what one expert does not need, and a shard of act-order weights has groups of every width.
TEST_P(Stacks, HoldExpertsThatAreStoredDifferently) {
  const MatrixFormat ordered{.n = 50, .k = 300};
  const auto shards = [](MatrixFormat format, int64_t inputs) {
    format.act_order = true;
    std::vector<QuantizedMatrix> experts;
    for (uint64_t seed = 0; seed < 6; ++seed) experts.push_back(random_matrix(format, seed).slice_k(5, 5 + inputs));
    return experts;
  };
  for (const std::vector<QuantizedMatrix>& experts :
       {{random_matrix(ordered, 0), random_matrix(shuffled, 1),
         random_matrix({50, 300, 128, DType::bf16, false, true}, 2)},
        {random_matrix({50, 300, 128, DType::f16, true}, 3), random_matrix(ordered, 4)},
        shards({.n = 20, .k = 768, .zero_points = true}, 384),
        shards(q4_k.of_shape(20, 1024), 500),
        shards(q4_k.of_shape(20, 1024), 20),
        shards(mxfp4.of_shape(20, 512), 300)}) {
    const Stack w(target(), HostExperts{experts});
    for (int64_t i = 0; i < std::ssize(experts); ++i) {
      const HostArray weights(DType::f32, experts[i].n(), experts[i].k());
      const HostArray unpacked(DType::f32, experts[i].n(), experts[i].k());
      experts[i].dequantize(weights.view());
      w.packed().expert(i).unpack().dequantize(unpacked.view());
      EXPECT_TRUE(same_bits(unpacked, weights)) << "expert " << i;
    }
    EXPECT_TRUE(computes_pairs(gaussian(DType::f32, 8, experts[0].k(), 6), w,
                               random_routing(8, 2, std::ssize(experts), Spread::uniform, 6)));
  }
}

TEST_P(Stacks, RefuseExpertsThatDiffer) {
  const auto stacking = [&](const MatrixFormat& second) {
    return [&, second] { pack_experts({random_matrix({8, 512}, 0), random_matrix(second, 1)}, device()); };
  };
  EXPECT_TRUE(refuses(stacking({9, 512}), "one shape"));
  EXPECT_TRUE(refuses(stacking({8, 512, 32}), "groups of 32"));
  EXPECT_TRUE(refuses(stacking(q4_k.of_shape(8, 512)), "one kind"));
  EXPECT_TRUE(refuses(stacking(int8.of_shape(8, 512)), "one width"));
  EXPECT_TRUE(refuses([&] { pack_experts({}, device()); }, "there are 0 experts"));
  EXPECT_TRUE(refuses([&] { pack_experts(std::vector(1025, random_matrix({1, 16}, 0)), device()); }, "1025 experts"));
}

TEST_P(Stacks, RefuseBadCalls) {
  const Stack up(target(), {{64, 512}, 3, Gate{}});
  const Stack down(target(), {{512, 32}, 3});
  const Stack fewer(target(), {{512, 32}, 2});
  const ExpertLayer layer{up.packed(), down.packed()};
  const DeviceArray x(device(), DType::f16, 4, 512);
  const DeviceArray y(device(), DType::f16, 4, 512);
  const DeviceRouting routes(device(), random_routing(4, 2, 3, Spread::uniform, 7));
  const Buffer scratch(device(), expert_block_scratch_bytes(layer, 4, 2));
  const MatmulOptions options{.scratch = {scratch.data(), scratch.bytes()}};
  const auto block = [&](const ExpertLayer& both, const Routing& routing, const MatmulOptions& with) {
    return [&, both, routing, with] { expert_block(x.view(), both, routing, y.view(), with); };
  };
  const Routing& routing = routes.get();
  EXPECT_TRUE(refuses(block(layer, routing, {}), "expert_block_scratch_bytes"));
  EXPECT_TRUE(refuses(block({up.packed(), fewer.packed()}, routing, options), "3 experts and down has 2"));
  EXPECT_TRUE(refuses(block({down.packed(), up.packed()}, routing, options), "without a gate"));
  EXPECT_TRUE(refuses(block({up.packed(), up.packed()}, routing, options), "down was packed with a gate"));
  EXPECT_TRUE(refuses(
      [&] {
        expert_block_scratch_bytes({up.packed(), Stack(target(), {{8, 512}, 3}).packed()}, 1, 1);
      },
      "32 outputs and down has 512 inputs"));
  EXPECT_TRUE(refuses(block({up.packed(), down.packed(), x.view()}, routing, options), "the bias"));
  EXPECT_TRUE(refuses(block(layer, {3, 2, routing.ids, routing.weights}, options), "x is 4 x 512"));
  EXPECT_TRUE(refuses(block(layer, {4, 2, routing.ids}, options), "y is 4 x 512"));
  EXPECT_TRUE(refuses(block(layer, {4, 0, routing.ids}, options), "0 choices"));
  EXPECT_TRUE(refuses(block(layer, {4, 2}, options), "ids"));
  EXPECT_TRUE(refuses(block(layer, {4, 2, routing.ids, nullptr, 0, 0, IdType::int32, true}, options), "no weights"));
  EXPECT_TRUE(refuses(block(layer, {4, 2, routing.ids, routing.weights, 0, 0, IdType{2}}, options), "the type 2"));
  EXPECT_TRUE(refuses(block(layer, {4, 2, routing.ids, routing.weights, 4, 0, IdType::int64}, options), "to 8 bytes"));
  EXPECT_TRUE(refuses([&] { expert_block(x.view(), layer, routing, x.view(), options); }, "x overlaps y"));
  EXPECT_TRUE(refuses([&] { matmul(x.view(), up.packed(), y.view()); }, "a stack of 3 experts"));
  EXPECT_TRUE(refuses([&] { up.packed().unpack(); }, "a stack of 3 experts"));
  EXPECT_TRUE(refuses([&] { up.packed().expert(3); }, "no expert 3"));
}

CONFORMANCE_SUITE(LargeRouting, every_device());

TEST_P(LargeRouting, IsTakenInMicroBatches) {
  const Stack w(target(), {{20, 32}, 9});
  const HostRouting routing = random_routing(12'000, 3, 9, Spread::skewed, 8);
  const HostArray x = gaussian(DType::f32, routing.tokens(), 32, 8);
  EXPECT_TRUE(computes_pairs(x, w, routing));
  EXPECT_TRUE(is_close(run_routed(x, w, routing), exact_routed(x, w.host(), routing, DType::f32), DType::f32));
  EXPECT_EQ(routed_scratch_bytes(w.packed(), 1 << 20, 3), routed_scratch_bytes(w.packed(), routing.tokens(), 3));
}

// On CUDA, these are sorted by many CTAs, and twice as many pairs as in f32 share the same scratch.
TEST_P(LargeRouting, In16BitsTakesNoMoreScratch) {
  const Stack w(target(), {{24, 40}, 1000});
  for (const int64_t tokens : {4097, 21'845, 21'846}) {
    HostRouting routing = random_routing(tokens, 3, 1000, Spread::skewed, 8);
    routing.ids[tokens] = 1000;
    const HostArray x = gaussian(DType::f16, tokens, 40, 8);
    EXPECT_TRUE(computes_pairs(x, w, routing, {DType::f16}));
  }
}

TEST_P(LargeRouting, MicroBatchesKeepInt64IdsAndWeightsOnTheInput) {
  const Stack w(target(), {{20, 32}, 9, {}, DType::f32});
  HostRouting routing = random_routing(12'000, 3, 9, Spread::skewed, 8);
  routing = with_int64_ids(routing, {routing.ids.begin(), routing.ids.end()});
  routing.weights_on_input = true;
  const HostArray x = gaussian(DType::f32, routing.tokens(), 32, 8);
  EXPECT_TRUE(is_close(run_routed(x, w, routing), exact_routed(x, w.host(), routing, DType::f32), DType::f32));
}

}  // namespace
}  // namespace nybble::conformance
