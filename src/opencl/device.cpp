#include "opencl/device.hpp"

#include <nybble/packed.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/tiles.hpp"
#include "opencl/buffers.hpp"
#include "opencl/discovery.hpp"
#include "opencl/launch.hpp"

namespace nybble::impl::opencl {
namespace {

template <class Value>
Value ask(cl_command_queue queue, cl_command_queue_info what) {
  return query<Value>(cl().clGetCommandQueueInfo, queue, what);
}

using opencl::ask;

void require_in_order(cl_command_queue queue) {
  require((ask<cl_command_queue_properties>(queue, CL_QUEUE_PROPERTIES) & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) == 0,
          "the queue runs its commands out of order; it must be an in-order queue");
}

// With Intel's driver, a queue does not keep its context usable.
Owned<cl_context> retained_context(cl_command_queue queue) {
  auto* context = ask<cl_context>(queue, CL_QUEUE_CONTEXT);
  check(cl().clRetainContext(context), "retaining the context");
  return Owned<cl_context>(context);
}

// An image spans its buffer up to the end of the codes, and no kernel may write what it reads through one.
struct Preparations {
  const PreparedMatrix& for_result(const View& result, const Memory& blob) const {
    return without_image && result.buffer == blob.base ? *without_image : usual;
  }

  PreparedMatrix usual;
  std::optional<PreparedMatrix> without_image;  // if the image covers more than the blob
};

const Preparations& prepared(const PackedMatrix& w) { return *static_cast<const Preparations*>(w.prepared.get()); }

// The scratch holds a row of x for each pair, in case the router's weights apply to it. Rows are padded for vectors.
int64_t weighted_row_stride(const PackedMatrix& first) { return round_up<int64_t>(first.descriptor.original.k, 4); }

class OpenClDevice final : public Device {
 public:
  OpenClDevice(const DeviceInfo& info, Owned<cl_command_queue> queue)
      : Device(info),
        context_(retained_context(queue.get())),
        queue_(std::move(queue)),
        device_(ask<cl_device_id>(queue_.get(), CL_QUEUE_DEVICE)),
        programs_(context_.get(), device_),
        traits_(traits_of(device_)) {
    traits_.sub_group_sizes = programs_.sub_group_sizes(traits_.max_threads);
    for (const Variant& variant : variants_of(traits_)) names_.push_back(variant.name());
    for (const std::string& name : names_) kernel_names_.push_back(name.c_str());
  }

  void* default_stream() const override { return queue_.get(); }

  void* allocate(size_t bytes) const override {
    if (const auto most = ask<cl_ulong>(device_, CL_DEVICE_MAX_MEM_ALLOC_SIZE); bytes > most) {
      fail(NYBBLE_OUT_OF_MEMORY, "{} bytes of memory are needed in one buffer, and {} allows at most {}", bytes,
           info().name, most);
    }
    return create("making a buffer", cl().clCreateBuffer, context_.get(), CL_MEM_READ_WRITE, bytes, nullptr).release();
  }
  void free(void* memory) const noexcept override { cl().clReleaseMemObject(static_cast<cl_mem>(memory)); }

  // A blocking write may return as soon as its source is free, which is before other queues can see it.
  void write(const Memory& memory, const void* from, void* stream) const override {
    cl_command_queue queue = queue_of(stream);
    check(
        cl().clEnqueueWriteBuffer(queue, usable_buffer("the device memory", memory, Access::host_write, context_.get()),
                                  CL_TRUE, memory.offset, memory.bytes, from, 0, nullptr, nullptr),
        "copying to the device");
    check(cl().clFinish(queue), "waiting for the queue");
  }
  void read(const Memory& memory, void* to, void* stream) const override {
    check(cl().clEnqueueReadBuffer(queue_of(stream),
                                   usable_buffer("the device memory", memory, Access::host_read, context_.get()),
                                   CL_TRUE, memory.offset, memory.bytes, to, 0, nullptr, nullptr),
          "copying from the device");
  }

