#include "opencl/launch.hpp"

#include <algorithm>
#include <bit>

#include "core/tiles.hpp"
#include "opencl/buffers.hpp"

namespace nybble::impl::opencl {
namespace {

static_assert(TYPE_F32 == int{NYBBLE_F32} && TYPE_F16 == int{NYBBLE_F16} && TYPE_BF16 == int{NYBBLE_BF16});
static_assert(SUBSCALE_INT8 == int{NYBBLE_SUBSCALE_INT8} && SUBSCALE_E4M3 == int{NYBBLE_SUBSCALE_E4M3} &&
              SUBSCALE_E8M0 == int{NYBBLE_SUBSCALE_E8M0} && NYBBLE_SUBSCALE_NONE == 0);

static_assert(GATE_HALVES == int{NYBBLE_GATE_HALVES} && GATE_UNGATED == int{NYBBLE_GATE_UNGATED} &&
              MAX_GATE_SQUARE == Gate::max_square);

// Drivers built on CUDA or Vulkan take no more in a grid's second dimension.
constexpr int64_t max_passes = 65535;

// Exact for every dividend below 2^27, which is more steps of 16 columns than K has.
Divisor divisor_of(int64_t value) {
  const int shift = 27 + static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1)));
  return {static_cast<uint32_t>(ceil_div(int64_t{1} << shift, value)), static_cast<uint32_t>(shift)};
}

Matrix matrix_of(const PackedMatrix& w) {
  const Format& format = w.descriptor.stored;
  const tiles::Layout layout(format);
  const auto start = static_cast<int64_t>(w.blob.offset);
  const int64_t steps = ceil_div(format.k, group_granule);
  const int64_t group_steps = format.groups == 1 ? steps : format.group_size / group_granule;
  return {.codes = start,
          .tile_code_bytes = layout.code_bytes,
          .groups = start + layout.groups_offset(0),
          .tile_group_bytes = layout.group_bytes,
          .offsets = layout.plane_offsets[offset_plane],
          .subscales = layout.plane_offsets[subscale_plane],
          .suboffsets = layout.plane_offsets[suboffset_plane],
          .zeros = layout.zeros_offset,
          .column_map = w.descriptor.mapped ? start + static_cast<int64_t>(w.descriptor.map_inputs_offset()) : 0,
          .stamp = w.owned_blob ? 0 : start + static_cast<int64_t>(w.descriptor.stamp_offset()),
          .wanted_stamp = static_cast<int64_t>(w.stamp),
          .group_steps = divisor_of(group_steps),
          .span_steps = divisor_of(std::min(steps, group_steps * format.scale_span)),
          .rows = static_cast<int32_t>(format.n),
          .columns = static_cast<int32_t>(format.k),
          .scale_type = static_cast<int32_t>(format.scale_type),
          .subscale_type = static_cast<int32_t>(format.subscale),
          .has_zeros = format.has_zeros,
          .has_offsets = format.family == Family::offset,
          .float_zeros = format.float_zeros,
          .scales_divide = format.scales_divide,
          .low_base = LOW_BASE,
          .high_base = HIGH_BASE};
}

Array array_of(const View& view) {
  if (view.empty()) return {};
  const auto offset = static_cast<int64_t>(view.position());
  const int64_t size = size_of(view.dtype);
  const bool has_vectors = is_aligned(view.buffer, offset, 4 * size) && (view.rows == 1 || view.row_stride % 4 == 0);
  return {offset, view.row_stride * size, static_cast<int32_t>(view.dtype), has_vectors};
}

GateFormula formula_of(const Gate& gate, int64_t outputs) {
  GateFormula formula{static_cast<int32_t>(gate.rows),
                      static_cast<int32_t>(outputs),
                      gate.limit,
                      gate.up_offset,
                      {},
                      gate.floor,
                      gate.squares};
  std::ranges::copy(gate.slope, formula.slope);
  return formula;
}

// From the start of the blob's buffer to the end of the last expert's codes.
Owned<cl_mem> image_of(const Matrix& matrix, const Descriptor& descriptor, cl_mem blob, cl_context context) {
  const cl_image_format format{CL_RGBA, CL_UNSIGNED_INT32};
  cl_image_desc description{};
  description.image_type = CL_MEM_OBJECT_IMAGE1D_BUFFER;
  description.image_width = (matrix.groups + (descriptor.experts - 1) * descriptor.expert_pitch()) / 16;
  description.buffer = blob;
  return create("making an image of the weights", cl().clCreateImage, context, CL_MEM_READ_ONLY, &format, &description,
                nullptr);
}

}  // namespace

PreparedMatrix::PreparedMatrix(const PackedMatrix& w, const Plan& plan, const Kernels& kernels, cl_context context,
                               cl_device_id device)
    : plan_(plan),
      kernels_(kernels),
      matrix_(matrix_of(w)),
      descriptor_(w.descriptor),
      blob_(static_cast<cl_mem>(w.blob.base)),
      image_(plan.variant.image ? image_of(matrix_, w.descriptor, blob_, context) : nullptr) {
  warm_up(context, device);
}

