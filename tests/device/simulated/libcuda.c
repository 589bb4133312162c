/* The simulated GPU's memory, behind as much of CUDA's driver and of NVML as UCX calls.

   An address of the device cannot be read or written. Its bytes lie SPACE further on, in one memory
   file, so another process can map them as it would open an IPC handle. Like a network card's,
   UCX's copies wait for none of the streams in machine.py. */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SPACE (1ul << 38)
#define CONTEXT ((CUcontext)0x1000)
#define NEEDS_CONTEXT \
    if (!contexts) return CUDA_ERROR_INVALID_CONTEXT

enum { PAGE = 4096, MOST_ALLOCATIONS = 1 << 22 };

typedef struct {
    CUdeviceptr address;
    size_t size;
    enum { FREED, OWN, OPENED } state;
} Allocation;

typedef struct {
    int process, file;
    size_t offset, size;
} Handle;

/* What the tests read. Emulation moves bytes between the device and the host. */
_Atomic long emulated_bytes, ipc_bytes, opened_bytes, disturbed_recordings;
/* What they set. */
int recording_graph, refuses_handles;
CUdeviceptr start;

/* By address, since none is used twice. */
static Allocation allocations[MOST_ALLOCATIONS];
static _Atomic size_t count;
static size_t used;
static int file;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
static __thread int contexts;
static __thread CUstreamCaptureMode capture_mode;
static _Atomic int retained;

__attribute__((constructor)) static void begin(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    start = (CUdeviceptr)mmap(NULL, 2 * SPACE, PROT_NONE, flags, -1, 0);
    file = memfd_create("simulated-gpu", MFD_CLOEXEC);
    if (ftruncate(file, SPACE)) abort();
}

static size_t in_pages(size_t size) { return (size + !size + PAGE - 1) / PAGE * PAGE; }

static Allocation *find(CUdeviceptr address) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (allocations[middle].address <= address) low = middle + 1;
        else high = middle;
    }
    Allocation *found = allocations + low - 1;
    return low && found->state && address < found->address + found->size + !found->size ? found : 0;
}

static void *real(CUdeviceptr address) { return (void *)(address + (find(address) ? SPACE : 0)); }

/* Maps another process's bytes, or with -1 new ones. A page that nobody can reach follows them. */
static CUdeviceptr add(size_t size, int from, size_t offset) {
    pthread_mutex_lock(&adding);
    CUdeviceptr address = start + used;
    void *bytes = mmap((void *)(address + SPACE), in_pages(size), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_FIXED, from < 0 ? file : from, from < 0 ? used : offset);
    if (bytes == MAP_FAILED || count == MOST_ALLOCATIONS) abort();
    used += in_pages(size) + PAGE;
    allocations[count] = (Allocation){address, size, from < 0 ? OWN : OPENED};
    count++;
    pthread_mutex_unlock(&adding);
    return address;
}

CUdeviceptr allocate(size_t size) { return add(size, -1, 0); }

CUresult release(CUdeviceptr address) {
    Allocation *found = find(address);
    if (!found) return CUDA_ERROR_INVALID_VALUE;
    void *bytes = (void *)(address + SPACE);
    if (found->state == OWN) madvise(bytes, in_pages(found->size), MADV_REMOVE);
    else opened_bytes -= found->size;
    found->state = FREED;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    mmap(bytes, in_pages(found->size), PROT_NONE, flags, -1, 0);
    return CUDA_SUCCESS;
}

int has_context(void) { return contexts; }

/* For the calls that CUDA forbids while any thread records a graph, but in the relaxed mode. */
void disturb_recording(void) {
    disturbed_recordings += recording_graph && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

/* The device and its context */

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult code, const char **text) { return *text = "simulated", 0; }
CUresult cuDeviceGetCount(int *devices) { return *devices = 1, 0; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = number, 0; }
CUresult cuDeviceGetName(char *name, int room, CUdevice _) { return strncpy(name, "H100", room), 0; }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice _) { return memset(uuid, 7, sizeof *uuid), 0; }
CUresult cuDeviceTotalMem(size_t *size, CUdevice _) { return *size = SPACE, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *to, CUdevice _) { return retained++, *to = CONTEXT, 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice _) { return retained--, 0; }
CUresult cuCtxGetCurrent(CUcontext *to) { return *to = contexts ? CONTEXT : NULL, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts++, 0; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { return *id = 1, 0; }
CUresult cuCtxGetDevice(CUdevice *device) { NEEDS_CONTEXT; return *device = 0; }
CUresult cuCtxGetFlags(unsigned *flags) { NEEDS_CONTEXT; return *flags = 0; }

CUresult cuCtxPopCurrent(CUcontext *to) {
    NEEDS_CONTEXT;
    if (to) *to = CONTEXT;
    return contexts--, 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    return *flags = 0, *active = retained > 0, 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    return *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, 0;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *result) {
    return *function = NULL, *result = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND, 0;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

/* Memory */

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    NEEDS_CONTEXT;
    return disturb_recording(), *address = allocate(size), 0;
}

CUresult cuMemFree(CUdeviceptr address) { NEEDS_CONTEXT; return disturb_recording(), release(address); }
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) { NEEDS_CONTEXT; return 0; }
CUresult cuMemHostUnregister(void *address) { return 0; }
CUresult cuPointerSetAttribute(const void *to, CUpointer_attribute which, CUdeviceptr _) { return 0; }

