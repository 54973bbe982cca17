/* The commonest step of quick.py, in C: one that ends no episode and shows nothing unusual.
 *
 * An emulator or a learner leaves the CPU's caches cold, and then each call into numpy or struct
 * costs a microsecond. This keeps no state: it reads and writes the slots of the same objects as
 * the Python code, and changes nothing unless it can record the whole step. Without it, quick.py
 * writes the same rows.
 */
#define Py_LIMITED_API 0x030B0000 /* for the buffer protocol; Python 3.9 has all that is used */
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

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
#define PyBUF_ND 0x8
#endif
#ifndef METH_FASTCALL
#define METH_FASTCALL 0x80
#endif

/* As in store/schema.py. The sketch is followed by the two witnesses of `Contrast`. */
enum { ROW = 1, STEP = 2, SKETCH_BYTES = 144, SAMPLED_BYTES = SKETCH_BYTES + 2 };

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

enum { WRITER, TRACK, IMAGE, KEEPER, NDARRAY, TOBYTES, HASH, BOUND };
static PyObject *bound[BOUND], *dtype_name;

#define SLOTS(X)                                                                                 \
    X(WRITER, buffer) X(WRITER, limit) X(WRITER, offset) X(TRACK, episode) X(TRACK, step)        \
    X(IMAGE, _indices) X(IMAGE, _keeper) X(IMAGE, _key) X(IMAGE, _least) X(IMAGE, _may_be_stack) \
    X(IMAGE, _rows) X(IMAGE, _sketch) X(IMAGE, _spread) X(IMAGE, digest) X(IMAGE, dtype)         \
    X(IMAGE, flags) X(IMAGE, previous) X(IMAGE, repeats) X(IMAGE, shape) X(KEEPER, before)       \
    X(KEEPER, calm_until) X(KEEPER, highest_level) X(KEEPER, last) X(KEEPER, lowest_level)
#define DECLARE(type, name) Py_ssize_t name;
static struct { SLOTS(DECLARE) } at;

#define SLOT(object, name) (*(PyObject **)((char *)(object) + at.name))
#define IS(object, type) ((object) != NULL && (PyObject *)Py_TYPE(object) == bound[type])

/* Anything but an int sets an error, which is looked for before the first write. */
static long long number(PyObject *value) { return PyLong_AsLongLong(value); }

/* Gives the reference that the slot held. Dropping it may run any code, so that comes last. */
static PyObject *swap(PyObject **slot, PyObject *value) {
    PyObject *old = *slot;
    Py_XINCREF(value);
    *slot = value;
    return old;
}

static void drop(PyObject **references, size_t count) {
    while (count--) Py_XDECREF(references[count]);
}
#define DROP(references) drop(references, sizeof references / sizeof *references)

/* The writer's next row, or NULL if it needs `reserve`. Its slot keeps the mapping alive. */
static void *next_row(PyObject *writer, long long size) {
    if (!IS(writer, WRITER) || SLOT(writer, buffer) == NULL) return NULL;
    long long offset = number(SLOT(writer, offset));
    Py_buffer view;
    if (offset < 0 || offset % 8 || offset >= number(SLOT(writer, limit)) ||
        PyObject_GetBuffer(SLOT(writer, buffer), &view, PyBUF_WRITABLE) < 0)
        return NULL;
    void *row = offset <= view.len - size ? (char *)view.buf + offset : NULL;
    PyBuffer_Release(&view);
    return row;
}

static PyObject *advanced(PyObject *writer, long long size) {
    return PyLong_FromLongLong(number(SLOT(writer, offset)) + size);
}

/* A row counts once its kind is set, also for a reader in another process. */
#define COMMIT(row, value) __atomic_store_n(&(row)->kind, value, __ATOMIC_RELEASE)

static PyObject *hash_of_numbers(PyObject *array, long long size, long long stride) {
    PyObject *data = PyObject_CallFunctionObjArgs(bound[TOBYTES], array, NULL), *digest = NULL;
    char *bytes;
    Py_ssize_t length;
    if (data && PyBytes_AsStringAndSize(data, &bytes, &length) == 0 && length == size) {
        int is_finite = 1; /* NaN and infinity have 127 or 255 in their exponent byte. */
        for (long long index = stride - 1; stride > 0 && index < size; index += stride)
            is_finite &= (bytes[index] & 127) != 127;
        if (is_finite) digest = PyObject_CallFunctionObjArgs(bound[HASH], data, NULL);
    }
    Py_XDECREF(data);
    return digest;
}

