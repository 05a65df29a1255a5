/* Containers and jobs, from control groups as their managers name them. */
#include "view/proc.h"
#include <check.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define ID "3f4e5a6b7c8d9e0f3f4e5a6b7c8d9e0f3f4e5a6b7c8d9e0f3f4e5a6b7c8d9e0f"
#define OUTER "00004444000044440000444400004444000044440000444400004444000044aa"

static const struct {
    const char *cgroup, *container, *job;
} cases[] = {
    {"0::/user.slice/user-1000.slice/session-3.scope\n", "", ""},
    {"0::/system.slice/docker-" ID ".scope\n", ID, ""},
    {"12:memory:/docker/" ID "\n11:cpu,cpuacct:/docker/" ID "\n", ID, ""},
    {"0::/machine.slice/libpod-" ID ".scope/container\n", ID, ""},
    {"0::/docker/" OUTER "/kubepods.slice/kubepods-pod0c6a5e1f_7b1d_4a52_9d3e_5f1c2b7a8e90.slice/"
     "cri-containerd-" ID ".scope\n",
     ID, ""},
    {"0::/system.slice/slurmstepd.scope/job_4071/step_batch/user/task_0\n", "", "4071"},
    {"5:memory:/slurm/uid_1000/job_77/step_0\n", "", "77"},
    {"0::/system.slice/job_5.service\n", "", ""},
};

static json_t *describe(const char *name, const char *text, bool elsewhere)
{
    char proc[] = "/tmp/devpool-proc-XXXXXX";
    json_t *process = json_pack("{sisb}", "pid", 7, "other_pid_namespace", elsewhere);
    ck_assert(mkdtemp(proc) && !chdir(proc) && !mkdir("7", 0700) && !chdir("7"));
    FILE *file = fopen(name, "w");
    ck_assert(file && fputs(text, file) >= 0 && !fclose(file));
    proc_describe(proc, process);
    ck_assert(!unlink(name) && !chdir(proc) && !rmdir("7") && !chdir("/") && !rmdir(proc));
    return process;
}

START_TEST(control_groups_name_the_container_and_the_job)
{
    json_t *process = describe("cgroup", cases[_i].cgroup, false);
    ck_assert_str_eq(text_at(process, "container"), cases[_i].container);
    ck_assert_str_eq(text_at(process, "slurm_job"), cases[_i].job);
    json_decref(process);
}
END_TEST

START_TEST(a_name_may_hold_brackets_and_another_namespace_is_not_looked_up)
{
    json_t *process = describe("stat", "7 (a) S (b) T 1 7\n", _i);
    ck_assert_str_eq(text_at(process, "name"), _i ? "" : "a) S (b");
    ck_assert(json_object_get(process, "stopped") == (_i ? json_null() : json_true()));
    ck_assert(json_is_null(json_object_get(process, "running_ms")));
    json_decref(process);
}
END_TEST

int main(void)
{
    Suite *suite = suite_create("proc");
    TCase *all = tcase_create("all");
    tcase_add_loop_test(all, control_groups_name_the_container_and_the_job, 0,
                        sizeof cases / sizeof *cases);
    tcase_add_loop_test(all, a_name_may_hold_brackets_and_another_namespace_is_not_looked_up, 0, 2);
    suite_add_tcase(suite, all);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