  size_t layout_bytes(const Format& stored) const override { return tiles::Layout(stored).bytes(); }
  void lay_out(const QuantizedMatrix& stored, BlobWriter& blob, const Threads& threads) const override {
    tiles::lay_out(stored, blob.next(layout_bytes(stored.format)), threads);
  }
  void read_layout(const std::byte* layout, QuantizedMatrix& stored, const Threads& threads) const override {
    tiles::read_layout(layout, stored, threads);
  }

  std::shared_ptr<const void> prepare(const PackedMatrix& w) const override {
    usable_buffer("the blob", w.blob, Access::kernel_read, context_.get());
    require(is_aligned(w.blob.base, w.blob.offset, NYBBLE_BLOB_ALIGNMENT),
            "the blob is in host memory; that must be aligned to {} bytes", NYBBLE_BLOB_ALIGNMENT);
    // Not every driver makes an image of a sub-buffer.
    Preparations all{prepare_one(w, parent_of(w.blob.base) == nullptr), std::nullopt};
    if (all.usual.plan().variant.image && w.blob.offset != 0) all.without_image.emplace(prepare_one(w, false));
    return std::make_shared<Preparations>(std::move(all));
  }

  void dequantize(const PackedMatrix& w, const View& weights, void* stream, const Threads& /*threads*/) const override {
    require_result("the weights' view", weights, w);
    prepared(w).for_result(weights, w.blob).dequantize(queue_of(stream), weights);
  }

  void matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
              const MatmulOptions& options) const override {
    require_result("y", epilogue.y, w);
    for (const auto& [name, view] : {std::pair("x", &x), {"c", &epilogue.c}, {"the bias", &epilogue.bias}}) {
      require_usable(name, *view, Access::kernel_read, context_.get());
      require_apart(name, *view, epilogue.y);
    }
    prepared(w)
        .for_result(epilogue.y, w.blob)
        .multiply(queue_of(options.stream), method_for(x, w, options), x, epilogue);
  }

  size_t scratch_bytes(const PackedMatrix& /*w*/, int64_t /*max_m*/, const MatmulOptions& /*options*/) const override {
    return 0;
  }

  void check_routed(const RoutedCall& call, const MatmulOptions& options) const override {
    const View scratch = memory_view(options.scratch, addressing());
    require_usable("the scratch", scratch, Access::kernel_read, context_.get());
    const auto require_input = [&](const char* name, const View& view) {
      require_usable(name, view, Access::kernel_read, context_.get());
      require_apart(name, view, call.epilogue.y);
      require_apart(name, view, scratch);
    };
    for (const RoutedProduct& product : call.products) {
      require_result("y", call.epilogue.y, *product.w);
      require_result("the scratch", scratch, *product.w);
      require_input("the packed matrix", memory_view(product.w->blob, addressing()));
      require_input("the bias", product.epilogue.bias);
    }
    require_input("x", call.x);
    require_input("c", call.epilogue.c);
    require_input("the array of ids", call.routes.ids);
    require_input("the array of weights", call.routes.weights);
    require_apart("the scratch", scratch, call.epilogue.y);
  }

  void multiply_routed(const RoutedCall& call, const MatmulOptions& options) const override {
    cl_command_queue queue = queue_of(options.stream);
    const View& scratch = call.products.back().epilogue.y;
    View x = call.x;
    if (call.routes.weights_on_input) {
      const PackedMatrix& first = *call.products[0].w;
      x = {options.scratch.data(), x.dtype, call.routes.pairs(), x.columns, weighted_row_stride(first), scratch.buffer};
      prepared(first).for_result(scratch, first.blob).weigh_inputs(queue, call.x, call.routes, x);
    }
    for (const RoutedProduct& product : call.products) {
      prepared(*product.w).for_result(scratch, product.w->blob).multiply_pairs(queue, x, call.routes, product.epilogue);
      x = product.epilogue.y;
    }
    const PackedMatrix& last = *call.products.back().w;
    prepared(last).for_result(call.epilogue.y, last.blob).combine(queue, x, call.routes, call.epilogue);
  }

  size_t routing_bytes(std::span<const RoutedProduct> products, int64_t pairs, DType x_type) const override {
    return pairs * weighted_row_stride(*products[0].w) * size_of(x_type);
  }

