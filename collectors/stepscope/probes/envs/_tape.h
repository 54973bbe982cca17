/* Part of _accelerator.c: the commonest actions of tape.py, in the words of store/tape.py. */
enum { INTEGER_WORD = 1, NEXT_INTEGER_WORD = 5, DATA_WORD = 6, PAYLOAD_BYTES = 7 };

static int is_finite(const char *data, size_t length, int float_bytes);
static int is_of(PyObject *array, PyObject *dtype);

static uint64_t tape_word(int kind, uint64_t payload) {
    return (uint64_t)kind << 56 | (payload & UINT64_MAX >> 8);
}

/* Returns room for so many words, and counts them as written; NULL if it needs `reserve`. */
static uint64_t *claim_words(PyObject *writer, long long count) {
    uint64_t *words = next_row(writer, 8 * count);
    if (!words || as_int(SLOT(writer, offset)) + 8 * count > as_int(SLOT(writer, limit)))
        return NULL;
    PyObject *offset = next_offset(writer, 8 * count);
    if (!offset) return NULL;
    offset = swap(&SLOT(writer, offset), offset);
    Py_DECREF(offset);
    return words;
}

static int write_array(PyObject *tape, const Array *action) {
    if (SLOT(tape, action_shape) == Py_None || !has_shape(action, SLOT(tape, action_shape)) ||
        !(action->flags & C_CONTIGUOUS) || !is_of((PyObject *)action, SLOT(tape, action_dtype)))
        return 0;
    uint64_t head = as_int(SLOT(tape, action_head)), *words;
    long long size = as_int(SLOT(tape, action_bytes));
    long long float_bytes = as_int(SLOT(tape, action_float_bytes));
    if (!head) { /* an int64 for each env */
        if (!(words = claim_words(SLOT(tape, action_writer), size / 8))) return 0;
        for (long long index = 0; index < size / 8; index++) {
            uint64_t value;
            memcpy(&value, action->data + 8 * index, 8);
            words[index] = tape_word(index ? NEXT_INTEGER_WORD : INTEGER_WORD, value);
        }
        return 1;
    }
    long long count = 1 + (size + PAYLOAD_BYTES - 1) / PAYLOAD_BYTES;
    if ((float_bytes && !is_finite((char *)action->data, size, float_bytes)) ||
        !(words = claim_words(SLOT(tape, action_writer), count)))
        return 0;
    *words++ = head;
    for (long long at = 0; at < size; at += PAYLOAD_BYTES) {
        uint64_t payload = 0;
        memcpy(&payload, action->data + at, size - at < PAYLOAD_BYTES ? size - at : PAYLOAD_BYTES);
        *words++ = tape_word(DATA_WORD, payload);
    }
    return 1;
}

static int write_usual_action(PyObject *tape, PyObject *action) {
    if (IS_ARRAY(action)) return write_array(tape, (Array *)action);
    if (SLOT(tape, has_members) != Py_False ||
        !(PyLong_CheckExact(action) ||
          PyType_IsSubtype(Py_TYPE(action), (PyTypeObject *)bound[INTEGER])))
        return 0;
    PyObject *index = PyNumber_Index(action);
    long long value = index ? as_int(index) : 0;
    Py_XDECREF(index);
    int fits = !PyErr_Occurred() && llabs(value >> 8) < INT64_C(1) << 47;
    uint64_t *word = fits ? claim_words(SLOT(tape, action_writer), 1) : NULL;
    if (word) *word = tape_word(INTEGER_WORD, value);
    return word != NULL;
}

/* Writes the action, or has `Tape.step` do that. Returns the row for its step, or NULL if there is
 * no room or an error is set. */
static CallRow *begin_step(PyObject *state, PyObject *action) {
    CallRow *row = next_row(SLOT(state, writer), sizeof *row);
    PyObject *tape = SLOT(state, tape);
    if (!row || !IS(tape, TAPE) || write_usual_action(tape, action)) return row;
    PyErr_Clear();
    PyObject *held[] = {new_ref(tape), PyObject_CallMethodObjArgs(tape, step_name, action, NULL)};
    int has_failed = held[1] == NULL;
    RELEASE(held);
    return has_failed ? NULL : next_row(SLOT(state, writer), sizeof *row);
}
