#include "observe/site.h"

#include "core/error.h"
#include "core/lock.h"
#include "core/options.h"
#include "observe/subject.h"
#include <execinfo.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SCOPES 64
#define CHAINS 16384
/* Past this many, new sites keep their tag but not their stack. */
#define MAX_STACKS 1000000
#define OWN_FRAMES 4
#define SCRIPT_MAX 4096

/* Entries are only ever added, so both tables are read without the lock. */
DP_FORK_SAFE_MUTEX(sites_lock, DP_LAYER_OBSERVE);
static _Atomic(const char *) tag_names[DP_MAX_TAGS];
static _Atomic uint16_t tag_slots[2 * DP_MAX_TAGS];
static uint16_t tag_count;
static _Atomic(dp_site *) chains[CHAINS];
static atomic_uint site_count;
static _Atomic(devpool_stack_hook) stack_hook;

static _Thread_local struct {
    uint16_t depth, tags[MAX_SCOPES], regions[MAX_SCOPES];
    uint64_t of_regions; /* a bit for each scope that a region's call opened */
} scopes;

static uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    for (; text && *text; text++)
        hash = mix(hash, (unsigned char)*text);
    return hash;
}

/* The tag's number; or 0, and the empty slot where it belongs. */
static uint16_t find_tag(const char *text, size_t *slot)
{
    for (*slot = hash_text(0, text);; ++*slot) {
        uint16_t tag = tag_slots[ *slot %= sizeof tag_slots / sizeof *tag_slots];
        if (!tag || !strcmp(tag_names[tag], text))
            return tag;
    }
}

static devpool_status add_tag(const char *text, uint16_t *tag)
{
    size_t slot;
    if ((*tag = find_tag(text, &slot)))
        return DEVPOOL_OK;
    if (tag_count + 1 == DP_MAX_TAGS)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a process can have at most %d different tags",
                       DP_MAX_TAGS - 1);
    const char *name = strdup(text);
    if (!name)
        return dp_fail_metadata();
    tag_names[tag_count + 1] = name;
    tag_slots[slot] = *tag = ++tag_count;
    return DEVPOOL_OK;
}

devpool_status dp_tag_intern(const char *text, uint16_t *tag)
{
    size_t slot;
    if (!text || !*text || strnlen(text, DEVPOOL_TAG_MAX) == DEVPOOL_TAG_MAX)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a tag is 1 to %d bytes of text",
                       DEVPOOL_TAG_MAX - 1);
    if ((*tag = find_tag(text, &slot)))
        return DEVPOOL_OK;
    DP_LOCK_UNTIL_END(&sites_lock);
    return add_tag(text, tag);
}

const char *dp_tag_name(size_t tag)
{
    return tag < DP_MAX_TAGS ? tag_names[tag] : NULL;
}

uint16_t dp_tag_find(const char *text)
{
    size_t slot;
    return find_tag(text, &slot);
}

uint16_t dp_scope_region(void)
{
    return scopes.depth ? scopes.regions[scopes.depth - 1] : 0;
}

static devpool_status push(uint16_t tag, uint16_t region, bool of_region)
{
    if (scopes.depth == MAX_SCOPES)
        return dp_fail(DEVPOOL_ERROR_INVALID, "tags nest at most %d deep", MAX_SCOPES);
    scopes.tags[scopes.depth] = tag;
    scopes.regions[scopes.depth] = region;
    scopes.of_regions |= (uint64_t)of_region << scopes.depth++;
    return DEVPOOL_OK;
}

static devpool_status pop(bool of_region)
{
    const char *kinds[] = {"tag", "region"};
    if (!scopes.depth)
        return dp_fail(DEVPOOL_ERROR_INVALID, "this thread has no %s to pop", kinds[of_region]);
    if ((scopes.of_regions >> (scopes.depth - 1) & 1) != of_region)
        return dp_fail(DEVPOOL_ERROR_INVALID, "this thread's innermost scope is a %s, not a %s",
                       kinds[!of_region], kinds[of_region]);
    scopes.of_regions &= ~((uint64_t)1 << --scopes.depth);
    return DEVPOOL_OK;
}

