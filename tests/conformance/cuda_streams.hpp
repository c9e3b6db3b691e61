#pragma once

#include <cuda_runtime_api.h>
#include <nybble/device.hpp>

#include <functional>
#include <memory>
#include <stdexcept>

namespace nybble::conformance {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using Stream = std::shared_ptr<CUstream_st>;
using Graph = std::shared_ptr<CUgraphExec_st>;

// Not ordered with the default stream, so work that strays there is not covered up.
inline Stream side_stream(const Device& device) {
  check(cudaSetDevice(device.info().index));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

// In the strictest mode, where allocating or synchronizing fails the capture.
inline Graph capture(const Stream& stream, const std::function<void()>& enqueue) {
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  cudaGraph_t graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    cudaStreamEndCapture(stream.get(), &graph);  // or every later test would fail too
    throw;
  }
  check(cudaStreamEndCapture(stream.get(), &graph));
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, 0));
  check(cudaGraphDestroy(graph));
  return {executable, cudaGraphExecDestroy};
}

}  // namespace nybble::conformance
