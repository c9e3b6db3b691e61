// What each command is asked to do. A command prints its result, and throws if the job fails.
#pragma once

#include <nybble/device.hpp>

#include <optional>
#include <string>
#include <vector>

#include "bench/settings.hpp"

namespace nybble::cli {

void run_devices();

struct InspectArguments {
  std::string checkpoint;
  bool json = false;
};
void run_inspect(const InspectArguments& arguments);

struct MatmulArguments {
  std::string checkpoint;
  std::string layer;
  std::optional<int64_t> expert;
  std::string input;
  std::string output;
  std::optional<DType> dtype;  // by default, the input's
};
void run_matmul(const MatmulArguments& arguments, const Device& device);

struct CheckArguments {
  std::optional<std::string> checkpoint;
};
void run_check(const CheckArguments& arguments, const Device& device);

struct BenchArguments {
  std::optional<std::string> checkpoint;
  std::vector<const Model*> models;
  std::vector<Shape> shapes;
  GeneratedFormat format;
  BenchSettings settings;
  bool json = false;
};
void run_bench(const BenchArguments& arguments, const Device& device);

struct QuantizeArguments {
  std::string model;
  std::string output;
  std::optional<int64_t> group_size;
  bool zero_points = false;
  bool not_for_transformers = false;
  std::vector<std::string> ignored;
};
void run_quantize(const QuantizeArguments& arguments);

}  // namespace nybble::cli
