limit_tests = tests/limit/test_group tests/limit/test_kills tests/limit/test_limits
check_PROGRAMS += $(limit_tests)
TESTS += $(limit_tests)
gpu_test_programs += tests/limit/test_group tests/limit/test_limits

tests_limit_test_group_SOURCES = tests/limit/test_group.c tests/limit/peer.c tests/limit/peer.h
tests_limit_test_group_CPPFLAGS = $(test_cppflags)
tests_limit_test_group_LDADD = $(test_ldadd)
tests_limit_test_kills_SOURCES = tests/limit/test_kills.c tests/limit/peer.c tests/limit/peer.h
tests_limit_test_kills_CPPFLAGS = $(test_cppflags)
tests_limit_test_kills_LDADD = $(test_ldadd)
tests_limit_test_limits_CPPFLAGS = $(test_cppflags)
tests_limit_test_limits_LDADD = $(test_ldadd)
