#include "bench/report.hpp"

#include <algorithm>
#include <cmath>

#include "harness/timer/rotation.hpp"
#include "json.hpp"
#include "text.hpp"

namespace nybble::cli {
namespace {

double gigabytes_per_second(const Speed& speed) { return static_cast<double>(speed.bytes) / speed.seconds / 1e9; }
double teraflops(const Speed& speed) { return speed.operations / speed.seconds / 1e12; }
double share_of_limit(const Speed& speed) { return speed.read_seconds / speed.seconds; }
bool may_be_cached(const Measurement& result) { return result.rotated_bytes < harness::Rotation::target_bytes; }

void add_speed(Json& object, int64_t batch, Launch launch, const Speed& speed) {
  object["batch"] = batch;
  object["launch"] = name_of(launch);
  object["microseconds"] = speed.seconds * 1e6;
  object["read_microseconds"] = speed.read_seconds * 1e6;
  object["share_of_limit"] = share_of_limit(speed);
  object["bytes"] = speed.bytes;
  object["gigabytes_per_second"] = gigabytes_per_second(speed);
  object["teraflops"] = teraflops(speed);
  if (speed.cublas_seconds > 0) object["cublas_microseconds"] = speed.cublas_seconds * 1e6;
}

Json to_json(const Measurement& result) {
  const Workload& workload = *result.workload;
  Json object{{"n", workload.shape.n}, {"k", workload.shape.k}};
  if (workload.model != nullptr) object["model"] = workload.model->name;
  if (result.routing) object["routing"] = name_of(*result.routing);
  if (!workload.format.empty()) object["format"] = workload.format;
  if (!workload.layer.empty()) {
    object["layer"] = workload.layer;
    object["count"] = workload.count;
  }
  add_speed(object, result.batch, result.launch, result.speed);
  object["error"] = result.accuracy.error;
  object["error_bound"] = result.accuracy.bound;
  object["correct"] = result.accuracy.kept();
  if (result.speed.cublas_seconds > 0) object["cublas_error"] = result.cublas_error;
  object["plan"] = result.plan;
  object["rotated_bytes"] = result.rotated_bytes;
  object["may_be_cached"] = may_be_cached(result);
  object["first_call_microseconds"] = result.first_call_seconds * 1e6;
  object["second_call_microseconds"] = result.second_call_seconds * 1e6;
  return object;
}

Json to_json(const BenchArguments& arguments, const Device& device, const std::vector<Measurement>& results) {
  Json document{{"version", version()},
                {"device", device.info().name},
                {"hardware", device.info().description},
                {"dtype", harness::name_of(arguments.settings.dtype)},
                {"batch_invariant", arguments.settings.batch_invariant}};
  if (arguments.checkpoint) {
    document["checkpoint"] = *arguments.checkpoint;
  } else {
    const harness::NamedFormat* named = arguments.format.named;
    if (named != nullptr) document["format"] = named->name;
    document["group_size"] = named != nullptr ? named->format.group_size : arguments.format.group_size;
    document["zero_points"] = arguments.format.zero_points;
    document["act_order"] = arguments.format.act_order;
  }
  document["results"] = Json::array();
  document["sums"] = Json::array();
  for (const Measurement& result : results) {
    if (result.is_layer) {
      Json& object = document["sums"].emplace_back(Json{{"model", result.workload->model->name}});
      add_speed(object, result.batch, result.launch, result.speed);
    } else {
      document["results"].push_back(to_json(result));
    }
  }
  return document;
}

// At least three significant digits, and never an exponent.
std::string figure(double value) {
  const double decimals = value > 0 ? std::clamp(2 - std::floor(std::log10(value)), 0.0, 6.0) : 0;
  return fmt::format("{:.{}f}", value, static_cast<int>(decimals));
}

// Between a label and any further columns stand those of a speed.
class SpeedTable {
 public:
  SpeedTable(const char* label, bool show_launch, bool show_cublas, const std::vector<Table::Column>& further = {})
      : show_launch_(show_launch), show_cublas_(show_cublas), table_(columns(label, further)) {}

  void add(std::string label, int64_t batch, Launch launch, const Speed& speed,
           const std::vector<std::string>& further = {}) {
    std::vector<std::string> cells{std::move(label), std::to_string(batch)};
    if (show_launch_) cells.emplace_back(name_of(launch));
    cells.insert(cells.end(),
                 {figure(speed.seconds * 1e6), figure(gigabytes_per_second(speed)), figure(teraflops(speed)),
                  figure(speed.read_seconds * 1e6), fmt::format("{:.1f}%", 100 * share_of_limit(speed))});
    if (show_cublas_) cells.push_back(speed.cublas_seconds > 0 ? figure(speed.cublas_seconds * 1e6) : "-");
    cells.insert(cells.end(), further.begin(), further.end());
    table_.add(std::move(cells));
  }

