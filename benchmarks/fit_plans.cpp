// Fits one architecture's column of src/cuda/plan/rates.cpp to the output of sweep_plans. It needs no GPU.
//
//   fit_plans TIMINGS.csv... > rows.txt
//
// The new rows go to standard output. How well they do goes to standard error, judged on the shapes that a trial fit
// was not shown. The files may be for several formats, but must come from one GPU and kernel.
#include <fmt/ranges.h>

#include <cinttypes>
#include <fstream>
#include <map>
#include <optional>

#include "benchmarks/rate_fit.hpp"
#include "core/error.hpp"
#include "cuda/plan/text.hpp"

namespace nybble::impl::cuda {
namespace {

Layout layout_of(const ForcedPlan& facts, int64_t n, int64_t k) {
  const auto fact = [&](const char* name) {
    require(facts.settings.contains(name), "the format lacks {}", name);
    return facts.settings.at(name);
  };
  Format format{n, k, fact("group_size"), count_groups(k, fact("group_size")), static_cast<DType>(fact("scale_type"))};
  format.has_zeros = fact("zeros") != 0;
  format.family = fact("table") != 0 ? Family::table : fact("offsets") != 0 ? Family::offset : Family::zero_point;
  if (fact("float4") != 0) format.table = e2m1_table;
  if (fact("float8") != 0) format.family = Family::floats;
  format.code_bits = fact("bits");
  format.subscale = static_cast<Subscale>(fact("subscale_type"));
  format.scale_span = fact("scale_span") > 0 ? fact("scale_span") : format.groups;
  validate(format);
  return Layout(format);
}

struct Timings {
  void read(const char* path);
  void add(const std::string& line, const Gpu& own, const ForcedPlan& format);

  std::optional<Gpu> gpu;
  std::vector<Cell> cells;
};

void Timings::add(const std::string& line, const Gpu& own, const ForcedPlan& format) {
  int64_t n = 0;
  int64_t k = 0;
  int64_t m = 0;
  float microseconds = 0;
  const int fields = std::sscanf(line.c_str(), "%" SCNd64 ",%" SCNd64 ",%" SCNd64 ",%f", &n, &k, &m, &microseconds);
  require(fields == 4 && std::min({n, k, m}) > 0 && microseconds > 0 && std::isfinite(microseconds), "it is no timing");
  const Plan forced = read_forced(parse_forced_plan(line.substr(line.rfind(',') + 1), arch_names));
  Gpu as_forced = own;
  as_forced.arch = forced.arch;
  require(forced.arch >= own.arch && forced.arch != Arch::fallback && gpu.value_or(as_forced) == as_forced,
          "it is from another GPU or kernel");
  gpu = as_forced;
  Problem problem{layout_of(format, n, k), m, DType::bf16, XAccess::copied, false, 0};
  problem.holds_slices = !has_clusters(forced.arch);
  if (cells.empty() || cells.back().problem != problem) cells.push_back({problem, {}});
  cells.back().timings.push_back({make_plan(problem, as_forced, forced), own.clocks(1000 * microseconds)});
}

void Timings::read(const char* path) {
  std::ifstream file(path);
  require(file.is_open(), "cannot open {}; the usage is: fit_plans TIMINGS.csv...", path);
  std::array<std::string, 3> head;
  for (std::string& line : head) std::getline(file, line);
  require(head[0].starts_with("# ") && head[1].starts_with("# ") && head[2].starts_with("n,k,m,"),
          "{} is not an output of sweep_plans", path);
  const Gpu own = read_gpu(head[0].substr(2));
  const ForcedPlan format = parse_forced_plan(head[1].substr(2), std::array{"format"});

  std::string line;
  for (size_t number = head.size() + 1; std::getline(file, line); ++number) {
    try {
      require(!file.eof(), "it is cut short");
      if (!line.empty() && line != "\r") add(line, own, format);
    } catch (const Error& error) {
      fail(error.status(), "{}:{}: {}", path, number, error.what());
    }
  }
}

void report(const char* what, const Verdict& verdict) {
  fmt::print(stderr, "{:32} estimates are off by {:4.1f}%, and the chosen plan is {:4.1f}% slower than the best\n",
             what, 100 * verdict.error, 100 * verdict.regret);
}

void fit(std::span<char*> paths) {
  Timings timings;
  for (const char* path : paths) timings.read(path);
  require(timings.gpu.has_value(), "there are no timings; name the output of sweep_plans");
  const Gpu& gpu = *timings.gpu;
  const Rates& present = rates_of(gpu.arch);

  std::map<std::pair<int, int>, size_t> shapes;
  std::array<std::vector<Cell>, 2> halves;
  for (const Cell& cell : timings.cells) {
    const Layout& layout = cell.problem.layout;
    halves.at(shapes.try_emplace({layout.rows, layout.columns}, shapes.size()).first->second % 2).push_back(cell);
  }
  require(shapes.size() > 1, "a fit needs the timings of several shapes");
  report("Unseen shapes, present rates:", judge(halves[1], gpu, present));
  report("Unseen shapes, trial fit:", judge(halves[1], gpu, fit_rates(halves[0], gpu, present)));
  Rates fitted = fit_rates(timings.cells, gpu, present);
  report("All shapes, present rates:", judge(timings.cells, gpu, present));
  report("All shapes, new rates:", judge(timings.cells, gpu, fitted));

  for (Rate rate : rate_table()) {
    rate.by_arch.at(static_cast<size_t>(gpu.arch)) = rate.in(fitted);
    fmt::print("    RATE({:42}{:9.5g}),\n", fmt::format("{},", rate.name), fmt::join(rate.by_arch, ","));
  }
}

}  // namespace
}  // namespace nybble::impl::cuda

int main(int argc, char** argv) {
  try {
    nybble::impl::cuda::fit({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fit_plans: %s\n", error.what());
    return 1;
  }
}
