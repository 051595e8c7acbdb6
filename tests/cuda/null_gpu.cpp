// A null GPU. Preloaded, it answers for the CUDA runtime and driver, NVML, cuBLAS and cuDNN, so that torch's CUDA
// build runs without a card. Kernels do nothing, and device memory is address space that nobody touches.
// NULL_GPU_SM, NULL_GPU_GB and NULL_GPU_NAME say which card it is, and NULL_GPU_DRIVER the CUDA version of its driver.
// Each function declares only the leading arguments that it uses, which C's calling convention allows.
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>
#include <vector_types.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr int OK = 0, OUT_OF_MEMORY = 2, OLD_DRIVER = 35;
constexpr size_t MIB = 1 << 20, PAGE = 2 * MIB, CONTEXT = 528 * MIB;
constexpr int PROCESSORS = 132, THREADS = 1024, REGISTERS = 65536;

thread_local int64_t syncs;  // times that this thread would have waited for the device
thread_local int64_t pageable_here;  // this thread's copies from or to host memory that is not pinned
std::atomic<int64_t> device_syncs, pageable_copies;  // of any thread; the first waits for every stream
std::atomic<int64_t> launches, matrix_flop, attention_calls, attention_graphs, widest_batched_product;
std::atomic<size_t> taken{CONTEXT};
std::mutex lock;
std::map<void*, size_t> allocations;
std::map<const char*, size_t> pinned;

double setting(const char* name, double usual) {
    const char* text = getenv(name);
    return text ? atof(text) : usual;
}

size_t capacity() { return setting("NULL_GPU_GB", 80) * 1e9; }
int sm() { return setting("NULL_GPU_SM", 90); }
int driver_version() { return setting("NULL_GPU_DRIVER", 13000); }
bool has_values() { return getenv("NULL_GPU_VALUES"); }  // values.py then fills device memory

int shared_memory() {  // that a block may ask for
    if (sm() == 90 || sm() == 100) return 227 << 10;
    return (sm() == 80 ? 163 : 99) << 10;
}

bool is_pinned(const void* address, size_t n) {  // within one registration
    std::lock_guard<std::mutex> guard(lock);
    const char* start = static_cast<const char*>(address);
    auto next = pinned.upper_bound(start);
    if (next == pinned.begin()) return false;
    --next;
    return start + n <= next->first + next->second;
}

void* address_space(size_t n) {
    void* start = mmap(nullptr, n + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return reinterpret_cast<void*>((reinterpret_cast<size_t>(start) / PAGE + 1) * PAGE);
}

bool take(size_t n) {
    if (taken + n > capacity()) return false;
    taken += n;
    return true;
}

template <class T, class V>
int answer(T* place, V value) {
    if (place) *place = value;
    return OK;
}

int launch() {
    launches++;
    return OK;
}

int launch(dim3 grid, dim3 block, size_t shared) {
    bool fits = grid.x && grid.y && grid.z && grid.x <= INT32_MAX && std::max(grid.y, grid.z) <= UINT16_MAX;
    if (fits && block.x * block.y * block.z <= THREADS && shared <= size_t(shared_memory())) return launch();
    fprintf(stderr, "this card cannot launch a grid of %u x %u x %u with %zu bytes of shared memory\n", grid.x, grid.y,
            grid.z, shared);
    abort();  // many callers would not look at an error code
}

thread_local cudaLaunchConfig_t pushed;  // what stood between a launch's angle brackets

int product(int64_t m, int64_t n, int64_t k, int64_t batch = 1) {
    matrix_flop += 2 * m * n * k * batch;
    if (batch > 1) widest_batched_product = std::max<int64_t>(widest_batched_product, std::min(m, n));
    return launch();
}

int succeed() { return OK; }

struct Matrix {
    int64_t rows, columns;
};

}  // namespace

#define SUCCEEDS(name) int name() { return OK; }
#define MAKES_A_HANDLE(name) int name(void** handle) { return answer(handle, calloc(1, 64)); }
#define LAUNCHES(name) int name() { return launch(); }
#define WAITS(name) int name() { syncs++; return OK; }

