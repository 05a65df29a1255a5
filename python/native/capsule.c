/* DLPack's capsules. A destructor can run while an exception is being raised, or after modules are
 * gone, so it cannot be a Python function. */
#include "buffer/dlpack_abi.h"
#include "glue.h"

static const char *const fresh_names[] = {"dltensor", "dltensor_versioned"};
static const char *const used_names[] = {"used_dltensor", "used_dltensor_versioned"};

void dp_python_tensor_delete(void *tensor, bool versioned)
{
    if (versioned)
        ((dp_dl_versioned *)tensor)->deleter(tensor);
    else
        ((dp_dl_legacy *)tensor)->deleter(tensor);
}

/* The deleter may wait for the card, and may call the deleter of memory that Python lent. */
static void delete_without_gil(void *tensor, bool versioned)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    void *state = PyEval_SaveThread();
    dp_python_tensor_delete(tensor, versioned);
    PyEval_RestoreThread(state);
    PyErr_Restore(type, value, traceback);
}

void *dp_python_capsule_peek(PyObject *capsule, bool versioned)
{
    const char *name = fresh_names[versioned];
    return PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
}

void dp_python_capsule_take(PyObject *capsule, bool versioned)
{
    PyCapsule_SetName(capsule, used_names[versioned]);
}

static void destroy_capsule(PyObject *capsule)
{
    for (int versioned = 0; versioned < 2; versioned++) {
        void *tensor = dp_python_capsule_peek(capsule, versioned);
        if (tensor)
            delete_without_gil(tensor, versioned);
    }
}

PyObject *dp_python_capsule(void *tensor, bool versioned)
{
    PyObject *capsule = PyCapsule_New(tensor, fresh_names[versioned], destroy_capsule);
    if (!capsule)
        delete_without_gil(tensor, versioned);
    return capsule;
}