  std::span<const char* const> kernel_names() const override { return kernel_names_; }
  std::string describe_plan(const View& x, const PackedMatrix& w, const Epilogue& /*epilogue*/,
                            const MatmulOptions& options) const override {
    return describe(prepared(w).usual.plan(), method_for(x, w, options));
  }

 private:
  Method method_for(const View& x, const PackedMatrix& w, const MatmulOptions& options) const {
    return choose_method(prepared(w).usual.plan(), w.descriptor.stored, x.rows, options.batch_invariant, traits_);
  }

  void require_result(const char* name, const View& result, const PackedMatrix& w) const {
    require_usable(name, result, Access::kernel_write, context_.get());
    require_apart("the packed matrix", memory_view(w.blob, addressing()), result);
  }

  cl_command_queue queue_of(void* stream) const {
    if (stream == nullptr || stream == queue_.get()) return queue_.get();
    auto* queue = static_cast<cl_command_queue>(stream);
    require(ask<cl_context>(queue, CL_QUEUE_CONTEXT) == context_.get() &&
                ask<cl_device_id>(queue, CL_QUEUE_DEVICE) == device_,
            "the queue has another context or device than {}; open the device from that queue", info().name);
    require_in_order(queue);
    return queue;
  }

  // The compiler has the last word on the sizes of work-groups and sub-groups, and may give it for each kernel.
  PreparedMatrix prepare_one(const PackedMatrix& w, bool allow_image) const {
    const Format& stored = w.descriptor.stored;
    const auto last_expert = static_cast<int64_t>(w.blob.offset + w.blob.bytes - w.descriptor.matrix_bytes());
    for (Traits traits = traits_;;) {
      Plan plan = make_plan(stored, last_expert, traits, w.forced);
      plan.variant.image &= allow_image;
      const Kernels kernels = programs_.kernels_for(plan, stored);
      if (!kernels.fit_their_work_groups) {
        traits.max_threads = std::max(plan.gemv.threads, plan.gemm_threads) / 2;
        if (traits.max_threads < least_threads) {
          fail(NYBBLE_DEVICE_ERROR, "{} cannot run nybble's kernels in work-groups of {}", info().name, least_threads);
        }
        std::erase_if(traits.sub_group_sizes, [&](int size) { return size > traits.max_threads; });
      } else if (!kernels.have_their_sub_groups) {
        std::erase(traits.sub_group_sizes, plan.variant.sub_group);
      } else {
        return {w, plan, kernels, context_.get(), device_};
      }
    }
  }

  Owned<cl_context> context_;
  Owned<cl_command_queue> queue_;
  cl_device_id device_;
  Programs programs_;
  Traits traits_;
  std::vector<std::string> names_;
  std::vector<const char*> kernel_names_;
};

}  // namespace

std::shared_ptr<const Device> open_device(const DeviceInfo& info) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<const Device>> opened;
  const std::lock_guard lock(mutex);
  if (auto device = opened[info.index].lock()) return device;

  cl_device_id id = device_ids().at(info.index);
  const std::array<cl_context_properties, 3> properties{
      CL_CONTEXT_PLATFORM, reinterpret_cast<cl_context_properties>(ask<cl_platform_id>(id, CL_DEVICE_PLATFORM)), 0};
  const auto context = create("making a context", cl().clCreateContext, properties.data(), 1, &id, nullptr, nullptr);
  auto device =
      std::make_shared<OpenClDevice>(info, create("making a queue", cl().clCreateCommandQueue, context.get(), id, 0));
  opened[info.index] = device;
  return device;
}

std::shared_ptr<const Device> open_queue(void* queue) {
  if (!cl().loaded()) fail(NYBBLE_NO_DEVICE, "{}", list_devices().front().problem);
  auto* handle = static_cast<cl_command_queue>(queue);
  require_in_order(handle);
  const DeviceInfo info = describe_device(ask<cl_device_id>(handle, CL_QUEUE_DEVICE));
  if (!info.problem.empty()) fail(NYBBLE_NO_DEVICE, "{} cannot be used: {}", info.name, info.problem);
  check(cl().clRetainCommandQueue(handle), "retaining the queue");
  return std::make_shared<OpenClDevice>(info, Owned<cl_command_queue>(handle));
}

}  // namespace nybble::impl::opencl
