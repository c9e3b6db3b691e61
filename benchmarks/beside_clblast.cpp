// The OpenCL kernels with Q4_0 weights and f32 activations, beside a plain read, a plain kernel that gives each row a
// work-group, and CLBlast on the dequantized weights. All rotate through copies, so the weights come from memory.
//
//   beside_clblast [--device opencl:i] [--batch 1,2,...] [--shape NxK,...]
#include "harness/opencl_queue.hpp"
// After that, which chooses the version of OpenCL.
#include <clblast_c.h>
#include <fmt/format.h>
#include <CLI/CLI.hpp>
#include <nybble/nybble.hpp>

#include <array>
#include <cmath>
#include <map>

#include "harness/device_array.hpp"
#include "harness/random.hpp"

namespace nybble::benchmarks {
namespace {

using harness::DeviceArray;
using harness::HostArray;

constexpr size_t rotated_bytes = 600'000'000;
constexpr int64_t repeated_rows = 256;
constexpr int64_t block_columns = 32;
constexpr int64_t block_bytes = 18;
constexpr int64_t max_plain_batch = 8;

// As in a GGUF file, a block is an f16 scale and 16 bytes, which hold columns i and i + 16.
constexpr size_t plain_threads = 64;
constexpr const char* plain_cl = R"(
kernel void plain(global const uchar* w, global const float* x, global float* y, int n, int k) {
  local float sums[64];
  const int lane = get_local_id(0), row = get_group_id(0) % n, token = get_group_id(0) / n;
  float sum = 0;
  for (int block = lane / 4; block < k / 32; block += 16) {
    global const uchar* bytes = w + ((long)row * (k / 32) + block) * 18;
    global const float* own_x = x + (long)token * k + block * 32;
    const int4 codes = convert_int4(vload4(lane % 4, bytes + 2));
    sum += vload_half(0, (global const half*)bytes) * (dot(convert_float4((codes & 15) - 8), vload4(lane % 4, own_x)) +
                                                       dot(convert_float4((codes >> 4) - 8), vload4(lane % 4, own_x + 16)));
  }
  sums[lane] = sum;
  for (int distance = 32; distance > 0; distance /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < distance) sums[lane] += sums[lane + distance];
  }
  if (lane == 0) y[(long)token * n + row] = sums[0];
})";

struct Settings {
  std::string device = "opencl";
  std::vector<int64_t> batches{1, 2, 4, 8, 16, 32, 64, 128, 512};
  std::vector<std::string> shapes{"10240x8192", "8192x8192", "57344x8192", "8192x28672"};
};

// In microseconds: a plain read, nybble, CLBlast and the plain kernel.
using Times = std::array<double, 4>;

std::vector<uint8_t> as_blocks(const QuantizedMatrix& matrix) {
  const Arrays arrays = matrix.arrays();
  const auto code = [&](int64_t at) { return static_cast<const uint8_t*>(arrays.codes)[at / 2] >> at % 2 * 4 & 15; };
  std::vector<uint8_t> bytes;
  for (int64_t block = 0; block < arrays.n * arrays.k / block_columns; ++block) {
    const uint8_t* scale = static_cast<const uint8_t*>(arrays.scales) + 2 * block;
    bytes.insert(bytes.end(), scale, scale + 2);
    for (int64_t at = block * block_columns; at < block * block_columns + 16; ++at) {
      bytes.push_back(code(at) | code(at + 16) << 4);
    }
  }
  return bytes;
}

template <class Copy>
class Rotation {
 public:
  Rotation(size_t bytes, const std::function<Copy()>& make) {
    constexpr size_t max_copies = 256;
    while (copies_.size() * bytes < rotated_bytes && copies_.size() < max_copies) copies_.push_back(make());
  }
  const Copy& next() { return copies_[turn_++ % copies_.size()]; }

 private:
  std::vector<Copy> copies_;
  size_t turn_ = 0;
};

void require_agreement(const HostArray& ours, const HostArray& theirs, const char* peer) {
  const auto* a = static_cast<const float*>(ours.view().data);
  const auto* b = static_cast<const float*>(theirs.view().data);
  double difference = 0;
  double norm = 0;
  for (int64_t i = 0; i < ours.rows() * ours.columns(); ++i) {
    difference += std::pow(a[i] - b[i], 2);
    norm += std::pow(b[i], 2);
  }
  if (!(std::sqrt(difference / norm) < 1e-5)) throw std::runtime_error(fmt::format("nybble and {} disagree", peer));
}

class Contest {
 public:
  Contest(const Device& device, const QuantizedMatrix& matrix)
      : device_(device),
        queue_(device),
        plain_(queue_.build(plain_cl, "plain")),
        n_(matrix.n()),
        k_(matrix.k()),
        bytes_(n_ * k_ / block_columns * block_bytes),
        packed_(bytes_, [&] { return pack(matrix, device); }),
        blocks_(bytes_,
                [&, blocks = as_blocks(matrix)] {
                  Buffer buffer(device, bytes_);
                  buffer.write(blocks.data(), bytes_);
                  return buffer;
                }),
        dense_(n_ * k_ * sizeof(float), [&] {
          Buffer buffer(device, n_ * k_ * sizeof(float));
          packed_.next().dequantize({buffer.data(), DType::f32, n_, k_});
          return buffer;
        }) {}