  void print() const {
    fmt::print("\n");
    table_.print();
  }

 private:
  std::vector<Table::Column> columns(const char* label, const std::vector<Table::Column>& further) const {
    std::vector<Table::Column> all{{label}, {"batch", Table::Align::right}};
    if (show_launch_) all.push_back({"launch"});
    for (const char* heading : {"time/us", "GB/s", "TFLOP/s", "limit/us", "of limit"}) {
      all.push_back({heading, Table::Align::right});
    }
    if (show_cublas_) all.push_back({"cuBLAS/us", Table::Align::right});
    all.insert(all.end(), further.begin(), further.end());
    return all;
  }

  bool show_launch_;
  bool show_cublas_;
  Table table_;
};

std::string describe_weights(const BenchArguments& arguments) {
  if (arguments.checkpoint) return "one layer of each shape and format in " + printable(*arguments.checkpoint);
  const GeneratedFormat& format = arguments.format;
  if (format.named != nullptr) {
    return fmt::format("random codes and scales in the form of {}{}", format.named->name,
                       format.act_order ? ", act-order" : "");
  }
  return fmt::format("Gaussian, quantized to 4 bits with one f16 scale per {}{}{}",
                     format.group_size == whole_row ? "row" : fmt::format("{} weights", format.group_size),
                     format.zero_points ? ", zero points" : "", format.act_order ? ", act-order" : "");
}

std::string label_of(const Measurement& result) {
  const Workload& workload = *result.workload;
  const std::string what = result.routing ? fmt::format("{} {}", workload.model->name, name_of(*result.routing))
                                          : fmt::format("{}x{}", workload.shape.n, workload.shape.k);
  return fmt::format("{}{}{}{}", what, workload.format.empty() ? "" : " ", workload.format,
                     may_be_cached(result) ? " *" : "");
}

void print_tables(const BenchArguments& arguments, const Device& device, bool show_launch,
                  const std::vector<Measurement>& results) {
  fmt::print("Device:   {}\n", describe(device));
  fmt::print("Weights:  {}\n", describe_weights(arguments));
  fmt::print("Job:      multiply a batch of rows of K {} activations by N x K weights\n",
             harness::name_of(arguments.settings.dtype));

  const bool show_cublas =
      std::ranges::any_of(results, [](const Measurement& one) { return one.speed.cublas_seconds > 0; });
  SpeedTable table("NxK", show_launch, show_cublas, {{"error", Table::Align::right}, {"plan"}});
  SpeedTable layers("one layer of", show_launch, show_cublas);
  for (const Measurement& result : results) {
    if (result.is_layer) {
      layers.add(std::string(result.workload->model->name), result.batch, result.launch, result.speed);
      continue;
    }
    const std::string error = fmt::format("{}{:.2e}", result.accuracy.kept() ? "" : "WRONG ", result.accuracy.error);
    table.add(label_of(result), result.batch, result.launch, result.speed, {error, result.plan});
  }
  table.print();
  const bool has_layers = std::ranges::any_of(results, &Measurement::is_layer);
  if (has_layers) layers.print();

  fmt::print("\nThe limit is the time that this device took just to read the weights.\n");
  fmt::print("The error is relative (L2) to float64, and includes rounding the result to {}.\n",
             harness::name_of(arguments.settings.dtype));
  if (std::ranges::any_of(results, [](const Measurement& one) { return one.routing.has_value(); })) {
    fmt::print("A model's experts are timed as a whole block, with that routing, and its limit reads those chosen.\n");
  }
  if (has_layers)
    fmt::print("A shape is repeated by itself. A layer runs its products in their order, as a model does.\n");
  if (show_cublas) fmt::print("cuBLAS multiplies by the same weights, dequantized to that type.\n");
  if (std::ranges::any_of(results, may_be_cached)) {
    fmt::print("* Too small to rotate through {} of copies: these weights may fit in the cache.\n",
               format_bytes(harness::Rotation::target_bytes));
  }
}

}  // namespace

void print_report(const BenchArguments& arguments, const Device& device, bool show_launch,
                  const std::vector<Measurement>& results) {
  if (arguments.json) {
    print_json(to_json(arguments, device, results));
  } else {
    print_tables(arguments, device, show_launch, results);
  }
}

}  // namespace nybble::cli
