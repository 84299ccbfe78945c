// A GPU that computes nothing: the calls that PyTorch and Triton make to the CUDA runtime, the driver, cuBLAS, cuDNN
// and NCCL. Kernels are counted and never run, and whatever is copied to the host reads as zeros.
// null_gpu.py builds it, and adds a stub that just succeeds for every call that is not here.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// ---- Counters, read by null_gpu.py

long aten_launches, triton_launches, cublas_launches, cudnn_launches;
long copies, syncs, cudnn_plans, bad_grids, wrong_device_launches, pinned_bytes, nccl_bytes;

// ---- The card, described by the environment

static long setting(const char* name) { return atol(getenv(name)); }
#define CAPABILITY setting("NULL_GPU_CAPABILITY")
#define MEMORY setting("NULL_GPU_BYTES")
// What is left of it beside the CUDA context and other processes.
#define FREE_MEMORY (MEMORY - setting("NULL_GPU_TAKEN_BYTES"))
#define SHARED_MEMORY setting("NULL_GPU_SHARED_BYTES")
#define MOST_DEVICES 16

static __thread int current_device;

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_MEMORY;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_MEMORY + 1024;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return CAPABILITY / 10;
    case cudaDevAttrComputeCapabilityMinor: return CAPABILITY % 10;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* card, int device) {
  memset(card, 0, sizeof *card);
  strncpy(card->name, getenv("NULL_GPU_NAME"), sizeof card->name - 1);
  card->totalGlobalMem = MEMORY;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// Stores a result, and succeeds.
#define ANSWER(place, value) (*(place) = (value), 0)

cudaError_t cudaGetDeviceCount(int* count) {
  if (setting("NULL_GPU_DRIVER") < CUDART_VERSION / 1000 * 1000) return cudaErrorInsufficientDriver;
  return ANSWER(count, setting("NULL_GPU_COUNT"));
}
cudaError_t cudaDriverGetVersion(int* version) { return ANSWER(version, setting("NULL_GPU_DRIVER")); }
cudaError_t cudaRuntimeGetVersion(int* version) { return ANSWER(version, CUDART_VERSION); }
cudaError_t cudaGetDevice(int* device) { return ANSWER(device, current_device); }
cudaError_t cudaSetDevice(int device) { return ANSWER(&current_device, device); }
cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr which, int device) {
  return ANSWER(value, attribute(which));
}
CUresult cuDriverGetVersion(int* version) { return ANSWER(version, setting("NULL_GPU_DRIVER")); }
CUresult cuDeviceGetCount(int* count) { return ANSWER(count, setting("NULL_GPU_COUNT")); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return ANSWER(device, ordinal); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return ANSWER(value, attribute(which));
}
CUresult cuCtxGetCurrent(CUcontext* context) { return ANSWER(context, (CUcontext)16); }
#undef cuCtxGetDevice
CUresult cuCtxGetDevice(CUdevice* device) { return ANSWER(device, current_device); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return ANSWER(active, 1);
}

// ---- Memory: address space that is never touched, up to the card's size

typedef struct {
  size_t bytes;
  int device;
} Allocation;
// An allocation's record lies in the page before it.
#define PAGE 4096
static size_t allocated[MOST_DEVICES];

static void* reserve(size_t bytes) {
  void* start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) abort();
  return start;
}

// Books memory on the current device, and returns whether there was room.
static int take(size_t bytes) {
  if (allocated[current_device] + bytes > FREE_MEMORY) return 0;
  allocated[current_device] += bytes;
  return 1;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (!take(bytes)) return cudaErrorMemoryAllocation;
  Allocation* record = reserve(PAGE + bytes);
  *record = (Allocation){bytes, current_device};
  return ANSWER(pointer, (char*)record + PAGE);
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  Allocation* record = (Allocation*)((char*)pointer - PAGE);
  allocated[record->device] -= record->bytes;
  return munmap(record, PAGE + record->bytes);
}

