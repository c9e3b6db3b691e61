// The conventions of the C API, the names of devices, and running out of host memory.
#include <gtest/gtest.h>
#include <nybble/nybble.h>
#include <nybble/unstable.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <thread>

#include "core/refusal.hpp"
#include "harness/checks.hpp"
#include "harness/random_matrix.hpp"

namespace nybble::test {
namespace {

using harness::random_matrix;

constexpr bool sanitized = NYBBLE_SANITIZED != 0;

testing::AssertionResult invalid(nybble_status status, std::string_view words) {
  return refuses([=] { detail::check(status); }, words);
}

TEST(CApi, NamesANullArgument) {
  const Device cpu("cpu");
  const QuantizedMatrix matrix = random_matrix({2, 16}, 1);
  const PackedMatrix packed = pack(matrix, cpu);
  const nybble_view view = NYBBLE_VIEW_INIT;
  nybble_device* new_device = nullptr;
  nybble_matrix* new_matrix = nullptr;
  nybble_packed* new_packed = nullptr;
  const nybble_matrix* no_part = nullptr;
  size_t size = 0;

  EXPECT_TRUE(invalid(nybble_convert(&view, nullptr), "the destination is null"));
  EXPECT_TRUE(invalid(nybble_device_count(nullptr), "count is null"));
  EXPECT_TRUE(invalid(nybble_device_entry(0, nullptr), "info is null"));
  EXPECT_TRUE(invalid(nybble_device_open(nullptr, &new_device), "name is null"));
  EXPECT_TRUE(invalid(nybble_device_open("cpu", nullptr), "the result is null"));
  EXPECT_TRUE(invalid(nybble_device_from_opencl(nullptr, &new_device), "the queue is null"));
  EXPECT_TRUE(invalid(nybble_device_default_stream(cpu.handle(), nullptr), "stream is null"));
  EXPECT_TRUE(invalid(nybble_memory_allocate(cpu.handle(), 1, nullptr), "the result is null"));
  EXPECT_TRUE(invalid(nybble_memory_write(cpu.handle(), nullptr, &size, 1, 0, nullptr), "the memory is null"));
  EXPECT_TRUE(invalid(nybble_memory_read(cpu.handle(), &size, nullptr, 1, 0, nullptr), "the destination is null"));
  EXPECT_TRUE(invalid(nybble_matrix_create(nullptr, &new_matrix), "arrays is null"));
  EXPECT_TRUE(invalid(nybble_matrix_arrays(matrix.handle(), nullptr), "arrays is null"));
  EXPECT_TRUE(invalid(nybble_matrix_dequantize(nullptr, &view, nullptr), "the matrix is null"));
  EXPECT_TRUE(invalid(nybble_matrix_slice_n(nullptr, 0, 1, &new_matrix), "the matrix is null"));
  EXPECT_TRUE(invalid(nybble_matrix_slice_k(matrix.handle(), 0, 1, nullptr), "the result is null"));
  EXPECT_TRUE(invalid(nybble_matrix_join(nullptr, 1, &new_matrix), "the list of parts is null"));
  EXPECT_TRUE(invalid(nybble_matrix_join(&no_part, 1, &new_matrix), "a part is null"));
  EXPECT_TRUE(invalid(nybble_quantize(nullptr, nullptr, &new_matrix), "view is null"));
  EXPECT_TRUE(invalid(nybble_packed_bytes(matrix.handle(), nullptr, nullptr, &size), "the device is null"));
  EXPECT_TRUE(invalid(nybble_pack(nullptr, cpu.handle(), nullptr, &new_packed), "the matrix is null"));
  EXPECT_TRUE(invalid(nybble_packed_describe(packed.handle(), nullptr), "info is null"));
  EXPECT_TRUE(invalid(nybble_attach(cpu.handle(), nullptr, 0, nullptr, 0, 0, &new_packed), "the descriptor is null"));
  EXPECT_TRUE(invalid(nybble_unpack(nullptr, nullptr, nullptr, &new_matrix), "the packed matrix is null"));
  EXPECT_TRUE(invalid(nybble_packed_dequantize(packed.handle(), nullptr, nullptr, nullptr), "view is null"));
  EXPECT_TRUE(invalid(nybble_matmul(nullptr, packed.handle(), &view, nullptr), "x is null"));
  EXPECT_TRUE(invalid(nybble_matmul(&view, nullptr, &view, nullptr), "the packed matrix is null"));
  EXPECT_TRUE(invalid(nybble_scratch_bytes(packed.handle(), 1, nullptr, nullptr), "bytes is null"));
  EXPECT_TRUE(invalid(nybble_reference_matmul(&view, matrix.handle(), nullptr, nullptr), "y is null"));
  EXPECT_TRUE(invalid(nybble_unstable_force(packed.handle(), nullptr, &new_packed), "the plan is null"));
  EXPECT_TRUE(new_device == nullptr && new_matrix == nullptr && new_packed == nullptr);
}

TEST(CApi, NullOptionsAreTheDefaultsAndFreeingNullDoesNothing) {
  std::array<float, 256> ones{};
  ones.fill(1);
  const nybble_view row = detail::to_c(View{ones.data(), DType::f32, 1, 256});
  nybble_matrix* matrix = nullptr;
  ASSERT_EQ(nybble_quantize(&row, nullptr, &matrix), NYBBLE_OK);
  const QuantizedMatrix owner(std::shared_ptr<nybble_matrix>(matrix, nybble_matrix_free));
  EXPECT_TRUE(harness::same_matrix(owner, quantize({ones.data(), DType::f32, 1, 256})));

  nybble_packed* packed = nullptr;
  ASSERT_EQ(nybble_pack(matrix, Device("cpu").handle(), nullptr, &packed), NYBBLE_OK);
  float sum = -1;
  const nybble_view y = detail::to_c(View{&sum, DType::f32, 1, 1});
  EXPECT_EQ(nybble_matmul(&row, packed, &y, nullptr), NYBBLE_OK);
  EXPECT_EQ(sum, 256);
  nybble_packed_free(packed);

  nybble_packed_free(nullptr);
  nybble_matrix_free(nullptr);
  nybble_device_free(nullptr);
  nybble_memory_free(nullptr, nullptr);
}

TEST(CApi, RefusesAStructOfAnotherSize) {
  const PackedMatrix packed = pack(random_matrix({2, 16}, 2), Device("cpu"));
  const nybble_view good = NYBBLE_VIEW_INIT;
  const nybble_view zeroed{};
  EXPECT_TRUE(invalid(nybble_convert(&good, &zeroed), "the destination has a struct_size of 0"));

  nybble_matmul_options newer = NYBBLE_MATMUL_OPTIONS_INIT;
  newer.struct_size += 8;
  EXPECT_TRUE(invalid(nybble_matmul(&good, packed.handle(), &good, &newer), "options has a struct_size"));

  for (const size_t size : {80, 89}) {
    nybble_matmul_options of_no_release = NYBBLE_MATMUL_OPTIONS_INIT;
    of_no_release.struct_size = size;
    EXPECT_TRUE(invalid(nybble_matmul(&good, packed.handle(), &good, &of_no_release), "options has a struct_size"));
  }

  nybble_packed_info info{};
  EXPECT_TRUE(invalid(nybble_packed_describe(packed.handle(), &info), "NYBBLE_*_INIT"));
  EXPECT_EQ(info.n, 0);
}

// Programs that were compiled against a release rely on these. A struct may only grow, and past its old size, where
// its first new field then starts.
TEST(CApi, StructsKeepTheirLayout) {
  const auto expect = [](size_t size, size_t last_field, size_t released_size, size_t released_last_field) {
    EXPECT_EQ(std::pair(size, last_field), std::pair(released_size, released_last_field));
  };
  expect(sizeof(nybble_view), offsetof(nybble_view, offset), 56, 48);
  expect(sizeof(nybble_threads), offsetof(nybble_threads, context), 32, 24);
  expect(sizeof(nybble_device_info), offsetof(nybble_device_info, problem), 40, 32);
  expect(offsetof(nybble_arrays, code_bits), offsetof(nybble_arrays, scales_divide), 152, 144);
  expect(offsetof(nybble_quantize_options, importance), offsetof(nybble_quantize_options, threads), 32, 24);
  expect(sizeof(nybble_gate), offsetof(nybble_gate, sharpness), 24, 20);
  expect(sizeof(nybble_pack_options), offsetof(nybble_pack_options, gate), 56, 48);
  expect(offsetof(nybble_packed_info, has_activation), offsetof(nybble_packed_info, has_group_index), 96, 88);
  expect(offsetof(nybble_matmul_options, blob_unchanged), offsetof(nybble_matmul_options, activations), 88, 80);
  expect(offsetof(nybble_routing, id_type), offsetof(nybble_routing, weights_offset), 56, 48);
  expect(sizeof(nybble_expert_layer), offsetof(nybble_expert_layer, down_bias), 40, 32);
  expect(sizeof(nybble_checkpoint_info), offsetof(nybble_checkpoint_info, warning_count), 40, 32);
  expect(sizeof(nybble_entry), offsetof(nybble_entry, data), 88, 80);
}

TEST(CApi, HeadersAndLibraryHaveOneVersion) {
  using std::to_string;
  EXPECT_EQ(version(), to_string(NYBBLE_VERSION_MAJOR) + "." + to_string(NYBBLE_VERSION_MINOR) + "." +
                           to_string(NYBBLE_VERSION_PATCH));
}

TEST(CApi, KeepsEachThreadsLastError) {
  ASSERT_NE(nybble_device_count(nullptr), NYBBLE_OK);
  std::thread([] {
    EXPECT_STREQ(nybble_last_error(), "");
    EXPECT_TRUE(invalid(nybble_convert(nullptr, nullptr), "is null"));
  }).join();
  const Device succeeds("cpu");
  EXPECT_STREQ(nybble_last_error(), "count is null");
}

TEST(DeviceNames, AutoIsTheFirstUsableAndNeverOpenClOnAProcessor) {
  const std::vector<DeviceInfo> all = devices();
  const auto cpu = std::ranges::find(all, "cpu", &DeviceInfo::name);
  ASSERT_NE(cpu, all.end());
  EXPECT_EQ(cpu->problem, "");
  for (auto before = all.begin(); before != cpu; ++before) {
    EXPECT_EQ(before->description.find("PoCL"), std::string::npos);
  }
  EXPECT_EQ(Device().info().name, std::ranges::find(all, "", &DeviceInfo::problem)->name);
  nybble_device_info info = NYBBLE_DEVICE_INFO_INIT;
  EXPECT_TRUE(invalid(nybble_device_entry(all.size(), &info), "it must be below"));
}

TEST(DeviceNames, CudaIsItsFirstDeviceOrSaysWhyNot) {
  const DeviceInfo first = devices().front();
  ASSERT_EQ(first.backend, Backend::cuda);
  if (first.problem.empty()) {
    EXPECT_EQ(Device("cuda").info().name, "cuda:0");
  } else {
    EXPECT_TRUE(refuses([] { Device("cuda"); }, first.problem, NYBBLE_NO_DEVICE));
  }
  EXPECT_TRUE(refuses([] { Device("cuda:99999999999999999999"); }, "cuda", NYBBLE_NO_DEVICE));
}

TEST(DeviceNames, OthersAreRefused) {
  for (const char* name :
       {"", "gpu", "CPU", "cuda:", "cuda:-1", "cuda:x", "cuda:0:0", "cuda0", "opencl:", "opencl:x"}) {
    EXPECT_TRUE(refuses([=] { Device{name}; }, "is not a device name; use auto, cpu")) << name;
  }
}

TEST(Buffers, CopyAtAnOffsetAndNotPastTheirEnd) {
  Buffer buffer(Device("cpu"), 4);
  std::string text = "....";
  buffer.write("abcd", 4);
  buffer.write("x", 1, 2);
  buffer.read(text.data(), 3, 1);
  EXPECT_EQ(text, "bxd.");
  EXPECT_TRUE(refuses([&] { buffer.write("abcd", 4, 1); }, "does not fit"));
  EXPECT_TRUE(refuses([&] { buffer.read(text.data(), 1, SIZE_MAX); }, "does not fit"));
}

size_t address_space_in_use() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

// The first cap leaves no room for the blob. The second does, but none for sorting the columns after it.
[[noreturn]] void pack_under_memory_caps() {
  const Device cpu("cpu");
  const QuantizedMatrix matrix = random_matrix({.n = 8192, .k = 16384, .act_order = true}, 3);
  const size_t blob = packed_bytes(matrix, cpu);
  const size_t before = address_space_in_use();
  for (const size_t room : {blob / 2, blob * 3 / 2}) {
    rlimit limit{};
    getrlimit(RLIMIT_AS, &limit);
    limit.rlim_cur = before + room;
    setrlimit(RLIMIT_AS, &limit);
    const auto result = refuses([&] { pack(matrix, cpu, {.threads = {1}}); }, "memory", NYBBLE_OUT_OF_MEMORY);
    std::cerr << (result ? "refused" : result.message())
              << (address_space_in_use() < before + blob / 4 ? ", freed; " : ", leaked; ");
  }
  std::_Exit(EXIT_SUCCESS);
}

TEST(OutOfMemory, PackingFailsAndLeaksNothing) {
  if (sanitized) GTEST_SKIP() << "AddressSanitizer ends the process when an allocation fails";
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, whose heap has nothing to spare
  EXPECT_EXIT(pack_under_memory_caps(), testing::ExitedWithCode(EXIT_SUCCESS), "refused, freed; refused, freed; ");
}

}  // namespace
}  // namespace nybble::test
