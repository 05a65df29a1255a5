# As tests, these run their corpus. scripts/fuzz links them to libFuzzer through FUZZ_LDFLAGS.
fuzz_targets = \
	tests/hardening/fuzz/options \
	tests/hardening/fuzz/plan \
	tests/hardening/fuzz/shared \
	tests/hardening/fuzz/sizes \
	tests/hardening/fuzz/snapshot \
	tests/hardening/fuzz/trace
check_PROGRAMS += $(fuzz_targets)
TESTS += $(fuzz_targets)
EXTRA_DIST += tests/hardening/fuzz/corpus tests/hardening/fuzz/words.dict

fuzz_ldflags = $(AM_LDFLAGS) $(FUZZ_LDFLAGS)
fuzz_ldadd = tests/hardening/fuzz/libfuzz.la $(tool_ldadd)

check_LTLIBRARIES += tests/hardening/fuzz/libfuzz.la
tests_hardening_fuzz_libfuzz_la_CPPFLAGS = $(tool_cppflags)
tests_hardening_fuzz_libfuzz_la_SOURCES = \
	tests/hardening/fuzz/fuzz.c \
	tests/hardening/fuzz/fuzz.h \
	tools/report/model.c \
	tools/report/of_snapshot.c \
	tools/service/census.c \
	tools/service/events.c \
	tools/service/prometheus.c \
	tools/service/tables.c \
	tools/snapshot/owners.c \
	tools/snapshot/read.c \
	tools/snapshot/symbols.c \
	tools/view/selection.c
AM_TESTS_ENVIRONMENT += FUZZ_CORPUS='$(top_srcdir)/tests/hardening/fuzz/corpus'; export FUZZ_CORPUS;

tests_hardening_fuzz_options_CPPFLAGS = $(tool_cppflags)
tests_hardening_fuzz_options_LDFLAGS = $(fuzz_ldflags)
tests_hardening_fuzz_options_LDADD = $(fuzz_ldadd)

tests_hardening_fuzz_plan_SOURCES = tests/hardening/fuzz/plan.c tools/report/of_plan.c
tests_hardening_fuzz_plan_CPPFLAGS = $(tool_cppflags)
tests_hardening_fuzz_plan_LDFLAGS = $(fuzz_ldflags)
tests_hardening_fuzz_plan_LDADD = $(fuzz_ldadd)

tests_hardening_fuzz_shared_CPPFLAGS = $(tool_cppflags)
tests_hardening_fuzz_shared_LDFLAGS = $(fuzz_ldflags) -Wl,--wrap=dp_now_us,--wrap=dp_sleep_us
tests_hardening_fuzz_shared_LDADD = $(fuzz_ldadd)

tests_hardening_fuzz_sizes_CPPFLAGS = $(tool_cppflags)
tests_hardening_fuzz_sizes_LDFLAGS = $(fuzz_ldflags)
tests_hardening_fuzz_sizes_LDADD = $(fuzz_ldadd)

tests_hardening_fuzz_snapshot_CPPFLAGS = $(tool_cppflags)
tests_hardening_fuzz_snapshot_LDFLAGS = $(fuzz_ldflags) -Wl,--wrap=dwfl_begin
tests_hardening_fuzz_snapshot_LDADD = $(fuzz_ldadd)

tests_hardening_fuzz_trace_CPPFLAGS = $(tool_cppflags)
tests_hardening_fuzz_trace_LDFLAGS = $(fuzz_ldflags)
tests_hardening_fuzz_trace_LDADD = $(fuzz_ldadd)
