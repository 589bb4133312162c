/* The extension kuberefit.kernels._passes: runs one pass over a table of tiles, on some threads.
   ../native.py is its only caller, and the table has been checked by whoever calls that. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <pthread.h>
#include <stdlib.h>

#include "mapped.h"
#include "steps.h"

enum { DIGEST, APPLY, MERGE, INSTALL, PUBLISH, PUBLISH_FP8, TO_STEPS, FROM_STEPS };
enum { DIGEST_MAPPED = FROM_STEPS + 1, APPLY_MAPPED, WRITE_MAPPED, KINDS };

/* The arguments are columns, one after another. Each pass takes those up to its last. */
enum { ADDRESS, SIZE, ITEM_SIZE, RUN_SIZE, PITCH, PATCH_ADDRESS, PATCH_SIZE };
enum { STAGED = PATCH_SIZE + 1, EXPECTED };
enum { NARROW = PATCH_SIZE + 1, FORMAT, SNAPSHOT, BASE, LIMIT };
enum { SCALES = LIMIT + 1, TOP, BOTTOM, LEFT, RIGHT, FIRST_ROW, FIRST_COLUMN };
/* Steps take one thread, and their output is the address of their Cursors. */
enum { BACKWARDS = PITCH + 1, STEP_COUNT };
/* Through a map, the source is the patch or the staged tile. */
enum { SKIP = RUN_SIZE + 1, START, HEIGHT, PLANE_PITCH, ROW_TABLE, COLUMN_TABLE, SHIFT, VALUES };
enum { SHARES_BYTES = VALUES + 1, SOURCE, SOURCE_SIZE };
static const int last_argument[KINDS] = {
    PITCH, PATCH_SIZE, PATCH_SIZE, EXPECTED, LIMIT, FIRST_COLUMN, PATCH_SIZE, STEP_COUNT,
    SHARES_BYTES, SOURCE_SIZE, SOURCE};
static const int result_columns[KINDS] = {1, 1, 1, 1, 4, 4, 2, 2, 1, 2, 1};

enum {
    MAX_THREADS = 64,
    BYTES_FOR_A_THREAD = 2 << 20, /* Less than this is not worth starting a thread. */
    BYTES_IN_A_BATCH = 256 << 10, /* Threads take small tiles several at a time. */
};

/* One call, shared by its threads. */
typedef struct {
    int kind;
    const Loops *loops;
    Py_ssize_t count, batch;
    const int64_t *arguments;
    int64_t *results;
    size_t scratch_size;
    Output output;
    _Atomic Py_ssize_t next; /* The first tile that no thread has taken. */
} Call;

/* An argument of tile `index` in `call`. */
#define NUMBER(column) call->arguments[(column) * call->count + index]
#define POINTER(column) (uint8_t *)(uintptr_t)NUMBER(column)

static void run_mapped(Call *call, Py_ssize_t index, uint32_t unit, void *scratch) {
    int64_t *result = call->results + index;
    MappedTile tile = {POINTER(ADDRESS), NUMBER(SIZE), unit, NUMBER(RUN_SIZE), NUMBER(SKIP),
                       NUMBER(START), NUMBER(HEIGHT), NUMBER(PLANE_PITCH),
                       (int64_t *)POINTER(ROW_TABLE), (int64_t *)POINTER(COLUMN_TABLE),
                       NUMBER(SHIFT), POINTER(VALUES), NUMBER(SHARES_BYTES)};
    if (call->kind == DIGEST_MAPPED) {
        *result = digest_mapped(call->loops, &tile, scratch);
    } else if (call->kind == WRITE_MAPPED) {
        *result = write_mapped(call->loops, &tile, POINTER(SOURCE));
    } else {
        Changes changes = apply_mapped(&tile, (Patch){POINTER(SOURCE), NUMBER(SOURCE_SIZE)});
        result[0] = changes.tile;
        result[call->count] = changes.live;
    }
}

static void run_tile(Call *call, Py_ssize_t index, void *scratch) {
    int64_t *result = call->results + index;
    uint32_t unit = NUMBER(ITEM_SIZE) < 8 ? NUMBER(ITEM_SIZE) : 8;
    if (call->kind >= DIGEST_MAPPED) {
        run_mapped(call, index, unit, scratch);
        return;
    }
    Tile tile = {POINTER(ADDRESS), NUMBER(SIZE), unit, NUMBER(RUN_SIZE), NUMBER(PITCH)};
    if (call->kind == DIGEST) {
        *result = digest_tile(call->loops, tile);
        return;
    }
    Patch patch = {POINTER(PATCH_ADDRESS), NUMBER(PATCH_SIZE)};
    if (call->kind == APPLY) {
        *result = apply_patch(tile, patch);
    } else if (call->kind == MERGE) {
        *result = merge_patch(tile, POINTER(PATCH_ADDRESS), patch.size, scratch);
    } else if (call->kind == TO_STEPS || call->kind == FROM_STEPS) {
        Cursors *cursors = (Cursors *)call->output.address;
        Recoded recoded =
            call->kind == TO_STEPS
                ? encode_steps(tile, patch, cursors)
                : decode_steps(tile, NUMBER(STEP_COUNT), NUMBER(BACKWARDS), cursors, scratch);
        result[0] = recoded.size;
        result[call->count] = recoded.change;
    } else if (call->kind == INSTALL) {
        *result = install_tile(call->loops, tile, patch, POINTER(STAGED), NUMBER(EXPECTED));
    } else {
        Publication job = {tile,          NUMBER(NARROW), NUMBER(FORMAT), POINTER(SNAPSHOT),
                           POINTER(BASE), patch,          NUMBER(LIMIT),  {0}};
        if (call->kind == PUBLISH_FP8)
            job.blocks = (Blocks){(uint32_t *)POINTER(SCALES), NUMBER(TOP), NUMBER(BOTTOM),
                                  NUMBER(LEFT), NUMBER(RIGHT), NUMBER(FIRST_ROW),
                                  NUMBER(FIRST_COLUMN)};
        Published published = publish_tile(call->loops, &job, scratch, &call->output);
        result[0] = published.digest;
        result[call->count] = published.patch_offset;
        result[2 * call->count] = published.patch_size;
        result[3 * call->count] = published.not_finite;
    }
}

