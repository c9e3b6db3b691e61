#include "conformance/product.hpp"

#include <fmt/format.h>
#include <nybble/unstable.hpp>

#include <cmath>
#include <numeric>

#include "harness/experts.hpp"

namespace nybble::conformance {
namespace {

// The largest relative error of one rounding.
double unit_roundoff(DType dtype) { return dtype == DType::bf16 ? 0x1p-8 : dtype == DType::f16 ? 0x1p-11 : 0x1p-24; }

// Alpha, beta, c and the bias cost at most four roundings in f32.
constexpr double epilogue_roundoff = 4 * 0x1p-24;

std::vector<double> row_norms(const HostArray& array) {
  std::vector<double> norms(array.rows());
  std::vector<double> row(array.columns());
  for (int64_t i = 0; i < array.rows(); ++i) {
    convert({array.row(i).data(), array.dtype(), 1, array.columns()}, {row.data(), DType::f64, 1, array.columns()});
    norms[i] = std::sqrt(std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0));
  }
  return norms;
}

std::string describe_place(const Placement& place) {
  return fmt::format("(stride {}, offset {}, guard {})",
                     place.row_stride == contiguous ? "dense" : std::to_string(place.row_stride), place.offset,
                     place.guard_bytes);
}

std::string describe_call(const Call& call) {
  std::string text = fmt::format("{}; x {} of mean {} and deviation {}; y {}; alpha {}, beta {}", describe(call.kind),
                                 describe_place(call.x_place), call.x_values.mean, call.x_values.deviation,
                                 describe_place(call.y_place), call.alpha, call.beta);
  if (call.c == Addend::y_itself) text += "; c is y";
  if (call.c == Addend::separate) text += fmt::format("; {} c {}", name_of(call.c_type), describe_place(call.c_place));
  if (call.bias_type) text += fmt::format("; {} bias {}", name_of(*call.bias_type), describe_place(call.bias_place));
  if (call.gate) {
    text +=
        fmt::format("; gate {} on rows {}", static_cast<int>(call.gate->activation), static_cast<int>(call.gate->rows));
  }
  return text + fmt::format("; scratch {}, overlap {}, seed {}", call.scratch, call.overlap_launches, call.seed);
}

testing::AssertionResult run(const QuantizedMatrix& matrix, const PackedMatrix& packed, const Call& call,
                             std::string& plan) {
  const Device device = packed.device();
  const CallKind& kind = call.kind;
  const int64_t n = matrix.n();
  const DeviceArray x(device, gaussian(kind.x_type, kind.m, matrix.k(), call.seed, call.x_values), call.x_place);
  DeviceArray y(device, kind.y_type, kind.m, packed.outputs(), call.y_place);
  const HostArray x_values = x.read();
  Expected expected(x_values, matrix, kind, call.alpha);
  MatmulOptions options{.alpha = call.alpha,
                        .beta = call.beta,
                        .batch_invariant = kind.batch_invariant,
                        .overlap_launches = call.overlap_launches,
                        .activations = kind.activations};

  std::optional<DeviceArray> separate_c;
  if (call.c != Addend::none) {
    DeviceArray& c = call.c == Addend::y_itself ? y : separate_c.emplace(device, call.c_type, kind.m, n, call.c_place);
    options.c = c.view();
    // A c that beta leaves out stays poison.
    if (call.beta != 0) {
      c.write(gaussian(c.view().dtype, kind.m, n, call.seed + 1));
      expected.add(call.beta, c.read());
    }
  }
  std::optional<DeviceArray> bias;
  if (call.bias_type) {
    const HostArray values = gaussian(*call.bias_type, 1, n, call.seed + 2);
    options.bias = bias.emplace(device, values, call.bias_place).view();
    expected.add(1, values);
  }
  if (call.gate) expected.apply(*call.gate);
  const Buffer scratch = poisoned_buffer(device, scratch_bytes(packed, kind.m, options));
  if (call.scratch) options.scratch = {scratch.data(), scratch.bytes()};

  plan = unstable::plan(x.view(), packed, y.view(), options);
  matmul(x.view(), packed, y.view(), options);
  if (const int64_t damaged = y.damaged_bytes_around(); damaged != 0) {
    return testing::AssertionFailure() << damaged << " bytes around y were written";
  }
  if (x.read() != x_values) return testing::AssertionFailure() << "x was written";
  return expected.matches(y.read());
}

}  // namespace

std::string describe(const CallKind& kind) {
  return fmt::format("M = {}, {} to {}{}", kind.m, name_of(kind.x_type), name_of(kind.y_type),
                     kind.batch_invariant ? ", batch_invariant" : "");
}