void PreparedMatrix::multiply(cl_command_queue queue, Method method, const View& x, const Epilogue& epilogue) const {
  const bool gemm = method == Method::gemm;
  for (int64_t first = 0, count = 0; first < x.rows; first += count) {
    const int64_t left = x.rows - first;
    const auto gemv_tokens = std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(left, max_gemv_tokens)));
    const int64_t pass_tokens = gemm ? plan_.gemm_tokens() : static_cast<int>(gemv_tokens);
    count = std::min(left, max_passes * pass_tokens);
    // The last few tokens take a smaller GEMV.
    if (!gemm && count > pass_tokens && count % pass_tokens <= pass_tokens / 2) count -= count % pass_tokens;
    launch(gemm ? *kernels_.gemm : *kernels_.gemv[std::countr_zero(gemv_tokens)], queue,
           {n_blocks(method), ceil_div(count, pass_tokens)}, x.slice_rows(first, count),
           epilogue.slice_rows(first, count));
  }
}

void PreparedMatrix::weigh_inputs(cl_command_queue queue, const View& x, const Routes& routes,
                                  const View& weighted) const {
  launch(*kernels_.weigh_inputs, queue, {weigh_groups(), routes.pairs()}, x,
         {.y = weighted, .bias = routes.input_weights()}, routes, routes.pairs() / x.rows);
}

void PreparedMatrix::multiply_pairs(cl_command_queue queue, const View& x, const Routes& routes,
                                    const Epilogue& epilogue) const {
  launch(*kernels_.gemv[0], queue, {n_blocks(Method::gemv), routes.pairs()}, x, epilogue, routes,
         routes.pairs() / x.rows);
}

void PreparedMatrix::combine(cl_command_queue queue, const View& results, const Routes& routes,
                             Epilogue epilogue) const {
  epilogue.bias = routes.result_weights();
  launch(*kernels_.combine, queue, {combine_groups(), epilogue.y.rows}, results, epilogue, routes, routes.summed());
}

void PreparedMatrix::dequantize(cl_command_queue queue, const View& weights) const {
  const int64_t quads = ceil_div(matrix_.rows, quad_rows);
  launch(*kernels_.dequantize, queue, {dequantize_groups(), std::min(quads, max_passes)}, {},
         {.y = weights, .gate = descriptor_.gate});
}

int64_t PreparedMatrix::n_blocks(Method method) const {
  return ceil_div(matrix_.rows, method == Method::gemm ? gemm_block_n : plan_.gemv.block_n());
}

int64_t PreparedMatrix::dequantize_groups() const {
  return ceil_div(matrix_.columns, tiles::word_columns * plan_.gemm_threads);
}

int64_t PreparedMatrix::weigh_groups() const { return ceil_div<int64_t>(descriptor_.original.k, plan_.gemm_threads); }

int64_t PreparedMatrix::combine_groups() const { return ceil_div<int64_t>(descriptor_.outputs(), plan_.gemm_threads); }

// Every kernel takes the same arguments: see KERNEL_ARGUMENTS.
void PreparedMatrix::launch(const Kernel& kernel, cl_command_queue queue, std::array<int64_t, 2> groups, const View& x,
                            const Epilogue& epilogue, const Routes& routes, int64_t sharing) const {
  const View& ids = routes.ids;
  const Call call{.x = array_of(x),
                  .y = array_of(epilogue.y),
                  .c = array_of(epilogue.c),
                  .bias = array_of(epilogue.bias),
                  .tokens = epilogue.y.rows,
                  .alpha = epilogue.alpha,
                  .beta = epilogue.beta,
                  .gate = formula_of(epilogue.gate, descriptor_.outputs()),
                  .routing = {.ids = static_cast<int64_t>(ids.position()),
                              .expert_bytes = static_cast<int64_t>(descriptor_.expert_pitch()),
                              .experts = ids.empty() ? 0 : static_cast<int32_t>(descriptor_.experts),
                              .sharing = static_cast<int32_t>(sharing),
                              .columns = static_cast<int32_t>(epilogue.y.columns),
                              .has_int64_ids = routes.has_int64_ids()}};
  cl_mem codes = image_ ? image_.get() : blob_;
  kernel.launch(queue, groups,
                std::array{Argument(codes), Argument(blob_), Argument(x.buffer), Argument(epilogue.y.buffer),
                           Argument(epilogue.c.buffer), Argument(epilogue.bias.buffer), Argument(ids.buffer),
                           Argument(descriptor_.stored.table), Argument(matrix_), Argument(call)});
}

// With no tokens, and on a queue of its own, so that it waits for none of the caller's work.
void PreparedMatrix::warm_up(cl_context context, cl_device_id device) const {
  Owned<cl_command_queue> queue;
  const auto warm = [&](const Kernel& kernel, int64_t width) {
    kernel.warm_up(width, [&] {
      if (!queue) queue = create("making a queue", cl().clCreateCommandQueue, context, device, 0);
      launch(kernel, queue.get(), {width, 1}, {}, {});
      check(cl().clFinish(queue.get()), "running a kernel for the first time");
    });
  };
  for (const Kernel* gemv : kernels_.gemv) warm(*gemv, n_blocks(Method::gemv));
  warm(*kernels_.gemm, n_blocks(Method::gemm));
  warm(*kernels_.dequantize, dequantize_groups());
  warm(*kernels_.weigh_inputs, weigh_groups());
  warm(*kernels_.combine, combine_groups());
}

}  // namespace nybble::impl::opencl
