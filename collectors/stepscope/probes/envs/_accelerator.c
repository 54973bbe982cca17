/* The commonest step of fast_path.py, in C: one that ends no episode and shows nothing unusual.
 *
 * An emulator or a learner leaves the CPU's caches cold, and then each call into numpy or struct
 * costs a microsecond. This reads and writes the slots of the same objects as the Python code, and
 * hands over to that code any step that it cannot record whole. Without it, the rows are the same.
 */
#define Py_LIMITED_API 0x030B0000 /* for the buffer protocol; Python 3.9 has all that is used */
#include <Python.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>
#include <time.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the rows are little-endian"
#endif

#if PY_VERSION_HEX < 0x030B0000 /* whose headers hide the buffer protocol from the limited API */
typedef struct {
    void *buf;
    PyObject *obj;
    Py_ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    Py_ssize_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;
PyAPI_FUNC(int) PyObject_GetBuffer(PyObject *, Py_buffer *, int);
PyAPI_FUNC(void) PyBuffer_Release(Py_buffer *);
#define PyBUF_WRITABLE 0x1
#endif
#ifndef METH_FASTCALL
#define METH_FASTCALL 0x80
#endif

/* As in store/schema.py and tripwires.py. The sketch is followed by the wires' pixels, and then by
 * the bright and the dark pixel of `Contrast`. */
enum { ROW = 1, STEP = 2, SAME_ACTION = 32 };
enum { POINTS = 48, WIRES = 4, PAIRS = 12, MIN_ENERGY = 100 };
enum { LEVELLED = 4, SCRAMBLED = 8, ROUGHER = 16, STILL_BELOW = 32 };
enum { SKETCH_BYTES = 144, SAMPLED_BYTES = SKETCH_BYTES + 2 * PAIRS * WIRES + 2 };

typedef struct {
    int64_t start, end;
    double reward;
    uint64_t hash;
    uint32_t episode, step, member;
    uint8_t flags, terminated, truncated, kind;
} CallRow;

typedef struct {
    int64_t start;
    uint64_t hash;
    uint32_t episode, step, repeats, member;
    uint8_t sketch[SKETCH_BYTES];
    uint32_t key;
    uint8_t unused, spread, flags, kind;
} FrameRow;

/* The start of numpy's array, which is part of its ABI. `bind` checks it on a sample. */
typedef struct {
    PyObject_HEAD
    uint8_t *data;
    int ndim;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;
enum { C_CONTIGUOUS = 1 };

enum {
    CALLBACKS, STATE, WRITER, TRACK, IMAGE, RETENTION, VECTOR, TAPE, /* classes with slots */
    INDICES, INTEGER, TOBYTES, HASH, BOOL, INT64, FLOAT32, FLOAT64, BOUND
};
static PyObject *bound[BOUND], *step_name;
static __thread int64_t start_in_flight;

/* The Python slots that this file uses. If one is renamed, `bind` fails and Python takes over. */
#define SLOTS(X)                                                                                 \
    X(CALLBACKS, env) X(CALLBACKS, on_failure) X(CALLBACKS, on_unusual) X(CALLBACKS, slow_step)  \
    X(CALLBACKS, state) X(STATE, image) X(STATE, size) X(STATE, stride) X(STATE, track)          \
    X(STATE, writer) X(WRITER, buffer) X(WRITER, limit) X(WRITER, offset) X(TRACK, episode)      \
    X(TRACK, step) X(IMAGE, _action) X(IMAGE, _indices) X(IMAGE, _key) X(IMAGE, _may_be_stack)   \
    X(IMAGE, _retention) X(IMAGE, _rows) X(IMAGE, _sketch) X(IMAGE, _spread)                     \
    X(IMAGE, _tolerance) X(IMAGE, digest) X(IMAGE, dtype) X(IMAGE, flags) X(IMAGE, previous)     \
    X(IMAGE, repeats) X(IMAGE, shape) X(RETENTION, before) X(RETENTION, last)                    \
    X(RETENTION, max_level) X(RETENTION, min_level) X(RETENTION, next_check)                     \
    X(IMAGE, _earlier) X(IMAGE, _is_lively) X(IMAGE, _next_step) X(STATE, limits)                \
    X(VECTOR, batch_limits) X(STATE, tape) X(TAPE, action_dtype) X(TAPE, action_head)            \
    X(TAPE, action_shape) X(TAPE, action_writer) X(TAPE, has_members) X(TAPE, action_bytes)      \
    X(TAPE, action_float_bytes)                                                                  \
    X(RETENTION, repeats_to_report) X(STATE, array_dtype) X(STATE, array_shape)                  \
    X(STATE, vector) X(VECTOR, after_reset) X(VECTOR, awaits_reset) X(VECTOR, batch_dtype)       \
    X(VECTOR, batch_shape) X(VECTOR, batches) X(VECTOR, call_writer) X(VECTOR, episode_writer)   \
    X(VECTOR, episodes) X(VECTOR, float_bytes) X(VECTOR, is_next_step) X(VECTOR, is_running)     \
    X(VECTOR, is_same_step) X(VECTOR, last_end) X(VECTOR, member_bytes) X(VECTOR, on_ends)       \
    X(VECTOR, resets) X(VECTOR, returns) X(VECTOR, scratch) X(VECTOR, starts) X(VECTOR, steps)
#define DECLARE(type, name) Py_ssize_t name;
static struct { SLOTS(DECLARE) } offsets;

#define SLOT(object, name) (*(PyObject **)((char *)(object) + offsets.name))
#define IS(object, type) ((object) != NULL && (PyObject *)Py_TYPE(object) == bound[type])
#define IS_ARRAY(object) ((object) != NULL && Py_TYPE(object) == Py_TYPE(bound[INDICES]))

/* Returns an int's value. Anything else sets an error, which is checked before the first write. */
static long long as_int(PyObject *value) { return PyLong_AsLongLong(value); }

/* Stores a reference in a slot, and returns the one that the slot held. */
static PyObject *swap(PyObject **slot, PyObject *value) {
    PyObject *old = *slot;
    *slot = value;
    return old;
}

static void release(PyObject **references, size_t count) {
    while (count--) Py_XDECREF(references[count]);
}
#define RELEASE(references) release(references, sizeof references / sizeof *references)

/* Returns the writer's next row, or NULL if it needs `reserve`. The writer keeps it mapped. */
static void *next_row(PyObject *writer, long long size) {
    if (!IS(writer, WRITER) || SLOT(writer, buffer) == NULL) return NULL;
    long long offset = as_int(SLOT(writer, offset));
    Py_buffer view;
    if (offset < 0 || offset % 8 || offset >= as_int(SLOT(writer, limit)) ||
        PyObject_GetBuffer(SLOT(writer, buffer), &view, PyBUF_WRITABLE) < 0)
        return NULL;
    void *row = offset <= view.len - size ? (char *)view.buf + offset : NULL;
    PyBuffer_Release(&view);
    return row;
}

static PyObject *next_offset(PyObject *writer, long long size) {
    return PyLong_FromLongLong(as_int(SLOT(writer, offset)) + size);
}

/* A row counts once its kind is set, also for a reader in another process. */
#define COMMIT(row, value) __atomic_store_n(&(row)->kind, value, __ATOMIC_RELEASE)

static int has_shape(const Array *array, PyObject *shape) {
    if (!shape || PyTuple_Size(shape) != array->ndim) return 0;
    for (int axis = 0; axis < array->ndim; axis++)
        if (as_int(PyTuple_GetItem(shape, axis)) != array->shape[axis]) return 0;
    return 1;
}

/* As `Bounds.is_far`, for `size` bytes of floats: one array, or a batch of them. */
static int is_far(PyObject *limits, const char *data, size_t size, int float_bytes) {
    if (!limits || !PyBytes_Check(limits) || (float_bytes != 4 && float_bytes != 8)) return 0;
    const char *low = PyBytes_AsString(limits), *high = low + PyBytes_Size(limits) / 2;
    size_t count = PyBytes_Size(limits) / 16, place = 0;
    int is_outside = 0;
    for (const char *at = data; count && at < data + size; at += float_bytes) {
        double value, least, most;
        float single;
        memcpy(&single, at, 4);
        if (float_bytes == 8) memcpy(&value, at, 8);
        else value = single;
        memcpy(&least, low + 8 * place, 8);
        memcpy(&most, high + 8 * place, 8);
        is_outside |= (value < least) | (value > most);
        place = place + 1 == count ? 0 : place + 1;
    }
    return is_outside;
}

static PyObject *hash_of_numbers(PyObject *array, PyObject *state) {
    /* An array that was unpickled has a dtype of its own, which is equal but not the same. */
    PyObject *dtype = SLOT(state, array_dtype);
    if (!has_shape((Array *)array, SLOT(state, array_shape)) || !dtype ||
        PyObject_RichCompareBool(((Array *)array)->dtype, dtype, Py_EQ) != 1)
        return NULL;
    long long size = as_int(SLOT(state, size)), stride = as_int(SLOT(state, stride));
    PyObject *data = PyObject_CallFunctionObjArgs(bound[TOBYTES], array, NULL), *digest = NULL;
    char *bytes;
    Py_ssize_t length;
    if (data && PyBytes_AsStringAndSize(data, &bytes, &length) == 0 && length == size) {
        int is_finite = 1; /* NaN and infinity have 127 or 255 in their exponent byte. */
        for (long long index = stride - 1; stride > 0 && index < size; index += stride)
            is_finite &= (bytes[index] & 127) != 127;
        if (is_finite && !is_far(SLOT(state, limits), bytes, size, stride))
            digest = PyObject_CallFunctionObjArgs(bound[HASH], data, NULL);
    }
    Py_XDECREF(data);
    return digest;
}

static PyObject *hash_of_frame(PyObject *frame, PyObject *image, uint8_t *sketch) {
    const Array *pixels = (Array *)frame, *indices = (Array *)SLOT(image, _indices);
    const Array *sample = (Array *)bound[INDICES];
    if (frame == SLOT(image, previous) || SLOT(image, _may_be_stack) != Py_False ||
        pixels->dtype != SLOT(image, dtype) || !(pixels->flags & C_CONTIGUOUS) ||
        !has_shape(pixels, SLOT(image, shape)) || !IS_ARRAY(SLOT(image, _indices)) ||
        indices->dtype != sample->dtype || indices->ndim != 1 ||
        indices->shape[0] != SAMPLED_BYTES || !(indices->flags & C_CONTIGUOUS))
        return NULL;
    size_t length = 1;
    for (int axis = 0; axis < pixels->ndim; axis++) length *= pixels->shape[axis];
    for (int point = 0; point < SAMPLED_BYTES; point++) {
        size_t index = ((size_t *)indices->data)[point];
        if (index >= length) return NULL;
        sketch[point] = pixels->data[index];
    }
    return PyObject_CallFunctionObjArgs(bound[HASH], frame, NULL);
}

static int has_same_sketch(PyObject *image, const uint8_t *sketch) {
    PyObject *before = SLOT(image, _sketch);
    return before && PyBytes_Size(before) == SAMPLED_BYTES &&
           memcmp(PyBytes_AsString(before), sketch, SAMPLED_BYTES) == 0;
}

/* As `tripped` in tripwires.py. */
static int trips_of(const uint8_t *now, const uint8_t *before, int is_lively) {
    int rough = 0, rough_before = 0, most_growth = 0;
    for (int point = 0; point < POINTS; point++) {
        int new = abs(now[point] - now[2 * POINTS + point]);
        int old = abs(before[point] - before[2 * POINTS + point]);
        rough += new, rough_before += old;
        if (is_lively && new - old > most_growth) most_growth = new - old;
    }
    int trips = ROUGHER * (3 * (rough - most_growth) > 4 * rough_before + POINTS);
    static const uint8_t black[POINTS / 3];
    if (!memcmp(now + 2 * POINTS / 3, black, sizeof black) &&
        memcmp(before + 2 * POINTS / 3, black, sizeof black))
        trips |= LEVELLED;
    if (is_lively && !memcmp(now + 2 * POINTS / 3, before + 2 * POINTS / 3, POINTS / 3))
        trips |= STILL_BELOW;
    for (int wire = 0; wire < WIRES; wire++) {
        int energy = 0, kept = 0, left = 0;
        for (int at = SKETCH_BYTES + 2 * PAIRS * wire, end = at + PAIRS; at < end; at++) {
            int new = now[at] - now[at + PAIRS], old = before[at] - before[at + PAIRS];
            energy += old * old, kept += old * new, left += new * new;
        }
        if (energy < MIN_ENERGY) continue;
        if (wire < 2) trips |= (1 << wire) * (8 * kept < -energy);
        else
            trips |= LEVELLED * (16 * left < energy) |
                     SCRAMBLED * (!is_lively && 5 * kept < 3 * energy);
    }
    return trips;
}

static const uint8_t *as_sampled(PyObject *bytes) {
    int fits = bytes && PyBytes_Check(bytes) && PyBytes_Size(bytes) == SAMPLED_BYTES;
    return fits ? (uint8_t *)PyBytes_AsString(bytes) : NULL;
}

static PyObject *tripped(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "tripped takes three arguments");
    const uint8_t *now = as_sampled(args[0]), *before = as_sampled(args[1]);
    return PyLong_FromLong(now && before ? trips_of(now, before, args[2] == Py_True) : 0);
}

/* Whether a new frame is only held, by the same condition as in `ImageTrack.record`. */
static int is_routine(PyObject *image, PyObject *retention, int64_t start, const uint8_t *sketch,
                      int is_same) {
    const uint8_t *before = as_sampled(SLOT(image, _sketch));
    if (!before || start >= as_int(SLOT(retention, next_check)) ||
        sketch[SAMPLED_BYTES - 2] - sketch[SAMPLED_BYTES - 1] <= as_int(SLOT(image, _tolerance)) ||
        trips_of(sketch, before, SLOT(image, _is_lively) == Py_True))
        return 0;
    long long level = 1; /* as the lower half of Adler-32 */
    for (int point = 0; !is_same && point < SKETCH_BYTES; point++) level += sketch[point];
    return is_same || (as_int(SLOT(retention, min_level)) < level &&
                       level < as_int(SLOT(retention, max_level)));
}

/* Slots and their new values. They are set together, and only once nothing can fail. */
typedef struct {
    int count;
    PyObject **slots[13], *values[13];
} Changes;

static void change(Changes *changes, PyObject **slot, PyObject *new_reference) {
    changes->slots[changes->count] = slot;
    changes->values[changes->count++] = new_reference;
}

static PyObject *new_ref(PyObject *value) {
    Py_XINCREF(value);
    return value;
}

typedef struct {
    PyObject *writer, *track, *image, *action, *observation, *digest;
    CallRow call;
    uint8_t sketch[SAMPLED_BYTES];
} Step;

static int plan_repeat(Step *step, PyObject *retention, FrameRow *row, Changes *changes) {
    PyObject *image = step->image, *before = SLOT(image, _action);
    row->repeats = as_int(SLOT(image, repeats)) + 1;
    if (row->repeats >= as_int(SLOT(retention, repeats_to_report)) || !before ||
        !(PyLong_CheckExact(step->action) ||
          PyType_IsSubtype(Py_TYPE(step->action), (PyTypeObject *)bound[INTEGER])))
        return 0;
    PyObject *index = PyNumber_Index(step->action);
    long long action = as_int(index);
    Py_XDECREF(index);
    row->flags |= before != Py_None && as_int(before) == action ? SAME_ACTION : 0;
    change(changes, &SLOT(image, _action), PyLong_FromLongLong(action));
    return 1;
}

/* Does as `ImageTrack.record`, for a routine frame or a brief repeat. `held` is (frame, hash). */
static int plan_frame(Step *step, PyObject *held, FrameRow *row, Changes *changes) {
    PyObject *image = step->image, *retention = SLOT(image, _retention);
    const CallRow *call = &step->call;
    if (!IS(retention, RETENTION) || !SLOT(image, digest) || !SLOT(image, _earlier)) return 0;
    *row = (FrameRow){call->start, call->hash, call->episode, call->step,
                      .key = as_int(SLOT(image, _key)), .spread = as_int(SLOT(image, _spread)),
                      .flags = as_int(SLOT(image, flags)) & ~SAME_ACTION};
    memcpy(row->sketch, step->sketch, SKETCH_BYTES);
    int is_same = has_same_sketch(image, step->sketch);
    if (PyLong_AsUnsignedLongLongMask(SLOT(image, digest)) == call->hash) {
        if (!plan_repeat(step, retention, row, changes)) return 0;
    } else if (PyLong_AsUnsignedLongLongMask(SLOT(image, _earlier)) != call->hash &&
               call->step < as_int(SLOT(image, _next_step)) &&
               is_routine(image, retention, call->start, step->sketch, is_same)) {
        if (!is_same)
            change(changes, &SLOT(image, _sketch),
                   PyBytes_FromStringAndSize((char *)step->sketch, SAMPLED_BYTES));
        change(changes, &SLOT(image, _earlier), new_ref(SLOT(image, digest)));
        change(changes, &SLOT(image, digest), new_ref(step->digest));
        change(changes, &SLOT(retention, before),
               new_ref(is_same ? Py_None : SLOT(retention, last)));
        change(changes, &SLOT(retention, last), new_ref(held));
    } else {
        return 0;
    }
    change(changes, &SLOT(image, repeats), PyLong_FromLongLong(row->repeats));
    change(changes, &SLOT(image, flags), PyLong_FromLongLong(row->flags));
    change(changes, &SLOT(image, previous), new_ref(step->observation));
    change(changes, &SLOT(SLOT(image, _rows), offset),
           next_offset(SLOT(image, _rows), sizeof *row));
    return 1;
}

static int write_rows(Step *step) {
    /* The tuple first: making it may collect garbage, and so let any code or thread run. */
    PyObject *held = step->image ? PyTuple_Pack(2, step->observation, step->digest) : NULL;
    CallRow *call = &step->call, *row = next_row(step->writer, sizeof *row);
    FrameRow seen, *picture = row && held ? next_row(SLOT(step->image, _rows), sizeof seen) : NULL;
    Changes changes = {0};
    call->hash = PyLong_AsUnsignedLongLongMask(step->digest);
    call->episode = as_int(SLOT(step->track, episode));
    call->step = as_int(SLOT(step->track, step)) + 1;
    int is_ordinary = row && row->start == call->start &&
                      (!step->image || (picture && plan_frame(step, held, &seen, &changes)));
    if (is_ordinary) {
        change(&changes, &SLOT(step->track, step), PyLong_FromLongLong(call->step));
        change(&changes, &SLOT(step->writer, offset), next_offset(step->writer, sizeof *row));
    }
    if ((is_ordinary = is_ordinary && !PyErr_Occurred())) {
        if (picture) {
            *picture = seen;
            COMMIT(picture, ROW);
        }
        *row = *call;
        COMMIT(row, STEP);
        for (int index = 0; index < changes.count; index++)
            changes.values[index] = swap(changes.slots[index], changes.values[index]);
    }
    release(changes.values, changes.count); /* Last, since it may run any code. */
    Py_XDECREF(held);
    return is_ordinary;
}

/* Writes an ordinary step, and returns whether it did. If not, its `digest` may be known. */
static int record(PyObject *state, PyObject *result, Step *step) {
    step->writer = SLOT(state, writer);
    step->track = SLOT(state, track);
    step->image = SLOT(state, image) == Py_None ? NULL : SLOT(state, image);
    if (!PyTuple_CheckExact(result) || PyTuple_Size(result) != 5 || !IS(step->track, TRACK) ||
        (step->image && !IS(step->image, IMAGE)))
        return 0;
    /* Hashing lets other threads run. */
    PyObject *held[] = {new_ref(step->writer), new_ref(step->track), new_ref(step->image)};
    step->observation = PyTuple_GetItem(result, 0);
    /* An episode's last step is checked and hashed here, and written by Python. */
    int is_last = PyObject_IsTrue(PyTuple_GetItem(result, 2)) ||
                  PyObject_IsTrue(PyTuple_GetItem(result, 3));
    if (IS_ARRAY(step->observation) && !(is_last && PyErr_Occurred())) {
        step->call.reward = PyFloat_AsDouble(PyTuple_GetItem(result, 1));
        if (step->call.reward != -1 || !PyErr_Occurred())
            step->digest = step->image
                               ? hash_of_frame(step->observation, step->image, step->sketch)
                               : hash_of_numbers(step->observation, state);
    }
    int is_done = step->digest && !is_last && write_rows(step);
    RELEASE(held);
    return is_done;
}

/* Reads the same clock as `time.perf_counter_ns` on Linux. */
static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void report_failure(PyObject *callbacks, int64_t start) {
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    PyErr_NormalizeException(&error[0], &error[1], &error[2]);
    if (error[2]) PyException_SetTraceback(error[1], error[2]);
    PyObject *nothing =
        PyObject_CallFunction(SLOT(callbacks, on_failure), "OiL", error[1], STEP, (long long)start);
    if (nothing == NULL) {
        RELEASE(error);
    } else {
        Py_DECREF(nothing);
        PyErr_Restore(error[0], error[1], error[2]);
    }
}

/* Whether an error is set that was raised into the program from outside, and so must go on. */
static int is_interrupted(void) {
    if (!PyErr_Occurred()) return 0;
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    PyErr_NormalizeException(&error[0], &error[1], &error[2]);
    if (error[2]) PyException_SetTraceback(error[1], error[2]);
    PyObject *module = PyImport_ImportModule("stepscope.interruptions");
    PyObject *held[] = {module, module ? PyObject_CallMethod(module, "is_interruption", "O", error[1])
                                       : NULL};
    int is_from_outside = held[1] != Py_False;
    if (held[1]) PyErr_Restore(error[0], error[1], error[2]);
    else RELEASE(error); /* Another has come meanwhile. */
    RELEASE(held);
    return is_from_outside;
}

#include "_tape.h"

static PyObject *take_step(PyObject *callbacks, PyObject *const *args, Py_ssize_t count,
                           PyObject *names) {
    if (count + (names ? PyTuple_Size(names) : 0) != 1 ||
        (!count && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, 0), "action")))
        return PyErr_Format(PyExc_TypeError, "step() takes one argument, 'action'");
    PyObject *state = SLOT(callbacks, state);
    Step step = {.action = args[0]};
    CallRow *call = &step.call, *row = begin_step(state, step.action);
    if (row == NULL) {
        if (is_interrupted()) return NULL;
        PyErr_Clear();
        return PyObject_CallFunctionObjArgs(SLOT(callbacks, slow_step), step.action, NULL);
    }
    PyObject *writer = new_ref(SLOT(state, writer)), *offset = new_ref(SLOT(writer, offset));
    /* The start goes to disk first: that is how a hang or a death is placed in this call. */
    int64_t outer_start = start_in_flight;
    start_in_flight = row->start = call->start = now();
    PyObject *result =
        PyObject_CallMethodObjArgs(SLOT(callbacks, env), step_name, step.action, NULL);
    call->end = now();
    start_in_flight = outer_start;
    if (result == NULL) {
        report_failure(callbacks, call->start);
    } else if (!record(state, result, &step)) {
        PyObject *unusual = result;
        if (is_interrupted()) {
            report_failure(callbacks, call->start);
            result = NULL;
        } else {
            PyErr_Clear();
            result = PyObject_CallFunction(SLOT(callbacks, on_unusual), "OOOOLLO", step.action,
                                           unusual, writer, offset, (long long)call->start,
                                           (long long)call->end,
                                           step.digest ? step.digest : Py_None);
        }
        Py_DECREF(unusual);
    }
    PyObject *held[] = {writer, offset, step.digest};
    RELEASE(held);
    return result;
}

