#include "opencl/device.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/tiles.hpp"
#include "opencl/discovery.hpp"
#include "opencl/launch.hpp"

namespace nybble::impl::opencl {
namespace {

template <class Value>
Value ask(cl_command_queue queue, cl_command_queue_info what) {
  return query<Value>(cl().clGetCommandQueueInfo, queue, what);
}

template <class Value>
Value ask(cl_mem buffer, cl_mem_info what) {
  return query<Value>(cl().clGetMemObjectInfo, buffer, what);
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

const PreparedMatrix& prepared(const PackedMatrix& w) { return *static_cast<const PreparedMatrix*>(w.prepared.get()); }

enum class Access { read, write };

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
    check(cl().clEnqueueWriteBuffer(queue, buffer_of("the device memory", memory), CL_TRUE, memory.offset, memory.bytes,
                                    from, 0, nullptr, nullptr),
          "copying to the device");
    check(cl().clFinish(queue), "waiting for the queue");
  }
  void read(const Memory& memory, void* to, void* stream) const override {
    check(cl().clEnqueueReadBuffer(queue_of(stream), buffer_of("the device memory", memory), CL_TRUE, memory.offset,
                                   memory.bytes, to, 0, nullptr, nullptr),
          "copying from the device");
  }

  size_t layout_bytes(const Format& stored) const override { return tiles::Layout(stored).bytes(); }
  void lay_out(const QuantizedMatrix& stored, std::byte* layout, const Threads& threads) const override {
    tiles::lay_out(stored, layout, threads);
  }
  void read_layout(const std::byte* layout, QuantizedMatrix& stored, const Threads& threads) const override {
    tiles::read_layout(layout, stored, threads);
  }

  std::shared_ptr<const void> prepare(const PackedMatrix& w) const override {
    require_access("the blob", buffer_of("the blob", w.blob), Access::read);
    const Format& stored = w.descriptor.stored;
    const auto offset = static_cast<int64_t>(w.blob.offset);
    Plan plan = make_plan(stored, offset, traits_, w.forced);
    std::optional<Kernels> kernels = programs_.kernels_for(plan, stored);
    if (!kernels) {
      plan = make_plan(stored, offset, traits_, ForcedPlan{Variant{0, plan.variant.image}.name(), {}});
      kernels = programs_.kernels_for(plan, stored);
    }
    return std::make_shared<PreparedMatrix>(w, plan, kernels.value(), context_.get(), device_);
  }

  void dequantize(const PackedMatrix& w, const View& weights, void* stream, const Threads& /*threads*/) const override {
    require_view("the weights' view", weights, Access::write);
    prepared(w).dequantize(queue_of(stream), weights);
  }

  void matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue,
              const MatmulOptions& options) const override {
    require_view("x", x, Access::read);
    require_view("y", epilogue.y, Access::write);
    require_view("c", epilogue.c, Access::read);
    require_view("the bias", epilogue.bias, Access::read);
    prepared(w).multiply(queue_of(options.stream), method_for(x, w, options), x, epilogue);
  }

  size_t scratch_bytes(const PackedMatrix& /*w*/, int64_t /*max_m*/, const MatmulOptions& /*options*/) const override {
    return 0;
  }

  std::span<const char* const> kernel_names() const override { return kernel_names_; }
  std::string describe_plan(const View& x, const PackedMatrix& w, const MatmulOptions& options) const override {
    return describe(prepared(w).plan(), method_for(x, w, options));
  }

 private:
  Method method_for(const View& x, const PackedMatrix& w, const MatmulOptions& options) const {
    return choose_method(prepared(w).plan(), w.descriptor.stored, x.rows, options.batch_invariant, traits_);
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

  // A kernel would write past a buffer's end without a word.
  cl_mem buffer_of(const char* name, const Memory& memory) const {
    auto* buffer = static_cast<cl_mem>(memory.base);
    require(ask<cl_mem_object_type>(buffer, CL_MEM_TYPE) == CL_MEM_OBJECT_BUFFER, "{} is an image; it must be a buffer",
            name);
    require(ask<cl_context>(buffer, CL_MEM_CONTEXT) == context_.get(),
            "{} is in another context than {}; open the device from a queue of that context", name, info().name);
    const auto size = ask<size_t>(buffer, CL_MEM_SIZE);
    require(memory.offset <= size && memory.bytes <= size - memory.offset,
            "{} spans {} bytes from offset {}, but its buffer has {}", name, memory.bytes,
            static_cast<int64_t>(memory.offset), size);
    return buffer;
  }

  static void require_access(const char* name, cl_mem buffer, Access access) {
    const bool reads = access == Access::read;
    require((ask<cl_mem_flags>(buffer, CL_MEM_FLAGS) & (reads ? CL_MEM_WRITE_ONLY : CL_MEM_READ_ONLY)) == 0,
            "{} is in a {} buffer; kernels must {} it", name, reads ? "write-only" : "read-only",
            reads ? "read" : "write");
  }

  void require_view(const char* name, const View& view, Access access) const {
    if (view.empty()) return;
    const int64_t size = size_of(view.dtype);
    const int64_t last_row = (view.rows - 1) * view.row_stride * size;
    const Memory memory{view.buffer, view.position() + std::min<int64_t>(last_row, 0),
                        static_cast<size_t>(std::abs(last_row) + view.columns * size)};
    require_access(name, buffer_of(name, memory), access);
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
