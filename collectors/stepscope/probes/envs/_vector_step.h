/* Part of _accelerator.c: a vector env's step whose batch is one array of finite numbers.
 *
 * It does as `Transitions.step` and the classes of vector_rows.py, on the same arrays. It changes
 * nothing for a step that it leaves to them.
 */
enum { RESET = 1, NO_HASH = 16, NO_REWARD = 32, NO_DURATION = 64, BATCH = 128 }; /* schema.py */
enum { MAX_MEMBERS = 256 }; /* `MAX_ENVS_WITH_STEP_ROWS` */
enum { F_CONTIGUOUS = 2, ALIGNED = 0x100, NUMPY_SUM_BLOCK = 128 };

#if defined(__clang__)
#define VECTORIZED
#elif defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((optimize("O3"), target_clones("avx2", "default")))
#else
#define VECTORIZED __attribute__((optimize("O3")))
#endif

typedef struct {
    int64_t start, end;
    double reward;
    uint32_t episode, length, member;
    uint8_t flags, terminated, truncated, kind;
} EpisodeRow;

typedef struct {
    PyObject *state, *result;
    PyObject *copy, *ends; /* owned: the batch in C order, and what `on_ends` returned */
    int64_t start, end, *episodes, *steps;
    Py_ssize_t size, row_bytes, ended, awaited, begun;
    int64_t *ended_members, *awaited_members, *begun_members;
    const char *batch;
    const uint8_t *terminated, *truncated; /* the same array, where the API has one flag */
    uint8_t *awaits_reset;
    const double *rewards;
    const float *narrow_rewards; /* in their place */
    int is_same_step, is_next_step, has_one_flag;
} VectorStep;

static int is_of(PyObject *array, PyObject *dtype) {
    return IS_ARRAY(array) && dtype &&
           PyObject_RichCompareBool(((Array *)array)->dtype, dtype, Py_EQ) == 1;
}

/* Returns the data of an array with one value of this type for each env; else NULL. */
static void *per_env(PyObject *values, int type, Py_ssize_t size) {
    const Array *array = (Array *)values;
    int fits = IS_ARRAY(values) && array->ndim == 1 && array->shape[0] == size &&
               array->flags & C_CONTIGUOUS && array->flags & ALIGNED && is_of(values, bound[type]);
    return fits ? array->data : NULL;
}

/* Adding 1 to an exponent carries into the sign just if the value is NaN or infinite. */
VECTORIZED static int is_finite(const char *data, size_t length, int float_bytes) {
    uint64_t mask = float_bytes == 4 ? 0x7F8000007F800000 : 0x7FF0000000000000;
    uint64_t one = mask & ~(mask << 1), sums = 0, word = 0;
    memcpy(&word, data + length - length % 8, length % 8);
    for (size_t index = 0; index < length / 8; index++) {
        uint64_t next;
        memcpy(&next, data + 8 * index, 8);
        sums |= (next & mask) + one;
    }
    return !((sums | ((word & mask) + one)) & (mask + one));
}

/* Lists the envs that have either flag, and returns their number. It looks at 64 at a time, since
 * a branch on each would often be mispredicted. */
static Py_ssize_t list_members(const uint8_t *one, const uint8_t *other, Py_ssize_t size,
                               int64_t *members) {
    Py_ssize_t count = 0, first = 0;
    for (; first + 64 <= size; first += 64) {
        uint64_t bits = 0, these, those;
        for (int shift = 0; shift < 64; shift += 8) {
            memcpy(&these, one + first + shift, 8);
            memcpy(&those, other + first + shift, 8);
            /* The product has the lowest bit of each byte in its top byte. */
            bits |= ((these | those) & 0x0101010101010101) * 0x0102040810204080 >> 56 << shift;
        }
        for (; bits; bits &= bits - 1) members[count++] = first + __builtin_ctzll(bits);
    }
    for (; first < size; first++)
        if (one[first] | other[first]) members[count++] = first;
    return count;
}