extern "C" {

// What the tests read.
int64_t null_gpu_syncs() { return syncs; }
int64_t null_gpu_device_syncs() { return device_syncs; }
int64_t null_gpu_pageable_copies() { return pageable_copies; }
int64_t null_gpu_pageable_here() { return pageable_here; }
int64_t null_gpu_attention_graphs() { return attention_graphs; }
int64_t null_gpu_launches() { return launches; }
int64_t null_gpu_matrix_flop() { return matrix_flop; }
int64_t null_gpu_attention_calls() { return attention_calls; }
int64_t null_gpu_widest_batched_product() { return widest_batched_product; }

// Which card this is.
int cudaGetDeviceCount(int* n) { return driver_version() < 13000 ? OLD_DRIVER : answer(n, 1); }
int nvmlDeviceGetCount_v2(int* n) { return answer(n, 1); }
int cudaGetDevice(int* index) { return answer(index, 0); }
int cuDeviceGet(int* index) { return answer(index, 0); }
int cuCtxGetDevice(int* index) { return answer(index, 0); }
int cudaDriverGetVersion(int* version) { return answer(version, driver_version()); }
int cudaRuntimeGetVersion(int* version) { return answer(version, 13000); }
int cuDriverGetVersion(int* version) { return answer(version, driver_version()); }

int cudaGetDeviceProperties(cudaDeviceProp* card) {
    *card = {};
    const char* name = getenv("NULL_GPU_NAME");
    snprintf(card->name, sizeof card->name, "null %s", name ? name : "GPU");
    card->major = sm() / 10;
    card->minor = sm() % 10;
    card->integrated = sm() == 121;  // a DGX Spark
    card->totalGlobalMem = capacity();
    card->multiProcessorCount = PROCESSORS;
    card->warpSize = 32;
    card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = THREADS;
    card->maxThreadsDim[2] = 64;
    card->maxThreadsPerMultiProcessor = 2 * THREADS;
    card->maxBlocksPerMultiProcessor = 32;
    card->maxGridSize[0] = INT32_MAX;
    card->maxGridSize[1] = card->maxGridSize[2] = UINT16_MAX;
    card->regsPerBlock = card->regsPerMultiprocessor = REGISTERS;
    card->sharedMemPerBlock = 48 << 10;
    card->sharedMemPerBlockOptin = shared_memory();
    card->sharedMemPerMultiprocessor = shared_memory() + 1024;
    card->l2CacheSize = 50 * MIB;
    card->memoryBusWidth = 5120;
    return OK;
}

int cudaDeviceGetAttribute(int* value, int attribute) {
    static const std::map<int, int> known = {
        {cudaDevAttrComputeCapabilityMajor, sm() / 10},
        {cudaDevAttrComputeCapabilityMinor, sm() % 10},
        {cudaDevAttrMultiProcessorCount, PROCESSORS},
        {cudaDevAttrWarpSize, 32},
        {cudaDevAttrMaxThreadsPerBlock, THREADS},
        {cudaDevAttrMaxBlockDimX, THREADS},
        {cudaDevAttrMaxBlockDimY, THREADS},
        {cudaDevAttrMaxThreadsPerMultiProcessor, 2 * THREADS},
        {cudaDevAttrMaxGridDimX, INT32_MAX},
        {cudaDevAttrMaxGridDimY, UINT16_MAX},
        {cudaDevAttrMaxGridDimZ, UINT16_MAX},
        {cudaDevAttrMaxRegistersPerBlock, REGISTERS},
        {cudaDevAttrMaxRegistersPerMultiprocessor, REGISTERS},
        {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, shared_memory()},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, shared_memory() + 1024},
        {cudaDevAttrClockRate, 1980000},
        {cudaDevAttrMemoryClockRate, 2619000},
        {cudaDevAttrGlobalMemoryBusWidth, 5120},
    };
    return answer(value, known.count(attribute) ? known.at(attribute) : 0);
}

int cuDeviceGetAttribute(int* value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuGetErrorString(int, const char** text) { return answer(text, "an error on the null GPU"); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return answer(flags, 0) + answer(active, 1); }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t, int* status) {
    void* ours = dlsym(RTLD_DEFAULT, name);
    return answer(function, ours ? ours : reinterpret_cast<void*>(succeed)) + answer(status, OK);
}

