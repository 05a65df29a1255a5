view_tests = tests/cli/test_sizing.py tests/cli/test_snapshots.py tests/cli/test_view.py
if HAVE_PYTEST
TESTS += $(view_tests)
endif
EXTRA_DIST += $(view_tests)

# Without -rpath, libtool would make only a convenience library.
check_LTLIBRARIES += tests/view/libnvidia-ml.la
tests_view_libnvidia_ml_la_SOURCES = tests/view/nvml.c
tests_view_libnvidia_ml_la_LDFLAGS = -shared -rpath $(abs_top_builddir)/tests/view -version-number 1

if HAVE_CHECK
check_PROGRAMS += tests/view/test_proc
TESTS += tests/view/test_proc
tests_view_test_proc_CPPFLAGS = $(tool_cppflags) $(CHECK_CFLAGS)
tests_view_test_proc_LDADD = $(tool_ldadd) $(CHECK_LIBS)
endif