CUresult cuMemGetAddressRange(CUdeviceptr *first, size_t *size, CUdeviceptr address) {
    NEEDS_CONTEXT;
    Allocation *found = find(address);
    if (!found) return CUDA_ERROR_NOT_FOUND;
    if (first) *first = found->address;
    if (size) *size = found->size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *to, CUpointer_attribute which, CUdeviceptr address) {
    Allocation *found = find(address), nothing = {0}, *own = found ? found : &nothing;
    switch (which) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(int *)to = found ? CU_MEMORYTYPE_DEVICE : 0; break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(int *)to = 0; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)to = found ? 0 : CU_DEVICE_INVALID; break;
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: *(int *)to = found != NULL; break;
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)to = found ? CONTEXT : NULL; break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)to = own->address; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)to = own->size; break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(uint64_t *)to = 0; break;
    default: fprintf(stderr, "The simulated driver lacks pointer attribute %d.\n", which); abort();
    }
    return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned n, CUpointer_attribute *which, void **to, CUdeviceptr at) {
    while (n--) cuPointerGetAttribute(to[n], which[n], at);
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    NEEDS_CONTEXT;
    Allocation *found = find(address);
    if (!found) return CUDA_ERROR_INVALID_VALUE;
    Handle own = {getpid(), file, found->address - start, found->size};
    return memcpy(handle, &own, sizeof own), 0;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    NEEDS_CONTEXT;
    Handle theirs;
    char path[64];
    memcpy(&theirs, &handle, sizeof theirs);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs.process, theirs.file);
    int opened = refuses_handles || theirs.process == getpid() ? -1 : open(path, O_RDWR);
    if (opened < 0) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    *address = add(theirs.size, opened, theirs.offset);
    opened_bytes += theirs.size;
    return close(opened), 0;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) { NEEDS_CONTEXT; return release(address); }

/* Copies, all of which are done at once */

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    NEEDS_CONTEXT;
    return emulated_bytes += size, memcpy(real(to), real(from), size), 0;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    NEEDS_CONTEXT;
    return ipc_bytes += size, memcpy(real(to), real(from), size), 0;
}

CUresult cuStreamCreate(CUstream *stream, unsigned _) { NEEDS_CONTEXT; return *stream = (void *)8, 0; }
CUresult cuStreamDestroy(CUstream stream) { return 0; }
CUresult cuStreamSynchronize(CUstream stream) { return disturb_recording(), 0; }
CUresult cuEventCreate(CUevent *event, unsigned _) { NEEDS_CONTEXT; return *event = (void *)8, 0; }
CUresult cuEventDestroy(CUevent event) { return 0; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return 0; }
CUresult cuEventQuery(CUevent event) { return 0; }

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback call, void *data, unsigned flags) {
    return call(stream, CUDA_SUCCESS, data), 0;
}

/* UCX links these, and has no use for them with plain allocations. */

int unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }
int invalid(void) { return CUDA_ERROR_INVALID_VALUE; }
int succeeds(void) { return 0; }

#define AS(function, name) __asm__(".globl " #name "\n.set " #name ", " #function);
AS(invalid, cuMemRetainAllocationHandle)
AS(unsupported, cuMemAddressFree) AS(unsupported, cuMemAddressReserve)
AS(unsupported, cuMemAllocManaged) AS(unsupported, cuMemCreate)
AS(unsupported, cuMemExportToShareableHandle) AS(unsupported, cuMemGetAllocationGranularity)
AS(unsupported, cuMemGetAllocationPropertiesFromHandle)
AS(unsupported, cuMemImportFromShareableHandle) AS(unsupported, cuMemMap)
AS(unsupported, cuMemPoolDestroy) AS(unsupported, cuMemPoolExportPointer)
AS(unsupported, cuMemPoolExportToShareableHandle)
AS(unsupported, cuMemPoolImportFromShareableHandle) AS(unsupported, cuMemPoolImportPointer)
AS(unsupported, cuMemPoolSetAccess) AS(unsupported, cuMemRangeGetAttribute)
AS(unsupported, cuMemRelease) AS(unsupported, cuMemSetAccess) AS(unsupported, cuMemUnmap)
AS(unsupported, cuMemcpyHtoD_v2)

/* NVML, of a GPU with no NVLink. UCX would then turn its reads by IPC off. */

int nvmlDeviceGetCount_v2(unsigned *devices) { return *devices = 1, 0; }
const char *nvmlErrorString(int code) { return "simulated"; }
int nvmlDeviceGetFieldValues(void *device, int n, void *values) { return memset(values, 0, 40 * n), 0; }
int nvmlDeviceGetPciInfo_v3(void *device, void *info) { return memset(info, 0, 68), 0; }
int nvml_unsupported(void) { return 3; }
AS(succeeds, nvmlInit_v2) AS(succeeds, nvmlShutdown) AS(succeeds, nvmlDeviceGetHandleByIndex_v2)
AS(nvml_unsupported, nvmlDeviceGetGpuFabricInfo) AS(nvml_unsupported, nvmlDeviceGetGpuFabricInfoV)
AS(nvml_unsupported, nvmlDeviceGetNvLinkRemotePciInfo_v2)