MAKES_A_HANDLE(cuCtxGetCurrent)
MAKES_A_HANDLE(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuInit)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetComputeRunningProcesses)
SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)

// Memory: counted against the card's capacity, in plain allocations or in the pages of expandable segments.
int cudaMemGetInfo(size_t* free, size_t* total) { return answer(free, capacity() - taken) + answer(total, capacity()); }

int cudaMalloc(void** address, size_t n) {
    if (!take(n)) return OUT_OF_MEMORY;
    std::lock_guard<std::mutex> guard(lock);
    *address = address_space(n);
    allocations[*address] = n;
    return OK;
}

int cudaFree(void* address) {
    std::lock_guard<std::mutex> guard(lock);
    taken -= allocations[address];
    allocations.erase(address);
    syncs++;
    device_syncs++;
    return OK;
}

int cuMemCreate(size_t* handle, size_t n) { return take(n) ? answer(handle, n) : OUT_OF_MEMORY; }

int cuMemRelease(size_t handle) {
    taken -= handle;
    return OK;
}

int cuMemAddressReserve(void** address, size_t n) { return answer(address, address_space(n)); }
int cuMemGetAllocationGranularity(size_t* n) { return answer(n, PAGE); }

int cudaHostRegister(const char* address, size_t n) {
    std::lock_guard<std::mutex> guard(lock);
    pinned[address] = n;
    return OK;
}

int cudaHostUnregister(const char* address) {
    std::lock_guard<std::mutex> guard(lock);
    return pinned.erase(address) ? OK : cudaErrorHostMemoryNotRegistered;
}

int cudaHostAlloc(char** address, size_t n) {
    *address = static_cast<char*>(address_space(n));
    return cudaHostRegister(*address, n);
}

int cuPointerGetAttribute(void** on_device, int, void* address) { return answer(on_device, address); }

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* address) {
    if (!is_pinned(address, 1)) return answer(attributes, cudaPointerAttributes{});
    return answer(attributes, cudaPointerAttributes{cudaMemoryTypeHost, 0, address, address});
}

// A fetched scalar reads as 1, so that a loss and a norm are finite, and a fetched array as zeros.
// Large copies are left out: they would touch the memory of a model that this machine cannot hold.
int cudaMemcpyAsync(void* to, const void* from, size_t n, int direction) {
    const void* host = direction == cudaMemcpyHostToDevice ? from : direction == cudaMemcpyDeviceToHost ? to : nullptr;
    const bool fetches_a_scalar = direction == cudaMemcpyDeviceToHost && n <= sizeof(double);
    if (host && !fetches_a_scalar && !is_pinned(host, n)) {
        pageable_here++;
        pageable_copies++;
    }
    if (has_values()) {
        memmove(to, from, n);
        return OK;
    }
    if (direction != cudaMemcpyDeviceToHost || n > MIB) return OK;
    if (n == sizeof(double)) return answer(static_cast<double*>(to), 1);
    if (n == sizeof(float)) return answer(static_cast<float*>(to), 1);
    memset(to, 0, n);
    return OK;
}

SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemAddressFree)
SUCCEEDS(cudaFreeHost)

// Streams and events: all work is done as soon as it is issued.
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return answer(least, 0) + answer(most, -5); }
int cudaStreamIsCapturing(void*, int* capturing) { return answer(capturing, 0); }
int cuStreamIsCapturing(void*, int* capturing) { return answer(capturing, 0); }
int cudaStreamGetCaptureInfo(void*, int* capturing) { return answer(capturing, 0); }
int cudaEventElapsedTime(float* milliseconds) { return answer(milliseconds, 5); }

int cudaDeviceSynchronize() {
    syncs++;
    device_syncs++;
    return OK;
}