// Expandable segments reserve address space first, and then map pages of memory into it.
CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
  return ANSWER(pointer, (CUdeviceptr)reserve(bytes));
}
CUresult cuMemAddressFree(CUdeviceptr pointer, size_t bytes) { return munmap((void*)pointer, bytes); }
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  return ANSWER(bytes, 2 << 20);
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  if (!take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  return ANSWER(handle, bytes + current_device);  // a page's size leaves the low bits free for the device
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  allocated[handle % MOST_DEVICES] -= handle - handle % MOST_DEVICES;
  return CUDA_SUCCESS;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  pinned_bytes += bytes;
  return ANSWER(pointer, reserve(bytes + 1));
}
cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  *unused = FREE_MEMORY - allocated[current_device];
  return ANSWER(total, MEMORY);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  copies++;
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind) {
  syncs++;
  return cudaMemcpyAsync(to, from, bytes, kind, NULL);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) { return copies++, cudaSuccess; }
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* pointer) {
  return ANSWER(attributes, ((struct cudaPointerAttributes){.device = current_device}));
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return ANSWER(status, CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  return ANSWER((CUdeviceptr*)value, pointer);
}

// Before it maps any, PyTorch asks NVML whether the GPU is part of an NVLink fabric. The answer stays zero: it is not.
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* bus, void** device) { return ANSWER(device, (void*)16); }

// ---- Streams and events

// A handle is unique, and its low bits are the device that was current when it was made.
static int new_handle(void* place) {
  static long last = 0x1000;
  return ANSWER((long*)place, __sync_add_and_fetch(&last, MOST_DEVICES) + current_device);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return syncs++, cudaSuccess; }
cudaError_t cudaDeviceSynchronize(void) { return syncs++, cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return syncs++, cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  new_handle(stream);
  return ANSWER((long*)stream, (long)*stream * MOST_DEVICES);  // PyTorch takes an odd handle for one of its own ids
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) { return new_handle(event); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) { return ANSWER(ms, 5); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return ANSWER(greatest, -5);
}

// PyTorch checks that a stream is recording between the start and the end of a CUDA graph.
static __thread enum cudaStreamCaptureStatus capture;
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return ANSWER(&capture, cudaStreamCaptureStatusActive);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  capture = cudaStreamCaptureStatusNone;
  return new_handle(graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  return ANSWER(status, capture);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  if (id) *id = 1;
  return ANSWER(status, capture);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) { return ANSWER(count, 1); }

// ---- Kernels

static int check_grid(unsigned x, unsigned y, unsigned z) {
  bad_grids += !x || !y || !z || x > INT32_MAX || y > 65535 || z > 65535;
  return 0;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* function) {
  int built_for = CAPABILITY == 89 ? 86 : CAPABILITY;  // PyTorch has no code of its own for Ada
  return ANSWER(attributes, ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024,
                                                         .numRegs = 32,
                                                         .ptxVersion = built_for,
                                                         .binaryVersion = built_for,
                                                         .maxDynamicSharedSizeBytes = SHARED_MEMORY}));
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function, int threads,
                                                                   size_t shared, unsigned flags) {
  return ANSWER(blocks, 2);
}

static int succeed(void) { return 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult* found) {
  if (found) *found = cudaDriverEntryPointSuccess;
  return ANSWER(function, dlsym(RTLD_DEFAULT, name) ?: (void*)succeed);
}

// What nvcc makes of kernel<<<grid, block>>>(...).
static __thread dim3 pushed_grid, pushed_block;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed_grid = grid;
  return ANSWER(&pushed_block, block);
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed_grid, *block = pushed_block, *shared = 0;
  return ANSWER(stream, NULL);
}
int __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, void* stream) {
  aten_launches++;
  return check_grid(grid.x, grid.y, grid.z);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
  return __cudaLaunchKernel(NULL, grid, block, arguments, shared, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return __cudaLaunchKernel(NULL, config->gridDim, config->blockDim, arguments, 0, NULL);
}
void** __cudaRegisterFatBinary(void* binary) {
  static void* handle;
  return &handle;
}

// Triton's and Inductor's kernels come through the driver.
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return new_handle(module); }
CUresult cuModuleLoad(CUmodule* module, const char* path) { return new_handle(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) { return new_handle(function); }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  int threads = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, registers = which == CU_FUNC_ATTRIBUTE_NUM_REGS;
  return ANSWER(value, threads ? 1024 : registers ? 32 : 0);
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void** arguments, void** extra) {
  triton_launches++;
  wrong_device_launches += (long)function % MOST_DEVICES != current_device;
  return check_grid(x, y, z);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, 0, 0, 0, 0, NULL, NULL, NULL);
}

// ---- cuBLAS, cuDNN and NCCL. Their headers are left out, so the few numbers needed from them are named here.

int cublasCreate_v2(void** handle) { return new_handle(handle); }
int cublasGetMathMode(void* handle, int* mode) { return ANSWER(mode, 0); }
size_t cublasLtGetVersion(void) { return 130100; }
int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* results, int* found) {
  return ANSWER(found, 1);
}