static PyMethodDef step_method = {
    "step", (PyCFunction)(void (*)(void))take_step, METH_FASTCALL | METH_KEYWORDS,
    "step($self, /, action)\n--\n\n",
};

static PyObject *bind_method(PyMethodDef *method, PyObject *callbacks) {
    if (!IS(callbacks, CALLBACKS) || !IS(SLOT(callbacks, state), STATE))
        return PyErr_Format(PyExc_TypeError, "%R is no Callbacks with a State", callbacks);
    return PyCFunction_NewEx(method, callbacks, NULL);
}

static PyObject *make_step(PyObject *module, PyObject *callbacks) {
    return bind_method(&step_method, callbacks);
}

static PyObject *call_in_flight(PyObject *module, PyObject *nothing) {
    return PyLong_FromLongLong(start_in_flight);
}

#include "_hook.h"
#include "_vector_step.h"

static int find_slot(PyObject *type, const char *name, Py_ssize_t *offset) {
    PyMemberDef *member = PyType_Check(type) ? PyType_GetSlot((void *)type, Py_tp_members) : NULL;
    for (; member && member->name; member++) {
        *offset = member->offset;
        if (member->type == T_OBJECT_EX && strcmp(member->name, name) == 0) return 1;
    }
    PyErr_Format(PyExc_ImportError, "%R has no slot %s: build the accelerator anew", type, name);
    return 0;
}