WAITS(cudaStreamSynchronize)
WAITS(cudaEventSynchronize)
MAKES_A_HANDLE(cudaStreamCreate)
MAKES_A_HANDLE(cudaStreamCreateWithPriority)
MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaEventCreateWithFlags)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// Kernels: torch's own come through the runtime, and Triton's through the driver.
int cudaFuncGetAttributes(cudaFuncAttributes* kernel) {
    *kernel = {};
    kernel->ptxVersion = kernel->binaryVersion = sm() == 89 ? 86 : sm() == 121 ? 120 : sm();  // what torch is built for
    kernel->maxThreadsPerBlock = THREADS;
    return OK;
}

int cuFuncGetAttribute(int* value, int attribute) {
    constexpr int MOST_THREADS = 0, REGISTERS_A_THREAD = 4;
    return answer(value, attribute == MOST_THREADS ? THREADS : attribute == REGISTERS_A_THREAD ? 32 : 0);
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return answer(blocks, 2); }

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed = {grid, block, shared, stream};
    return OK;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared = pushed.dynamicSmemBytes;
    return answer(stream, pushed.stream);
}

int cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t shared) { return launch(grid, block, shared); }
int __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t shared) { return launch(grid, block, shared); }
int cudaLaunchKernelExC(const cudaLaunchConfig_t* c) { return launch(c->gridDim, c->blockDim, c->dynamicSmemBytes); }

int cuLaunchKernel(void*, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k, unsigned shared) {
    return launch({x, y, z}, {i, j, k}, shared);
}

int cuLaunchKernelEx(const unsigned* c) { return launch({c[0], c[1], c[2]}, {c[3], c[4], c[5]}, c[6]); }

MAKES_A_HANDLE(cuModuleLoad)
MAKES_A_HANDLE(cuModuleLoadData)
MAKES_A_HANDLE(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cuTensorMapEncodeIm2col)

// cuBLAS: every product's FLOP are counted.
using Any = void*;

int cublasGemmEx(Any, int, int, int m, int n, int k) { return product(m, n, k); }
int cublasSgemmEx(Any, int, int, int m, int n, int k) { return product(m, n, k); }
int cublasSgemm_v2(Any, int, int, int m, int n, int k) { return product(m, n, k); }

int cublasSgemmStridedBatched(Any, int, int, int m, int n, int k, Any, Any, int, int64_t, Any, int, int64_t, Any, Any,
                              int, int64_t, int batch) {
    return product(m, n, k, batch);
}

int cublasGemmStridedBatchedEx(Any, int, int, int m, int n, int k, Any, Any, int, int, int64_t, Any, int, int, int64_t,
                               Any, Any, int, int, int64_t, int batch) {
    return product(m, n, k, batch);
}

int cublasLtMatrixLayoutCreate(Matrix** layout, int, int64_t rows, int64_t columns) {
    return answer(layout, new Matrix{rows, columns});
}

int cublasLtMatrixLayoutDestroy(Matrix* layout) {
    delete layout;
    return OK;
}

int cublasLtMatmul(Any, Any, Any, Any, Matrix* a, Any, Any, Any, Any, Any, Any, Matrix* out) {
    return product(out->rows, out->columns, a->rows * a->columns / out->rows);
}

int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int* found) { return answer(found, 1); }

LAUNCHES(cublasStrsmBatched)
LAUNCHES(cublasStrsm_v2)
MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cublasLtCreate)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)

// cuDNN, which torch uses for attention alone. It accepts every graph, with one engine that needs no workspace.
int cudnnBackendCreateDescriptor(int kind, void** descriptor) {
    constexpr int OPERATION_GRAPH = 15;
    attention_graphs += kind == OPERATION_GRAPH;
    return answer(descriptor, calloc(1, 8));
}

int cudnnBackendGetAttribute(Any, int, int type, int64_t asked, int64_t* found, void* values) {
    constexpr int INT64 = 3, DESCRIPTOR = 15;
    if (values && asked && type != DESCRIPTOR) memset(values, 0, type == INT64 ? 8 : 4);
    return answer(found, type == INT64 || type == DESCRIPTOR);
}

int cudnnBackendExecute() {
    attention_calls++;
    return launch();
}

MAKES_A_HANDLE(cudnnCreate)
SUCCEEDS(cudnnDestroy)
SUCCEEDS(cudnnGetStream)
SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendDestroyDescriptor)

}  // extern "C"
