#include "cuda/runtime/products.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/common/add_slices.hpp"
#include "cuda/common/prepare_x.hpp"
#include "cuda/common/round_x.hpp"
#include "cuda/driver/current_device.hpp"
#include "cuda/fallback/launch.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/gemv/launch.hpp"
#include "cuda/moe/routing.hpp"
#include "cuda/plan/text.hpp"
#include "cuda/runtime/gpu.hpp"

namespace nybble::impl::cuda {
namespace {

std::byte* aligned_start(const Memory& scratch) {
  return reinterpret_cast<std::byte*>(round_up<uintptr_t>(reinterpret_cast<uintptr_t>(scratch.data()), copy_bytes));
}

}  // namespace

Weights weights_of(const PackedMatrix& w, const MatmulOptions& options) {
  const bool is_owned = w.owned_blob != nullptr;
  return {.blob = w.blob.data(),
          .column_map = w.column_map(),
          .layout = Layout(w.descriptor.stored),
          .expert_pitch = static_cast<int64_t>(w.descriptor.expert_pitch()),
          .close_scales = w.descriptor.close_scales,
          .unchanged = is_owned || options.blob_unchanged,
          .stamp = is_owned ? nullptr : reinterpret_cast<const Stamp*>(w.data() + w.descriptor.stamp_offset()),
          .wanted_stamp = w.stamp};
}

void require_address(const DeviceInfo& device, const char* name, const void* pointer, void* stream) {
  if (pointer == nullptr) return;
  cudaPointerAttributes memory{};
  check(cudaPointerGetAttributes(&memory, pointer), "looking up an address");
  if (memory.type == cudaMemoryTypeUnregistered) {
    // Memory that a graph allocates for itself may not exist until the graph runs.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture), "looking at the stream");
    require(capture != cudaStreamCaptureStatusNone, "{} is in host memory; it must be on {}", name, device.name);
  }
  require(memory.type != cudaMemoryTypeDevice || memory.device == device.index, "{} is on cuda:{}; it must be on {}",
          name, memory.device, device.name);
}

Products::Products(DeviceInfo device) : device_(std::move(device)) {
  const CurrentDevice current(device_.index);
  gpu_ = examine_gpu();
  has_fp8_ = loaded_fp8();
  load_fallback_kernels();
  load_round_kernels();
  load_sort_kernels();
  load_place_rows_kernels();
  load_combine_kernels();
  if (gpu_.arch == Arch::fallback) return;
  load_prepare_kernels();
  load_round_rows_kernels();
  load_add_slices_kernel();
  const int max_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  load_gemv_kernels(max_shared_bytes);
  load_gemm_kernels(max_shared_bytes, gpu_.arch == Arch::hopper);
}

void Products::matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                      const MatmulOptions& options) const {
  multiply(x, w, epilogue, granted(x, w, options));
}

void Products::multiply(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                        const MatmulOptions& options) const {
  const Weights weights = weights_of(w, options);
  const Plan plan = plan_for(make_problem(x, weights, epilogue, options, arch_for(w)), w);
  if (x.dtype == DType::e4m3 && !plan.rounds_x()) return multiply_widened(x, w, epilogue, options);
  if (plan.uses_scratch()) require_address(device_, "the scratch", options.scratch.data(), options.stream);
  std::byte* scratch = aligned_start(options.scratch);
  std::byte* slice_sums =
      plan.reduces_in_scratch() ? scratch + x_scratch_bytes(weights.layout, x.rows, options.activations) : nullptr;
  auto* stream = static_cast<cudaStream_t>(options.stream);
  const bool pdl = options.overlap_launches && has_pdl(plan.arch);
  for (int64_t first = 0; first < x.rows; first += plan.launch_tokens) {
    const int64_t count = std::min(plan.launch_tokens, x.rows - first);
    View rows = x.slice_rows(first, count);
    const float* scales = nullptr;
    if (plan.rounds_x()) {
      const RoundedX rounded(scratch, weights.layout, count);
      launch_round(rows, options.x_scales.slice_rows(first, count), weights, rounded, pdl, stream);
      rows = rounded.codes;
      scales = rounded.scales;
    } else if (plan.prepares_x()) {
      rows = launch_prepare(rows, weights, scratch, gpu_.sms, pdl, stream);
    }
    launch_product(rows, scales, weights, epilogue.slice_rows(first, count), {}, plan, slice_sums, pdl, stream);
  }
}

