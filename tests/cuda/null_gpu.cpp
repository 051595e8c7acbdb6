// A null H100. Preloaded, it answers for the CUDA runtime and driver, NVML, cuBLAS and cuDNN, so that torch's CUDA
// build runs without a card. Kernels do nothing, and device memory is address space that nobody touches.
// Each function declares only the leading arguments that it uses, which C's calling convention allows.
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr int OK = 0, OUT_OF_MEMORY = 2;
constexpr size_t MIB = 1 << 20, PAGE = 2 * MIB, CONTEXT = 528 * MIB;
constexpr int PROCESSORS = 132, THREADS = 1024, REGISTERS = 65536, SHARED = 232448;

thread_local int64_t syncs;  // times that this thread would have waited for the device
std::atomic<int64_t> launches, matrix_flop, attention_calls, widest_batched_product;
std::atomic<size_t> taken{CONTEXT};
std::mutex lock;
std::map<void*, size_t> allocations;

size_t capacity() {
    const char* gb = getenv("NULL_GPU_GB");
    return (gb ? atof(gb) : 80) * 1e9;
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
int64_t null_gpu_launches() { return launches; }
int64_t null_gpu_matrix_flop() { return matrix_flop; }
int64_t null_gpu_attention_calls() { return attention_calls; }
int64_t null_gpu_widest_batched_product() { return widest_batched_product; }

// Which card this is.
int cudaGetDeviceCount(int* n) { return answer(n, 1); }
int nvmlDeviceGetCount_v2(int* n) { return answer(n, 1); }
int cudaGetDevice(int* index) { return answer(index, 0); }
int cuDeviceGet(int* index) { return answer(index, 0); }
int cuCtxGetDevice(int* index) { return answer(index, 0); }
int cudaDriverGetVersion(int* version) { return answer(version, 13000); }
int cudaRuntimeGetVersion(int* version) { return answer(version, 13000); }
int cuDriverGetVersion(int* version) { return answer(version, 13000); }

int cudaGetDeviceProperties(cudaDeviceProp* card) {
    *card = {};
    strcpy(card->name, "null H100");
    card->major = 9;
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
    card->sharedMemPerBlockOptin = SHARED;
    card->sharedMemPerMultiprocessor = SHARED + 1024;
    card->l2CacheSize = 50 * MIB;
    card->memoryBusWidth = 5120;
    return OK;
}

int cudaDeviceGetAttribute(int* value, int attribute) {
    static const std::map<int, int> known = {
        {cudaDevAttrComputeCapabilityMajor, 9},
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
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, SHARED},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, SHARED + 1024},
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
    return OK;
}

int cuMemCreate(size_t* handle, size_t n) { return take(n) ? answer(handle, n) : OUT_OF_MEMORY; }

int cuMemRelease(size_t handle) {
    taken -= handle;
    return OK;
}

int cuMemAddressReserve(void** address, size_t n) { return answer(address, address_space(n)); }
int cuMemGetAllocationGranularity(size_t* n) { return answer(n, PAGE); }
int cudaHostAlloc(void** address, size_t n) { return answer(address, address_space(n)); }
int cuPointerGetAttribute(void** on_device, int, void* address) { return answer(on_device, address); }
int cudaPointerGetAttributes(cudaPointerAttributes* attributes) { return answer(attributes, cudaPointerAttributes{}); }

// A fetched scalar reads as 1, so that a loss and a norm are finite, and a fetched array as zeros.
// Large copies are left out: they would touch the memory of a model that this machine cannot hold.
int cudaMemcpyAsync(void* to, const void*, size_t n, int direction) {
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
SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)

// Streams and events: all work is done as soon as it is issued.
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return answer(least, 0) + answer(most, -5); }
int cudaStreamIsCapturing(void*, int* capturing) { return answer(capturing, 0); }
int cudaStreamGetCaptureInfo(void*, int* capturing) { return answer(capturing, 0); }
int cudaEventElapsedTime(float* milliseconds) { return answer(milliseconds, 5); }

WAITS(cudaDeviceSynchronize)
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
    kernel->ptxVersion = kernel->binaryVersion = 90;
    kernel->maxThreadsPerBlock = THREADS;
    return OK;
}

int cuFuncGetAttribute(int* value, int attribute) {
    constexpr int MOST_THREADS = 0, REGISTERS_A_THREAD = 4;
    return answer(value, attribute == MOST_THREADS ? THREADS : attribute == REGISTERS_A_THREAD ? 32 : 0);
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return answer(blocks, 2); }

LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
MAKES_A_HANDLE(cuModuleLoad)
MAKES_A_HANDLE(cuModuleLoadData)
MAKES_A_HANDLE(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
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
int cudnnBackendCreateDescriptor(int, void** descriptor) { return answer(descriptor, calloc(1, 8)); }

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
