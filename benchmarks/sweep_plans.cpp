// How good the CUDA planner's choices are: times them beside every other plan that can be forced, on the layers of real
// models, whole and in shards. A layer's products run in their order, and a plan's time is what it adds to that of the
// other three. Each timing is short, so single figures are rougher than those of `nybble bench`.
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

using Shapes = std::array<Shape, 4>;

// Rising, so that the heat of large batches does not slow the small ones.
constexpr std::array<int64_t, 12> batches{1, 8, 16, 17, 32, 40, 72, 100, 150, 200, 300, 512};

std::set<Shapes> layers_of(std::string_view only) {
  std::set<Shapes> layers;
  for (const harness::Model& model : harness::models) {
    if (only.empty() ? model.experts != 0 : model.name != only) continue;
    for (const int64_t shards : {1, 2, 4, 8}) layers.insert(model.layer_shapes(shards));
  }
  if (layers.empty()) throw std::invalid_argument(fmt::format("there is no model called '{}'", only));
  return layers;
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
    for (int block_m = 16; block_m <= 256 && m > 16; block_m += 16) {
      if (block_m >= std::min(2 * m, m + 64) || block_m < std::min<int64_t>(m / 4, 96)) continue;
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

// Copies of one matrix, and their x and y.
class Product {
 public:
  Product(const PackedMatrix& w, harness::Timer& timer, harness::Rotation::Extent extent)
      : w_(w),
        stream_(timer.stream()),
        rotation_(w, w.blob().bytes, timer, extent),
        scratch_(w.device(), scratch_bytes(w, batches.back())),
        x_(w.device(), harness::gaussian(DType::bf16, batches.back(), w.k(), 2)),
        y_(w.device(), DType::bf16, batches.back(), w.n()) {}

  Shape shape() const { return {w_.n(), w_.k()}; }
  int64_t copies() const { return rotation_.size(); }

  // In full; empty if it cannot run.
  std::string complete(const std::string& plan, int64_t m) const {
    try {
      return unstable::plan(rows_of(x_, m), unstable::force(w_, plan), rows_of(y_, m), options());
    } catch (const Error&) {
      return "";
    }
  }

  void start(const std::string& plan, int64_t m) {
    matmul(rows_of(x_, m), unstable::force(rotation_.next(), plan), rows_of(y_, m), options());
  }

 private:
  MatmulOptions options() const {
    return {.stream = stream_, .scratch = {scratch_.data(), scratch_.bytes()}, .blob_unchanged = true};
  }

  static View rows_of(const harness::DeviceArray& array, int64_t m) {
    View view = array.view();
    view.rows = m;
    return view;
  }

  PackedMatrix w_;
  void* stream_;
  harness::Rotation rotation_;
  Buffer scratch_;
  harness::DeviceArray x_;
  harness::DeviceArray y_;
};

// In microseconds, of a whole layer.
struct Verdict {
  double chosen;
  double best;
};

class LayerSweep {
 public:
  LayerSweep(const Shapes& shapes, const harness::NamedFormat& format, const Device& device, const std::string& kernel,
             harness::Timer& timer)
      : timer_(timer) {
    constexpr harness::Rotation::Extent past_l2{.bytes = 300'000'000, .max_copies = 12};
    constexpr int64_t block_rows = 256;
    std::vector<PackedMatrix> matrices;
    size_t bytes = 0;
    for (const auto [n, k] : shapes) {
      const QuantizedMatrix block = harness::random_matrix(format.of_shape(block_rows, k), 1);
      const QuantizedMatrix whole = join(std::vector(n / block_rows + 1, block)).slice_n(0, n);
      bytes += matrices.emplace_back(unstable::force(pack(whole, device), kernel)).blob().bytes;
    }
    for (const PackedMatrix& w : matrices) products_.emplace_back(w, timer, past_l2.share(w.blob().bytes, bytes));
  }

  // Each product's best plan stays while the next one's are tried.
  Verdict sweep(const std::string& kernel, int64_t m, int sms) {
    plans_.clear();
    for (const Product& product : products_) plans_.push_back(product.complete(kernel, m));
    const double chosen = microseconds(m, careful_rotations);
    for (size_t i = 0; i < products_.size(); ++i) sweep_product(i, kernel, m, sms);
    return {chosen, std::min(chosen, microseconds(m, careful_rotations))};
  }

 private:
  static constexpr int careful_rotations = 5;

  void sweep_product(size_t index, const std::string& kernel, int64_t m, int sms) {
    const auto [n, k] = products_[index].shape();
    const std::string chosen = plans_[index];
    const auto time_with = [&](const std::string& plan, int rotations) {
      plans_[index] = plan;
      return microseconds(m, rotations);
    };
    std::set<std::string> plans{chosen};
    for (const std::string& plan : candidates(kernel, n, m, sms)) plans.insert(products_[index].complete(plan, m));
    plans.erase("");

    const double others = time_with("", careful_rotations);
    std::map<double, std::string> by_time;
    for (const std::string& plan : plans) {
      const double time = time_with(plan, 1) - others;
      if (time > 0) fmt::print("{},{},{},{:.2f},{:d},{}\n", n, k, m, time, plan == chosen, plan);
      by_time[time] = plan;
    }
    // The fastest of many rough timings owes something to luck.
    const std::string& fastest = by_time.begin()->second;
    plans_[index] = time_with(fastest, careful_rotations) < time_with(chosen, careful_rotations) ? fastest : chosen;
  }

  // Products without a plan are left out.
  double microseconds(int64_t m, int rotations) {
    harness::TimedWork work{.calls = {}, .copies = products_.front().copies(), .rotations = rotations};
    for (size_t i = 0; i < products_.size(); ++i) {
      if (!plans_[i].empty()) work.calls.emplace_back([this, i, m] { products_[i].start(plans_[i], m); });
    }
    return 1e6 * timer_.seconds_per_run({work}).front();
  }

  harness::Timer& timer_;
  std::vector<Product> products_;
  std::vector<std::string> plans_;
};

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
      "float4={:d} float8={:d}",
      a.group_size, static_cast<int>(a.scale_type), a.zeros != nullptr,
      a.offsets != nullptr || a.float_zeros != nullptr, a.table != nullptr, static_cast<int>(a.subscale_type),
      named.format.scale_span, a.code_bits, named.format.levels == harness::Levels::float4, a.float_codes);
}

