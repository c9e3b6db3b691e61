// How good the CUDA planner's choices are: times them beside every other plan that can be forced, on the layers of real
// models, whole and in shards. Each timing is short, so single figures are rougher than those of `nybble bench`.
//
//   sweep_plans [KERNEL [MODEL [FORMAT]]] > timings.csv
//
// The timings are for fit_plans, and the verdict goes to standard error.
#include <fmt/format.h>
#include <nybble/unstable.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <stdexcept>

#include "harness/device_array.hpp"
#include "harness/models.hpp"
#include "harness/named_formats.hpp"
#include "harness/random.hpp"
#include "harness/timer/rotation.hpp"

namespace nybble::benchmarks {
namespace {

using harness::Shape;

// Rising, so that the heat of large batches does not slow the small ones.
constexpr std::array<int64_t, 12> batches{1, 8, 16, 17, 32, 48, 64, 96, 128, 192, 256, 512};

std::set<Shape> layer_shapes(std::string_view only) {
  std::set<Shape> shapes;
  for (const harness::Model& model : harness::models) {
    if (only.empty() ? model.experts != 0 : model.name != only) continue;
    for (const int64_t shards : {1, 2, 4, 8}) {
      for (const Shape& shape : model.layer_shapes(shards)) shapes.insert(shape);
    }
  }
  if (shapes.empty()) throw std::invalid_argument(fmt::format("there is no model called '{}'", only));
  return shapes;
}

// Many of these cannot run, and the planner completes the others. Left out are splits of K that only add waves.
std::vector<std::string> candidates(const std::string& kernel, int64_t n, int64_t m, int sms) {
  std::vector<std::string> plans;
  for (int split_k = 1; split_k <= 8; ++split_k) {
    for (int k_warps = 1; k_warps <= 8 && m <= 48; k_warps *= 2) {
      for (int cta_strips = 1; cta_strips * k_warps <= 8; ++cta_strips) {
        plans.push_back(fmt::format("{} split_k={} cta_strips={} k_warps={}", kernel, split_k, cta_strips, k_warps));
      }
    }
    for (const int block_m : {16, 32, 64, 128, 192, 256}) {
      if (m <= 16 || block_m >= 2 * m || block_m * 16 <= m) continue;
      for (const auto& [warp_tiles, warpgroups] : {std::pair{1, 1}, {1, 2}, {1, 3}, {1, 4}, {2, 1}, {2, 2}}) {
        const int64_t ctas = (n / (int64_t{64} * warp_tiles * warpgroups) + 1) * ((m - 1) / block_m + 1) * split_k;
        for (int ctas_per_sm = 1; ctas_per_sm <= 3; ++ctas_per_sm) {
          if (split_k > 1 && ctas > int64_t{ctas_per_sm + 1} * sms) continue;
          plans.push_back(fmt::format("{} block_m={} warp_tiles={} warpgroups={} split_k={} ctas_per_sm={}", kernel,
                                      block_m, warp_tiles, warpgroups, split_k, ctas_per_sm));
        }
      }
    }
  }
  return plans;
}

// Copies of one matrix, too many for L2, and their x and y.
class Products {
 public:
  Products(const PackedMatrix& w, harness::Timer& timer)
      : w_(w),
        timer_(timer),
        rotation_(w, w.blob().bytes, timer, {.bytes = 200'000'000, .max_copies = 64}),
        x_(w.device(), harness::gaussian(DType::bf16, batches.back(), w.k(), 2)),
        y_(w.device(), DType::bf16, batches.back(), w.n()) {}

  // In full; empty if it cannot run.
  std::string complete(const std::string& plan, int64_t m) const {
    try {
      return unstable::plan(rows_of(x_, m), unstable::force(w_, plan), rows_of(y_, m));
    } catch (const Error&) {
      return "";
    }
  }

  double microseconds(const std::string& plan, int64_t m, int rotations) {
    const auto call = [&] {
      matmul(rows_of(x_, m), unstable::force(rotation_.next(), plan), rows_of(y_, m),
             {.stream = timer_.stream(), .blob_unchanged = true});
    };
    return 1e6 * timer_.seconds_per_call({{.call = call, .copies = rotation_.size(), .rotations = rotations}}).front();
  }

 private:
  static View rows_of(const harness::DeviceArray& array, int64_t m) {
    View view = array.view();
    view.rows = m;
    return view;
  }