devpool_status devpool_tag_push(const char *tag)
{
    uint16_t number;
    DP_TRY(dp_tag_intern(tag, &number));
    DP_TRY(push(number, dp_scope_region(), false));
    dp_subjects_observe();
    return DEVPOOL_OK;
}

devpool_status devpool_tag_pop(void)
{
    return pop(false);
}

devpool_status dp_scope_push_region(uint16_t region)
{
    return push(region, region, true);
}

devpool_status dp_scope_pop_region(void)
{
    return pop(true);
}

void devpool_set_stack_hook(devpool_stack_hook hook)
{
    stack_hook = hook;
}

static dp_site *find_site(const dp_site *key, void *const *frames)
{
    dp_site *site = chains[key->hash % CHAINS];
    while (site && (site->hash != key->hash || site->tag != key->tag ||
                    site->frame_count != key->frame_count || !site->script != !key->script ||
                    (key->script && strcmp(site->script, key->script) != 0) ||
                    (key->frame_count &&
                     memcmp(site->frames, frames, key->frame_count * sizeof *frames) != 0)))
        site = site->next;
    return site;
}

static dp_site *add_site(const dp_site *key, void *const *frames)
{
    size_t frame_bytes = key->frame_count * sizeof *frames;
    size_t script_bytes = key->script ? strlen(key->script) + 1 : 0;
    dp_site *site = malloc(sizeof *site + frame_bytes + script_bytes);
    if (!site)
        return NULL;
    *site = *key;
    if (frame_bytes)
        memcpy(site->frames, frames, frame_bytes);
    if (key->script)
        site->script = memcpy((char *)site->frames + frame_bytes, key->script, script_bytes);
    site->number = site_count++;
    site->next = chains[key->hash % CHAINS];
    chains[key->hash % CHAINS] = site;
    return site;
}

static const dp_site *intern(uint16_t tag, void *const *frames, size_t frame_count,
                             const char *script)
{
    dp_site key = {.tag = tag, .frame_count = (uint16_t)frame_count, .script = script};
    key.hash = hash_text(mix(1, tag), script);
    for (size_t i = 0; i < frame_count; i++)
        key.hash = mix(key.hash, (uintptr_t)frames[i]);
    dp_site *site = find_site(&key, frames);
    if (site)
        return site;
    if (site_count >= MAX_STACKS && (frame_count || script))
        return intern(tag, NULL, 0, NULL);
    DP_LOCK_UNTIL_END(&sites_lock);
    if (!(site = find_site(&key, frames)))
        site = add_site(&key, frames);
    return site;
}

static void keep_lines(char *text, size_t count)
{
    while (count-- && (text = strchr(text, '\n')))
        text++;
    if (text)
        *text = '\0';
}

static DP_NOINLINE const dp_site *with_stack(uint16_t tag, size_t depth, void *caller,
                                             devpool_stack_hook hook)
{
    if (hook) {
        char script[SCRIPT_MAX];
        *script = '\0';
        hook(script, sizeof script);
        script[sizeof script - 1] = '\0';
        keep_lines(script, depth);
        if (*script)
            return intern(tag, NULL, 0, script);
    }
    void *frames[DP_MAX_FRAMES + OWN_FRAMES];
    size_t count = (size_t)backtrace(frames, (int)depth + OWN_FRAMES), first = 0;
    while (first < count && frames[first] != caller)
        first++;
    first = first < count ? first : 0;
    return intern(tag, frames + first, dp_min(count - first, depth), NULL);
}

DP_INLINE const dp_site *site_here(void *caller, bool native)
{
    uint16_t tag = scopes.depth ? scopes.tags[scopes.depth - 1] : 0;
    size_t depth = dp_option_get(DP_OPTION_STACKS)->number;
    if (depth)
        return with_stack(tag, depth, caller, native ? NULL : stack_hook);
    return tag ? intern(tag, NULL, 0, NULL) : NULL;
}

const dp_site *dp_site_here(void *caller)
{
    return site_here(caller, false);
}

const dp_site *dp_site_native(void *caller)
{
    return site_here(caller, true);
}

const dp_site *dp_site_retag(const dp_site *site, uint16_t tag)
{
    return site ? intern(tag, site->frames, site->frame_count, site->script)
                : intern(tag, NULL, 0, NULL);
}

size_t dp_site_count(void)
{
    return site_count;
}