  Times run(int64_t m) {
    const harness::Placement from_the_start{.guard_bytes = 0};
    const DeviceArray x(device_, harness::gaussian(DType::f32, m, k_, 2), from_the_start);
    const DeviceArray y(device_, DType::f32, m, n_, from_the_start);
    // Not poison, which CLBlast would multiply by a beta of 0.
    const DeviceArray dense_y(device_, harness::gaussian(DType::f32, m, n_, 3), from_the_start);
    const DeviceArray plain_y(device_, DType::f32, m, n_, from_the_start);
    std::vector<std::function<void()>> calls{[&] {
                                               queue_.plain_read({packed_.next().blob().data, bytes_});
                                             },
                                             [&] { matmul(x.view(), packed_.next(), y.view()); },
                                             [&] { multiply_dense(x.view(), dense_y.view()); }};
    if (m <= max_plain_batch) {
      calls.emplace_back([&] {
        queue_.launch(plain_.get(), m * n_, plain_threads, blocks_.next().data(), x.view().data, plain_y.view().data,
                      static_cast<cl_int>(n_), static_cast<cl_int>(k_));
      });
    }
    Times times{NAN, NAN, NAN, NAN};
    std::ranges::transform(queue_.seconds_per_call(calls), times.begin(), [](double seconds) { return seconds * 1e6; });
    require_agreement(y.read(), dense_y.read(), "CLBlast");
    if (m <= max_plain_batch) require_agreement(y.read(), plain_y.read(), "the plain kernel");
    return times;
  }

 private:
  static cl_mem buffer(const void* data) { return static_cast<cl_mem>(const_cast<void*>(data)); }

  // With a buffer of ours for its transposed copies, the GEMM allocates nothing.
  void multiply_dense(const View& x, const View& y) {
    constexpr auto rows = CLBlastLayoutRowMajor;
    constexpr auto as_it_is = CLBlastTransposeNo;
    cl_command_queue queue = queue_.handle();
    cl_mem w = buffer(dense_.next().data());
    if (x.rows == 1) {
      return harness::require_success(CLBlastSgemv(rows, as_it_is, n_, k_, 1, w, 0, k_, buffer(x.data), 0, 1, 0,
                                                   buffer(y.data), 0, 1, &queue, nullptr),
                                      "running CLBlast's GEMV");
    }
    size_t bytes = 0;
    CLBlastSGemmTempBufferSize(rows, as_it_is, CLBlastTransposeYes, x.rows, n_, k_, 0, k_, 0, k_, 0, n_, &queue,
                               &bytes);
    if (bytes > temporary_.bytes()) temporary_ = Buffer(device_, bytes);
    harness::require_success(
        CLBlastSgemmWithTempBuffer(rows, as_it_is, CLBlastTransposeYes, x.rows, n_, k_, 1, buffer(x.data), 0, k_, w, 0,
                                   k_, 0, buffer(y.data), 0, n_, &queue, nullptr, buffer(temporary_.data())),
        "running CLBlast's GEMM");
  }

  Device device_;
  harness::OpenClQueue queue_;
  harness::Owned<cl_kernel> plain_;
  int64_t n_;
  int64_t k_;
  size_t bytes_;
  Rotation<PackedMatrix> packed_;
  Rotation<Buffer> blocks_;
  Rotation<Buffer> dense_;
  Buffer temporary_{device_, 1};
};

// Making all of a large matrix would take longer than timing it, so one block of rows is repeated.
QuantizedMatrix make_weights(const std::string& shape) {
  const int64_t n = std::stoll(shape);
  const int64_t k = std::stoll(shape.substr(shape.find('x') + 1));
  if (n % repeated_rows != 0 || k % block_columns != 0)
    throw std::runtime_error("N must be a multiple of 256, and K of 32");
  const HostArray rows = harness::gaussian(DType::f32, repeated_rows, k, 1, {.deviation = 0.02F});
  return join(
      std::vector(n / repeated_rows, quantize(rows.view(), {.group_size = block_columns, .search_scales = false})));
}

void print_row(const std::string& label, int64_t m, const Times& times) {
  fmt::print("{:>12} {:>5} {:10.1f}\n", label, m, fmt::join(times, " "));
}

void run(const Settings& settings) {
  const Device device(settings.device);
  fmt::print("{}; microseconds\n{:>12} {:>5} {:>10} {:>10} {:>10} {:>10}\n", device.info().description, "NxK", "M",
             "read", "nybble", "CLBlast", "plain");
  std::map<int64_t, Times> sums;
  for (const std::string& shape : settings.shapes) {
    Contest contest(device, make_weights(shape));
    for (const int64_t m : settings.batches) {
      const Times times = contest.run(m);
      print_row(shape, m, times);
      std::ranges::transform(sums[m], times, sums[m].begin(), std::plus());
    }
  }
  for (const auto& [m, times] : sums) print_row("sum", m, times);
}

}  // namespace
}  // namespace nybble::benchmarks

int main(int argc, char** argv) try {
  nybble::benchmarks::Settings settings;
  CLI::App app("Times nybble's OpenCL kernels beside CLBlast and a plain kernel");
  app.add_option("--device", settings.device);
  app.add_option("--batch", settings.batches)->delimiter(',');
  app.add_option("--shape", settings.shapes)->delimiter(',');
  CLI11_PARSE(app, argc, argv);
  nybble::benchmarks::run(settings);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