/* A thread that gets no scratch memory leaves the tiles to the others. */
static void *take_tiles(void *shared) {
    Call *call = shared;
    void *scratch = malloc(call->scratch_size);
    if (!scratch) return NULL;
    for (Py_ssize_t first; (first = atomic_fetch_add(&call->next, call->batch)) < call->count;)
        for (Py_ssize_t index = first; index < first + call->batch && index < call->count; index++)
            run_tile(call, index, scratch);
    free(scratch);
    return NULL;
}

static void run_call(Call *call, int threads) {
    int64_t bytes = 1, largest = 1;
    /* The column with the patches' sizes, in the passes that do nothing but apply them. */
    int column = call->kind == APPLY ? PATCH_SIZE : call->kind == APPLY_MAPPED ? SOURCE_SIZE : 0;
    for (Py_ssize_t index = 0; index < call->count; index++) {
        int64_t size = NUMBER(SIZE);
        if (size > largest) largest = size;
        /* Each entry of about 4 bytes touches a cache line of 64. */
        bytes += !column ? size : NUMBER(column) > 0 ? 16 * NUMBER(column) : 0;
    }
    bool publishes = call->kind == PUBLISH || call->kind == PUBLISH_FP8;
    call->scratch_size = publishes ? scratch_size(largest) : 1;
    if (call->kind == DIGEST_MAPPED) call->scratch_size = largest;
    if (call->kind == MERGE) call->scratch_size = merge_scratch_size(largest);
    if (call->kind == FROM_STEPS) call->scratch_size = STEPS_SCRATCH_SIZE;
    call->batch = 1 + call->count * BYTES_IN_A_BATCH / bytes;
    if (threads > bytes / BYTES_FOR_A_THREAD) threads = bytes / BYTES_FOR_A_THREAD;
    if (threads > call->count) threads = call->count;
    if (threads > MAX_THREADS) threads = MAX_THREADS;

    pthread_t others[MAX_THREADS];
    int started = 0;
    while (started < threads - 1 && !pthread_create(&others[started], NULL, take_tiles, call))
        started++;
    take_tiles(call);
    while (started) pthread_join(others[--started], NULL);
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *args) {
    Call call = {0};
    Py_buffer arguments, results;
    unsigned long long out_address;
    int loops, threads;
    if (!PyArg_ParseTuple(args, "iiny*w*Ki", &call.kind, &loops, &call.count, &arguments, &results,
                          &out_address, &threads))
        return NULL;
    call.loops = find_loops(loops);
    call.arguments = arguments.buf;
    call.results = results.buf;
    call.output.address = (uint8_t *)(uintptr_t)out_address;
    bool valid = call.loops && call.kind >= 0 && call.kind < KINDS &&
                 arguments.len == 8 * call.count * (last_argument[call.kind] + 1) &&
                 results.len == 8 * call.count * result_columns[call.kind];
    if (valid) {
        PyThreadState *state = PyEval_SaveThread();
        run_call(&call, threads);
        PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&arguments);
    PyBuffer_Release(&results);
    if (!valid) return PyErr_Format(PyExc_ValueError, "The table does not fit the pass.");
    if (call.next < call.count) return PyErr_NoMemory();
    /* Python 3.12's Py_RETURN_NONE takes no reference, and 3.11 would abort when None runs out. */
    return Py_BuildValue("");
}

static PyObject *loops(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    int count = 0;
    while (find_loops(count)) count++;
    PyObject *names = PyTuple_New(count);
    for (int number = 0; names && number < count; number++) {
        PyObject *name = PyUnicode_FromString(loops_name(find_loops(number)));
        if (!name || PyTuple_SetItem(names, number, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, "Runs one pass over a table of tiles."},
    {"loops", loops, METH_NOARGS, "The names of the inner loops that this processor can run."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_passes", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__passes(void) {
    make_keys();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, DIGEST) || PyModule_AddIntMacro(module, APPLY) ||
                   PyModule_AddIntMacro(module, INSTALL) || PyModule_AddIntMacro(module, PUBLISH) ||
                   PyModule_AddIntMacro(module, PUBLISH_FP8) || PyModule_AddIntMacro(module, MERGE) ||
                   PyModule_AddIntMacro(module, TO_STEPS) || PyModule_AddIntMacro(module, FROM_STEPS) ||
                   PyModule_AddIntMacro(module, DIGEST_MAPPED) ||
                   PyModule_AddIntMacro(module, APPLY_MAPPED) ||
                   PyModule_AddIntMacro(module, WRITE_MAPPED)))
        Py_CLEAR(module);
    return module;
}