// A caller's E4M3 x on the 16-bit kernels. Its bf16 copy takes half of the scratch for x, and the product the rest.
void Products::multiply_widened(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                                MatmulOptions options) const {
  require_address(device_, "the scratch", options.scratch.data(), options.stream);
  const Layout layout(w.descriptor.stored);
  const size_t bytes = x_scratch_bytes(layout, x.rows, Activations::fp8) / 2 / copy_bytes * copy_bytes;
  View wide{aligned_start(options.scratch), DType::bf16, 0, x.columns, prepared_columns(layout)};
  const auto most_rows = static_cast<int64_t>(bytes / (wide.row_stride * size_of(wide.dtype)));
  options.scratch = {wide.data, bytes, options.scratch.bytes - bytes - copy_bytes};
  options.activations = Activations::int16;
  for (int64_t first = 0; first < x.rows; first += most_rows) {
    wide.rows = std::min(most_rows, x.rows - first);
    launch_widen(x.slice_rows(first, wide.rows), options.x_scales.slice_rows(first, wide.rows), wide,
                 options.overlap_launches && has_pdl(arch_for(w)), static_cast<cudaStream_t>(options.stream));
    multiply(wide, w, epilogue.slice_rows(first, wide.rows), options);
  }
}

void Products::multiply_routed(const RoutedCall& call, const MatmulOptions& options) const {
  Sorting sorting(options.scratch.data(), call.routes, static_cast<int>(call.products[0].w->descriptor.experts));
  std::array<Plan, Sorting::max_products> plans{};
  const auto products = std::min(static_cast<int>(call.products.size()), Sorting::max_products);
  const auto plan_all = [&] {
    for (int i = 0; i < products; ++i) {
      Problem problem = make_routed_problem(call.products[i], call.routes.ids.rows, call.routes.ids.columns,
                                            call.x.dtype, within_gpu(options));
      problem.is_sorted = !sorting.is_lone;
      plans[i] = plan_for(problem, *call.products[i].w);
    }
  };
  sorting.is_lone = call.routes.ids.rows == 1;
  plan_all();
  // Only the GEMV reads the ids itself.
  if (sorting.is_lone && (plans[0].method != Method::gemv || plans[products - 1].method != Method::gemv)) {
    sorting.is_lone = false;
    plan_all();
  }
  std::array<Batches, Sorting::max_products> batches;
  bool pdl = options.overlap_launches;
  for (int i = 0; i < products; ++i) {
    batches[i] = sorting.is_lone ? Batches{.capacity = sorting.pairs, .lone = sorting.ids}
                                 : sorting.make_table(i, plans[i].batch_tokens());
    pdl = pdl && has_pdl(plans[i].arch);
  }

  auto* stream = static_cast<cudaStream_t>(options.stream);
  std::byte* rows_scratch = options.scratch.data() + Sorting::bytes(sorting.pairs);
  if (!sorting.is_lone) launch_sort(call, sorting, pdl, stream);
  for (int i = 0; i < products; ++i) {
    const Weights weights = weights_of(*call.products[i].w, options);
    View x = call.x_of(i);
    const bool is_weighted = i == 0 && call.routes.weights_on_input;
    const RoundedX rounded(rows_scratch, weights.layout, sorting.pairs);
    if (plans[i].rounds_x()) {
      batches[i].rows = launch_round_rows(call, i, weights, sorting, rounded, pdl, stream);
      x = rounded.codes;
    } else if (plans[i].method != Method::none && (is_weighted || !is_copyable(x, weights))) {
      x = launch_place_rows(call, i, weights, sorting, rows_scratch, pdl, stream);
    } else if (i == 0) {
      batches[i].rows = sorting.is_lone ? nullptr : sorting.rows;
      batches[i].are_new = true;
    }
    launch_product(x, rounded.scales, weights, call.products[i].epilogue, batches[i], plans[i], nullptr, pdl, stream);
  }
  launch_combine(call, sorting, pdl, stream);
}

