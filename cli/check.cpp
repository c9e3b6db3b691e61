#include <nybble/nybble.hpp>

#include <algorithm>
#include <array>
#include <functional>
#include <tuple>

#include "commands.hpp"
#include "error.hpp"
#include "harness/checks.hpp"
#include "harness/named_formats.hpp"
#include "layers.hpp"
#include "progress.hpp"
#include "text.hpp"

namespace nybble::cli {
namespace {

using harness::CallKind;
using harness::MatrixFormat;
using harness::Outcome;
using harness::Verdict;

// Every family, and every option of integer zero points, mostly on shapes that fill no tile.
constexpr std::array generated_formats{
    MatrixFormat{.n = 256, .k = 1024, .group_size = 128},
    MatrixFormat{.n = 513, .k = 336, .group_size = 32, .zero_points = true},
    MatrixFormat{.n = 96, .k = 2880, .group_size = 64, .scale_type = DType::bf16, .signed_codes = true},
    MatrixFormat{.n = 200, .k = 1001, .group_size = whole_row, .scale_type = DType::f32},
    MatrixFormat{.n = 130, .k = 400, .group_size = 48, .zero_points = true, .signed_codes = true},
    MatrixFormat{.n = 192, .k = 768, .group_size = 128, .zero_points = true, .act_order = true},
    harness::q4_k.of_shape(70, 1280),
    harness::nvfp4.of_shape(100, 528),
};

constexpr std::array call_kinds{
    CallKind{1, DType::bf16, DType::bf16}, CallKind{8, DType::f16, DType::f16},
    CallKind{5, DType::f32, DType::f32},   CallKind{16, DType::bf16, DType::f32},
    CallKind{33, DType::f16, DType::f16},  CallKind{17, DType::bf16, DType::bf16, /*batch_invariant=*/true},
};

// Keeps the float64 reference quick.
constexpr int64_t max_weights = int64_t{1} << 22;

struct Subject {
  std::string name;
  std::function<QuantizedMatrix()> load;
};

std::vector<Subject> generated_subjects() {
  std::vector<Subject> subjects;
  subjects.reserve(generated_formats.size());
  for (const MatrixFormat& format : generated_formats) {
    subjects.push_back({harness::describe(format), [format] { return harness::random_matrix(format, 1); }});
  }
  return subjects;
}

std::vector<Subject> checkpoint_subjects(const Checkpoint& checkpoint) {
  std::vector<Subject> subjects;
  for (const DistinctLayer& layer : distinct_layers(checkpoint)) {
    const Entry& entry = layer.entry;
    const int64_t rows = std::clamp<int64_t>(max_weights / entry.k(), 1, entry.n());
    const std::string part = rows < entry.n() ? fmt::format(", first {} rows", rows) : "";
    subjects.push_back({fmt::format("{} ({}, {}{})", entry.name, entry.format, format_shape(entry.shape), part),
                        [checkpoint, name = entry.name, rows] { return checkpoint.expert(name, 0).slice_n(0, rows); }});
  }
  return subjects;
}

std::string describe_call(const Subject& subject, const CallKind& kind) {
  return fmt::format("{}; M = {}, {} to {}{}", subject.name, kind.m, harness::name_of(kind.x_type),
                     harness::name_of(kind.y_type), kind.batch_invariant ? ", batch-invariant" : "");
}

// The verdicts, gathered by promise.
class Tally {
 public:
  void add(const Verdict& verdict, const std::string& where) {
    auto promise = std::ranges::find(promises_, verdict.name, [](const Promise& p) { return p.worst.name; });
    if (promise == promises_.end()) promise = promises_.insert(promise, {.worst = verdict});
    if (severity(verdict) > severity(promise->worst)) promise->worst = verdict;
    ++promise->counts[static_cast<size_t>(verdict.outcome)];
    ++all_[static_cast<size_t>(verdict.outcome)];
    if (verdict.outcome == Outcome::passed) return;
    const char* outcome = verdict.outcome == Outcome::failed ? "FAILED" : "Skipped";
    notes_.push_back(fmt::format("{} {}: {}: {}", outcome, verdict.name, where, verdict.detail));
  }

  size_t count(Outcome outcome) const { return all_[static_cast<size_t>(outcome)]; }

  void print() const {
    constexpr auto right = Table::Align::right;
    Table table({{"promise"}, {"passed", right}, {"failed", right}, {"skipped", right}, {"worst case"}});
    for (const Promise& promise : promises_) {
      const auto cell = [&](Outcome outcome) { return std::to_string(promise.counts[static_cast<size_t>(outcome)]); };
      table.add({promise.worst.name, cell(Outcome::passed), cell(Outcome::failed), cell(Outcome::skipped),
                 promise.worst.detail});
    }
    table.print();
    fmt::print("\n");
    for (const std::string& note : notes_) fmt::print("{}\n", printable(note));
    fmt::print("{} passed, {} failed, {} skipped.\n", format_count(count(Outcome::passed), "check"),
               count(Outcome::failed), count(Outcome::skipped));
  }

 private:
  using Counts = std::array<size_t, 3>;  // by outcome
  struct Promise {
    Verdict worst;
    Counts counts = {};
  };

  static std::tuple<bool, bool, double> severity(const Verdict& verdict) {
    return {verdict.outcome == Outcome::failed, verdict.outcome == Outcome::passed, verdict.figure};
  }

  std::vector<Promise> promises_;
  std::vector<std::string> notes_;  // of all that did not pass
  Counts all_ = {};
};

void check_subject(const Subject& subject, const Device& device, Tally& tally) {
  constexpr int repeats = 3;
  const QuantizedMatrix matrix = subject.load();
  const PackedMatrix packed = pack(matrix, device);
  tally.add(harness::check_lossless(matrix, packed), subject.name);
  for (const CallKind& kind : call_kinds) {
    Verdict accuracy = harness::check_accuracy(matrix, packed, kind);
    accuracy.name += fmt::format(" in {}", harness::name_of(kind.x_type));  // errors compare only within a type
    tally.add(accuracy, describe_call(subject, kind));
  }
  for (const CallKind& kind : call_kinds) {
    const std::string where = describe_call(subject, kind);
    tally.add(harness::check_repeatable(packed, kind, repeats), where);
    if (kind.m > 1 && (kind.m <= 8 || kind.batch_invariant)) {
      tally.add(harness::check_rows_independent(packed, kind), where);
    }
    tally.add(harness::check_stays_in_views(packed, kind), where);
    tally.add(harness::check_nan_confined(packed, kind), where);
  }
}

Tally check_all(const std::vector<Subject>& subjects, const Device& device) {
  Tally tally;
  Progress progress(subjects.size());
  for (const Subject& subject : subjects) {
    progress.begin_step(subject.name);
    check_subject(subject, device, tally);
  }
  return tally;
}

}  // namespace

void run_check(const CheckArguments& arguments, const Device& device) {
  const std::vector<Subject> subjects =
      arguments.checkpoint ? checkpoint_subjects(Checkpoint(*arguments.checkpoint)) : generated_subjects();
  fmt::print("Checking {} against float64, on {}:\n", describe(device),
             arguments.checkpoint ? "one layer of each shape and format" : "generated matrices");
  for (const Subject& subject : subjects) fmt::print("  {}\n", printable(subject.name));
  fmt::print("\n");

  const Tally tally = check_all(subjects, device);
  tally.print();
  if (tally.count(Outcome::failed) != 0) fail("{} failed", format_count(tally.count(Outcome::failed), "check"));
}

}  // namespace nybble::cli
