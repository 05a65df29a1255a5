ctx_tests = tests/ctx/test_contexts tests/ctx/test_sim
check_PROGRAMS += $(ctx_tests)
TESTS += $(ctx_tests)
gpu_test_programs += tests/ctx/test_contexts

tests_ctx_test_contexts_CPPFLAGS = $(test_cppflags)
tests_ctx_test_contexts_LDADD = $(test_ldadd)
tests_ctx_test_sim_CPPFLAGS = $(test_cppflags)
tests_ctx_test_sim_LDADD = $(test_ldadd)
