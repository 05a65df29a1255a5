cli_tests = \
	tests/cli/test_bench.py \
	tests/cli/test_config.py \
	tests/cli/test_events.py \
	tests/cli/test_foreign.py \
	tests/cli/test_places.py \
	tests/cli/test_reader.py \
	tests/cli/test_real_traces.py \
	tests/cli/test_recording.py \
	tests/cli/test_replay.py \
	tests/cli/test_report.py \
	tests/cli/test_stats.py \
	tests/cli/test_swap.py \
	tests/cli/test_usage.py

if HAVE_PYTEST
TESTS += $(cli_tests)
endif
PY_LOG_COMPILER = env BUILD_DIR='$(abs_top_builddir)' PYTHONDONTWRITEBYTECODE=1 $(PYTEST) -q
EXTRA_DIST += tests/conftest.py
EXTRA_DIST += $(cli_tests) tests/cli/command.py tests/cli/conftest.py tests/cli/publisher.py \
	tests/cli/snapshot-1.json

if HAVE_CHECK
check_PROGRAMS += tests/cli/verify
TESTS += tests/cli/verify
tests_cli_verify_SOURCES = tests/cli/verify.c
tests_cli_verify_CPPFLAGS = $(tool_cppflags) $(CHECK_CFLAGS)
tests_cli_verify_LDADD = $(tool_ldadd) $(CHECK_LIBS)
endif

# The operator's files. These need pytest but not Check, unlike the rest of tests/service.
site_tests = tests/service/test_caps.py tests/service/test_servers.py
if HAVE_PYTEST
TESTS += $(site_tests)
endif
EXTRA_DIST += $(site_tests) tests/service/alerts_test.yml tests/service/conftest.py \
	tests/service/one_node_slurm.sh tests/service/site_files.py
