#include "snapshot/symbols.h"
#include "cli/message.h"
#include "snapshot/read.h"
#include <dlfcn.h>
#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct binary {
    const char *path;
    Dwfl *session;
    Dwfl_Module *module; /* NULL if the file cannot be used */
} binary;

static bool has_build_id(Dwfl_Module *module, const char *wanted)
{
    const unsigned char *bits;
    GElf_Addr where;
    char id[96] = "";
    int count = dwfl_module_build_id(module, &bits, &where);
    for (size_t i = 0; (int)i < count && i < 40; i++)
        snprintf(id + 2 * i, 3, "%02x", bits[i]);
    return strcmp(id, wanted) == 0;
}

static binary open_binary(const json_t *listed)
{
    static const Dwfl_Callbacks callbacks = {.find_debuginfo = dwfl_standard_find_debuginfo,
                                             .section_address = dwfl_offline_section_address};
    binary b = {.path = text_at(listed, "path")};
    struct stat about;
    if (stat(b.path, &about) == 0 && S_ISREG(about.st_mode) &&
        (b.session = dwfl_begin(&callbacks))) {
        b.module = dwfl_report_elf(b.session, b.path, b.path, -1, 0, true);
        dwfl_report_end(b.session, NULL, NULL);
    }
    if (!b.module) {
        message("warning: %s cannot be read here, so some frames have no names", b.path);
    } else if (!has_build_id(b.module, text_at(listed, "build_id"))) {
        message("warning: %s has changed since the snapshot, so some frames have no names", b.path);
        b.module = NULL;
    }
    return b;
}

/* The caller frees the result, which is NULL for a name that is not C++'s. */
static char *demangle(const char *name)
{
    static char *(*cxa_demangle)(const char *, char *, size_t *, int *);
    static void *library;
    if (strncmp(name, "_Z", 2) != 0)
        return NULL;
    if (!library && (library = dlopen("libstdc++.so.6", RTLD_LAZY)))
        *(void **)&cxa_demangle = dlsym(library, "__cxa_demangle");
    return cxa_demangle ? cxa_demangle(name, NULL, NULL, &(int){0}) : NULL;
}

static const char *base_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

typedef struct place {
    const char *file;
    int line;
} place;

static void add_frame(json_t *stack, const char *function, place source, const binary *b,
                      uint64_t offset)
{
    char text[1024];
    char *readable = demangle(function);
    /* The allocator's own frames say nothing about the owner. */
    if (!json_array_size(stack) &&
        (strncmp(function, "devpool_", 8) == 0 || strncmp(function, "dp_", 3) == 0))
        function = NULL;
    else if (source.file)
        snprintf(text, sizeof text, "%.700s (%s:%d)", readable ? readable : function,
                 base_name(source.file), source.line);
    else
        snprintf(text, sizeof text, "%.700s (%s+%#" PRIx64 ")", readable ? readable : function,
                 base_name(b->path), offset);
    if (function)
        json_array_append_new(stack, json_text(text));
    free(readable);
}

static place call_of(Dwarf_Die *unit, Dwarf_Die *inlined)
{
    Dwarf_Attribute attribute;
    Dwarf_Word file, line;
    Dwarf_Files *files;
    if (dwarf_formudata(dwarf_attr(inlined, DW_AT_call_file, &attribute), &file) != 0 ||
        dwarf_formudata(dwarf_attr(inlined, DW_AT_call_line, &attribute), &line) != 0 ||
        dwarf_getsrcfiles(unit, &files, NULL) != 0)
        return (place){0};
    return (place){dwarf_filesrc(files, file, NULL, NULL), (int)line};
}

/* Adds the functions that were inlined at the address. Gives the place in the one around them. */
static place add_inlined(json_t *stack, const binary *b, uint64_t offset)
{
    place at = {0};
    Dwarf_Addr bias;
    Dwarf_Die *innermost = NULL, *scopes = NULL,
              *unit = dwfl_module_addrdie(b->module, offset, &bias);
    Dwfl_Line *line = dwfl_module_getsrc(b->module, offset);
    if (line)
        at.file = dwfl_lineinfo(line, NULL, &at.line, NULL, NULL, NULL);
    int count = unit && dwarf_getscopes(unit, offset - bias, &innermost) > 0
                    ? dwarf_getscopes_die(innermost, &scopes)
                    : 0;
    for (int i = 0; i < count; i++) {
        if (dwarf_tag(&scopes[i]) != DW_TAG_inlined_subroutine)
            continue;
        const char *name = dwarf_diename(&scopes[i]);
        add_frame(stack, name ? name : "?", at, b, offset);
        at = call_of(unit, &scopes[i]);
    }
    free(innermost);
    free(scopes);
    return at;
}

static void name_frame(json_t *stack, const json_t *frame, const binary *b)
{
    uint64_t offset = address_at(frame, "offset");
    const char *function = *text_at(frame, "symbol") ? text_at(frame, "symbol") : "?";
    place at = {0};
    if (b->module) {
        GElf_Off within;
        GElf_Sym symbol;
        const char *found =
            dwfl_module_addrinfo(b->module, offset, &within, &symbol, NULL, NULL, NULL);
        function = found && within < symbol.st_size ? found : function;
        at = add_inlined(stack, b, offset);
    }
    add_frame(stack, function, at, b, offset);
}

/* Outer frames are shared by many sites, and looking one up is slow. */
static void add_cached(json_t *stack, const json_t *frame, const binary *b, json_t *cache)
{
    char key[64];
    bool is_first = !json_array_size(stack);
    snprintf(key, sizeof key, "%d %p %" PRIx64, is_first, (const void *)b,
             address_at(frame, "offset"));
    if (!json_object_get(cache, key)) {
        json_t *names = is_first ? json_array() : json_pack("[n]");
        name_frame(names, frame, b);
        if (!is_first)
            json_array_remove(names, 0);
        json_put(cache, key, names);
    }
    json_array_extend(stack, json_object_get(cache, key));
}

void symbols_name_sites(json_t *snapshot)
{
    size_t count = json_array_size(json_object_get(snapshot, "modules"));
    binary *binaries = resize_or_exit(NULL, count + 1, sizeof *binaries);
    json_t *cache = json_object();
    for (size_t i = 0; i < count; i++)
        binaries[i] = open_binary(json_array_get(json_object_get(snapshot, "modules"), i));
    binaries[count] = (binary){.path = ""};
    EACH_AT (site, snapshot, "sites") {
        json_t *stack = json_array();
        EACH_AT (frame, site, "frames") {
            size_t module = json_object_get(frame, "module") ? count_at(frame, "module") : count;
            if (json_object_get(frame, "text"))
                json_array_append_new(stack, json_text(text_at(frame, "text")));
            else
                add_cached(stack, frame, &binaries[module < count ? module : count], cache);
        }
        json_put(site, "stack", stack);
    }
    for (size_t i = 0; i < count; i++)
        dwfl_end(binaries[i].session);
    free(binaries);
    json_decref(cache);
}
