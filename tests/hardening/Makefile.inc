if HAVE_CHECK
check_PROGRAMS += tests/hardening/test_outcomes
TESTS += tests/hardening/test_outcomes
gpu_test_programs += tests/hardening/test_outcomes
tests_hardening_test_outcomes_CPPFLAGS = $(test_cppflags)
tests_hardening_test_outcomes_LDADD = $(test_ldadd)

check_PROGRAMS += tests/hardening/soak
TESTS += tests/hardening/soak
gpu_test_programs += tests/hardening/soak
tests_hardening_soak_CPPFLAGS = $(test_cppflags)
tests_hardening_soak_LDADD = $(test_ldadd)
endif

include tests/hardening/fuzz/Makefile.inc

if HAVE_PYTEST
if !SANITIZED
TESTS += tests/hardening/test_abi.py tests/hardening/test_hosts.py
endif
endif
EXTRA_DIST += abi/abi.py abi/libdevpool.abi \
	tests/hardening/installed.sh \
	tests/hardening/misuse.c \
	tests/hardening/nvtx_tool.c \
	tests/hardening/test_abi.py \
	tests/hardening/test_hosts.py \
	tests/hardening/unload.c

include cmake/Makefile.inc

installcheck-local:
	CC='$(CC) $(SANITIZER_FLAGS)' $(SHELL) $(top_srcdir)/tests/hardening/installed.sh \
	    '$(top_srcdir)' '$(prefix)' '$(libdir)' '$(pkgconfigdir)'
