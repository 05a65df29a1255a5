/* Python's call stack as an allocation site.
 *
 * Frameworks allocate with the GIL released, so the hook takes it. It runs no Python code: that
 * could raise, or start a finalizer that frees memory in the middle of an allocation. */
#include "glue.h"
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define STOP_WAIT_MS 2000

static char package_folder[PATH_MAX];
static atomic_bool running;
static atomic_int callers;

static void forget_callers(void)
{
    callers = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_callers);
}

void dp_python_start(const char *package)
{
    snprintf(package_folder, sizeof package_folder, "%s", package);
    running = true;
}

/* A thread that asks for the GIL during finalization is ended on the spot, with its locks held. */
void dp_python_stop(void)
{
    running = false;
    for (int waited = 0; callers > 0 && waited < STOP_WAIT_MS; waited++)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

/* A new bytes object, or NULL. */
static PyObject *text_of(PyObject *code, const char *attribute)
{
    PyObject *text = PyObject_GetAttrString(code, attribute);
    PyObject *bytes = text ? PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace") : NULL;
    Py_DecRef(text);
    return bytes;
}

/* Appends a line. False if it does not fit, or Python has failed. */
static bool add_frame(PyObject *frame, char **text, const char *end)
{
    PyObject *code = PyFrame_GetCode(frame);
    PyObject *file = text_of(code, "co_filename");
    PyObject *function = file ? text_of(code, "co_name") : NULL;
    bool added = function;
    if (function && strncmp(PyBytes_AsString(file), package_folder, strlen(package_folder)) != 0) {
        int length =
            snprintf(*text, (size_t)(end - *text), "%s (%s:%d)\n", PyBytes_AsString(function),
                     PyBytes_AsString(file), PyFrame_GetLineNumber(frame));
        added = length > 0 && length < end - *text;
        for (int i = 1; added && i < length; i++, ++*text)
            if (**text == '\n')
                **text = ' ';
        *text += added;
        **text = '\0';
    }
    Py_DecRef(function);
    Py_DecRef(file);
    Py_DecRef(code);
    return added;
}

static void describe(char *text, const char *end)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int collecting = PyGC_Disable();
    PyObject *frame = PyEval_GetFrame();
    Py_IncRef(frame);
    /* The outermost frame's f_back is None. */
    while (frame && PyObject_IsTrue(frame) == 1 && add_frame(frame, &text, end)) {
        PyObject *caller = PyObject_GetAttrString(frame, "f_back");
        Py_DecRef(frame);
        frame = caller;
    }
    Py_DecRef(frame);
    if (collecting)
        PyGC_Enable();
    PyErr_Restore(type, value, traceback);
}

void dp_python_stack(char *text, size_t capacity)
{
    callers++;
    /* A thread that Python has never run on keeps its native stack, and never waits for the GIL. */
    if (running && Py_IsInitialized() && PyGILState_GetThisThreadState()) {
        int state = PyGILState_Ensure();
        describe(text, text + capacity);
        PyGILState_Release(state);
    }
    callers--;
}