void Products::launch_product(const View& x, const float* x_scales, Weights w, const Epilogue& epilogue,
                              Batches batches, const Plan& plan, std::byte* slice_sums, bool pdl,
                              cudaStream_t stream) const {
  if (plan.method == Method::none) return launch_fallback(x, w, epilogue, batches, stream);
  const auto launch_with = [&](const Epilogue& ending) {
    if (plan.method == Method::gemv) return launch_gemv(x, w, ending, batches, plan, slice_sums, gpu_.sms, pdl, stream);
    launch_gemm(x, x_scales, w, ending, batches, plan, slice_sums, gpu_.sms, pdl, stream);
  };
  launch_with(epilogue);
  w.remainders = needs_remainders(w.layout, x.dtype);
  if (!w.remainders) return;
  if (batches.are_sorted()) ++batches.items_taken;  // the first launch has emptied its queue
  launch_with({.y = epilogue.y, .c = epilogue.y, .alpha = epilogue.alpha, .beta = 1});
}

size_t Products::scratch_bytes(const PackedMatrix& w, int64_t max_m, const MatmulOptions& options) const {
  return cuda::scratch_bytes(Layout(w.descriptor.stored), max_m, arch_for(w), options.activations);
}

bool Products::would_use_scratch(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                                 MatmulOptions options) const {
  if (needs_all_scratch(x, w, options)) return true;
  const Weights weights = weights_of(w);
  options.scratch.bytes = SIZE_MAX;
  options = granted(x, w, options);
  const Arch arch = arch_for(w);
  // Quicker than recalling the plan.
  if (has_clusters(arch) && is_copyable(x, weights) && options.activations != Activations::fp8) return false;
  return plan_for(make_problem(x, weights, epilogue, options, arch), w).uses_scratch();
}

Plan Products::plan(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
                    const MatmulOptions& options) const {
  return plan_for(make_problem(x, weights_of(w), epilogue, granted(x, w, options), arch_for(w)), w);
}

Plan Products::routed_plan(const View& x, int64_t choices, const PackedMatrix& w, const MatmulOptions& options) const {
  const RoutedProduct product{&w, {.y = x, .gate = w.descriptor.gate}};
  return plan_for(make_routed_problem(product, x.rows, choices, x.dtype, within_gpu(options)), w);
}

MatmulOptions Products::within_gpu(MatmulOptions options) const {
  if (!has_fp8_) options.activations = Activations::int16;
  return options;
}

// Where 16 bits cannot stand in for FP8.
bool Products::needs_all_scratch(const View& x, const PackedMatrix& w, const MatmulOptions& options) const {
  return x.dtype == DType::e4m3 || (options.activations == Activations::fp8 && options.batch_invariant && has_fp8_ &&
                                    arch_for(w) != Arch::fallback);
}

// A dense product takes FP8 only with all of its scratch.
MatmulOptions Products::granted(const View& x, const PackedMatrix& w, MatmulOptions options) const {
  if (options.activations != Activations::fp8) return options;
  const size_t needed = scratch_bytes(w, x.rows, options);
  if (options.scratch.bytes >= needed) return within_gpu(options);
  require(!needs_all_scratch(x, w, options), "the scratch has {} bytes, and {} needs {}; see scratch_bytes",
          options.scratch.bytes, x.dtype == DType::e4m3 ? "an e4m3 x" : "fp8 with batch_invariant", needed);
  options.activations = Activations::int16;
  return options;
}

Arch Products::arch_for(const PackedMatrix& w) const { return w.forced ? read_forced(*w.forced).arch : gpu_.arch; }

Plan Products::plan_for(const Problem& problem, const PackedMatrix& w) const {
  return w.forced ? make_plan(problem, gpu_, read_forced(*w.forced)) : recall_plan(problem, gpu_);
}

}  // namespace nybble::impl::cuda