static int read_rewards(VectorStep *step, PyObject *rewards) {
    int is_wide = IS_ARRAY(rewards) && ((Array *)rewards)->dtype == bound[FLOAT64];
    return (!is_wide && (step->narrow_rewards = per_env(rewards, FLOAT32, step->size))) ||
           (step->rewards = per_env(rewards, FLOAT64, step->size));
}

static int read_batch(VectorStep *step, PyObject *batch, int is_hashed) {
    const Array *array = (Array *)batch;
    step->batch = (char *)array->data;
    if (!(array->flags & (is_hashed ? C_CONTIGUOUS : C_CONTIGUOUS | F_CONTIGUOUS))) {
        step->copy = PyObject_CallFunctionObjArgs(bound[TOBYTES], batch, NULL);
        if (!step->copy) return 0;
        step->batch = PyBytes_AsString(step->copy);
    }
    long long float_bytes = as_int(SLOT(step->state, float_bytes));
    step->row_bytes = as_int(SLOT(step->state, member_bytes));
    PyObject *limits = SLOT(step->state, batch_limits);
    /* Python compares a large batch with its bounds, every CALLS_PER_BOUNDS_CHECK calls. */
    if (is_hashed ? is_far(limits, step->batch, step->size * step->row_bytes, float_bytes)
                  : limits != Py_None && (as_int(SLOT(step->state, batches)) + 1) % 128 == 0)
        return 0;
    return !PyErr_Occurred() &&
           (!float_bytes || is_finite(step->batch, step->size * step->row_bytes, float_bytes));
}

static int read_step(VectorStep *step, int is_hashed) {
    PyObject *state = step->state, *result = step->result;
    Py_ssize_t length = PyTuple_Size(result);
    PyObject *batch = length == 4 || length == 5 ? PyTuple_GetItem(result, 0) : NULL;
    if (SLOT(state, batch_shape) == Py_None || !is_of(batch, SLOT(state, batch_dtype)) ||
        !has_shape((Array *)batch, SLOT(state, batch_shape)) || !((Array *)batch)->ndim)
        return 0;
    Py_ssize_t size = step->size = ((Array *)batch)->shape[0];
    step->has_one_flag = length == 4;
    step->is_same_step = SLOT(state, is_same_step) == Py_True;
    step->is_next_step = SLOT(state, is_next_step) == Py_True;
    if (!(step->terminated = per_env(PyTuple_GetItem(result, 2), BOOL, size)) ||
        !(step->truncated = per_env(PyTuple_GetItem(result, length - 2), BOOL, size)) ||
        !(step->awaits_reset = per_env(SLOT(state, awaits_reset), BOOL, size)) ||
        !(step->episodes = per_env(SLOT(state, episodes), INT64, size)) ||
        !(step->steps = per_env(SLOT(state, steps), INT64, size)) ||
        !(step->ended_members = per_env(SLOT(state, scratch), INT64, 2 * size)) ||
        !read_rewards(step, PyTuple_GetItem(result, 1)))
        return 0;
    step->awaited_members = step->ended_members + size;
    step->ended = list_members(step->terminated, step->truncated, size, step->ended_members);
    step->awaited =
        list_members(step->awaits_reset, step->awaits_reset, size, step->awaited_members);
    step->begun = step->is_same_step ? step->ended : step->awaited;
    step->begun_members = step->is_same_step ? step->ended_members : step->awaited_members;
    if (step->awaited && !step->is_next_step) return 0;
    if (step->ended && SLOT(state, on_ends) == Py_None) return 0;
    return read_batch(step, batch, is_hashed);
}

