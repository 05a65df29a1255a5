#include "ctx/device/device.h"

#include "core/error.h"
#include "core/lock.h"
#include "core/text.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

DP_FORK_SAFE_MUTEX(devices_lock, DP_LAYER_CTX);
static dp_device *devices; /* in the order they were made */

static const dp_runtime *const runtimes[] = {&dp_gpu_runtime, &dp_sim_runtime};
enum {
    RUNTIMES = sizeof runtimes / sizeof *runtimes
};
static atomic_bool started[RUNTIMES];
static bool inherited[RUNTIMES];

DP_IN_FORKED_CHILD(note_fork, DP_LAYER_CTX)
{
    for (int i = 0; i < RUNTIMES; i++)
        inherited[i] = started[i];
}

devpool_status dp_fail_forked(void)
{
    return dp_fail(DEVPOOL_ERROR_FORKED,
                   "this process was forked after its parent had used the GPU, and CUDA does not "
                   "survive a fork: start it with exec or spawn");
}

devpool_status dp_runtime_start(const dp_runtime *runtime, int *gpus)
{
    int index = runtime == &dp_sim_runtime;
    DP_TRY(dp_options_check());
    if (inherited[index])
        return dp_fail_forked();
    DP_TRY(runtime->start(gpus));
    if (!atomic_load_explicit(&started[index], memory_order_relaxed))
        started[index] = true;
    return DEVPOOL_OK;
}

devpool_status dp_device_usable(const dp_device *device)
{
    int gpus;
    return device->runtime ? dp_runtime_start(device->runtime, &gpus) : DEVPOOL_OK;
}

const dp_runtime *dp_default_runtime(void)
{
    return runtimes[dp_option_get(DP_OPTION_RUNTIME)->number];
}

/* Where the device of this name is linked, or would be. */
static dp_device **slot_of(const char *name)
{
    dp_device **slot = &devices;
    while (*slot && strcmp((*slot)->name, name) != 0)
        slot = &(*slot)->next;
    return slot;
}

/* Finds the device that `model` names, or adds a copy of the model. Without `init`, the name must
 * be new. */
static devpool_status intern(const dp_device *model, devpool_status (*init)(dp_device *),
                             dp_device **out)
{
    DP_LOCK_UNTIL_END(&devices_lock);
    dp_device **slot = slot_of(model->name);
    if (*slot && !init)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a device named \"%s\" exists", model->name);
    if (!*slot) {
        dp_device *device = calloc(1, sizeof *device);
        if (!device)
            return dp_fail_metadata();
        *device = *model;
        devpool_status status = init ? init(device) : DEVPOOL_OK;
        if (status != DEVPOOL_OK) {
            free(device);
            return status;
        }
        device->extras = dp_extras_of(device);
        *slot = device;
    }
    *out = *slot;
    return DEVPOOL_OK;
}

devpool_status dp_device_of_gpu(const dp_runtime *runtime, int gpu, dp_device **device)
{
    int gpus;
    DP_TRY(dp_runtime_start(runtime, &gpus));
    if (gpu < 0 || gpu >= gpus)
        return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "there is no %s:%d: the process sees %d (%s)",
                       runtime->name, gpu, gpus,
                       runtime == &dp_sim_runtime ? "DEVPOOL_SIM_CARDS sets how many"
                                                  : "see CUDA_VISIBLE_DEVICES");
    dp_device model = {.kind = DP_DEVICE_GPU, .runtime = runtime, .gpu = gpu};
    snprintf(model.name, sizeof model.name, "%s:%d", runtime->name, gpu);
    return intern(&model, dp_gpu_init, device);
}

/* The runtime that a clean name belongs to, if any. `gpu` is -1 if no number follows. */
static const dp_runtime *parse_gpu(const char *name, int *gpu)
{
    static const char *const prefixes[] = {"gpu", "sim", "cuda"};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
        size_t length = strlen(prefixes[i]);
        if (strncmp(name, prefixes[i], length) != 0 || (name[length] && name[length] != ':'))
            continue;
        const char *digits = name[length] ? name + length + 1 : "0";
        size_t count = strspn(digits, "0123456789");
        *gpu = count && count < 9 && !digits[count] ? (int)strtol(digits, NULL, 10) : -1;
        return runtimes[i % RUNTIMES];
    }
    return NULL;
}

devpool_status dp_device_get(const char *name, dp_device **device)
{
    if (!name)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the device's name is NULL");
    DP_TRY(dp_options_check());
    dp_device model = {0};
    if (dp_text_clean(name, model.name, sizeof model.name)) {
        int gpu;
        const dp_runtime *runtime = parse_gpu(model.name, &gpu);
        if (runtime && gpu >= 0)
            return dp_device_of_gpu(runtime, gpu, device);
        if (!strcmp(model.name, "cpu"))
            return intern(&model, dp_cpu_init, device);
        if (!strcmp(model.name, "pinned"))
            return intern(&model, dp_pinned_init, device);

        DP_LOCK_UNTIL_END(&devices_lock);
        dp_device *found = *slot_of(model.name);
        if (found) {
            *device = found;
            return DEVPOOL_OK;
        }
    }
    return dp_fail(DEVPOOL_ERROR_NO_DEVICE,
                   "there is no device \"%.64s\": write cpu, pinned, gpu:N or sim:N", name);
}

static devpool_status check_group(const char *group, int given, int whole, bool needed)
{
    if (given == whole || (!given && !needed))
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_INVALID, "the context sets only %d of the %d members for %s",
                   given, whole, group);
}