void sweep(const std::string& wanted_kernel, std::string_view model, std::string_view format) {
  const Device device("cuda");
  const std::string kernel = wanted_kernel.empty() ? unstable::kernels(device).front() : wanted_kernel;
  const std::set<Shapes> layers = layers_of(model);
  double losses = 0;
  int inversions = 0;
  const std::unique_ptr<harness::Timer> timer = harness::make_timer(device);
  const harness::NamedFormat named = format_called(format);
  const std::string facts = unstable::facts(device);
  const int sms = std::stoi(facts.substr(facts.find("sms=") + 4));
  fmt::print("# {}\n# {}\n", facts, facts_of(named));
  fmt::print("n,k,m,microseconds,chosen,plan\n");
  for (const Shapes& shapes : layers) {
    LayerSweep layer(shapes, named, device, kernel, *timer);
    double slowest = 0;
    for (const int64_t m : batches) {
      const Verdict verdict = layer.sweep(kernel, m, sms);
      std::fflush(stdout);
      fmt::print(stderr, "The layer with {}x{} at M = {} takes {:.1f} us, and at best {:.1f}.\n", shapes[2].n,
                 shapes[2].k, m, verdict.chosen, verdict.best);
      losses += verdict.chosen / verdict.best - 1;
      if (slowest > 1.05 * verdict.chosen) ++inversions;
      slowest = std::max(slowest, verdict.chosen);
    }
  }
  const size_t cells = layers.size() * batches.size();
  fmt::print(stderr,
             "Over {} cells the chosen plans take {:.1f}% longer than the best. In {} a smaller M is over 5% slower.\n",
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