/* Has Python look into `info` for the envs that ended, if there may be anything to find. */
static int read_ends(VectorStep *step, int needs_observations) {
    Py_ssize_t length = PyTuple_Size(step->result);
    PyObject *info = PyTuple_GetItem(step->result, length - 1);
    if (!step->ended || (!needs_observations && PyDict_CheckExact(info) && !PyDict_Size(info)))
        return 1;
    PyObject *members = PyList_New(step->ended);
    if (!members) return 0;
    for (Py_ssize_t index = 0; index < step->ended; index++)
        PyList_SetItem(members, index, PyLong_FromSsize_t(step->ended_members[index]));
    if (!PyErr_Occurred())
        step->ends = PyObject_CallFunction(SLOT(step->state, on_ends), "OOLL", step->result,
                                           members, (long long)step->start, (long long)step->end);
    Py_DECREF(members);
    return step->ends && PyList_CheckExact(step->ends);
}

/* Returns the row's fields for the `index`-th env that ended. An end is (hash, flags, is_cut). */
static inline CallRow end_of(const VectorStep *step, Py_ssize_t index) {
    Py_ssize_t member = step->ended_members[index];
    uint8_t terminated = step->terminated[member], flags = 0;
    uint8_t truncated = step->has_one_flag ? 0 : step->truncated[member];
    unsigned long long hash = 0;
    int is_cut = 0;
    if (step->ends && index < PyList_Size(step->ends))
        PyArg_ParseTuple(PyList_GetItem(step->ends, index), "Kbp", &hash, &flags, &is_cut);
    return (CallRow){.hash = hash, .flags = flags, .terminated = is_cut ? 0 : terminated,
                     .truncated = is_cut | truncated};
}

/* Returns room for so many rows. No Python code may run between this and `commit_rows`. */
static void *reserve_rows(PyObject *writer, Py_ssize_t count, long long row_bytes) {
    if (!IS(writer, WRITER)) return NULL;
    if (as_int(SLOT(writer, offset)) + count * row_bytes > as_int(SLOT(writer, limit))) {
        PyObject *offset = PyObject_CallMethod(writer, "reserve", "n", count);
        if (!offset) return NULL;
        Py_DECREF(offset);
    }
    return next_row(writer, count * row_bytes);
}

static void set_int(PyObject **slot, long long value) {
    PyObject *number = PyLong_FromLongLong(value);
    if (number) number = swap(slot, number);
    Py_XDECREF(number);
}

static void commit_rows(PyObject *writer, long long bytes) {
    set_int(&SLOT(writer, offset), as_int(SLOT(writer, offset)) + bytes);
}

/* Begins the episodes that begin with this step, and notes those that will with the next. */
static void restart(VectorStep *step) {
    for (Py_ssize_t index = 0; index < step->begun; index++) {
        int64_t member = step->begun_members[index];
        step->episodes[member]++;
        step->steps[member] = step->awaits_reset[member] = 0;
    }
    for (Py_ssize_t index = 0; step->is_next_step && index < step->ended; index++)
        step->awaits_reset[step->ended_members[index]] = 1;
}

static int hash_members(const VectorStep *step, uint64_t *hashes) {
    for (Py_ssize_t member = 0; member < step->size; member++) {
        PyObject *data =
            PyBytes_FromStringAndSize(step->batch + member * step->row_bytes, step->row_bytes);
        PyObject *digest = data ? PyObject_CallFunctionObjArgs(bound[HASH], data, NULL) : NULL;
        Py_XDECREF(data);
        if (!digest) return 0;
        hashes[member] = PyLong_AsUnsignedLongLongMask(digest);
        Py_DECREF(digest);
    }
    return 1;
}

static void put_call(CallRow *row, CallRow values, const VectorStep *step, int member, int kind) {
    values.start = step->start;
    values.end = step->end;
    values.episode = step->episodes[member];
    values.step = step->steps[member];
    values.member = member;
    *row = values;
    COMMIT(row, kind);
}

