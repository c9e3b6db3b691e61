// Accuracy, repeatability and good manners, through the checks that `nybble check` runs.
#include <thread>

#include "conformance/product.hpp"

namespace nybble::conformance {
namespace {

// A plain layer, a deep one whose K is split, a ragged one and one with a column map.
constexpr std::initializer_list<MatrixFormat> formats = {
    {.n = 512, .k = 256},
    {.n = 24, .k = 6144, .group_size = 32, .zero_points = true},
    {.n = 77, .k = 1001, .group_size = 48, .scale_type = DType::f32},
    {.n = 50, .k = 900, .group_size = 64, .zero_points = true, .act_order = true}};

// Runs the tasks last to first, each on a thread of its own, and counts its calls.
void threaded_for(void* calls, int64_t tasks, nybble_task task, void* argument) {
  ++*static_cast<int*>(calls);
  std::vector<std::jthread> threads;
  for (int64_t i = tasks - 1; i >= 0; --i) threads.emplace_back(task, argument, i);
}

// Tasks that waited for each other would hang here.
void serial_for(void* calls, int64_t tasks, nybble_task task, void* argument) {
  ++*static_cast<int*>(calls);
  for (int64_t i = tasks - 1; i >= 0; --i) task(argument, i);
}

CONFORMANCE_SUITE(Promises, every_kernel());

TEST_P(Promises, Accurate) {
  constexpr DType f16 = DType::f16;
  constexpr DType bf16 = DType::bf16;
  constexpr DType f32 = DType::f32;
  for (const MatrixFormat& format :
       {MatrixFormat{.n = 1024, .k = 256, .scale_type = bf16},
        MatrixFormat{.n = 512, .k = 1000, .group_size = 32, .zero_points = true},
        MatrixFormat{.n = 512, .k = 1024, .group_size = whole_row, .scale_type = f32, .zero_points = true}}) {
    const QuantizedMatrix matrix = random_matrix(format, 1);
    const PackedMatrix packed = target().pack(matrix);
    for (const CallKind& kind : std::initializer_list<CallKind>{{1, f16, f16},
                                                                {16, f16, f16},
                                                                {17, f16, f16},
                                                                {4, f16, f16, true},
                                                                {8, f16, f32},
                                                                {1, bf16, bf16},
                                                                {16, bf16, bf16},
                                                                {33, bf16, bf16},
                                                                {130, bf16, bf16},
                                                                {130, f16, f16},
                                                                {70, f32, f32},
                                                                {8, bf16, f32},
                                                                {8, bf16, f16},
                                                                {4, f32, f32},
                                                                {17, f32, f32},
                                                                {4, f32, f16}}) {
      EXPECT_TRUE(passes(check_accuracy(matrix, packed, kind))) << describe(format) << "; " << describe(kind);
    }
  }
}

TEST_P(Promises, RepeatableWithADeepSplitOfK) {
  const PackedMatrix packed = target().pack(random_matrix({.n = 16, .k = 16384}, 2));
  EXPECT_TRUE(passes(check_repeatable(packed, {2, DType::bf16, DType::f32}, 100)));
  EXPECT_TRUE(passes(check_repeatable(packed, {40, DType::bf16, DType::f32, true}, 10)));
}

// An f32 y hides no difference in the order of the sums.
TEST_P(Promises, RowsIgnoreTheBatch) {
  Random random(3);
  for (const MatrixFormat& format : formats) {
    const PackedMatrix packed = target().pack(random_matrix(format, 3));
    for (int64_t m = 2; m <= 8; ++m) {
      const CallKind kind{m, random.pick(kernel_types), DType::f32};
      EXPECT_TRUE(passes(check_rows_independent(packed, kind))) << describe(format) << "; " << describe(kind);
    }
  }
}

TEST_P(Promises, BatchInvariantRowsIgnoreAnyBatch) {
  for (const MatrixFormat& format : formats) {
    const PackedMatrix packed = target().pack(random_matrix(format, 4));
    for (const CallKind& kind : {CallKind{17, DType::f16, DType::f32, true}, {16, DType::f32, DType::f32, true}}) {
      EXPECT_TRUE(passes(check_rows_independent(packed, kind))) << describe(format) << "; " << describe(kind);
    }
  }
  const PackedMatrix packed = target().pack(random_matrix({.n = 20, .k = 1536}, 4));
  for (const int64_t m : {129, 1000}) {
    EXPECT_TRUE(passes(check_rows_independent(packed, {m, DType::bf16, DType::f32, true}))) << "M = " << m;
  }
}

TEST_P(Promises, NothingOutsideTheViewsIsTouched) {
  for (const MatrixFormat& format : formats) {
    const PackedMatrix packed = target().pack(random_matrix(format, 5));
    for (const CallKind& kind : {CallKind{1}, {7, DType::f32, DType::f32}, {19, DType::bf16, DType::bf16, true}}) {
      EXPECT_TRUE(passes(check_stays_in_views(packed, kind))) << describe(format) << "; " << describe(kind);
    }
  }
}

TEST_P(Promises, NanStaysInItsRow) {
  for (const MatrixFormat& format : formats) {
    const PackedMatrix packed = target().pack(random_matrix(format, 6));
    for (const CallKind& kind : {CallKind{5}, {3, DType::f32, DType::f32}, {19, DType::bf16, DType::bf16, true}}) {
      EXPECT_TRUE(passes(check_nan_confined(packed, kind))) << describe(format) << "; " << describe(kind);
    }
  }
}

TEST_P(Promises, ScratchForTheLargestBatchCoversEverySmaller) {
  const PackedMatrix packed = target().pack(random_matrix({.n = 24, .k = 6144, .act_order = true}, 7));
  for (const bool batch_invariant : {false, true}) {
    size_t previous = 0;
    for (int64_t max_m = 0; max_m <= 300; ++max_m) {
      const size_t bytes = scratch_bytes(packed, max_m, {.batch_invariant = batch_invariant});
      ASSERT_GE(bytes, previous) << "max_m = " << max_m;
      previous = bytes;
    }
  }
}

TEST_P(Promises, BitsIgnoreTheThreads) {
  const QuantizedMatrix matrix = random_matrix({.n = 600, .k = 2048, .act_order = true}, 8);
  const HostArray x = gaussian(DType::f16, 5, matrix.k(), 8);
  const HostArray on_one = multiply(x, target().pack(matrix, {.threads = {1}}), DType::f32, {.threads = {1}});
  int calls = 0;
  for (const Threads& threads : {Threads{}, {2}, {7}, {3, threaded_for, &calls}, {3, serial_for, &calls}}) {
    const bool callers_own = threads.parallel_for != nullptr;
    const PackedMatrix packed = target().pack(matrix, {.threads = threads});
    EXPECT_EQ(std::exchange(calls, 0) > 0, callers_own) << "in pack";
    EXPECT_TRUE(same_matrix(packed.unpack(nullptr, threads), matrix));
    EXPECT_EQ(std::exchange(calls, 0) > 0, callers_own) << "in unpack";
    EXPECT_TRUE(same_bits(multiply(x, packed, DType::f32, {.threads = threads}), on_one)) << threads.count;
    EXPECT_EQ(std::exchange(calls, 0) > 0, callers_own && device().info().backend == Backend::cpu) << "in matmul";
  }
}

}  // namespace
}  // namespace nybble::conformance
