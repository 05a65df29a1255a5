if HAVE_CHECK
check_LTLIBRARIES += tests/libsupport.la
tests_libsupport_la_SOURCES = tests/support.c tests/support.h
tests_libsupport_la_CPPFLAGS = $(test_cppflags)

test_cppflags = $(AM_CPPFLAGS) $(CHECK_CFLAGS) -I$(top_srcdir)/tests
test_ldadd = tests/libsupport.la lib/libworkload.la lib/libinternal.la $(CHECK_LIBS)

include tests/service/Makefile.inc
include tests/buffer/Makefile.inc
endif
