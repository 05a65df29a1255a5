/* The reader of problems and plans. What it accepts is planned, checked, drawn, written and read
 * again. */
#include "fuzz.h"
#include "report/of_plan.h"
#include <stdlib.h>
#include <string.h>

static void draw(const plan_file *file, size_t lower_bound)
{
    json_t *model = model_new("input");
    model_plan(model, file, lower_bound, 0, "");
    REQUIRE(json_object_get(json_array_get(json_object_get(model, "sections"), 0), "plan"));
    json_decref(model);
}

static void write_and_read(const plan_file *file)
{
    char *text;
    size_t size;
    plan_file again;
    FILE *to = open_memstream(&text, &size);
    REQUIRE(to && plan_file_print(to, file) == DEVPOOL_OK && !fclose(to));
    REQUIRE(plan_file_read(fuzz_file((uint8_t *)text, size), &(plan_reading){.needs_offsets = true},
                           &again) == DEVPOOL_OK);
    REQUIRE(again.count == file->count);
    for (size_t i = 0; i < file->count; i++) {
        REQUIRE(memcmp(&again.buffers[i], &file->buffers[i], sizeof *file->buffers) == 0);
        REQUIRE(again.offsets[i] == file->offsets[i]);
        REQUIRE(strcmp(plan_id(&again, i), plan_id(file, i)) == 0);
    }
    plan_file_destroy(&again);
    free(text);
}

static void plan(plan_file *file)
{
    devpool_plan_options options = {.struct_size = sizeof options, .time_limit_ms = 3};
    devpool_plan_result result = {.struct_size = sizeof result};
    devpool_plan_verdict given = {.struct_size = sizeof given}, made = given;
    REQUIRE(!devpool_plan_check(file->buffers, file->count, file->offsets, 0, &given));
    REQUIRE(!given.fault || *plan_describe_fault(file, &given).text);
    draw(file, 0);
    REQUIRE(!devpool_plan_solve(file->buffers, file->count, &options, file->offsets, &result));
    REQUIRE(!devpool_plan_check(file->buffers, file->count, file->offsets, 0, &made));
    REQUIRE(!made.fault && made.height == result.height && result.lower_bound <= result.height);
    REQUIRE(given.fault || result.lower_bound <= given.height);
    write_and_read(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    plan_file file;
    if (plan_file_read(fuzz_file(data, size), &(plan_reading){0}, &file) == DEVPOOL_OK)
        plan(&file);
    else
        fuzz_check_error();
    plan_file_destroy(&file);
    return 0;
}
