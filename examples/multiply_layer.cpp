// Multiplies f16 activations by a 4-bit layer on the best device, and compares the result with float64.
//
//   multiply_layer                    quantizes a random layer
//   multiply_layer CHECKPOINT LAYER   reads one from a model
#include <nybble/nybble.hpp>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

using nybble::DType;

namespace {

std::vector<float> gaussian(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

nybble::QuantizedMatrix random_layer(int64_t n, int64_t k) {
  return nybble::quantize({gaussian(n * k, 1).data(), DType::f32, n, k}, {.group_size = 128});
}

double relative_error(const std::vector<float>& values, const std::vector<double>& exact) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error = std::hypot(error, values[i] - exact[i]);
    norm = std::hypot(norm, exact[i]);
  }
  return error / norm;
}

}  // namespace

int main(int argc, char** argv) try {
  const nybble::QuantizedMatrix layer =
      argc == 3 ? nybble::Checkpoint(argv[1]).layer(argv[2]) : random_layer(512, 1024);
  const int64_t m = 4;
  const int64_t n = layer.n();
  const int64_t k = layer.k();

  std::vector<uint16_t> inputs(m * k);
  const nybble::View host_x{inputs.data(), DType::f16, m, k};
  nybble::convert({gaussian(m * k, 2).data(), DType::f32, m, k}, host_x);

  // Pack once; the result serves any number of calls, of any size.
  const nybble::Device device("auto");
  const nybble::PackedMatrix w = nybble::pack(layer, device);

  // Memory from cudaMalloc or from a framework would do as well as these buffers.
  nybble::Buffer x(device, m * k * sizeof(uint16_t));
  nybble::Buffer y(device, m * n * sizeof(float));
  std::vector<float> outputs(m * n);
  x.write(inputs.data(), x.bytes());
  nybble::matmul({x.data(), DType::f16, m, k}, w, {y.data(), DType::f32, m, n});
  y.read(outputs.data(), y.bytes());

  std::vector<double> exact(m * n);
  nybble::reference_matmul(host_x, layer, {exact.data(), DType::f64, m, n});
  const double error = relative_error(outputs, exact);
  std::cout << n << " x " << k << " on " << device.info().description << ": relative error " << error << '\n';

  // No more than the precision of f16.
  return error < 0x1p-11 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const nybble::Error& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
