#include "opencl/buffers.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"

namespace nybble::impl::opencl {
namespace {

template <class Value>
Value ask(void* buffer, cl_mem_info what) {
  return query<Value>(cl().clGetMemObjectInfo, static_cast<cl_mem>(buffer), what);
}

struct Restriction {
  cl_mem_flags flags;
  const char* complaint;
};

// By Access.
constexpr std::array<Restriction, 4> restrictions{{
    {CL_MEM_WRITE_ONLY, "a write-only buffer; kernels must read it"},
    {CL_MEM_READ_ONLY, "a read-only buffer; kernels must write it"},
    {CL_MEM_HOST_NO_ACCESS | CL_MEM_HOST_WRITE_ONLY, "a buffer whose CL_MEM_HOST flag forbids the host to read it"},
    {CL_MEM_HOST_NO_ACCESS | CL_MEM_HOST_READ_ONLY, "a buffer whose CL_MEM_HOST flag forbids the host to write it"},
}};

View in_whole_buffer(View view) {
  if (cl_mem parent = parent_of(view.buffer)) {
    view.data = reinterpret_cast<std::byte*>(parent) + ask<size_t>(view.buffer, CL_MEM_OFFSET) + view.position();
    view.buffer = parent;
  }
  return view;
}

}  // namespace

cl_mem usable_buffer(const char* name, const Memory& memory, Access access, cl_context context) {
  require(ask<cl_mem_object_type>(memory.base, CL_MEM_TYPE) == CL_MEM_OBJECT_BUFFER,
          "{} is an image; it must be a buffer", name);
  require(ask<cl_context>(memory.base, CL_MEM_CONTEXT) == context,
          "{} is in another context than the device; open the device from a queue of that context", name);
  const auto size = ask<size_t>(memory.base, CL_MEM_SIZE);
  require(memory.offset <= size && memory.bytes <= size - memory.offset,
          "{} spans {} bytes from offset {}, but its buffer has {}", name, memory.bytes,
          static_cast<int64_t>(memory.offset), size);
  const Restriction& restriction = restrictions.at(static_cast<size_t>(access));
  require((ask<cl_mem_flags>(memory.base, CL_MEM_FLAGS) & restriction.flags) == 0, "{} is in {}", name,
          restriction.complaint);
  return static_cast<cl_mem>(memory.base);
}

void require_usable(const char* name, const View& view, Access access, cl_context context) {
  if (view.empty()) return;
  const int64_t size = size_of(view.dtype);
  const int64_t last_row = (view.rows - 1) * view.row_stride * size;
  const Memory span{view.buffer, view.position() + std::min<int64_t>(last_row, 0),
                    static_cast<size_t>(std::abs(last_row) + view.columns * size)};
  usable_buffer(name, span, access, context);
  require(is_aligned(view.buffer, view.position(), size), "{} is in host memory that is not aligned to its elements",
          name);
}

bool is_aligned(void* buffer, size_t offset, size_t alignment) {
  return (reinterpret_cast<uintptr_t>(ask<void*>(buffer, CL_MEM_HOST_PTR)) | offset) % alignment == 0;
}

cl_mem parent_of(void* buffer) { return ask<cl_mem>(buffer, CL_MEM_ASSOCIATED_MEMOBJECT); }

void require_apart(const char* name, const View& read, const View& written) {
  require(read.empty() || read.buffer == written.buffer || !overlap(in_whole_buffer(read), in_whole_buffer(written)),
          "{} overlaps the result through a sub-buffer; they must share no memory", name);
}

}  // namespace nybble::impl::opencl
