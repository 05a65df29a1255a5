/* DLPack export and import. */
#include "buffer/dlpack_abi.h"
#include "buffer/fixture.h"

/* Our layout must be that of DLPack's own header, in whichever version is installed. */
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#define SAME_PLACE(ours, our_field, theirs, their_field)                                           \
    _Static_assert(sizeof(ours) == sizeof(theirs) &&                                               \
                       offsetof(ours, our_field) == offsetof(theirs, their_field),                 \
                   #their_field)
SAME_PLACE(dp_dl_tensor, device_type, DLTensor, device.device_type);
SAME_PLACE(dp_dl_tensor, device_id, DLTensor, device.device_id);
SAME_PLACE(dp_dl_tensor, ndim, DLTensor, ndim);
SAME_PLACE(dp_dl_tensor, code, DLTensor, dtype.code);
SAME_PLACE(dp_dl_tensor, bits, DLTensor, dtype.bits);
SAME_PLACE(dp_dl_tensor, shape, DLTensor, shape);
SAME_PLACE(dp_dl_tensor, strides, DLTensor, strides);
SAME_PLACE(dp_dl_tensor, byte_offset, DLTensor, byte_offset);
SAME_PLACE(dp_dl_legacy, deleter, DLManagedTensor, deleter);
_Static_assert(DP_DL_CPU == (int)kDLCPU && DP_DL_CUDA == (int)kDLCUDA && DP_DL_ROCM == (int)kDLROCM,
               "device types");
#ifdef DLPACK_MAJOR_VERSION
SAME_PLACE(dp_dl_versioned, deleter, DLManagedTensorVersioned, deleter);
SAME_PLACE(dp_dl_versioned, flags, DLManagedTensorVersioned, flags);
SAME_PLACE(dp_dl_versioned, tensor, DLManagedTensorVersioned, dl_tensor);
#endif
#endif

static dp_dl_versioned *export(devpool_buffer *buffer, devpool_side side, unsigned access,
                               devpool_queue *queue)
{
    struct DLManagedTensorVersioned *tensor = NULL;
    OK(devpool_buffer_to_dlpack(buffer, side, access, NULL, 0, queue, &tensor));
    return (dp_dl_versioned *)tensor;
}

static devpool_status import(dp_dl_versioned *tensor, const char *device, devpool_buffer **buffer)
{
    return devpool_buffer_from_dlpack((struct DLManagedTensorVersioned *)tensor, device, NULL,
                                      buffer);
}

START_TEST(an_export_describes_the_view_and_keeps_it_alive)
{
    begin(0);
    devpool_buffer *buffer = NULL, *view = NULL;
    struct DLManagedTensor *lent = NULL;
    const float values[] = {0, 1, 2, 3, 4, 5, 6, 7};
    OK(devpool_buffer_create(gpu, DEVPOOL_FLOAT32, 8, NULL, &buffer));
    OK(devpool_buffer_write(buffer, 0, values, 8, NULL));
    OK(devpool_buffer_view(buffer, 2, 6, &view));
    FAILS(devpool_buffer_to_legacy_dlpack(view, HOST, READ, (int64_t[]){2, 4}, 2, NULL, &lent),
          INVALID, "the shape has 8");
    FAILS(devpool_buffer_to_legacy_dlpack(view, HOST, READ, (int64_t[]){-2, -3}, 2, NULL, &lent),
          INVALID, "negative");
    OK(devpool_buffer_to_legacy_dlpack(view, HOST, READ, (int64_t[]){2, 3}, 2, NULL, &lent));
    OK(devpool_buffer_destroy(buffer));
    OK(devpool_buffer_destroy(view));

    dp_dl_legacy *legacy = (dp_dl_legacy *)lent;
    const dp_dl_tensor *t = &legacy->tensor;
    EXPECT(t->device_type == DP_DL_CPU && t->code == 2 && t->bits == 32 && t->lanes == 1);
    EXPECT(t->ndim == 2 && t->shape[0] == 2 && t->strides[0] == 3 && t->strides[1] == 1);
    EXPECT(((float *)t->data)[0] == 2 && ((float *)t->data)[5] == 7);
    legacy->deleter(legacy);
    end();
}
END_TEST

START_TEST(a_consumers_writes_are_seen_without_a_mark)
{
    begin(0);
    devpool_side side = _i;
    devpool_queue *consumer = new_queue();
    devpool_buffer *buffer = new_buffer(KIB);
    struct DLManagedTensorVersioned *second = NULL;
    dp_dl_versioned *tensor = export(buffer, side, READ_WRITE, consumer);
    EXPECT(tensor->major == 1 && !tensor->flags);
    EXPECT(tensor->tensor.device_type == (side == HOST ? DP_DL_CPU
                                          : on_gpu     ? DP_DL_CUDA
                                                       : DP_DL_EXTENSION));
    FAILS(devpool_buffer_to_dlpack(buffer, !side, READ_WRITE, NULL, 0, NULL, &second), BUSY,
          "only for reading");
    for (unsigned char round = 1; round <= 3; round++) {
        OK(work->spin(stream_of(consumer), 20000000));
        OK(devpool_buffer_sync(buffer, side, WRITE, consumer));
        if (side == HOST)
            memset(tensor->tensor.data, round, KIB);
        else
            OK(work->fill(stream_of(consumer), tensor->tensor.data, KIB, pattern_of(round)));
        if (round == 3)
            tensor->deleter(tensor);
        check_on(!side, buffer, round, NULL);
    }
    EXPECT(!info_of(buffer).address_out);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(memory_is_freed_after_the_consumers_work)
{
    begin(2 * MIB);
    devpool_queue *consumer = new_queue();
    devpool_buffer *buffer = new_buffer(2 * MIB), *next = new_buffer(2 * MIB);
    set_on(DEVICE, buffer, 1, NULL);
    dp_dl_versioned *tensor = export(buffer, DEVICE, READ, consumer);
    OK(devpool_buffer_destroy(buffer));
    stall(stream_of(consumer));
    OK(work->check(stream_of(consumer), tensor->tensor.data, 2 * MIB, pattern_of(1)));
    if (_i)
        OK(devpool_queue_destroy(consumer));
    tensor->deleter(tensor);
    set_on(DEVICE, next, 2, NULL);
    OK(devpool_buffer_destroy(next));
    end();
}
END_TEST

/* The last variant deletes the tensor during a capture, when the card cannot be waited for. */
START_TEST(a_consumer_may_use_a_stream_and_destroy_it)
{
    begin(2 * MIB);
    devpool_queue *consumer = new_queue();
    devpool_buffer *buffer = new_buffer(2 * MIB), *next = new_buffer(2 * MIB);
    stall(stream_of(NULL));
    set_on(DEVICE, buffer, 1, NULL);
    dp_dl_versioned *tensor = export(buffer, DEVICE, READ_WRITE | DEVPOOL_ANY_STREAM, NULL);
    OK(devpool_stream_wait_queue(stream_of(consumer), NULL));
    OK(work->check(stream_of(consumer), tensor->tensor.data, 2 * MIB, pattern_of(1)));
    stall(stream_of(consumer));
    OK(work->fill(stream_of(consumer), tensor->tensor.data, 2 * MIB, pattern_of(2)));
    OK(devpool_queue_destroy(consumer));
    if (_i == 0)
        check_on(HOST, buffer, 2, NULL);
    OK(devpool_buffer_destroy(buffer));
    if (_i == 2)
        OK(devpool_capture_begin());
    tensor->deleter(tensor);
    if (_i == 2)
        OK(devpool_capture_end());
    set_on(DEVICE, next, 3, NULL);
    check_on(HOST, next, 3, NULL);
    OK(devpool_buffer_destroy(next));
    end();
}
END_TEST

START_TEST(a_round_trip_copies_nothing_and_keeps_read_only)
{
    begin(0);
    devpool_side side = _i;
    devpool_buffer *first = new_buffer(KIB), *second = NULL, *clone = NULL;
    void *ptr = NULL;
    set_on(side, first, 3, NULL);
    dp_dl_versioned *tensor = export(first, side, READ, NULL);
    OK(import(tensor, gpu, &second));
    EXPECT(acquire(second, side, READ, NULL) == tensor->tensor.data);
    OK(devpool_buffer_release(second, tensor->tensor.data, NULL));
    check_on(!side, second, 3, NULL);
    EXPECT(!info_of(second).spillable);
    FAILS(devpool_buffer_acquire(second, HOST, WRITE, NULL, &ptr), INVALID, "read-only");
    FAILS(devpool_buffer_zero(second, NULL), INVALID, "read-only");
    OK(devpool_buffer_clone(second, NULL, &clone));
    set_on(side, clone, 4, NULL);
    OK(devpool_buffer_destroy(second));
    EXPECT(!info_of(first).address_out);
    check_on(side, first, 3, NULL);
    OK(devpool_buffer_destroy(first));
    OK(devpool_buffer_destroy(clone));
    end();
}
END_TEST

static void count_deletion(dp_dl_versioned *tensor)
{
    ++*(int *)tensor->context;
}

START_TEST(a_tensor_that_is_refused_stays_the_callers)
{
    begin(0);
    int deletions = 0;
    int16_t values[] = {9, 1, 2, 3, 4, 5, 6}, last = 0;
    devpool_buffer *buffer = NULL;
    const dp_dl_versioned good = {.major = 1,
                                  .minor = 99,
                                  .context = &deletions,
                                  .deleter = count_deletion,
                                  .tensor = {.data = values,
                                             .device_type = DP_DL_CPU,
                                             .ndim = 3,
                                             .bits = 16,
                                             .lanes = 1,
                                             .shape = (int64_t[]){2, 1, 3},
                                             .strides = (int64_t[]){3, 77, 1},
                                             .byte_offset = 2}};
    dp_dl_versioned t;
#define REFUSED(field, value, status, words)                                                       \
    t = good, t.field = (value), FAILS(import(&t, NULL, &buffer), status, words)
    REFUSED(major, 2, UNSUPPORTED, "DLPack 2.99");
    REFUSED(tensor.strides, ((int64_t[]){1, 1, 2}), UNSUPPORTED, "contiguous");
    REFUSED(tensor.lanes, 4, UNSUPPORTED, "4 lanes");
    REFUSED(tensor.bits, 4, UNSUPPORTED, "4 bits");
    REFUSED(tensor.device_type, 7, UNSUPPORTED, "type 7");
    REFUSED(tensor.ndim, -1, INVALID, "dimensions");
    REFUSED(tensor.shape, NULL, INVALID, "no shape");
    REFUSED(tensor.shape, ((int64_t[]){INT64_MAX, 2, 2}), INVALID, "overflows");
    REFUSED(tensor.data, NULL, INVALID, "no memory");
    REFUSED(tensor.byte_offset, 1, INVALID, "not aligned");
    EXPECT(!buffer && !deletions);

    t = good;
    OK(import(&t, NULL, &buffer));
    OK(devpool_buffer_read(buffer, 5, &last, 1, NULL));
    EXPECT(last == 6 && info_of(buffer).type == DEVPOOL_INT16 && info_of(buffer).length == 6);
    OK(devpool_buffer_destroy(buffer));
    t.tensor.shape = (int64_t[]){2, 0, 3};
    OK(import(&t, gpu, &buffer));
    OK(devpool_buffer_expand(buffer, 1, NULL));
    check_on(DEVICE, buffer, 0, NULL);
    OK(devpool_buffer_destroy(buffer));
    ck_assert_int_eq(deletions, 2);
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {an_export_describes_the_view_and_keeps_it_alive, SIM_ONLY, 0},
        {a_consumers_writes_are_seen_without_a_mark, ANYWHERE, 2},
        {memory_is_freed_after_the_consumers_work, ANYWHERE, 2},
        {a_consumer_may_use_a_stream_and_destroy_it, ANYWHERE, 3},
        {a_round_trip_copies_nothing_and_keeps_read_only, ANYWHERE, 2},
        {a_tensor_that_is_refused_stays_the_callers, SIM_ONLY, 0},
    };
    return run_tests("DLPack", cases, COUNT(cases));
}
