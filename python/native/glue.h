/* What the Python package cannot do safely through ctypes alone.
 *
 * The module is built without Python's headers, so that one wheel serves every version. It calls
 * only the stable ABI of Python 3.10, which the loading process provides. */
#ifndef DP_PYTHON_GLUE_H
#define DP_PYTHON_GLUE_H

#include <devpool/status.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct PyObject PyObject;

int PyGILState_Ensure(void);
void PyGILState_Release(int state);
void *PyGILState_GetThisThreadState(void);
int Py_IsInitialized(void);
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);
int PyGC_Disable(void);
int PyGC_Enable(void);
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_Restore(PyObject *type, PyObject *value, PyObject *traceback);
PyObject *PyEval_GetFrame(void);
PyObject *PyFrame_GetCode(PyObject *frame);
int PyFrame_GetLineNumber(PyObject *frame);
PyObject *PyObject_GetAttrString(PyObject *object, const char *name);
int PyObject_IsTrue(PyObject *object);
PyObject *PyUnicode_AsEncodedString(PyObject *text, const char *encoding, const char *errors);
char *PyBytes_AsString(PyObject *bytes);
PyObject *PyCapsule_New(void *pointer, const char *name, void (*destructor)(PyObject *));
int PyCapsule_IsValid(PyObject *capsule, const char *name);
void *PyCapsule_GetPointer(PyObject *capsule, const char *name);
int PyCapsule_SetName(PyObject *capsule, const char *name);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);

/* stack.c. Frames of files under `package` are left out of the stacks. */
DEVPOOL_API void dp_python_start(const char *package);
/* A devpool_stack_hook. */
DEVPOOL_API void dp_python_stack(char *text, size_t capacity);
/* Call without the GIL, before the interpreter is finalized. */
DEVPOOL_API void dp_python_stop(void);

/* capsule.c. These need the GIL, except the last. `versioned` tells which struct a tensor is. */

/* A new capsule that owns the tensor until a consumer takes it; or NULL, with the tensor deleted.
 */
DEVPOOL_API PyObject *dp_python_capsule(void *tensor, bool versioned);
/* The tensor in a capsule of this form that has not been taken, or NULL. */
DEVPOOL_API void *dp_python_capsule_peek(PyObject *capsule, bool versioned);
DEVPOOL_API void dp_python_capsule_take(PyObject *capsule, bool versioned);
DEVPOOL_API void dp_python_tensor_delete(void *tensor, bool versioned);

/* size.c. Returns NULL, or a static phrase that says what is wrong. */
DEVPOOL_API const char *dp_python_parse_size(const char *text, size_t *bytes, double *percent);

#endif
