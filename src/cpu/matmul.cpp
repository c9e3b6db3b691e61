#include "cpu/matmul.hpp"

#include <unistd.h>

#include <cmath>
#include <numeric>
#include <utility>

namespace nybble::impl::cpu {
namespace {

// More rows of x than this many bytes of blocks are taken in micro-batches.
constexpr int64_t max_blocks_bytes = 8 << 20;

// A task must be worth handing to a thread. Several to a thread even out those that are slow or late, but each begins
// with nothing prefetched, so these must be larger.
constexpr int64_t min_task_products = 1 << 16;
constexpr int64_t min_extra_task_products = 1 << 19;
constexpr int64_t tasks_per_worker = 8;

Levels levels_of(const Format& format) {
  if (format.family == Family::floats) return {.codes = Codes::float8, .unit = e4m3_per_f16, .fit_bytes = false};
  if (format.is_wide())
    return {.codes = Codes::bytes, .unit = static_cast<float>(format.middle()) / 8, .step = 0x1p-4F};
  Levels levels;
  if (format.family != Family::table) {
    for (int code = 0; code < 16; ++code) levels.floats[code] = levels.bytes[code] = static_cast<int8_t>(code - 8);
    return levels;
  }
  levels = {.codes = Codes::table, .step = 0x1p-3F};
  float largest = 8 * std::numeric_limits<float>::min();
  for (const float entry : format.table) largest = std::max(largest, std::abs(entry));
  levels.unit = std::ldexp(1.0F, std::ilogb(largest) - 3);
  for (size_t code = 0; code < format.table.size(); ++code) {
    levels.floats[code] = format.table[code] / levels.unit;
    const float whole = levels.floats[code] / levels.step;
    levels.fit_bytes = levels.fit_bytes && whole == std::trunc(whole) && std::abs(whole) <= 127;
    levels.bytes[code] = static_cast<int8_t>(levels.fit_bytes ? whole : 0);
  }
  return levels;
}

// The calling thread's memory for blocks. It is taken away while in use, because a caller's parallel-for may have this
// thread run another product as it waits.
class BorrowedMemory {
 public:
  explicit BorrowedMemory(size_t bytes) {
    if (!thread_is_ending) bytes_ = std::move(kept.bytes);
    if (bytes_.size() < bytes + alignment) bytes_ = HostBytes(bytes + alignment);
  }
  BorrowedMemory(const BorrowedMemory&) = delete;
  BorrowedMemory& operator=(const BorrowedMemory&) = delete;
  ~BorrowedMemory() {
    if (!thread_is_ending) kept.bytes = std::move(bytes_);
  }

  std::byte* data() {
    return reinterpret_cast<std::byte*>(round_up(reinterpret_cast<uintptr_t>(bytes_.data()), alignment));
  }

 private:
  static constexpr uintptr_t alignment = 64;

  // A caller's own destructors, or its atexit handlers, may multiply after this one has run.
  struct Kept {
    ~Kept() { thread_is_ending = true; }
    HostBytes bytes;
  };
  static inline thread_local bool thread_is_ending = false;
  static inline thread_local Kept kept;

  HostBytes bytes_;
};

void prepare(const Kernel& kernel, const Job& job, const Threads& threads) {
  constexpr int64_t piece_blocks = 128;
  constexpr int64_t work_per_block = 256;
  const int64_t pieces = ceil_div(job.layout.blocks, piece_blocks);
  threads.for_each(job.x.rows * pieces, std::min(piece_blocks, job.layout.blocks) * work_per_block, [&](int64_t index) {
    const int64_t first = index % pieces * piece_blocks;
    kernel.prepare(job, index / pieces, {first, std::min(first + piece_blocks, job.layout.blocks)});
  });
}

// What a batch's blocks may take of L2. Each batch reads and expands the weights again, so it is never very small.
int64_t batch_bytes() {
  static const int64_t bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, 512 << 10);
  return bytes;
}

// A task is an N block, which is some tiles, by a batch of tokens.
void multiply(const Kernel& kernel, const Job& job, const Threads& threads) {
  const int64_t tokens = job.x.rows;
  const int64_t tiles = job.layout.tiles;
  const int64_t batch =
      std::clamp<int64_t>(batch_bytes() / job.token_bytes() / team_tokens * team_tokens, team_tokens, max_batch_tokens);
  const int64_t batches = ceil_div(tokens, batch);
  const auto n_blocks_for = [&](int64_t tasks, int64_t least_products) {
    const int64_t least_tiles = ceil_div(least_products, std::min(tokens, batch) * tile_rows * job.format.k);
    return std::clamp<int64_t>(tiles / least_tiles, 1, ceil_div(tasks, batches));
  };
  const int64_t workers = threads.workers();
  const int64_t wanted = workers == 1 ? 1
                                      : std::max(n_blocks_for(workers, min_task_products),
                                                 n_blocks_for(workers * tasks_per_worker, min_extra_task_products));
  // As many tasks for each worker, or most would idle through the last round.
  const int64_t step = workers / std::gcd(workers, batches);
  const int64_t n_blocks = wanted < step ? wanted : wanted / step * step;
  threads.for_each(batches * n_blocks, [&](int64_t task) {
    const int64_t first = task / n_blocks * batch;
    const int64_t n_block = task % n_blocks;
    kernel.multiply(job, {first, std::min(first + batch, tokens)},
                    {n_block * tiles / n_blocks, (n_block + 1) * tiles / n_blocks});
  });
}

}  // namespace

Activations activations_for(const Kernel& kernel, const Format& stored, Activations wanted) {
  if (wanted == Activations::fp8) wanted = Activations::int16;
  return kernel.has_integers && levels_of(stored).fit_bytes ? wanted : Activations::f32;
}

void matmul(const Kernel& kernel, const View& x, const PackedMatrix& w, int64_t expert, const Epilogue& epilogue,
            const MatmulOptions& options) {
  const Format& format = w.descriptor.stored;
  Job job{.blob = w.data(expert),
          .column_map = w.column_map(expert),
          .format = format,
          .layout = Layout(format),
          .activations = activations_for(kernel, format, options.activations),
          .levels = levels_of(format)};
  const int64_t fitting = max_blocks_bytes / job.token_bytes();
  const int64_t micro_batch =
      std::min(x.rows, fitting >= max_batch_tokens ? fitting / max_batch_tokens * max_batch_tokens
                                                   : std::max<int64_t>(fitting, 1));
  BorrowedMemory memory(micro_batch * job.token_bytes());
  job.blocks = memory.data();
  for (int64_t first = 0; first < x.rows; first += micro_batch) {
    job.x = x.slice_rows(first, std::min(micro_batch, x.rows - first));
    job.epilogue = epilogue.slice_rows(first, job.x.rows);
    prepare(kernel, job, options.threads);
    multiply(kernel, job, options.threads);
  }
}

}  // namespace nybble::impl::cpu