  PackedMatrix w_;
  harness::Timer& timer_;
  harness::Rotation rotation_;
  harness::DeviceArray x_;
  harness::DeviceArray y_;
};

struct Cell {
  double chosen;
  double best;
};

// The fastest of many rough timings owes something to luck, so it and the planner's choice are timed again.
Cell sweep_cell(Products& products, const std::string& kernel, Shape shape, int64_t m, int sms) {
  constexpr int careful_rotations = 5;
  const std::string chosen = products.complete(kernel, m);
  std::set<std::string> plans{chosen};
  for (const std::string& candidate : candidates(kernel, shape.n, m, sms))
    plans.insert(products.complete(candidate, m));
  plans.erase("");

  std::map<double, std::string> by_time;
  for (const std::string& plan : plans) {
    const double time = products.microseconds(plan, m, 1);
    fmt::print("{},{},{},{:.2f},{},{}\n", shape.n, shape.k, m, time, plan == chosen ? 1 : 0, plan);
    by_time[time] = plan;
  }
  const double of_chosen = products.microseconds(chosen, m, careful_rotations);
  return {of_chosen, std::min(of_chosen, products.microseconds(by_time.begin()->second, m, careful_rotations))};
}

harness::NamedFormat format_called(std::string_view name) {
  if (name.empty()) return {};
  const auto* found = std::ranges::find(harness::named_formats, name, &harness::NamedFormat::name);
  if (found == harness::named_formats.end())
    throw std::invalid_argument(fmt::format("there is no format called '{}'", name));
  return *found;
}

std::string facts_of(const harness::NamedFormat& named) {
  const QuantizedMatrix matrix = harness::random_matrix(named.of_shape(32, 1024), 1);
  const Arrays a = matrix.wide_arrays();
  return fmt::format(
      "format group_size={} scale_type={} zeros={:d} offsets={:d} table={:d} subscale_type={} scale_span={} bits={} "
      "float8={:d}",
      a.group_size, static_cast<int>(a.scale_type), a.zeros != nullptr,
      a.offsets != nullptr || a.float_zeros != nullptr, a.table != nullptr, static_cast<int>(a.subscale_type),
      named.format.scale_span, a.code_bits, a.float_codes);
}

void sweep(const std::string& wanted_kernel, std::string_view model, std::string_view format) {
  const Device device("cuda");
  const std::string kernel = wanted_kernel.empty() ? unstable::kernels(device).front() : wanted_kernel;
  const std::set<Shape> shapes = layer_shapes(model);
  double losses = 0;
  int inversions = 0;
  const std::unique_ptr<harness::Timer> timer = harness::make_timer(device);
  const harness::NamedFormat named = format_called(format);
  const std::string facts = unstable::facts(device);
  const int sms = std::stoi(facts.substr(facts.find("sms=") + 4));
  fmt::print("# {}\n# {}\n", facts, facts_of(named));
  fmt::print("n,k,m,microseconds,chosen,plan\n");
  for (const Shape& shape : shapes) {
    Products products(pack(harness::random_matrix(named.of_shape(shape.n, shape.k), 1), device), *timer);
    double slowest = 0;
    for (const int64_t m : batches) {
      const Cell cell = sweep_cell(products, kernel, shape, m, sms);
      std::fflush(stdout);
      losses += cell.chosen / cell.best - 1;
      if (slowest > 1.1 * cell.chosen) {
        ++inversions;
        fmt::print(stderr, "{}x{}: M = {} takes {:.1f} us, and a smaller one {:.1f}\n", shape.n, shape.k, m,
                   cell.chosen, slowest);
      }
      slowest = std::max(slowest, cell.chosen);
    }
  }
  const size_t cells = shapes.size() * batches.size();
  fmt::print(
      stderr,
      "Over {} cells the chosen plan takes {:.1f}% longer than the best. In {} a smaller M is over 10% slower.\n",
      cells, 100 * losses / static_cast<double>(cells), inversions);
}

}  // namespace
}  // namespace nybble::benchmarks

int main(int argc, char** argv) {
  try {
    nybble::benchmarks::sweep(argc > 1 ? argv[1] : "", argc > 2 ? argv[2] : "", argc > 3 ? argv[3] : "");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sweep_plans: %s\n", error.what());
    return 1;
  }
}
