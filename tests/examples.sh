#!/bin/sh
# Runs the examples that need no GPU.
set -eu
test "$(examples/custom_context)" = "the child wrote 42"
for device in cpu sim:0; do
    output=$(examples/quickstart $device)
    echo "$output" | grep "asked for 80 MiB.*limit of 100 MiB"
    echo "$output" | grep -x "80 MiB live, 80 MiB reserved"
done
