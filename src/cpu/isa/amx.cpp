// Sapphire Rapids and later Xeons. One AMX instruction multiplies one block of each of 16 tokens, a team, by 16 rows of
// weights.
//
// Its sums are the whole numbers that AVX-512 finds, and they are scaled in the same steps. So the two give the same
// bits, and the tokens that fill no team are left to that kernel.
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/isa/target.hpp"

namespace nybble::impl::cpu {

constexpr int get_supported_states = 0x1021;
constexpr int request_state = 0x1023;
constexpr int tile_data_state = 18;

bool system_has_amx() {
  uint64_t states = 0;
  return syscall(SYS_arch_prctl, get_supported_states, &states) == 0 && (states >> tile_data_state & 1) != 0;
}

}  // namespace nybble::impl::cpu

NYBBLE_BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512vnni,fma,f16c")
#include "cpu/isa/avx512.hpp"
#include "cpu/isa/matrix_registers.hpp"
#include "cpu/kernel/activations.hpp"
#include "cpu/kernel/tile_loop.hpp"

namespace nybble::impl::cpu {
namespace {

using Floats = Avx512::Floats;
using Ints = Avx512::Ints;
constexpr int lanes = Avx512::lanes;

// The same block of each token of a team. x is [team][block] of these, in the place of those tokens' own blocks.
template <int Parts>
struct alignas(64) TeamBlock {
  int8_t parts[Parts][team_tokens][max_block_columns];
  float scales[team_tokens];
  float sums[team_tokens];
};

template <int Parts>
TeamBlock<Parts>* blocks_of_team(const Job& job, int64_t token) {
  static_assert(sizeof(TeamBlock<Parts>) <= team_tokens * sizeof(IntegerBlock<Parts>));
  return reinterpret_cast<TeamBlock<Parts>*>(job.blocks) + token / team_tokens * job.layout.blocks;
}

template <int Parts>
void prepare_for_team(const Job& job, int64_t token, Range blocks) {
  const int64_t member = token % team_tokens;
  TeamBlock<Parts>* const team_blocks = blocks_of_team<Parts>(job, token);
  const auto store = [=](int64_t index, const IntegerBlock<Parts>& block) {
    TeamBlock<Parts>& team = team_blocks[index];
    for (int part = 0; part < Parts; ++part) {
      for (int column = 0; column < max_block_columns; column += word_columns) {
        std::memcpy(team.parts[part][member] + column, block.words[column / word_columns][part], word_columns);
      }
    }
    team.scales[member] = block.scale;
    team.sums[member] = block.sum;
  };
  Preparer<Avx512, max_block_columns>::round<Parts>(job, token, blocks, store);
}

template <int Parts, bool HasCentres>
class MatrixPasses {
 public:
  static constexpr bool takes_bytes = true;

  MatrixPasses(const Job& job, Range tokens)
      : job_(job),
        tokens_(tokens),
        registers_(shapes()),
        table_(Ints(_mm512_maskz_broadcast_i32x4(0xffff, load_vector<__m128i>(job.levels.bytes.data())))) {}

  int count() const { return static_cast<int>(tokens_.size() / team_tokens * vectors); }

  void add(KSlice& slice, Totals& totals) {
    for (int v = 0; v < vectors; ++v) {
      dequantize(slice, v);
      for (int token = 0; token < tokens_.size(); token += team_tokens) pass(slice, token, v * lanes, totals);
    }
  }

 private:
  using Block = TeamBlock<Parts>;
  static constexpr int vectors = tile_rows / lanes;

  // Matrix registers are not renamed, so blocks take turns with two sets of them.
  static constexpr int x_register = 0;
  static constexpr int levels_register = 2;
  static constexpr int wholes_register = 4;

  static MatrixShapes shapes() {
    MatrixShapes shapes;
    for (int i = 0; i < 2; ++i) shapes.set(x_register + i, team_tokens, max_block_columns);
    for (int i = 0; i < 2; ++i) shapes.set(levels_register + i, max_block_columns / 4, sizeof(Ints));
    for (int i = 0; i < 4; ++i) shapes.set(wholes_register + i, team_tokens, sizeof(Ints));
    return shapes;
  }

  // AMX wants four columns of each row side by side, which is what half a word's nibbles are.
  [[gnu::always_inline]] void dequantize(const KSlice& slice, int vector) {
    const std::byte* codes = slice.codes + vector * sizeof(Ints);
    for (int block = 0; block < slice.blocks; ++block) {
      if (job_.levels.codes == Codes::bytes) {
        for (Ints& levels : levels_[block]) {
          levels = Ints(load_vector<Avx512::Words>(codes) ^ 0x80808080);
          codes += tile_word_bytes;
        }
        continue;
      }
      for (int word = 0; word < max_block_columns / word_columns; ++word, codes += tile_word_bytes) {
        const auto nibbles = load_vector<Ints>(codes);
        levels_[block][2 * word] = Avx512::look_up(nibbles & 0x0f0f0f0f, table_);
        levels_[block][2 * word + 1] = Avx512::look_up(nibbles >> 4 & 0x0f0f0f0f, table_);
      }
    }
  }

