// Each way of dividing the work on OpenCL, and being a guest in the caller's context.
#include <fmt/core.h>
#include <unistd.h>
#include <nybble/unstable.hpp>

#include <cstring>

#include "conformance/routed.hpp"
#include "core/refusal.hpp"
#include "harness/named_formats.hpp"
#include "harness/opencl_queue.hpp"

namespace nybble::conformance {
namespace {

using test::refuses;

// One for each dequantizer and each run of codes. NVFP4 and Q6_K have short groups.
constexpr std::array dequantizers{MatrixFormat{.group_size = 32, .zero_points = true},
                                  q4_k.format,
                                  nvfp4.format,
                                  q5_k.format,
                                  q6_k.format,
                                  fp8.format};

// Every width of N block that the variant has for this format.
std::vector<std::string> gemv_plans(const std::string& kernel, const MatrixFormat& format) {
  std::vector<int> widths;
  if (format.code_bits % 4 == 0) widths.push_back(2);
  if (format.code_bits % 2 == 0) widths.push_back(4);
  if (format.group_size % 32 == 0) widths.push_back(8);
  if (kernel.starts_with("subgroup")) widths.push_back(std::stoi(kernel.substr(std::size("subgroup") - 1)));
  std::vector<std::string> plans;
  plans.reserve(widths.size());
  for (const int quads : widths) plans.push_back(fmt::format("{} gemm=0 quads={}", kernel, quads));
  return plans;
}

CONFORMANCE_SUITE(OpenClPlans, every_kernel(Backend::opencl));

// Small enough for Oclgrind, and with no guard bytes to hide a stray read from it.
TEST_P(OpenClPlans, EachComputesASmallProduct) {
  const Placement bare{.guard_bytes = 0};
  int turn = 0;
  for (MatrixFormat format : dequantizers) {
    format.n = 35;
    format.k = 1099;
    format.act_order = format.levels == Levels::offsets;
    const QuantizedMatrix matrix = random_matrix(format, 1);
    const PackedMatrix packed = target().pack(matrix);
    std::vector<std::string> plans = gemv_plans(target().kernel, format);
    plans.push_back(target().kernel + " gemm=1");
    for (const std::string& plan : plans) {
      const PackedMatrix forced = unstable::force(packed, plan);
      // Eight tokens, and then one, two or four more.
      const Call call{.kind = {9 + turn % 3, std::data(kernel_types)[turn / 2 % 3], DType::f32},
                      .x_place = bare,
                      .y_place = bare,
                      .beta = 1,
                      .c = Addend::separate,
                      .c_place = bare,
                      .bias_type = DType::f16,
                      .bias_place = bare};
      EXPECT_TRUE(computes(matrix, forced, call));
      ++turn;
    }
  }
}

TEST_P(OpenClPlans, EachGemvGivesARowTheBitsOfALoneCall) {
  const MatrixFormat format{300, 5000, 32};
  const PackedMatrix packed = target().pack(random_matrix(format, 2));
  const HostArray x = gaussian(DType::f32, 8, format.k, 2);
  for (const std::string& plan : gemv_plans(target().kernel, format)) {
    const PackedMatrix forced = unstable::force(packed, plan);
    const HostArray all = multiply(x, forced, DType::f32);
    for (const std::vector<int64_t>& rows : {std::vector<int64_t>{7}, {5, 2}, {6, 1, 3}, {4, 3, 2, 1, 0}}) {
      EXPECT_TRUE(same_bits(multiply(x.select_rows(rows), forced, DType::f32), all.select_rows(rows))) << plan;
    }
  }
}

// The planner gives it only matrices that fill the device.
TEST_P(OpenClPlans, TheGemmTakesAnyShapeAndEpilogue) {
  Random random(3);
  for (const NamedFormat& named : named_formats) {
    MatrixFormat format = named.of_shape(random.between(1, 300), random.between(1, 700));
    format.act_order = random.one_in(3);
    const QuantizedMatrix matrix = random_matrix(format, 3);
    const PackedMatrix forced = unstable::force(target().pack(matrix), target().kernel + " gemm=1");
    for (const DType type : kernel_types) {
      EXPECT_TRUE(computes(matrix, forced,
                           {.kind = {random.between(1, 150), type, random.pick(kernel_types)},
                            .x_place = {.row_stride = random.pick({format.k + 1, format.k / 4 * 4 + 4})},
                            .y_place = {.row_stride = format.n + 3, .offset = 1},
                            .alpha = 0.5,
                            .beta = 2,
                            .c = Addend::y_itself,
                            .bias_type = type}));
    }
  }
}

// For functions that the library has no need of.
#define LOOK_UP(name) reinterpret_cast<decltype(&(name))>(dlsym(cl().library, #name))

// What an engine has before it meets nybble.
class Host {
 public:
  explicit Host(const Device& like) : device_(OpenClQueue(like).device()) {
    const auto platform = reinterpret_cast<cl_context_properties>(ask<cl_platform_id>(CL_DEVICE_PLATFORM));
    const std::array<cl_context_properties, 3> properties{CL_CONTEXT_PLATFORM, platform, 0};
    context_.reset(cl().clCreateContext(properties.data(), 1, &device_, nullptr, nullptr, nullptr));
  }