/* Finds the slots by name. Returns the layouts that this file assumes, for `load` to check. */
static PyObject *bind(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != BOUND) return PyErr_Format(PyExc_ImportError, "build the accelerator anew");
#define FIND(type, name) if (!find_slot(args[type], #name, &offsets.name)) return NULL;
    SLOTS(FIND)
    if (!step_name && !(step_name = PyUnicode_InternFromString("step"))) return NULL;
    for (int index = 0; index < BOUND; index++) {
        PyObject *old = swap(&bound[index], new_ref(args[index]));
        Py_XDECREF(old);
    }
    const Array *sample = (Array *)bound[INDICES];
    return Py_BuildValue("iiiiNN", (int)sizeof(CallRow), (int)sizeof(FrameRow),
                         (int)sizeof(EpisodeRow), sample->ndim, PyLong_FromVoidPtr(sample->data),
                         PyLong_FromVoidPtr(sample->dtype));
}

static PyMethodDef functions[] = {
    {"bind", (PyCFunction)(void (*)(void))bind, METH_FASTCALL, NULL},
    {"call_in_flight", call_in_flight, METH_NOARGS, NULL},
    {"tripped", (PyCFunction)(void (*)(void))tripped, METH_FASTCALL, NULL},
    {"hook_classes", hook_classes, METH_VARARGS, NULL},
    {"make_step", make_step, METH_O, NULL},
    {"make_vector_step", make_vector_step, METH_O, NULL},
    {"record_vector_step", (PyCFunction)(void (*)(void))record_vector_step, METH_FASTCALL, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_accelerator", NULL, -1, functions};

PyMODINIT_FUNC PyInit__accelerator(void) { return PyModule_Create(&definition); }
