#include "harness/timer/cublas.hpp"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fmt/core.h>

#include <library_types.h>
#include <stdexcept>

namespace nybble::harness {
namespace {

// From cublas_api.h, which comes with cuBLAS and so may be missing.
using Handle = struct cublasContext*;
using Gemm = int(Handle, int, int, int, int, int, const void*, const void*, cudaDataType, int, const void*,
                 cudaDataType, int, const void*, void*, cudaDataType, int, int, int);
constexpr int as_it_is = 0;
constexpr int transposed = 1;
constexpr int compute_in_f32 = 68;
constexpr int default_algorithm = -1;

// What its manual recommends for Hopper. With a workspace of ours, it allocates nothing inside a graph.
constexpr size_t workspace_bytes = size_t{32} << 20;

class Cublas final : public DenseProduct {
 public:
  Cublas(void* library, const Device& device, void* stream) : library_(library), workspace_(device, workspace_bytes) {
    Handle handle = nullptr;
    call<int(Handle*)>("cublasCreate_v2", &handle);
    handle_.reset(handle, find<int(Handle)>("cublasDestroy_v2"));
    call<int(Handle, void*)>("cublasSetStream_v2", handle, stream);
    call<int(Handle, void*, size_t)>("cublasSetWorkspace_v2", handle, workspace_.data(), workspace_bytes);
  }

  // cuBLAS is column-major, so this is the transpose of y = x * w^T.
  void multiply(const View& x, const View& w, const View& y) override {
    const cudaDataType type = x.dtype == DType::f32 ? CUDA_R_32F : x.dtype == DType::f16 ? CUDA_R_16F : CUDA_R_16BF;
    const float one = 1;
    const float zero = 0;
    const auto m = static_cast<int>(x.rows);
    const auto n = static_cast<int>(w.rows);
    const auto k = static_cast<int>(w.columns);
    call<Gemm>("cublasGemmEx", handle_.get(), transposed, as_it_is, n, m, k, &one, address_of(memory_of(w)), type, k,
               address_of(memory_of(x)), type, k, &zero, address_of(memory_of(y)), type, n, compute_in_f32,
               default_algorithm);
  }

 private:
  template <class Function>
  Function* find(const char* name) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) throw std::runtime_error(fmt::format("this cuBLAS lacks {}; pass --no-cublas", name));
    return reinterpret_cast<Function*>(function);
  }

  template <class Function, class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int status = find<Function>(name)(arguments...); status != 0) {
      throw std::runtime_error(
          fmt::format("{} failed with status {}; pass --no-cublas to go on without it", name, status));
    }
  }

  void* library_;
  Buffer workspace_;
  std::shared_ptr<cublasContext> handle_;
};

}  // namespace

std::unique_ptr<DenseProduct> load_cublas(const Device& device, void* stream) {
  void* library = dlopen(fmt::format("libcublas.so.{}", CUDART_VERSION / 1000).c_str(), RTLD_LAZY);
  return library == nullptr ? nullptr : std::make_unique<Cublas>(library, device, stream);
}

}  // namespace nybble::harness
