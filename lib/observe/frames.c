#include "observe/frames.h"

#include "core/size.h"
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#define BUILD_ID_MAX 40

typedef struct module {
    uintptr_t bias, start, end;
    char *path;
    char build_id[2 * BUILD_ID_MAX + 1];
    size_t place; /* among those in use, plus 1 */
} module;

typedef struct modules {
    module *items;
    size_t count, used;
} modules;

static void read_build_id(module *m, const unsigned char *notes, size_t size, size_t alignment)
{
    ElfW(Nhdr) note;
    for (size_t at = 0; at + sizeof note <= size;) {
        memcpy(&note, notes + at, sizeof note);
        size_t content = dp_round_up(at + sizeof note + note.n_namesz, alignment);
        bool found = note.n_type == NT_GNU_BUILD_ID && note.n_namesz == 4 &&
                     content + note.n_descsz <= size && !memcmp(notes + at + sizeof note, "GNU", 4);
        for (size_t i = 0; found && i < dp_min(note.n_descsz, BUILD_ID_MAX); i++)
            snprintf(m->build_id + 2 * i, 3, "%02x", notes[content + i]);
        at = dp_round_up(content + note.n_descsz, alignment);
    }
}

static int add_module(struct dl_phdr_info *info, size_t size, void *arg)
{
    (void)size;
    modules *all = arg;
    module *items = reallocarray(all->items, all->count + 1, sizeof *items);
    if (!items)
        return 1;
    all->items = items;
    module *m = &items[all->count++];
    *m = (module){.bias = info->dlpi_addr, .start = UINTPTR_MAX};
    m->path = realpath(*info->dlpi_name ? info->dlpi_name : "/proc/self/exe", NULL);
    if (!m->path)
        m->path = strdup(info->dlpi_name);
    for (const ElfW(Phdr) *p = info->dlpi_phdr; p < info->dlpi_phdr + info->dlpi_phnum; p++) {
        uintptr_t start = info->dlpi_addr + p->p_vaddr;
        if (p->p_type == PT_NOTE)
            read_build_id(m, (const unsigned char *)start, p->p_memsz, p->p_align == 8 ? 8 : 4);
        if (p->p_type == PT_LOAD) {
            m->start = dp_min(m->start, start);
            m->end = dp_max(m->end, start + p->p_memsz);
        }
    }
    return 0;
}

/* A return address may lie past the end of the calling function, so this gives the byte before. */
static void describe_frame(dp_json *json, modules *all, const void *returns_to)
{
    uintptr_t address = (uintptr_t)returns_to - 1, bias = 0;
    Dl_info about;
    dp_json_open(json, NULL, '{');
    for (size_t i = 0; i < all->count; i++) {
        module *m = &all->items[i];
        if (address < m->start || address >= m->end)
            continue;
        m->place = m->place ? m->place : ++all->used;
        dp_json_number(json, "module", m->place - 1);
        bias = m->bias;
        break;
    }
    dp_json_address(json, "offset", address - bias);
    if (dladdr((const void *)address, &about) && about.dli_sname)
        dp_json_text(json, "symbol", about.dli_sname);
    dp_json_close(json, '}');
}

static void describe_script(dp_json *json, const char *script)
{
    for (size_t length; *script; script += length + (script[length] != '\0')) {
        char line[512];
        length = strcspn(script, "\n");
        snprintf(line, sizeof line, "%.*s", (int)length, script);
        dp_json_open(json, NULL, '{');
        dp_json_text(json, "text", line);
        dp_json_close(json, '}');
    }
}

bool dp_describe_sites(dp_json *json, const dp_site *const *sites, size_t count)
{
    modules all = {0};
    bool whole = !count || !dl_iterate_phdr(add_module, &all);
    dp_json_open(json, "sites", '[');
    for (size_t i = 0; i < count; i++) {
        dp_json_open(json, NULL, '{');
        dp_json_text(json, "tag", dp_tag_name(sites[i]->tag));
        dp_json_open(json, "frames", '[');
        describe_script(json, sites[i]->script ? sites[i]->script : "");
        for (size_t f = 0; f < sites[i]->frame_count; f++)
            describe_frame(json, &all, sites[i]->frames[f]);
        dp_json_close(json, ']');
        dp_json_close(json, '}');
    }
    dp_json_close(json, ']');

    dp_json_open(json, "modules", '[');
    for (size_t place = 1; place <= all.used; place++) {
        const module *m = all.items;
        while (m->place != place)
            m++;
        dp_json_open(json, NULL, '{');
        dp_json_text(json, "path", m->path);
        dp_json_text(json, "build_id", m->build_id);
        dp_json_close(json, '}');
    }
    dp_json_close(json, ']');
    for (size_t i = 0; i < all.count; i++)
        free(all.items[i].path);
    free(all.items);
    return whole;
}

/* As addr2line takes it: an offset in a file. */
static void print_frame(FILE *out, const void *returns_to, size_t longest_symbol)
{
    const char *address = (const char *)returns_to - 1;
    struct link_map *map;
    Dl_info about;
    if (!dladdr1(address, &about, (void **)&map, RTLD_DL_LINKMAP)) {
        fprintf(out, "%p", (const void *)address);
        return;
    }
    const char *slash = strrchr(about.dli_fname, '/');
    fprintf(out, "%s+%#zx", slash ? slash + 1 : about.dli_fname, (uintptr_t)address - map->l_addr);
    if (about.dli_sname && strlen(about.dli_sname) <= longest_symbol)
        fprintf(out, " (%s)", about.dli_sname);
}

void dp_site_describe(const dp_site *site, char *text, size_t capacity)
{
    memset(text, 0, capacity);
    FILE *out = site ? fmemopen(text, capacity - 1, "w") : NULL;
    if (!out)
        return;
    const char *before = "; allocated at ";
    if (site->tag)
        fprintf(out, "; its tag is \"%s\"", dp_tag_name(site->tag));
    for (const char *line = site->script; line && *line; before = " < ") {
        size_t length = strcspn(line, "\n");
        fprintf(out, "%s%.*s", before, (int)length, line);
        line += length + (line[length] != '\0');
    }
    for (size_t i = 0; i < site->frame_count; i++, before = " < ") {
        fputs(before, out);
        print_frame(out, site->frames[i], SIZE_MAX);
    }
    fclose(out);
}

static bool is_plumbing(const void *returns_to)
{
    static const char *const libraries[] = {"/libdevpool", "/libcuda", "/libc10", "/libstdc++"};
    Dl_info about;
    bool found = false;
    if (dladdr((const char *)returns_to - 1, &about))
        for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++)
            found |= strstr(about.dli_fname, libraries[i]) != NULL;
    return found;
}

void dp_site_name_callers(const dp_site *site, char *text, size_t capacity)
{
    memset(text, 0, capacity);
    FILE *out = fmemopen(text, capacity - 1, "w");
    if (!out)
        return;
    size_t first = 0;
    while (first + 1 < site->frame_count && is_plumbing(site->frames[first]))
        first++;
    for (size_t i = first; i < dp_min(first + 2, site->frame_count); i++) {
        fputs(i > first ? " < " : "", out);
        print_frame(out, site->frames[i], 40); /* C++ names can fill a message */
    }
    fclose(out);
}