/* Does as `MemberRows.record`. */
static int write_member_rows(VectorStep *step) {
    uint64_t hashes[MAX_MEMBERS];
    if (!read_step(step, 1) || step->size > MAX_MEMBERS || !hash_members(step, hashes) ||
        !read_ends(step, step->is_same_step))
        return 0;
    PyObject *writer = SLOT(step->state, call_writer);
    CallRow *first = reserve_rows(writer, 2 * step->size, sizeof *first), *row = first;
    if (!first) return 0;
    for (int member = 0, ends = 0; member < step->size; member++) {
        int is_over = ends < step->ended && step->ended_members[ends] == member;
        CallRow values = is_over ? end_of(step, ends++) : (CallRow){0};
        if (step->awaits_reset[member]) continue;
        step->steps[member]++;
        values.hash = is_over && step->is_same_step ? values.hash : hashes[member];
        values.reward = step->rewards ? step->rewards[member] : step->narrow_rewards[member];
        put_call(row++, values, step, member, STEP);
    }
    restart(step);
    CallRow reset = {.flags = NO_REWARD | (step->is_same_step ? NO_DURATION : 0)};
    for (Py_ssize_t index = 0; index < step->begun; index++) {
        reset.hash = hashes[step->begun_members[index]];
        put_call(row++, reset, step, step->begun_members[index], RESET);
    }
    commit_rows(writer, (row - first) * sizeof *row);
    return 1;
}

/* Adds a step and its reward to some envs' episodes, and returns the sum of the rewards. That is
 * taken in numpy's order, by halves and then in 8 lanes, so that it is the same to the last bit. */
VECTORIZED static double advance(const VectorStep *step, double *restrict returns,
                                 Py_ssize_t first, Py_ssize_t count) {
    if (count > NUMPY_SUM_BLOCK) {
        Py_ssize_t half = count / 16 * 8;
        double sum = advance(step, returns, first, half);
        return sum + advance(step, returns, first + half, count - half);
    }
    double widened[NUMPY_SUM_BLOCK], at[8] = {0};
    const double *restrict rewards = step->rewards ? step->rewards + first : widened;
    int64_t *restrict steps = step->steps;
    Py_ssize_t index;
    for (index = 0; !step->rewards && index < count; index++)
        widened[index] = step->narrow_rewards[first + index];
    for (index = 0; index < count; index++) {
        steps[first + index]++;
        returns[first + index] += rewards[index];
    }
    for (index = 0; index + 8 <= count; index += 8)
        for (int lane = 0; lane < 8; lane++) at[lane] += rewards[index + lane];
    double sum = ((at[0] + at[1]) + (at[2] + at[3])) + ((at[4] + at[5]) + (at[6] + at[7]));
    while (index < count) sum += rewards[index++];
    return sum;
}

/* Does as `BatchRows.record`. */
static int write_batch_rows(VectorStep *step) {
    if (!read_step(step, 0)) return 0;
    PyObject *state = step->state;
    PyObject *calls = SLOT(state, call_writer), *episodes = SLOT(state, episode_writer);
    double *returns = per_env(SLOT(state, returns), FLOAT64, step->size);
    int64_t *starts = per_env(SLOT(state, starts), INT64, step->size);
    uint8_t *is_running = per_env(SLOT(state, is_running), BOOL, step->size);
    if (!returns || !starts || !is_running || !read_ends(step, 0) ||
        !reserve_rows(calls, 1, sizeof(CallRow)))
        return 0;
    EpisodeRow *row = step->ended ? reserve_rows(episodes, step->ended, sizeof *row) : NULL;
    CallRow *call = step->ended && !row ? NULL : next_row(calls, sizeof *call);
    if (!call) return 0;
    double reward = advance(step, returns, 0, step->size);
    for (Py_ssize_t index = 0; index < step->ended; index++, row++) {
        int64_t member = step->ended_members[index];
        CallRow end = end_of(step, index);
        uint32_t length = step->steps[member] - step->awaits_reset[member];
        *row = (EpisodeRow){starts[member], step->end, returns[member], step->episodes[member],
                            length, member, 0, end.terminated, end.truncated};
        COMMIT(row, ROW);
        is_running[member] = 0;
    }
    if (step->ended) commit_rows(episodes, step->ended * sizeof *row);
    restart(step);
    for (Py_ssize_t index = 0; index < step->begun; index++) {
        int64_t member = step->begun_members[index];
        returns[member] = 0;
        starts[member] = step->start;
        is_running[member] = 1;
    }
    long long batches = as_int(SLOT(state, batches)) + 1;
    *call = (CallRow){step->start, step->end, reward, 0, as_int(SLOT(state, resets)), batches,
                      step->size - step->awaited, BATCH | NO_HASH};
    COMMIT(call, STEP);
    commit_rows(calls, sizeof *call);
    set_int(&SLOT(state, batches), batches);
    set_int(&SLOT(state, last_end), step->end);
    return 1;
}

