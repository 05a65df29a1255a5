ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE -include $(top_builddir)/config.h \
	-I$(top_srcdir)/include -I$(top_srcdir)/lib $(CUDA_CPPFLAGS) $(JEMALLOC_LOCAL_CPPFLAGS)
common_flags = -Wall -Wextra -pthread -fvisibility=hidden $(WERROR_CFLAGS) $(SANITIZER_FLAGS)
AM_CFLAGS = -std=c11 $(common_flags)
AM_CXXFLAGS = -std=c++17 $(common_flags)
# These are -Wl flags, which libtool neither passes on from a convenience library nor writes into
# an installed .la file. So every link names them.
AM_LDFLAGS = $(JEMALLOC_LOCAL_LIBS)

lib_LTLIBRARIES =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
bin_PROGRAMS =
noinst_PROGRAMS =
check_PROGRAMS =
check_SCRIPTS =
pkginclude_HEADERS =
noinst_HEADERS =
BUILT_SOURCES =
CLEANFILES =
TESTS =
AM_TESTS_ENVIRONMENT =
TEST_EXTENSIONS = .py .sh

pkgconfig_DATA = devpool.pc
EXTRA_DIST = LICENSE README.md docs examples/traces pyproject.toml scripts \
	.ci/run .clang-format .clang-tidy

include lib/Makefile.inc
include tools/Makefile.inc
include tests/Makefile.inc
include tests/cli/Makefile.inc
include tests/plan/Makefile.inc
include tests/plan/runner/Makefile.inc
include tests/preload/Makefile.inc
include tests/hardening/Makefile.inc
include tests/torch/Makefile.inc
include tests/programs/Makefile.inc
include tests/redirect/Makefile.inc
include deploy/Makefile.inc
include python/Makefile.inc
include examples/Makefile.inc
include bench/Makefile.inc

# Runs clang-tidy over the C and C++ files of this configuration.
.PHONY: tidy
tidy: config.h $(BUILT_SOURCES)
	@printf '$(top_srcdir)/%s\n' $(SOURCES) | grep '\.c$$' | sort -u | \
	    xargs -P "`nproc`" -I {} clang-tidy --quiet {} -- -std=c11 -Wall -Wextra $(DEFS) \
	    $(tool_cppflags) $(CHECK_CFLAGS) -I$(top_srcdir)/tests $(CPPFLAGS)
	@printf '$(top_srcdir)/%s\n' $(SOURCES) | grep '\.cpp$$' | sort -u | \
	    xargs -P "`nproc`" -I {} clang-tidy --quiet {} -- -std=c++17 -Wall -Wextra $(DEFS) \
	    $(AM_CPPFLAGS) $(CHECK_CFLAGS) -I$(top_srcdir)/python/devpool/torch/csrc $(CPPFLAGS)
