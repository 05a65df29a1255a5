if HAVE_CHECK
check_LTLIBRARIES += tests/libsupport.la
tests_libsupport_la_SOURCES = tests/mutant.c tests/mutant.h tests/support.c tests/support.h
tests_libsupport_la_CPPFLAGS = $(test_cppflags)

test_cppflags = $(AM_CPPFLAGS) $(CHECK_CFLAGS) -I$(top_srcdir)/tests -I$(top_srcdir)/tools
test_ldadd = tests/libsupport.la tools/libworkload.la lib/libchecker.la lib/libinternal.la \
	$(CHECK_LIBS)

# These run a second time on a real card, if there is one.
gpu_test_programs =
AM_TESTS_ENVIRONMENT += GPU_TESTS='$(gpu_test_programs)'; export GPU_TESTS;
TESTS += tests/gpu.sh

include tests/core/Makefile.inc
include tests/ctx/Makefile.inc
include tests/backing/Makefile.inc
include tests/pool/Makefile.inc
include tests/limit/Makefile.inc
include tests/swap/Makefile.inc
include tests/observe/Makefile.inc
include tests/malloc/Makefile.inc
include tests/share/Makefile.inc
include tests/service/Makefile.inc
include tests/buffer/Makefile.inc
endif

TESTS += tests/examples.sh
EXTRA_DIST += tests/examples.sh tests/gpu.sh tests/core/test_loading.py

if !SANITIZED
if HAVE_PYTEST
TESTS += tests/core/test_loading.py
endif
endif