static devpool_status check_context(const devpool_context *c)
{
    int memory = !!c->memory_info + !!c->allocate + !!c->free;
    int streams = !!c->stream_identify + !!c->stream_wait + !!c->event_create + !!c->event_destroy +
                  !!c->event_record + !!c->event_query + !!c->event_synchronize + !!c->synchronize;
    int graphs = !!c->graph_hold + !!c->graph_done + !!c->graph_release;
    int pages = !!c->page_size + !!c->address_reserve + !!c->address_free + !!c->page_create +
                !!c->page_release + !!c->page_map + !!c->page_enable + !!c->page_unmap;
    DP_TRY(check_group("memory", memory, 3, true));
    DP_TRY(check_group("streams", streams, 8, graphs > 0));
    DP_TRY(check_group("graphs", graphs, 3, false));
    DP_TRY(check_group("pages", pages, 8, false));
    if (!dp_is_power2(c->alignment) || c->alignment < 32 || c->alignment > DP_MIB)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "the context's alignment, %zu, is not a power of two from 32 to 1 MiB",
                       c->alignment);
    if (pages && (!dp_is_power2(c->page_size) || c->page_size < dp_max(c->alignment, 4 * DP_KIB) ||
                  c->page_size > DP_GIB))
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "the context's page size is %zu: it must be a power of two from 4 KiB to 1 "
                       "GiB, and at least the alignment",
                       c->page_size);
    if (c->flags & ~(DEVPOOL_CONTEXT_HOST | DEVPOOL_CONTEXT_LEGACY_STREAM))
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "the context has unknown flags: %#x", c->flags);
    return DEVPOOL_OK;
}

devpool_status devpool_context_register(const char *name, const devpool_context *context,
                                        void *state)
{
    if (!name)
        return dp_fail_null("name");
    dp_device model = {.kind = DP_DEVICE_CUSTOM, .state = state};
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_-:");
    if (name[length] || length >= sizeof model.name || *name < 'a')
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "\"%.64s\" is not a device name: use up to 31 lower-case letters, digits, "
                       "'_', '-' and ':', starting with a letter",
                       name);
    int gpu;
    if (parse_gpu(name, &gpu) || !strcmp(name, "cpu") || !strcmp(name, "pinned") ||
        !strcmp(name, "host"))
        return dp_fail(DEVPOOL_ERROR_INVALID, "the name \"%s\" is built in", name);
    DP_TRY(dp_struct_read(&model.context, sizeof model.context, context, "devpool_context"));
    DP_TRY(check_context(&model.context));
    memcpy(model.name, name, length);
    strcpy(model.info.description, "registered context");
    dp_device *device;
    return intern(&model, NULL, &device);
}

static devpool_status device_at(size_t index, dp_device **device)
{
    if (index < 2)
        return dp_device_get(index ? "pinned" : "cpu", device);
    size_t left = index - 2;
    for (int i = 0; i < RUNTIMES; i++) {
        int gpus;
        devpool_status status = dp_runtime_start(runtimes[i], &gpus);
        if (status == DEVPOOL_ERROR_NO_DEVICE)
            continue;
        DP_TRY(status);
        if (left < (size_t)gpus)
            return dp_device_of_gpu(runtimes[i], (int)left, device);
        left -= (size_t)gpus;
    }
    pthread_mutex_lock(&devices_lock);
    dp_device *found = devices;
    while (found && (found->kind != DP_DEVICE_CUSTOM || left--))
        found = found->next;
    pthread_mutex_unlock(&devices_lock);
    *device = found;
    return found ? DEVPOOL_OK : dp_fail(DEVPOOL_ERROR_NO_DEVICE, "there is no device %zu", index);
}

devpool_status dp_device_explain(const dp_device *device, devpool_status status, const char *call)
{
    if (status != DEVPOOL_OK && device->kind == DP_DEVICE_CUSTOM)
        dp_set_error("%s: the context's %s failed: %s", device->name, call,
                     devpool_status_string(status));
    return status;
}

devpool_status dp_device_total(const dp_device *device, size_t *total_bytes)
{
    size_t free_bytes;
    if (device->kind != DP_DEVICE_GPU)
        return DP_CALL(device, memory_info, &free_bytes, total_bytes);
    *total_bytes = device->info.total_bytes;
    return DEVPOOL_OK;
}

dp_uuid_text dp_uuid_of(const dp_device *device)
{
    dp_uuid_text out = {""};
    if (device->kind != DP_DEVICE_GPU)
        return out;
    memcpy(out.text, device->runtime == &dp_sim_runtime ? "SIM" : "GPU", 4);
    const unsigned char *byte = device->info.uuid;
    char *end = out.text + 3;
    for (const char *shape = "-xxxx-xx-xx-xx-xxxxxx"; *shape; shape++)
        end += *shape == '-' ? snprintf(end, 2, "-") : snprintf(end, 3, "%02x", *byte++);
    return out;
}

devpool_status devpool_device_at(size_t index, devpool_device_info *info)
{
    dp_device *device;
    devpool_device_info ours = {0};
    DP_TRY(device_at(index, &device));
    DP_TRY(dp_device_total(device, &ours.total_bytes));
    memcpy(ours.name, device->name, sizeof ours.name);
    memcpy(ours.description, device->info.description, sizeof ours.description);
    snprintf(ours.uuid, sizeof ours.uuid, "%s", dp_uuid_of(device).text);
    return dp_struct_write(info, &ours, sizeof ours, "devpool_device_info");
}