enum { EXECUTION_PLAN_DESCRIPTOR = 5, HEURISTIC_RESULTS = 202, TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15, TYPE_CHAR = 24 };

int cudnnCreate(void** handle) { return new_handle(handle); }
int cudnnGetStream(void* handle, void** stream) { return ANSWER(stream, NULL); }
int cudnnBackendExecute(void) { return cudnn_launches++, 0; }
int cudnnBackendCreateDescriptor(int type, void** descriptor) {
  cudnn_plans += type == EXECUTION_PLAN_DESCRIPTOR;
  return new_handle(descriptor);
}
// There is one engine for every graph, and all its numbers are 0.
int cudnnBackendGetAttribute(void* descriptor, int name, int type, int64_t wanted, int64_t* count, void* values) {
  if (count) *count = name == HEURISTIC_RESULTS || type == TYPE_DESCRIPTOR;
  if (values && wanted > 0 && type != TYPE_DESCRIPTOR && type != TYPE_CHAR)
    memset(values, 0, type == TYPE_INT64 ? 8 : 4);
  return 0;
}

typedef struct {
  char bytes[128];
} NcclId;
typedef struct {
  int size, rank, has_rings;
  char has_peer[MOST_DEVICES];
  size_t bytes;
} Communicator;

int ncclCommInitRankConfig(Communicator** made, int size, NcclId id, int rank, void* config) {
  *made = malloc(sizeof **made);
  return ANSWER(*made, ((Communicator){size, rank}));
}
int ncclCommInitRankScalable(Communicator** made, int size, int rank, int count, NcclId* ids, void* config) {
  return ncclCommInitRankConfig(made, size, *ids, rank, config);
}
// One process cannot know how many ranks chose its colour, so the parent's size stands in as an upper bound.
int ncclCommSplit(Communicator* parent, int colour, int key, Communicator** made, void* config) {
  if (colour < 0) return ANSWER(made, NULL);
  return ncclCommInitRankConfig(made, parent->size, (NcclId){0}, key, config);
}

// NCCL allocates its buffers outside PyTorch's allocator, and only when a connection is first used: those of the rings
// at a communicator's first collective, and those for a GPU of the same node at the first send to it. The sizes are
// from NVIDIA/nccl issue 1685.
enum { NCCL_CUDA_ERROR = 1, RING_BYTES = 512 << 20 };

static int connect_rings(Communicator* communicator) {
  if (communicator->size == 1 || communicator->has_rings) return 0;
  if (!take(RING_BYTES)) return NCCL_CUDA_ERROR;
  nccl_bytes += RING_BYTES, communicator->bytes += RING_BYTES;
  return ANSWER(&communicator->has_rings, 1);
}
static int connect_peer(Communicator* communicator, int peer) {
  long node = setting("NULL_GPU_COUNT"), bytes = setting("NULL_GPU_PEER_BYTES");
  int is_neighbour = peer != communicator->rank && peer / node == communicator->rank / node;
  if (!is_neighbour || communicator->has_peer[peer % node]) return 0;
  if (!take(bytes)) return NCCL_CUDA_ERROR;
  nccl_bytes += bytes, communicator->bytes += bytes;
  return ANSWER(&communicator->has_peer[peer % node], 1);
}

int ncclCommDestroy(Communicator* communicator) {
  allocated[current_device] -= communicator->bytes;
  return ANSWER(&communicator->bytes, 0);
}

int ncclAllReduce(void* from, void* to, size_t count, int type, int operation, Communicator* communicator) {
  return connect_rings(communicator);
}
int ncclReduceScatter(void* from, void* to, size_t count, int type, int operation, Communicator* communicator) {
  return connect_rings(communicator);
}
int ncclAllGather(void* from, void* to, size_t count, int type, Communicator* communicator) {
  return connect_rings(communicator);
}
int ncclSend(void* from, size_t count, int type, int peer, Communicator* communicator) {
  return connect_peer(communicator, peer);
}
int ncclAlltoAll(void* from, void* to, size_t count, int type, Communicator* communicator) {
  int error = 0;
  for (int peer = 0; peer < communicator->size; peer++) error |= connect_peer(communicator, peer);
  return error;
}
int ncclCommCount(Communicator* communicator, int* size) { return ANSWER(size, communicator->size); }
int ncclCommUserRank(Communicator* communicator, int* rank) { return ANSWER(rank, communicator->rank); }
int ncclCommGetAsyncError(Communicator* communicator, int* error) { return ANSWER(error, 0); }
