// Blobs in the caller's memory, which work on the stream may rewrite, as offloading and broadcasts do.
#include <cstdlib>

#include "conformance/cuda_streams.hpp"
#include "conformance/late_writer.hpp"
#include "conformance/routed.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {
namespace {

CONFORMANCE_SUITE(CudaBlobs, every_kernel(Backend::cuda));
CONFORMANCE_SUITE(CudaBlobsLarge, every_kernel(Backend::cuda));

// Memory that two matrices of one format take turns in.
class Slot {
 public:
  using Product = std::function<void(const PackedMatrix& w, const View& y, const MatmulOptions& options)>;

  Slot(const Target& target, const PackedMatrix& first, const PackedMatrix& second)
      : matrices_{first, second},
        memory_(target.device, first.blob().bytes),
        resident_(target.adopt(attach(target.device, first.descriptor(), {memory_.data(), memory_.bytes()}))),
        stream_(side_stream(target.device)) {}

  // Whether each product, right behind the kernel that writes its weights, gives the bits of those weights.
  testing::AssertionResult keeps_order(int64_t rows, DType type, MatmulOptions options, const Product& product) const {
    options.stream = stream_.get();
    const DeviceArray y(resident_.device(), type, rows, resident_.outputs());
    const DeviceArray wanted(resident_.device(), type, rows, resident_.outputs());
    check(cudaMemcpyAsync(memory_.data(), matrices_[0].blob().data, memory_.bytes(), cudaMemcpyDefault, stream_.get()));
    for (const int turn : {1, 0, 1}) {
      product(resident_, y.view(), options);  // leaves the old weights in the caches
      check(copy_late(memory_.data(), matrices_[turn].blob().data, memory_.bytes(), stream_.get()));
      product(resident_, y.view(), options);
      product(matrices_[turn], wanted.view(), options);
      if (auto same = same_bits(y.read(stream_.get()), wanted.read(stream_.get())); !same) return same;
    }
    return testing::AssertionSuccess();
  }