  template <class Value>
  Value ask(cl_device_info what) const {
    Value value{};
    cl().clGetDeviceInfo(device_, what, sizeof value, &value, nullptr);  // NOLINT(bugprone-sizeof-expression)
    return value;
  }

  Owned<cl_command_queue> queue(cl_command_queue_properties properties = 0) const {
    return Owned<cl_command_queue>(cl().clCreateCommandQueue(context_.get(), device_, properties, nullptr));
  }
  Owned<cl_mem> buffer(size_t bytes, cl_mem_flags flags = CL_MEM_READ_WRITE, void* memory = nullptr) const {
    return Owned<cl_mem>(cl().clCreateBuffer(context_.get(), flags, bytes, memory, nullptr));
  }
  static Owned<cl_mem> part_of(cl_mem buffer, cl_buffer_region region) {
    return Owned<cl_mem>(LOOK_UP(clCreateSubBuffer)(buffer, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, nullptr));
  }

 private:
  cl_device_id device_;
  Owned<cl_context> context_;
};

CONFORMANCE_SUITE(OpenClGuest, every_device(Backend::opencl));

TEST_P(OpenClGuest, WorksInOneBufferOfTheCallersOnAnyOfItsQueues) {
  const QuantizedMatrix matrix = random_matrix({70, 200, 32}, 4);
  const HostArray x = gaussian(DType::f16, 3, matrix.k(), 4);
  const Host host(device());
  const Device guest = Device::from_opencl(host.queue().get());
  EXPECT_EQ(guest.info().name, device().info().name);
  const auto queue = host.queue();
  const size_t blob_at = 8192 + 256;
  const size_t blob_bytes = packed_bytes(matrix, guest);
  const auto arena = host.buffer(blob_at + blob_bytes);
  const PackedMatrix packed = pack(matrix, guest, {.blob = {arena.get(), blob_bytes, blob_at}, .stream = queue.get()});

  const View x_view{arena.get(), DType::f16, 3, matrix.k(), contiguous, 2};
  const View y_view{arena.get(), DType::f32, 3, matrix.n(), contiguous, 4100};
  for (const Target& kernel : kernels_of(guest)) {
    const HostArray y(DType::f32, 3, matrix.n());
    cl().clEnqueueWriteBuffer(queue.get(), arena.get(), CL_FALSE, x_view.offset, x.bytes().size(), x.bytes().data(), 0,
                              nullptr, nullptr);
    matmul(x_view, kernel.adopt(packed), y_view, {.stream = queue.get()});
    cl().clEnqueueReadBuffer(queue.get(), arena.get(), CL_TRUE, y_view.offset, y.bytes().size(),
                             const_cast<void*>(y.view().data), 0, nullptr, nullptr);
    EXPECT_TRUE(Expected(x, matrix, {3}).matches(y)) << kernel;
  }
}

TEST_P(OpenClGuest, TakesASubBufferAndSeesThroughIt) {
  const QuantizedMatrix matrix = random_matrix({16, 32}, 7);
  const Host host(device());
  const Device guest = Device::from_opencl(host.queue().get());
  constexpr size_t origin = 4096;
  const auto whole = host.buffer(2 * origin);
  const auto part = Host::part_of(whole.get(), {origin, origin});
  const PackedMatrix packed = pack(matrix, guest, {.blob = {part.get(), origin}});
  for (const Target& kernel : kernels_of(guest)) EXPECT_TRUE(computes(matrix, kernel.adopt(packed), {})) << kernel;

  const auto call = [&](size_t y_offset) {
    return [&, y_offset] {
      matmul({part.get(), DType::f32, 1, 32, contiguous, 2048}, packed,
             {whole.get(), DType::f32, 1, 16, contiguous, y_offset});
    };
  };
  EXPECT_TRUE(refuses(call(origin - 4), "the packed matrix overlaps the result through a sub-buffer"));
  EXPECT_TRUE(refuses(call(origin + 2048), "x overlaps the result through a sub-buffer"));
}

TEST_P(OpenClGuest, ReadsHostMemoryThatIsOnlyAlignedToItsElements) {
  const QuantizedMatrix matrix = random_matrix({16, 64}, 8);
  const HostArray x = gaussian(DType::f32, 1, 64, 8);
  std::vector<float> memory(1024);
  std::memcpy(&memory[1], x.bytes().data(), x.bytes().size());
  const Host host(device());
  const Device guest = Device::from_opencl(host.queue().get());
  const auto buffer = host.buffer(4000, CL_MEM_USE_HOST_PTR, &memory[1]);
  const DeviceArray y(guest, DType::f32, 1, 16);
  matmul({buffer.get(), DType::f32, 1, 64}, pack(matrix, guest), y.view());
  EXPECT_TRUE(Expected(x, matrix, {}).matches(y.read()));
  EXPECT_TRUE(refuses([&] { pack(matrix, guest, {.blob = {buffer.get(), 4000}}); }, "must be aligned"));
}

// Every program, buffer and image holds a reference to its context.
TEST_P(OpenClGuest, MatmulLeavesNothingBehind) {
  const Device guest = Device::from_opencl(Host(device()).queue().get());
  const OpenClQueue queue(guest);
  const auto references = [&] {
    cl_uint count = 0;
    LOOK_UP(clGetContextInfo)(queue.context(), CL_CONTEXT_REFERENCE_COUNT, sizeof count, &count, nullptr);
    return count;
  };
  const DeviceArray x(guest, gaussian(DType::f32, 300, 64, 5));
  const DeviceArray y(guest, DType::f32, 300, 512);
  const PackedMatrix packed = pack(random_matrix({512, 64, 32}, 5), guest);
  const cl_uint before = references();
  for (const int64_t m : {1, 2, 4, 8, 300}) {
    matmul({x.view().data, DType::f32, m, 64}, packed, {y.view().data, DType::f32, m, 512});
  }
  queue.wait();
  // A driver may release the events of finished commands a little later, and has one for each call.
  for (int tries = 0; references() > before && tries < 100; ++tries) usleep(10'000);
  EXPECT_LE(references(), before);
}

TEST_P(OpenClGuest, RefusesBuffersAndQueuesThatItCannotUse) {
  const Host host(device());
  const Device guest = Device::from_opencl(host.queue().get());
  const PackedMatrix packed = pack(random_matrix({16, 32}, 6), guest);
  const auto good = host.buffer(128);
  const auto other = host.buffer(128);
  const auto call = [&](void* x, void* y, void* queue = nullptr, size_t y_offset = 0) {
    return [=, &packed] {
      matmul({x, DType::f32, 1, 32}, packed, {y, DType::f32, 1, 16, contiguous, y_offset}, {.stream = queue});
    };
  };
  EXPECT_TRUE(
      refuses(call(host.buffer(124).get(), good.get()), "x spans 128 bytes from offset 0, but its buffer has 124"));
  EXPECT_TRUE(refuses(call(good.get(), other.get(), nullptr, 68), "y spans 64 bytes from offset 68"));
  EXPECT_TRUE(refuses(call(good.get(), good.get(), nullptr, 64), "overlap"));
  EXPECT_TRUE(refuses(call(good.get(), host.buffer(64, CL_MEM_READ_ONLY).get()), "y is in a read-only buffer"));
  EXPECT_TRUE(refuses(call(host.buffer(128, CL_MEM_WRITE_ONLY).get(), good.get()), "x is in a write-only buffer"));
  EXPECT_TRUE(refuses(call(Buffer(device(), 128).data(), good.get()), "x is in another context"));
  EXPECT_TRUE(refuses(call(good.get(), other.get(), device().default_stream()), "the queue has another context"));
  if (const auto unordered = host.queue(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)) {
    EXPECT_TRUE(refuses(call(good.get(), other.get(), unordered.get()), "in-order"));
    EXPECT_TRUE(refuses([&] { Device::from_opencl(unordered.get()); }, "in-order"));
  }
  const auto hidden = host.buffer(4096, CL_MEM_HOST_NO_ACCESS);
  EXPECT_TRUE(refuses(
      [&] {
        pack(packed.unpack(), guest, {.blob = {hidden.get(), 4096}});
      },
      "forbids the host to write"));
  const size_t too_many = host.ask<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE) + 1;
  EXPECT_TRUE(refuses([&] { Buffer(guest, too_many); }, "in one buffer", NYBBLE_OUT_OF_MEMORY));
}

TEST_P(OpenClGuest, RefusesARoutedCallBeforeItsFirstTurn) {
  constexpr int64_t tokens = (1 << 15) + 1;
  const Stack w(target(), {{1, 512}, 2});
  const DeviceArray x(device(), gaussian(DType::f16, 1, 512, 0));
  const DeviceRouting routes(device(), random_routing(tokens, 1, 2, Spread::uniform, 0));
  const Buffer scratch(device(), routed_scratch_bytes(w.packed(), tokens, 1));
  const Buffer one_short = poisoned_buffer(device(), (tokens - 1) * sizeof(float));
  const View repeated{x.view().data, DType::f16, tokens, 512, 0, x.view().offset};
  EXPECT_TRUE(test::refuses(
      [&] {
        routed_matmul(repeated, w.packed(), routes.get(), {one_short.data(), DType::f32, tokens, 1},
                      {.scratch = {scratch.data(), scratch.bytes()}});
      },
      "y "));
  std::byte first{};
  one_short.read(&first, 1);
  EXPECT_EQ(first, poison);
}

}  // namespace
}  // namespace nybble::conformance
