#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "bench/workload.hpp"
#include "harness/accuracy.hpp"
#include "harness/timer/timer.hpp"
#include "progress.hpp"

namespace nybble::cli {

// Of one call, or of several in a row.
struct Speed {
  double seconds = 0;
  double read_seconds = 0;  // of a plain read of the same bytes, launched in the same way
  size_t bytes = 0;         // of the matrix's arrays, without any device's padding
  double operations = 0;
  double cublas_seconds = 0;  // with weights of x's type; 0 if it was not timed
};

struct Measurement {
  void time_first_calls(const std::function<void()>& call, Timer& timer);

  const Workload* workload = nullptr;
  bool is_layer = false;  // all of the products of the workload's model, in their order
  int64_t batch = 0;
  Launch launch = Launch::chain;
  std::optional<harness::Spread> routing;  // for experts
  Speed speed;
  harness::Accuracy accuracy;
  double cublas_error = 0;
  std::string plan;
  size_t rotated_bytes = 0;
  // For how long the first two calls with this matrix and batch held the host.
  double first_call_seconds = 0;
  double second_call_seconds = 0;
};

MatmulOptions options_of(const BenchSettings& settings, const Timer& timer, const Buffer& scratch);

// How many steps of progress `measure` makes.
inline size_t measure_steps(const BenchSettings& settings) { return 1 + settings.batches.size(); }

// One product, or a layer's in their order: at each batch, in each launch mode.
std::vector<Measurement> measure(std::span<const Workload> workloads, const BenchSettings& settings,
                                 const Device& device, Timer& timer, Progress& progress);

}  // namespace nybble::cli