 private:
  std::array<PackedMatrix, 2> matrices_;
  Buffer memory_;
  PackedMatrix resident_;
  Stream stream_;
};

testing::AssertionResult keeps_order(const Target& target, const MatrixFormat& format, int64_t m, DType type,
                                     MatmulOptions options) {
  MatrixData second = random_matrix_data(format, 2);
  second.table = random_matrix_data(format, 1).table;
  const Slot slot(target, target.pack(random_matrix(format, 1)), target.pack(second.matrix()));
  const DeviceArray x(target.device, gaussian(type, m, format.k, 3));
  return slot.keeps_order(m, type, options, [&](const PackedMatrix& w, const View& y, const MatmulOptions& given) {
    matmul(x.view(), w, y, given);
  });
}

TEST_P(CudaBlobs, AreReadInStreamOrder) {
  const Buffer scratch(device(), 8 << 20);
  for (const MatrixFormat& format : {MatrixFormat{256, 2048}, MatrixFormat{.n = 256, .k = 2048, .act_order = true},
                                     q4_k.of_shape(256, 2048), nvfp4.of_shape(256, 2048)}) {
    for (const int64_t m : {1, 16, 100}) {
      for (const DType type : {DType::bf16, DType::f32}) {
        for (const Memory& room : {Memory{}, Memory{scratch.data(), scratch.bytes()}}) {
          EXPECT_TRUE(keeps_order(target(), format, m, type, {.scratch = room}))
              << describe(format) << ", " << describe(CallKind{m, type, type}) << ", scratch " << room.bytes;
        }
      }
    }
  }
}

TEST_P(CudaBlobs, OfExpertsAreReadInStreamOrder) {
  constexpr int64_t choices = 2;
  for (const bool act_order : {false, true}) {
    const StackFormat format{{.n = 128, .k = 1024, .act_order = act_order}, 4};
    const Stack first(target(), format, 1);
    const Slot slot(target(), first.packed(), Stack(target(), format, 100).packed());
    for (const int64_t tokens : {1, 8, 200}) {
      const DeviceArray x(device(), gaussian(DType::bf16, tokens, 1024, 3));
      const DeviceRouting routes(device(), random_routing(tokens, choices, 4, Spread::uniform, 4));
      const Buffer scratch(device(), routed_scratch_bytes(first.packed(), tokens, choices));
      EXPECT_TRUE(slot.keeps_order(tokens, DType::bf16, {.scratch = {scratch.data(), scratch.bytes()}},
                                   [&](const PackedMatrix& w, const View& y, const MatmulOptions& options) {
                                     routed_matmul(x.view(), w, routes.get(), y, options);
                                   }))
          << tokens << " tokens";
    }
  }
}

// A router's kernel may let the next one start before it has written its choices.
TEST_P(CudaBlobs, IdsAndWeightsOfExpertsAreReadInStreamOrder) {
  constexpr int64_t choices = 4;
  constexpr int64_t experts = 8;
  const Stack gate_up(target(), {{.n = 256, .k = 1024}, experts, Gate{}}, 1);
  const Stack down(target(), {{.n = 1024, .k = 128}, experts}, 2);
  const ExpertLayer layer{gate_up.packed(), down.packed()};
  const Stream stream = side_stream(device());
  for (const int64_t tokens : {1, 8, 200}) {
    const DeviceArray x(device(), gaussian(DType::bf16, tokens, 1024, 3));
    const DeviceArray y(device(), DType::bf16, tokens, 1024);
    const DeviceArray wanted(device(), DType::bf16, tokens, 1024);
    const Buffer scratch(device(), expert_block_scratch_bytes(layer, tokens, choices));
    const MatmulOptions options{.stream = stream.get(), .scratch = {scratch.data(), scratch.bytes()}};
    const DeviceRouting next(device(), random_routing(tokens, choices, experts, Spread::uniform, 5));
    for (const auto array : {&Routing::ids, &Routing::weights}) {
      const DeviceRouting routes(device(), random_routing(tokens, choices, experts, Spread::uniform, 4));
      Routing mixed = routes.get();
      mixed.*array = next.get().*array;
      expert_block(x.view(), layer, mixed, wanted.view(), options);
      expert_block(x.view(), layer, routes.get(), y.view(), options);  // leaves the old ones in the caches
      ASSERT_FALSE(same_bits(y.read(stream.get()), wanted.read(stream.get())));
      const size_t offset = array == &Routing::ids ? mixed.ids_offset : mixed.weights_offset;
      const auto start = [&](const Routing& of) {
        return static_cast<std::byte*>(const_cast<void*>(of.*array)) + offset;
      };
      check(copy_late(start(routes.get()), start(mixed), tokens * choices * 4, stream.get()));
      expert_block(x.view(), layer, routes.get(), y.view(), options);
      EXPECT_TRUE(same_bits(y.read(stream.get()), wanted.read(stream.get()))) << tokens << " tokens";
    }
  }
}

// This also shows that the tests above can fail. A sanitizer runs one kernel at a time, and so would hide it.
TEST_P(CudaBlobsLarge, AreReadEarlyOnceDeclaredUnchanged) {
  const bool overlaps = target().kernel == "hopper" || target().kernel == "blackwell";
  for (const int64_t m : {1, 100}) {
    EXPECT_NE(bool{keeps_order(target(), {256, 2048}, m, DType::bf16, {.blob_unchanged = true})}, overlaps) << m;
    EXPECT_TRUE(
        keeps_order(target(), {256, 2048}, m, DType::bf16, {.overlap_launches = false, .blob_unchanged = true}));
  }
}

[[noreturn]] void exit_if_it_traps(const Target& target, const PackedMatrix& stale, const PackedMatrix& present,
                                   int64_t m) {
  try {
    const PackedMatrix w = target.adopt(attach(target.device, stale.descriptor(), present.blob()));
    multiply(gaussian(DType::f16, m, w.k(), 1), w, DType::f16);
  } catch (const Error& error) {
    std::_Exit(error.status() == NYBBLE_DEVICE_ERROR ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  std::_Exit(EXIT_FAILURE);
}

TEST_P(CudaBlobsLarge, OfAnotherFormatTrap) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a trap takes the context with it
  const PackedMatrix stale = target().pack(random_matrix({64, 256, 128, DType::f16}, 1));
  const PackedMatrix present = target().pack(random_matrix({64, 256, 128, DType::bf16}, 1));
  for (const int64_t m : {1, 40}) {
    EXPECT_EXIT(exit_if_it_traps(target(), stale, present, m), testing::ExitedWithCode(EXIT_SUCCESS), "") << m;
  }
}

TEST_P(CudaBlobsLarge, WithFarScalesTrapOnlyWhereCloseOnesWereCountedOn) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  MatrixData data = random_matrix_data({64, 256}, 1);
  data.scales.fill(0.01);
  const PackedMatrix close = target().pack(data.matrix());
  data.scales.set(0, 0, 100);
  const PackedMatrix far = target().pack(data.matrix());
  const PackedMatrix mixed = target().adopt(attach(device(), close.descriptor(), far.blob()));
  EXPECT_TRUE(computes(data.matrix(), mixed, {.kind = {40, DType::bf16, DType::bf16}}));
  if (target().kernel != "hopper") return;
  EXPECT_EXIT(exit_if_it_traps(target(), close, far, 40), testing::ExitedWithCode(EXIT_SUCCESS), "");
}

}  // namespace
}  // namespace nybble::conformance