// A sum of K unrelated products has the typical size |x| |w| / sqrt(K). The accuracy promise allows a root mean square
// error of 1e-4 of that, or a rounding of each weight where those may be rounded. One output may lie six times as far.
Expected::Expected(const HostArray& x, const QuantizedMatrix& w, const CallKind& kind, float alpha)
    : columns_(w.n()), values_(exact_product(x, w).values()), slack_(values_.size()) {
  const HostArray weights(DType::f32, w.n(), w.k());
  w.dequantize(weights.view());
  const bool rounded = may_round_weights(kind) || may_round_table(w, kind.x_type);
  const double relative = 6 * (may_take_fp8(kind) ? fp8_error : rounded ? unit_roundoff(kind.x_type) : f32_error);
  const double per_norm = relative * std::abs(alpha) / std::sqrt(static_cast<double>(w.k()));
  const std::vector<double> w_norms = row_norms(weights);
  size_t at = 0;
  for (const double x_norm : row_norms(x)) {
    for (const double w_norm : w_norms) {
      values_[at] *= alpha;
      slack_[at] = per_norm * x_norm * w_norm + epilogue_roundoff * std::abs(values_[at]);
      ++at;
    }
  }
}

void Expected::add(float factor, const HostArray& values) {
  const std::vector<double> terms = values.values();
  for (size_t at = 0; at < values_.size(); ++at) {
    const double term = factor * terms[at % terms.size()];
    values_[at] += term;
    slack_[at] += epilogue_roundoff * std::abs(term);
  }
}

// Squared ReLU is twice as steep as its input is large, and is rounded once. No other activation is steeper than 1.13,
// and none is computed worse than to 2e-6 of its input and 1.
void Expected::apply(const Gate& gate) {
  const int64_t outputs = columns_ / rows_per_output(gate);
  const bool ungated = gate.rows == GateRows::ungated;
  const bool squares = gate.activation == GateActivation::squared_relu;
  std::vector<double> values;
  std::vector<double> slack;
  for (size_t row = 0; row < values_.size(); row += columns_) {
    for (int64_t output = 0; output < outputs; ++output) {
      const GateColumns columns(gate, output, outputs);
      const size_t g = row + columns.g;
      const size_t u = row + columns.u;
      const double factor =
          std::abs(values_[u]) + slack_[u] + (gate.activation == GateActivation::clamped_swiglu ? 1 : 0);
      const double highest = std::max(0.0, values_[g] + slack_[g]);
      const double size = squares ? highest * highest : std::abs(values_[g]);
      const double error =
          squares ? 2 * highest * slack_[g] + epilogue_roundoff * size : 1.13 * slack_[g] + 2e-6 * (size + 1);
      values.push_back(exact_gate(gate, values_[g], values_[u]));
      slack.push_back(ungated ? error : error * factor + size * slack_[u]);
    }
  }
  columns_ = outputs;
  values_ = std::move(values);
  slack_ = std::move(slack);
}

testing::AssertionResult Expected::matches(const HostArray& y) const {
  const std::vector<double> got = y.values();
  const double roundoff = unit_roundoff(y.dtype());
  const double underflow = y.dtype() == DType::f16 ? 0x1p-25 : 0;
  int64_t wrong = 0;
  std::string examples;
  for (size_t at = 0; at < values_.size(); ++at) {
    const double tolerance = slack_[at] + roundoff * (std::abs(values_[at]) + slack_[at]) + underflow;
    if (std::abs(got.at(at) - values_[at]) <= tolerance || ++wrong > 4) continue;
    examples += fmt::format("\n  y[{}, {}] is {:.8g}, not within {:.2g} of {:.8g}", at / y.columns(), at % y.columns(),
                            got[at], tolerance, values_[at]);
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << wrong << " of " << got.size() << " outputs are wrong" << examples;
}

testing::AssertionResult computes(const QuantizedMatrix& matrix, const PackedMatrix& packed, const Call& call) {
  std::string plan = "not reached";
  testing::AssertionResult result = testing::AssertionFailure();
  try {
    result = run(matrix, packed, call, plan);
  } catch (const Error& error) {
    result << error.what();
  }
  return result << "\n  call: " << describe_call(call) << "\n  plan: " << plan;
}

testing::AssertionResult computes(const Target& target, const MatrixFormat& format, const Call& call) {
  const QuantizedMatrix matrix = random_matrix(format, call.seed);
  return computes(matrix, target.pack(matrix, {.gate = call.gate}), call)
         << "\n  matrix: " << harness::describe(format);
}

testing::AssertionResult passes(const Verdict& verdict) {
  return testing::AssertionResult(verdict.outcome == Outcome::passed) << verdict.name << ": " << verdict.detail;
}

testing::AssertionResult same_bits(const HostArray& a, const HostArray& b) {
  const int64_t differences = count_differences(a, b);
  return testing::AssertionResult(differences == 0) << differences << " of " << a.rows() * a.columns() << " differ";
}

}  // namespace nybble::conformance
