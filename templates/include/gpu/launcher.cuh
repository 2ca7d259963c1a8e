// Enqueues the kernels of one call, which all take the same arguments.
#pragma once
#include "hardware.cuh"

namespace gpuscan {

#if __CUDA_ARCH_LIST__ >= 900
constexpr bool kHasClusters = true;
#else
constexpr bool kHasClusters = false;
#endif
constexpr unsigned kMaxClusterSize = 8;  // that every such GPU allows

// Remembers the first error, and launches nothing after it.
template <class Args> struct Launcher {
  using Kernel = void (*)(Args, int);
  Args args;
  cudaStream_t stream;
  cudaError_t error = cudaSuccess;
  bool starts_early = false;  // of the next kernel, which then calls await_previous_kernel
  unsigned cluster_size = 1;  // so many neighbouring blocks are sure to run at the same time

  cudaError_t enqueue(const void* address, dim3 blocks, dim3 threads, void** parameters, size_t shared_bytes) {
#if __CUDA_ARCH_LIST__ >= 900
    cudaLaunchAttribute attribute{};
    cudaStreamCaptureStatus capture;  // older drivers cannot capture an early start
    if (cluster_size > 1) {
      attribute.id = cudaLaunchAttributeClusterDimension;
      attribute.val.clusterDim = {cluster_size, 1, 1};
    } else if (starts_early && !cudaStreamIsCapturing(stream, &capture) && capture == cudaStreamCaptureStatusNone) {
      attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attribute.val.programmaticStreamSerializationAllowed = 1;
    }
    const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream, &attribute, 1};
    if (attribute.id != cudaLaunchAttributeIgnore) return cudaLaunchKernelExC(&config, address, parameters);
#endif
    return cudaLaunchKernel(address, blocks, threads, parameters, shared_bytes, stream);
  }

  void launch(Kernel kernel, Index blocks, int threads, int shared_bytes = 0, int level = 0) {
    const void* address = reinterpret_cast<const void*>(kernel);
    void* parameters[] = {&args, &level};
    if (!error && shared_bytes > 48 * 1024)
      error = cudaFuncSetAttribute(address, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (!error) error = enqueue(address, blocks, threads, parameters, shared_bytes);
    starts_early = false;
  }

  // Tag 0 asks for the scratch memory's first bytes to be cleared.
  void use_scratch(char* scratch, Word tag, Index bytes) {
    if (tag == 0 && bytes > 0) error = cudaMemsetAsync(scratch, 0, bytes, stream);
    args.scratch = scratch, args.tag = max(tag, Word(1));
  }

  // Null, or what went wrong.
  const char* outcome() const {
    if (!error) return nullptr;
    cudaGetLastError();  // clears it, or the next library to call the shared runtime would report it
    return cudaGetErrorString(error);
  }
};

}  // namespace gpuscan