  [[gnu::noinline]] void pass(KSlice& slice, int token, int row, Totals& totals) {
    const Block* x = blocks_of_team<Parts>(job_, tokens_.first + token) + slice.first_block;
    Prefetcher prefetcher = slice.prefetcher;
    Floats sums[team_tokens] = {};
    load<0>(x[0], 0);
    for (int block = 0; block < slice.blocks + 2; block += 2) {
      if (!prefetcher.is_done()) prefetcher.ask_for(2 * slice.pass_pairs);
      step<0>(x, slice, block, row, sums);
      step<1>(x, slice, block + 1, row, sums);
    }
    slice.prefetcher = prefetcher;

    NYBBLE_UNROLLED for (int t = 0; t < team_tokens; ++t) {
      float* total = totals[token + t] + row;
      store_vector(total, load_vector<Floats>(total) + sums[t]);
    }
  }

  // Four blocks are under way at once, so that none waits for its own last step.
  template <int Set>
  [[gnu::always_inline]] void step(const Block* x, const KSlice& slice, int block, int row,
                                   Floats (&sums)[team_tokens]) {
    const auto exists = [&](int index) { return index >= 0 && index < slice.blocks; };
    if (exists(block)) multiply<Set>();
    if (exists(block + 1)) load<1 - Set>(x[block + 1], block + 1);
    if (exists(block - 1)) store<1 - Set>();
    if (exists(block - 2)) scale<Set>(x[block - 2], slice.scales[block - 2], row, sums);
  }

  template <int Set>
  [[gnu::always_inline]] void load(const Block& x, int block) {
    registers_.load<levels_register + Set>(levels_[block], sizeof(Ints));
    registers_.load<x_register + Set>(x.parts[0], max_block_columns);
    if constexpr (Parts == 2) registers_.load<x_register + 1 - Set>(x.parts[1], max_block_columns);
  }

  template <int Set, int Part = 0>
  [[gnu::always_inline]] void multiply() {
    constexpr int wholes = wholes_register + 2 * Set + Part;
    registers_.clear<wholes>();
    registers_.add_product<wholes, x_register + (Set + Part) % 2, levels_register + Set>();
    if constexpr (Part + 1 < Parts) multiply<Set, Part + 1>();
  }

  template <int Set>
  [[gnu::always_inline]] void store() {
    registers_.store<wholes_register + 2 * Set>(wholes_[Set][0], sizeof(Ints));
    if constexpr (Parts == 2) registers_.store<wholes_register + 2 * Set + 1>(wholes_[Set][1], sizeof(Ints));
  }

  template <int Set>
  [[gnu::always_inline]] void scale(const Block& x, const BlockScales& w, int row, Floats (&sums)[team_tokens]) const {
    const auto scales = load_vector<Floats>(w.scales + row);
    NYBBLE_UNROLLED for (int t = 0; t < team_tokens; ++t) {
      Floats whole = __builtin_convertvector(wholes_[Set][0][t], Floats);
      if constexpr (Parts == 2) {
        whole = Avx512::multiply_add(whole, broadcast<Floats>(float{IntegerBlock<Parts>::radix}),
                                     __builtin_convertvector(wholes_[Set][1][t], Floats));
      }
      sums[t] = Avx512::multiply_add(whole * x.scales[t], scales, sums[t]);
      if constexpr (HasCentres) {
        sums[t] = Avx512::multiply_add(broadcast<Floats>(x.sums[t]), load_vector<Floats>(w.centres + row), sums[t]);
      }
    }
  }

  const Job& job_;
  Range tokens_;
  MatrixRegisters registers_;
  Ints table_;
  Ints levels_[KSlice::max_blocks][max_block_columns / 4];
  Ints wholes_[2][Parts][team_tokens];
};

// Linux saves the registers only for a process that has asked. That raises the least size of its signal stacks, so one
// that never multiplies a team is spared it.
bool is_permitted() {
  static const bool granted = syscall(SYS_arch_prctl, request_state, tile_data_state) == 0;
  return granted;
}

// Most of the time goes to scaling each block, so that narrow ones gain nothing.
int64_t tokens_in_teams(const Job& job) {
  const bool gains = job.activations != Activations::f32 && job.layout.block_columns == max_block_columns;
  return gains && job.x.rows >= team_tokens && is_permitted() ? job.x.rows / team_tokens * team_tokens : 0;
}

void prepare(const Job& job, int64_t token, Range blocks) {
  if (token >= tokens_in_teams(job)) return avx512_kernel.prepare(job, token, blocks);
  if (job.activations == Activations::int16) return prepare_for_team<2>(job, token, blocks);
  prepare_for_team<1>(job, token, blocks);
}

template <int Parts>
void multiply_teams(const Job& job, Range tokens, Range tiles) {
  if (job.has_centres()) return multiply_tiles<Avx512, true, MatrixPasses<Parts, true>>(job, tokens, tiles);
  multiply_tiles<Avx512, false, MatrixPasses<Parts, false>>(job, tokens, tiles);
}

void multiply(const Job& job, Range tokens, Range tiles) {
  const Range teams{tokens.first, std::clamp(tokens_in_teams(job), tokens.first, tokens.end)};
  const auto multiply_them = job.activations == Activations::int16 ? multiply_teams<2> : multiply_teams<1>;
  if (teams.size() > 0) multiply_them(job, teams, tiles);
  if (teams.end < tokens.end) avx512_kernel.multiply(job, {teams.end, tokens.end}, tiles);
}

}  // namespace

constinit const Kernel amx_kernel{"amx", true, prepare, multiply, combine<Avx512>};

}  // namespace nybble::impl::cpu
NYBBLE_END_TARGET
