#!/bin/sh
# Runs the C tests that $GPU_TESTS names again, on a real card. Skipped without one.
result=0
for program in $GPU_TESTS; do
    TEST_RUNTIME=gpu "./$program"
    status=$?
    [ $status -ne 77 ] || exit 77
    [ $status -eq 0 ] || result=1
done
exit $result
