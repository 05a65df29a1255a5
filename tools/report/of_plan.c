#include "report/of_plan.h"
#include "cli/message.h"
#include <inttypes.h>
#include <stdlib.h>

/* The largest buffers are drawn one by one, and the others as a grid of the cells they touch. */
#define MAX_BOXES 3000
#define MAX_ID_SHOWN 60
#define GRID_COLUMNS 480
#define GRID_ROWS 200

typedef struct frame {
    int64_t start, end;
    size_t height;
} frame;

typedef struct ranked {
    double area;
    size_t buffer;
} ranked;

static int largest_first(const void *left, const void *right)
{
    const ranked *a = left, *b = right;
    if (a->area != b->area)
        return a->area > b->area ? -1 : 1;
    return a->buffer < b->buffer ? -1 : 1;
}

static double span(int64_t from, int64_t to)
{
    return (double)((uint64_t)to - (uint64_t)from);
}

/* From 0 to 1: a page's numbers cannot hold every time. */
static double across(const frame *f, int64_t time)
{
    return span(f->start, time) / span(f->start, f->end);
}

static json_t *box_of(const plan_file *file, const frame *f, size_t index)
{
    const devpool_plan_buffer *buffer = &file->buffers[index];
    char id[MAX_ID_SHOWN + 1];
    snprintf(id, sizeof id, "%s", plan_id(file, index));
    return json_pack("[ooffoo]", json_text(id),
                     json_sprintf("%" PRId64 " to %" PRId64, buffer->lower, buffer->upper),
                     across(f, buffer->lower), across(f, buffer->upper),
                     json_count(file->offsets[index]), json_count(buffer->size));
}

static size_t cell_at(double share, size_t cells)
{
    return dp_min((size_t)(share * (double)cells), cells - 1);
}

/* Rows from the bottom up, with '#' where a buffer is. */
static json_t *grid_of(const plan_file *file, const frame *f, const ranked *rest, size_t count)
{
    /* Each buffer marks its corners, and sums from the origin fill it in. */
    int32_t(*marks)[GRID_COLUMNS + 1] = calloc(GRID_ROWS + 1, sizeof *marks);
    json_t *rows = json_array();
    for (size_t i = 0; marks && i < count; i++) {
        const devpool_plan_buffer *buffer = &file->buffers[rest[i].buffer];
        double offset = (double)file->offsets[rest[i].buffer], height = (double)f->height;
        size_t left = cell_at(across(f, buffer->lower), GRID_COLUMNS);
        size_t right = cell_at(across(f, buffer->upper - 1), GRID_COLUMNS) + 1;
        size_t bottom = cell_at(offset / height, GRID_ROWS);
        size_t top = cell_at((offset + (double)(buffer->size - 1)) / height, GRID_ROWS) + 1;
        marks[bottom][left]++;
        marks[bottom][right]--;
        marks[top][left]--;
        marks[top][right]++;
    }
    for (size_t row = 0; marks && count && row < GRID_ROWS; row++) {
        char text[GRID_COLUMNS + 1] = "";
        for (int32_t column = 0, sum = 0; column < GRID_COLUMNS; column++) {
            sum += marks[row][column];
            marks[row + 1][column] += marks[row][column];
            text[column] = sum ? '#' : ' ';
        }
        json_array_append_new(rows, json_string(text));
    }
    free(marks);
    return rows;
}

void model_plan(json_t *model, const plan_file *file, size_t lower_bound, size_t capacity,
                const char *outcome)
{
    ranked *order = resize_or_exit(NULL, file->count, sizeof *order);
    frame f = {INT64_MAX, INT64_MIN, 0};
    size_t count = 0;
    for (size_t i = 0; i < file->count; i++) {
        const devpool_plan_buffer *buffer = &file->buffers[i];
        if (!buffer->size || buffer->lower == buffer->upper)
            continue;
        f.start = buffer->lower < f.start ? buffer->lower : f.start;
        f.end = buffer->upper > f.end ? buffer->upper : f.end;
        f.height = dp_max(f.height, file->offsets[i] + buffer->size);
        order[count++] = (ranked){span(buffer->lower, buffer->upper) * (double)buffer->size, i};
    }
    qsort(order, count, sizeof *order, largest_first);
    size_t drawn = dp_min(count, MAX_BOXES);
    json_t *boxes = json_array(), *section = model_section(model, "Plan");
    for (size_t i = 0; i < drawn; i++)
        json_array_append_new(boxes, box_of(file, &f, order[i].buffer));
    json_put(section, "plan",
             json_pack("{sosososososososo}", "start", json_sprintf("%" PRId64, f.start), "end",
                       json_sprintf("%" PRId64, f.end), "height", json_count(f.height),
                       "lower_bound", json_count(lower_bound), "capacity", json_count(capacity),
                       "boxes", boxes, "others", json_count(count - drawn), "grid",
                       grid_of(file, &f, order + drawn, count - drawn)));
    free(order);

    model_size_fact(section, "Height", f.height);
    model_size_fact(section, "Lower bound", lower_bound);
    if (capacity)
        model_size_fact(section, "Capacity", capacity);
    model_fact(section, "Buffers", "%zu", file->count);
    model_fact(section, "Outcome", "%s", outcome);
}

static devpool_status draw_file(json_t *model, plan_file *file, size_t capacity)
{
    bool is_plan = file->offset_rows == file->count;
    devpool_plan_result result = {.struct_size = sizeof result};
    devpool_plan_verdict verdict = {.struct_size = sizeof verdict};
    size_t *quick = is_plan ? resize_or_exit(NULL, file->count, sizeof *quick) : file->offsets;
    devpool_status status = devpool_plan_solve(file->buffers, file->count, NULL, quick, &result);
    if (is_plan)
        free(quick);
    DP_TRY(status);
    DP_TRY(devpool_plan_check(file->buffers, file->count, file->offsets, capacity, &verdict));
    if (!is_plan)
        model_note(model, "The file does not give every offset, so this is the heuristic's plan.");
    if (verdict.fault) {
        model_note(model, "Not valid: %s.", plan_describe_fault(file, &verdict).text);
        message("warning: %s", plan_describe_fault(file, &verdict).text);
    }
    model_plan(model, file, result.lower_bound, capacity,
               verdict.fault                          ? "not valid"
               : verdict.height == result.lower_bound ? "optimal"
                                                      : "valid");
    return DEVPOOL_OK;
}

devpool_status model_of_plan(json_t *model, const char *path, size_t capacity)
{
    plan_file file;
    devpool_status status = plan_file_read(path, &(plan_reading){0}, &file);
    if (status == DEVPOOL_OK)
        status = draw_file(model, &file, capacity);
    plan_file_destroy(&file);
    return status;
}
