/* Part of _accelerator.c: `_Dispatch` and `_Thread` of hooks.py, through which
 * each call of an env's layers passes under `stepscope run`. It needs no `bind`, and so no numpy.
 */
PyAPI_FUNC(PyObject *) PyMethod_New(PyObject *, PyObject *); /* not in the limited headers */

static __thread int is_in_call;
static PyObject *function_type, *listeners, *shortcuts, *route_name;

typedef struct {
    PyObject_HEAD
    PyObject *method, *name;
} Dispatch;

/* Returns what a dict holds for an env's id, borrowed; NULL if nothing. */
static PyObject *by_id(PyObject *dict, PyObject *env) {
    PyObject *key = PyDict_Size(dict) ? PyLong_FromVoidPtr(env) : NULL;
    PyObject *value = key ? PyDict_GetItem(dict, key) : NULL;
    Py_XDECREF(key);
    return value;
}

static PyObject *bind_to(Dispatch *hook, PyObject *env, PyObject *owner) {
    if (!hook->method) return PyErr_Format(PyExc_AttributeError, "method");
    if (env && env != Py_None && (PyObject *)Py_TYPE(hook->method) == function_type)
        return PyMethod_New(hook->method, env);
    return PyObject_CallMethod(hook->method, "__get__", "OO", env ? env : Py_None,
                               owner ? owner : Py_None);
}

static PyObject *dispatch_get(PyObject *hook, PyObject *env, PyObject *owner) {
    if (!env || env == Py_None || (is_in_call && !by_id(listeners, env)))
        return bind_to((Dispatch *)hook, env, owner);
    return PyMethod_New(hook, env);
}

/* Does as `FollowedEnv.call`, by a shortcut that it has left: (record, in_flight). */
static PyObject *call_recorded(Dispatch *hook, PyObject *shortcut, PyObject *args,
                               PyObject *keywords) {
    PyObject *env = PyTuple_GetItem(args, 0), *in_flight = PyTuple_GetItem(shortcut, 1);
    PyObject *method = bind_to(hook, env, (PyObject *)Py_TYPE(env)), *result = NULL;
    PyObject *rest = method ? PyTuple_GetSlice(args, 1, PyTuple_Size(args)) : NULL;
    if (rest && in_flight && PyDict_SetItem(in_flight, hook->name, method) == 0) {
        is_in_call = 1;
        result = PyObject_Call(PyTuple_GetItem(shortcut, 0), rest, keywords);
        is_in_call = 0;
        PyObject *error[3];
        PyErr_Fetch(&error[0], &error[1], &error[2]);
        PyDict_DelItem(in_flight, hook->name); /* Another thread may have: that error is dropped. */
        PyErr_Restore(error[0], error[1], error[2]);
    }
    PyObject *held[] = {method, rest, shortcut};
    RELEASE(held);
    return result;
}

static PyObject *dispatch_call(PyObject *hook, PyObject *args, PyObject *keywords) {
    int may_be_known = !is_in_call && PyTuple_Size(args) && ((Dispatch *)hook)->name;
    PyObject *own = may_be_known ? by_id(shortcuts, PyTuple_GetItem(args, 0)) : NULL;
    PyObject *shortcut = own ? PyDict_GetItem(own, hook) : NULL;
    if (shortcut) return call_recorded((Dispatch *)hook, new_ref(shortcut), args, keywords);
    if (!PyTuple_Size(args)) return PyErr_Format(PyExc_TypeError, "the method needs its env");
    PyObject *rest = PyTuple_GetSlice(args, 1, PyTuple_Size(args)), *result = NULL;
    PyObject *named = !rest ? NULL : keywords ? new_ref(keywords) : PyDict_New();
    if (named)
        result = PyObject_CallMethodObjArgs(hook, route_name, PyTuple_GetItem(args, 0), rest, named,
                                            NULL);
    PyObject *held[] = {rest, named};
    RELEASE(held);
    return result;
}

static int dispatch_traverse(PyObject *hook, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(hook));
    Py_VISIT(((Dispatch *)hook)->method);
    return 0;
}

static int dispatch_clear(PyObject *hook) {
    Py_CLEAR(((Dispatch *)hook)->method);
    Py_CLEAR(((Dispatch *)hook)->name);
    return 0;
}

static void dispatch_free(PyObject *hook) {
    PyObject *type = (PyObject *)Py_TYPE(hook);
    PyObject_GC_UnTrack(hook);
    dispatch_clear(hook);
    PyObject_GC_Del(hook);
    Py_DECREF(type);
}

static PyMemberDef dispatch_members[] = {
    {"method", T_OBJECT_EX, offsetof(Dispatch, method)},
    {"name", T_OBJECT_EX, offsetof(Dispatch, name)},
    {NULL},
};
static PyType_Slot dispatch_slots[] = {
    {Py_tp_descr_get, dispatch_get},     {Py_tp_call, dispatch_call},
    {Py_tp_traverse, dispatch_traverse}, {Py_tp_clear, dispatch_clear},
    {Py_tp_dealloc, dispatch_free},      {Py_tp_members, dispatch_members},
    {0},
};
static PyType_Spec dispatch_spec = {
    "stepscope.Dispatch", sizeof(Dispatch), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, dispatch_slots,
};

static PyObject *get_is_in_call(PyObject *thread, void *unused) {
    return PyBool_FromLong(is_in_call);
}

static int set_is_in_call(PyObject *thread, PyObject *value, void *unused) {
    is_in_call = value == Py_True;
    return 0;
}

static PyGetSetDef thread_fields[] = {{"is_in_call", get_is_in_call, set_is_in_call}, {NULL}};
static PyType_Slot thread_slots[] = {{Py_tp_getset, thread_fields}, {0}};
static PyType_Spec thread_spec = {
    "stepscope.Thread", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, thread_slots,
};

/* Takes `types.FunctionType`, the listeners and the shortcuts, and returns the two classes. */
static PyObject *hook_classes(PyObject *module, PyObject *args) {
    PyObject *given[3];
    if (!PyArg_ParseTuple(args, "OO!O!", &given[0], &PyDict_Type, &given[1], &PyDict_Type,
                          &given[2]) ||
        !(route_name = PyUnicode_InternFromString("route")))
        return NULL;
    function_type = new_ref(given[0]);
    listeners = new_ref(given[1]);
    shortcuts = new_ref(given[2]);
    return Py_BuildValue("NN", PyType_FromSpec(&dispatch_spec), PyType_FromSpec(&thread_spec));
}
