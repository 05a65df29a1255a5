if HAVE_CHECK
check_LTLIBRARIES += tests/libsupport.la
tests_libsupport_la_SOURCES = tests/mutant.c tests/mutant.h tests/support.c tests/support.h
tests_libsupport_la_CPPFLAGS = $(test_cppflags)

test_cppflags = $(AM_CPPFLAGS) $(CHECK_CFLAGS) -I$(top_srcdir)/tests -I$(top_srcdir)/tools
test_ldadd = tests/libsupport.la tools/libworkload.la lib/libchecker.la lib/libinternal.la \
	$(CHECK_LIBS)

# These run a second time on a real card, if there is one.
gpu_test_programs = tests/test_contexts tests/test_graphs tests/test_limits tests/test_malloc \
	tests/test_pages tests/test_share tests/test_streams tests/test_stress tests/test_threads \
	tests/test_confined tests/test_whole
AM_TESTS_ENVIRONMENT += GPU_TESTS='$(gpu_test_programs)'; export GPU_TESTS;
TESTS += tests/gpu.sh

check_PROGRAMS += tests/test_confined
TESTS += tests/test_confined
tests_test_confined_CPPFLAGS = $(test_cppflags)
tests_test_confined_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_contexts
TESTS += tests/test_contexts
tests_test_contexts_CPPFLAGS = $(test_cppflags)
tests_test_contexts_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_core
TESTS += tests/test_core
tests_test_core_CPPFLAGS = $(test_cppflags)
tests_test_core_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_faults
TESTS += tests/test_faults
tests_test_faults_CPPFLAGS = $(test_cppflags)
tests_test_faults_LDADD = $(test_ldadd)
tests_test_faults_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=calloc

check_PROGRAMS += tests/test_frees
TESTS += tests/test_frees
gpu_test_programs += tests/test_frees
tests_test_frees_CPPFLAGS = $(test_cppflags)
tests_test_frees_LDADD = $(test_ldadd)
tests_test_frees_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=calloc,--wrap=malloc,--wrap=realloc

check_PROGRAMS += tests/test_graphs
TESTS += tests/test_graphs
tests_test_graphs_CPPFLAGS = $(test_cppflags)
tests_test_graphs_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_limits
TESTS += tests/test_limits
tests_test_limits_CPPFLAGS = $(test_cppflags)
tests_test_limits_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_malloc
TESTS += tests/test_malloc
tests_test_malloc_CPPFLAGS = $(test_cppflags)
tests_test_malloc_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_model
TESTS += tests/test_model
tests_test_model_CPPFLAGS = $(test_cppflags)
tests_test_model_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_pages
TESTS += tests/test_pages
tests_test_pages_CPPFLAGS = $(test_cppflags)
tests_test_pages_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_share
TESTS += tests/test_share
tests_test_share_CPPFLAGS = $(test_cppflags)
tests_test_share_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_sim
TESTS += tests/test_sim
tests_test_sim_CPPFLAGS = $(test_cppflags)
tests_test_sim_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_streams
TESTS += tests/test_streams
tests_test_streams_CPPFLAGS = $(test_cppflags)
tests_test_streams_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_stress
TESTS += tests/test_stress
tests_test_stress_CPPFLAGS = $(test_cppflags)
tests_test_stress_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_threads
TESTS += tests/test_threads
tests_test_threads_CPPFLAGS = $(test_cppflags)
tests_test_threads_LDADD = $(test_ldadd)

check_PROGRAMS += tests/test_whole
TESTS += tests/test_whole
tests_test_whole_CPPFLAGS = $(test_cppflags)
tests_test_whole_LDADD = $(test_ldadd)

include tests/service/Makefile.inc
include tests/buffer/Makefile.inc
endif

TESTS += tests/examples.sh
EXTRA_DIST += tests/examples.sh tests/gpu.sh tests/test_loading.py

if !SANITIZED
if HAVE_PYTEST
TESTS += tests/test_loading.py
endif
endif