/* Writes a vector env's step, and returns whether it did. It may set an error either way. */
static int record_vector(PyObject *state, PyObject *result, int64_t start, int64_t end) {
    if (!IS(state, VECTOR) || !PyTuple_CheckExact(result)) return 0;
    VectorStep step = {.state = new_ref(state), .result = result, .start = start, .end = end};
    int is_batched = SLOT(state, episode_writer) != Py_None;
    int is_done = is_batched ? write_batch_rows(&step) : write_member_rows(&step);
    PyObject *nothing = NULL;
    if (is_done && step.begun && !PyErr_Occurred())
        nothing = PyObject_CallFunction(SLOT(state, after_reset), "L", (long long)end);
    PyObject *held[] = {state, step.copy, step.ends, nothing};
    RELEASE(held);
    return is_done;
}

/* The same for Python, which timed the call: it takes the state, result, start and end. */
static PyObject *record_vector_step(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "it takes 4 arguments");
    int64_t start = as_int(args[2]), end = as_int(args[3]);
    int is_done = !PyErr_Occurred() && record_vector(args[0], args[1], start, end);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_done);
}

/* A vector env's `step`, which takes any arguments, and needs room for `size` bytes of rows. */
static PyObject *take_vector_step(PyObject *callbacks, PyObject *args, PyObject *keywords) {
    PyObject *state = SLOT(callbacks, state), *writer = SLOT(state, writer);
    PyObject *vector = SLOT(state, vector);
    if (PyTuple_Size(args) != 1 || (keywords && PyDict_Size(keywords)) || !IS(writer, WRITER) ||
        !IS(vector, VECTOR) || SLOT(vector, batch_shape) == Py_None ||
        as_int(SLOT(writer, offset)) + as_int(SLOT(state, size)) > as_int(SLOT(writer, limit)))
        return PyObject_Call(SLOT(callbacks, slow_step), args, keywords);
    PyObject *actions = PyTuple_GetItem(args, 0);
    int64_t outer_start = start_in_flight;
    CallRow *row = begin_step(state, actions);
    if (!row)
        return PyErr_Occurred() ? NULL : PyObject_Call(SLOT(callbacks, slow_step), args, NULL);
    int64_t start = start_in_flight = row->start = now();
    PyObject *result = PyObject_CallMethodObjArgs(SLOT(callbacks, env), step_name, actions, NULL);
    int64_t end = now();
    start_in_flight = outer_start;
    int is_done = result && record_vector(SLOT(state, vector), result, start, end);
    if (is_done && !PyErr_Occurred()) return result;
    PyObject *answer = NULL;
    if (!result || is_interrupted()) {
        report_failure(callbacks, start);
    } else {
        PyObject *error[3];
        PyErr_Fetch(&error[0], &error[1], &error[2]);
        PyErr_NormalizeException(&error[0], &error[1], &error[2]);
        answer = PyObject_CallFunction(SLOT(callbacks, on_unusual), "OLLO", result,
                                       (long long)start, (long long)end,
                                       error[1] ? error[1] : Py_None);
        RELEASE(error);
    }
    Py_XDECREF(result);
    return answer;
}

static PyMethodDef vector_step_method = {
    "step", (PyCFunction)(void (*)(void))take_vector_step, METH_VARARGS | METH_KEYWORDS,
    "step($self, /, *args, **kwargs)\n--\n\n",
};

static PyObject *make_vector_step(PyObject *module, PyObject *callbacks) {
    return bind_method(&vector_step_method, callbacks);
}
