/* Gating the functions that programs link to by name.
 *
 * A preloaded library could stand in only for the names that it was built with. So the driver's own
 * table of symbols is changed, in this process's memory, to give the stubs; every later binding and
 * dlsym then finds those. What the loader has bound already is changed too. */
#include "core/error.h"
#include "core/lock.h"
#include "core/size.h"
#include "preload/hooks.h"
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct object {
    const struct dl_phdr_info *info;
    ElfW(Sym) * symbols;
    const char *names;
    const uint32_t *hash, *gnu_hash;
    const ElfW(Rela) * relocations[2];
    size_t relocation_bytes[2];
} object;

typedef struct job {
    const ElfW(Dyn) * driver; /* its dynamic section */
    bool has_failed;
} job;

DP_FORK_SAFE_MUTEX(writing_lock, DP_LAYER_CTX_LEAF);

static const ElfW(Dyn) * dynamic_section(const struct dl_phdr_info *info)
{
    for (const ElfW(Phdr) *h = info->dlpi_phdr; h < info->dlpi_phdr + info->dlpi_phnum; h++)
        if (h->p_type == PT_DYNAMIC)
            return (const ElfW(Dyn) *)(info->dlpi_addr + h->p_vaddr);
    return NULL;
}

static object read_object(const struct dl_phdr_info *info)
{
    object o = {.info = info};
    for (const ElfW(Dyn) *d = dynamic_section(info); d && d->d_tag != DT_NULL; d++) {
        /* The loader makes these absolute, unless the section is read-only. */
        void *at =
            (void *)(d->d_un.d_ptr + (d->d_un.d_ptr < info->dlpi_addr ? info->dlpi_addr : 0));
        if (d->d_tag == DT_SYMTAB)
            o.symbols = at;
        else if (d->d_tag == DT_STRTAB)
            o.names = at;
        else if (d->d_tag == DT_HASH)
            o.hash = at;
        else if (d->d_tag == DT_GNU_HASH)
            o.gnu_hash = at;
        else if (d->d_tag == DT_RELA || d->d_tag == DT_JMPREL)
            o.relocations[d->d_tag == DT_JMPREL] = at;
        else if (d->d_tag == DT_RELASZ || d->d_tag == DT_PLTRELSZ)
            o.relocation_bytes[d->d_tag == DT_PLTRELSZ] = d->d_un.d_val;
    }
    return o;
}

/* A GNU hash table does not say, but its last chain ends at the last symbol. */
static size_t count_symbols(const object *o)
{
    if (!o->gnu_hash)
        return o->hash ? o->hash[1] : 0;
    const uint32_t *buckets = o->gnu_hash + 4 + (size_t)o->gnu_hash[2] * 2;
    const uint32_t *chains = buckets + o->gnu_hash[0];
    size_t first = o->gnu_hash[1], last = 0;
    for (const uint32_t *bucket = buckets; bucket < chains; bucket++)
        last = dp_max(last, *bucket);
    while (last >= first && !(chains[last - first] & 1))
        last++;
    return last + 1;
}

static int protection_at(const struct dl_phdr_info *info, uintptr_t address, size_t page)
{
    int protection = 0;
    bool is_sealed = false;
    for (const ElfW(Phdr) *h = info->dlpi_phdr; h < info->dlpi_phdr + info->dlpi_phnum; h++) {
        uintptr_t start = info->dlpi_addr + h->p_vaddr, end = start + h->p_memsz;
        if (h->p_type == PT_LOAD && address >= start && address < end)
            protection = PROT_READ | (h->p_flags & PF_W ? PROT_WRITE : 0) |
                         (h->p_flags & PF_X ? PROT_EXEC : 0);
        is_sealed |= h->p_type == PT_GNU_RELRO && address >= dp_round_down(start, page) &&
                     address < dp_round_down(end, page);
    }
    return is_sealed ? protection & ~PROT_WRITE : protection;
}

static void write_word(job *j, const object *o, ElfW(Addr) * word, ElfW(Addr) value)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    void *start = (void *)dp_round_down((uintptr_t)word, page);
    int protection = protection_at(o->info, (uintptr_t)word, page);
    DP_LOCK_UNTIL_END(&writing_lock);
    if (!(protection & PROT_WRITE) && mprotect(start, page, protection | PROT_WRITE)) {
        dp_set_error("%s cannot be changed in memory: %m", o->info->dlpi_name);
        j->has_failed = true;
        return;
    }
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
    if (!(protection & PROT_WRITE))
        mprotect(start, page, protection);
}

static int gate_symbols(struct dl_phdr_info *info, size_t size, void *arg)
{
    job *j = arg;
    (void)size;
    if (dynamic_section(info) != j->driver)
        return 0;
    object o = read_object(info);
    for (size_t i = 0, count = o.symbols && o.names ? count_symbols(&o) : 0; i < count; i++) {
        ElfW(Sym) *symbol = &o.symbols[i];
        const char *name = o.names + symbol->st_name;
        if (symbol->st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC ||
            !dp_is_driver_name(name))
            continue;
        ElfW(Addr) function = info->dlpi_addr + symbol->st_value;
        ElfW(Addr) stub = (ElfW(Addr))dp_gated(name, (void *)function);
        if (stub != function)
            write_word(j, &o, &symbol->st_value, stub - info->dlpi_addr);
    }
    return 1;
}

static int gate_bindings(struct dl_phdr_info *info, size_t size, void *arg)
{
    job *j = arg;
    object o = read_object(info);
    (void)size;
    for (int table = 0; table < 2 && o.symbols && o.names && dynamic_section(info) != j->driver;
         table++) {
        size_t count = o.relocations[table] ? o.relocation_bytes[table] / sizeof(ElfW(Rela)) : 0;
        for (size_t i = 0; i < count; i++) {
            const ElfW(Rela) *r = &o.relocations[table][i];
            size_t symbol = ELF64_R_SYM(r->r_info);
            ElfW(Addr) *word = (ElfW(Addr) *)(info->dlpi_addr + r->r_offset);
            if (!symbol || r->r_offset % sizeof *word ||
                !dp_is_driver_name(o.names + o.symbols[symbol].st_name))
                continue;
            void *stub = dp_stub_of((void *)*word);
            if (stub)
                write_word(j, &o, word, (ElfW(Addr))stub);
        }
    }
    return 0;
}

bool dp_gate_exports(void *driver)
{
    struct link_map *map;
    if (dlinfo(driver, RTLD_DI_LINKMAP, &map))
        return false;
    job j = {.driver = map->l_ld};
    dl_iterate_phdr(gate_symbols, &j);
    /* This waits for a library that another thread is loading, whose pages are not sealed yet. */
    dp_loaded_library("libcuda.so.1");
    dl_iterate_phdr(gate_bindings, &j);
    return !j.has_failed;
}
