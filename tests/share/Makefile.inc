share_tests = tests/share/test_share
check_PROGRAMS += $(share_tests)
TESTS += $(share_tests)
gpu_test_programs += $(share_tests)

tests_share_test_share_CPPFLAGS = $(test_cppflags)
tests_share_test_share_LDADD = $(test_ldadd)