static int has_shape(const Py_buffer *view, PyObject *shape) {
    int is_same = shape && PyTuple_Size(shape) == view->ndim && view->itemsize == 1;
    for (int axis = 0; is_same && axis < view->ndim; axis++)
        is_same = number(PyTuple_GetItem(shape, axis)) == view->shape[axis];
    return is_same;
}

static int take_sketch(const Py_buffer *pixels, PyObject *indices, uint8_t *sketch) {
    Py_buffer view;
    if (indices == NULL || PyObject_GetBuffer(indices, &view, PyBUF_ND) < 0) return 0;
    int is_sound = view.len == SAMPLED_BYTES * (Py_ssize_t)sizeof(size_t);
    for (int point = 0; is_sound && point < SAMPLED_BYTES; point++) {
        size_t index = ((size_t *)view.buf)[point];
        if ((is_sound = index < (size_t)pixels->len)) sketch[point] = ((uint8_t *)pixels->buf)[index];
    }
    PyBuffer_Release(&view);
    return is_sound;
}

static PyObject *hash_of_frame(PyObject *frame, PyObject *image, uint8_t *sketch) {
    Py_buffer view;
    if (frame == SLOT(image, previous) || SLOT(image, _may_be_stack) != Py_False) return NULL;
    PyObject *dtype = PyObject_GetAttr(frame, dtype_name), *digest = NULL;
    int is_same_type = dtype && dtype == SLOT(image, dtype);
    Py_XDECREF(dtype);
    if (!is_same_type || PyObject_GetBuffer(frame, &view, PyBUF_ND) < 0) return NULL;
    if (has_shape(&view, SLOT(image, shape)) && take_sketch(&view, SLOT(image, _indices), sketch))
        digest = PyObject_CallFunctionObjArgs(bound[HASH], frame, NULL);
    PyBuffer_Release(&view);
    return digest;
}

/* The condition under which `ImageTrack.look` only holds a frame. */
static int is_calm(PyObject *image, const CallRow *call, const uint8_t *sketch) {
    PyObject *keeper = SLOT(image, _keeper), *before = SLOT(image, _sketch);
    if (!IS(keeper, KEEPER) || !before || !SLOT(image, digest) || number(SLOT(image, repeats)) ||
        PyLong_AsUnsignedLongLongMask(SLOT(image, digest)) == call->hash ||
        call->start >= number(SLOT(keeper, calm_until)) ||
        sketch[SKETCH_BYTES] - sketch[SKETCH_BYTES + 1] <= number(SLOT(image, _least)))
        return 0;
    long long level = 1; /* as the lower half of Adler-32 */
    for (int point = 0; point < SAMPLED_BYTES; point++) level += sketch[point];
    return (number(SLOT(keeper, lowest_level)) < level &&
            level < number(SLOT(keeper, highest_level))) ||
           (PyBytes_Size(before) == SAMPLED_BYTES &&
            memcmp(PyBytes_AsString(before), sketch, SAMPLED_BYTES) == 0);
}

