/* A node's tensors and parameters as files in version 1.0 of NumPy's .npy format. */
#include "buffer/type.h"
#include "core/text.h"
#include "observe/output.h"
#include "plan/runner/runner.h"
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Three names and the numbers between them fit in a file's name, even as a draft. */
#define NAME_BYTES 56

devpool_status dp_dump_prepare(const char *directory, char **out)
{
    char path[PATH_MAX];
    struct stat about;
    if (!*directory || strnlen(directory, sizeof path) == sizeof path)
        return dp_refuse("dump_directory is %s", *directory ? "too long" : "empty");
    snprintf(path, sizeof path, "%s", directory);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0777); /* if this matters, the last one fails too */
    }
    bool exists = (!mkdir(path, 0777) || errno == EEXIST) && !stat(path, &about);
    if (exists && !S_ISDIR(about.st_mode))
        errno = ENOTDIR;
    else if (exists && !access(path, W_OK | X_OK) && (*out = realpath(path, NULL)))
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_SYSTEM, "dumps cannot be written to %.400s: %m", directory);
}

typedef struct array {
    dp_pass *run;
    const devpool_shape *shape;
    const char *start; /* on the device */
} array;

static void write_header(FILE *out, const devpool_shape *shape)
{
    static const char kinds[] = {[DP_SIGNED] = 'i',
                                 [DP_UNSIGNED] = 'u',
                                 [DP_FLOAT] = 'f',
                                 [DP_COMPLEX] = 'c',
                                 [DP_BOOLEAN] = 'b'};
    static const char magic[] = "\x93NUMPY\x01";
    const dp_type *type =
        &dp_types[shape->type == DEVPOOL_BFLOAT16 ? DEVPOOL_FLOAT32 : shape->type];
    int order = type->size == 1 ? '|' : __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? '>' : '<';
    char text[sizeof(dp_shape_text) + 64];
    int length = sprintf(text, "{'descr': '%c%c%zu', 'fortran_order': False, 'shape': (", order,
                         kinds[type->type_class], type->size);
    for (unsigned i = 0; i < shape->rank; i++)
        length += sprintf(text + length, "%zu, ", shape->dims[i]);
    length += sprintf(text + length, ")}");

    /* Blanks and a newline bring the data to a multiple of 64 bytes. */
    size_t lead = sizeof magic + 2, padded = dp_round_up(lead + length + 1, 64) - lead;
    fwrite(magic, 1, sizeof magic, out);
    fprintf(out, "%c%c%-*s\n", (int)(padded & 0xff), (int)(padded >> 8), (int)padded - 1, text);
}

/* NumPy has no bfloat16, which is the upper half of a float32. */
static void write_widened(FILE *out, const char *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint16_t)) {
        uint16_t half;
        memcpy(&half, bytes + at, sizeof half);
        uint32_t single = (uint32_t)half << 16;
        fwrite_unlocked(&single, sizeof single, 1, out);
    }
}

static devpool_status write_array(FILE *out, const void *arg)
{
    const array *a = arg;
    size_t total = devpool_shape_bytes(a->shape);
    write_header(out, a->shape);
    for (size_t done = 0; done < total && !ferror(out); done += DP_FETCH_BYTES) {
        size_t size = dp_min(total - done, DP_FETCH_BYTES);
        const char *bytes;
        DP_TRY(dp_pass_fetch(a->run, a->start + done, size, &bytes));
        if (a->shape->type == DEVPOOL_BFLOAT16)
            write_widened(out, bytes, size);
        else
            fwrite(bytes, 1, size, out);
    }
    return DEVPOOL_OK;
}

typedef struct file_part {
    char text[NAME_BYTES + 1];
} file_part;

/* The end of a name, where layered names differ, with nothing that a shell or a path would read. */
static file_part tame(const char *name)
{
    file_part part = {""};
    name += dp_excess(strlen(name), NAME_BYTES);
    for (size_t i = 0; name[i]; i++) {
        char c = name[i];
        bool letter = (c | 0x20) >= 'a' && (c | 0x20) <= 'z';
        part.text[i] = (char)(letter || dp_is_digit(c) || (c == '-' && i) ? c : '_');
    }
    return part;
}

static devpool_status dump(size_t position, const char *what, const array *a)
{
    const dp_pass *run = a->run;
    char path[PATH_MAX];
    const char *node = dp_node_name(run->setup->graph, run->setup->order[position]);
    if (snprintf(path, sizeof path, "%s/%s.run%" PRIu64 ".%03zu.%s.%s.npy",
                 run->runner->dump_directory, tame(run->runner->name).text, run->number, position,
                 tame(node).text, what) >= (int)sizeof path)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "the path of a dump of node '%s' is too long", node);
    return dp_output_write(path, write_array, a);
}

devpool_status dp_dump_node(dp_pass *run, size_t position, bool after)
{
    const dp_setup *setup = run->setup;
    const dp_node *node = &setup->graph->nodes[setup->order[position]];
    const devpool_node_call *call = &setup->steps[setup->order[position]].call;
    const char *only = run->runner->dump_node;
    if (!run->runner->dump_directory || (*only && strcmp(only, call->name) != 0))
        return DEVPOOL_OK;

    size_t first = node->operands + (after ? call->input_count : 0);
    for (size_t i = 0; i < (after ? call->output_count : call->input_count); i++) {
        char what[sizeof(file_part) + 32];
        snprintf(what, sizeof what, "%s%zu.%s", after ? "out" : "in", i,
                 tame(dp_tensor_name(setup->graph, setup->graph->operands[first + i])).text);
        array tensor = {run, &setup->shapes[first + i], setup->addresses[first + i]};
        DP_TRY(dump(position, what, &tensor));
    }
    if (after || !call->parameter_bytes)
        return DEVPOOL_OK;
    devpool_shape bytes = {DEVPOOL_UINT8, 1, {call->parameter_bytes}};
    return dump(position, "parameters", &(array){run, &bytes, call->parameters});
}
