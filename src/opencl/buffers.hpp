// What a caller's buffer must be like. A kernel would read or write a wrong one without a word.
#pragma once

#include "core/view.hpp"
#include "opencl/calls.hpp"

namespace nybble::impl::opencl {

enum class Access { kernel_read, kernel_write, host_read, host_write };

// The buffer of `memory`, if it holds all of it, is in that context and allows the access.
cl_mem usable_buffer(const char* name, const Memory& memory, Access access, cl_context context);
void require_usable(const char* name, const View& view, Access access, cl_context context);

// A buffer is well aligned, unless it is the caller's own memory.
bool is_aligned(void* buffer, size_t offset, size_t alignment);

// The buffer that this one is a part of; null if it is whole.
cl_mem parent_of(void* buffer);

// Core compares handles, and so misses an overlap through a sub-buffer.
void require_apart(const char* name, const View& read, const View& written);

}  // namespace nybble::impl::opencl