static int write_rows(PyObject *writer, PyObject *track, PyObject *image, PyObject *frame,
                      PyObject *digest, CallRow *call, const uint8_t *sketch) {
    /* The tuple first: making it may collect garbage, and so let any code or thread run. */
    PyObject *held = image ? PyTuple_Pack(2, frame, digest) : NULL;
    PyObject *made[5] = {held}, *old[8] = {NULL};
    CallRow *row = next_row(writer, sizeof *row);
    PyObject *rows = image ? SLOT(image, _rows) : NULL;
    FrameRow *picture = row && held ? next_row(rows, sizeof *picture) : NULL, seen = {0};
    call->hash = PyLong_AsUnsignedLongLongMask(digest);
    int is_ordinary = row && row->start == call->start &&
                      (!image || (picture && is_calm(image, call, sketch)));
    if (is_ordinary) {
        call->episode = number(SLOT(track, episode));
        call->step = number(SLOT(track, step)) + 1;
        made[1] = PyLong_FromLongLong(call->step);
        made[2] = advanced(writer, sizeof *row);
    }
    if (is_ordinary && image) {
        seen = (FrameRow){call->start, call->hash, call->episode, call->step,
                          .key = number(SLOT(image, _key)),
                          .spread = number(SLOT(image, _spread)),
                          .flags = number(SLOT(image, flags))};
        memcpy(seen.sketch, sketch, SKETCH_BYTES);
        made[3] = advanced(rows, sizeof seen);
        made[4] = PyBytes_FromStringAndSize((const char *)sketch, SAMPLED_BYTES);
    }
    is_ordinary = is_ordinary && !PyErr_Occurred();
    if (is_ordinary && image) {
        PyObject *keeper = SLOT(image, _keeper);
        *picture = seen;
        COMMIT(picture, ROW);
        old[0] = swap(&SLOT(rows, offset), made[3]);
        old[1] = swap(&SLOT(image, _sketch), made[4]);
        old[2] = swap(&SLOT(image, digest), digest);
        old[3] = swap(&SLOT(image, previous), frame);
        old[4] = swap(&SLOT(keeper, before), SLOT(keeper, last));
        old[5] = swap(&SLOT(keeper, last), held);
    }
    if (is_ordinary) {
        *row = *call;
        COMMIT(row, STEP);
        old[6] = swap(&SLOT(writer, offset), made[2]);
        old[7] = swap(&SLOT(track, step), made[1]);
    }
    DROP(made);
    DROP(old);
    return is_ordinary;
}

static PyObject *record(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 8 || !bound[HASH]) return PyErr_Format(PyExc_TypeError, "see accelerator.py");
    PyObject *result = args[0], *writer = args[1], *track = args[2], *digest = NULL;
    PyObject *image = args[5] == Py_None ? NULL : args[5];
    if (!PyTuple_CheckExact(result) || PyTuple_Size(result) != 5 || !IS(track, TRACK) ||
        (image && !IS(image, IMAGE)) || !IS(PyTuple_GetItem(result, 0), NDARRAY))
        Py_RETURN_NONE;
    PyObject *observation = PyTuple_GetItem(result, 0);
    uint8_t sketch[SAMPLED_BYTES];
    if (!PyObject_IsTrue(PyTuple_GetItem(result, 2)) && !PyObject_IsTrue(PyTuple_GetItem(result, 3))) {
        CallRow call = {number(args[3]), number(args[4]), PyFloat_AsDouble(PyTuple_GetItem(result, 1))};
        if (!PyErr_Occurred())
            digest = image ? hash_of_frame(observation, image, sketch)
                           : hash_of_numbers(observation, number(args[6]), number(args[7]));
        if (digest && write_rows(writer, track, image, observation, digest, &call, sketch)) {
            Py_DECREF(digest);
            Py_RETURN_TRUE;
        }
    }
    if (PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) { /* Ctrl-C */
            Py_XDECREF(digest);
            return NULL;
        }
        PyErr_Clear();
    }
    if (digest) return digest;
    Py_RETURN_NONE;
}

static int find_slot(PyObject *type, const char *name, Py_ssize_t *offset) {
    PyMemberDef *member = PyType_Check(type) ? PyType_GetSlot((void *)type, Py_tp_members) : NULL;
    for (; member && member->name; member++) {
        *offset = member->offset;
        if (member->type == T_OBJECT_EX && strcmp(member->name, name) == 0) return 1;
    }
    PyErr_Format(PyExc_ImportError, "%R has no slot %s: build the accelerator anew", type, name);
    return 0;
}

static PyObject *bind(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != BOUND) return PyErr_Format(PyExc_ImportError, "build the accelerator anew");
#define FIND(type, name) if (!find_slot(args[type], #name, &at.name)) return NULL;
    SLOTS(FIND)
    if (!dtype_name && !(dtype_name = PyUnicode_InternFromString("dtype"))) return NULL;
    for (int index = 0; index < BOUND; index++) Py_XDECREF(swap(&bound[index], args[index]));
    return Py_BuildValue("nn", (Py_ssize_t)sizeof(CallRow), (Py_ssize_t)sizeof(FrameRow));
}

static PyMethodDef functions[] = {
    {"bind", (PyCFunction)(void (*)(void))bind, METH_FASTCALL, NULL},
    {"record", (PyCFunction)(void (*)(void))record, METH_FASTCALL, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_accelerator", NULL, -1, functions};

PyMODINIT_FUNC PyInit__accelerator(void) { return PyModule_Create(&definition); }
